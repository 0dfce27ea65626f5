"""The draws that torchvision's steps make from torch's generator, without a new tensor for each."""

import ctypes
import functools
import math
import struct

import torch

from .. import _core, _torch

# What to draw: for an int a number below it, and for a float whether that chance comes true.
Bounds = tuple[float, ...]
Pair = tuple[float, float]

_SEED = 0x1234_5678_9ABC_DEF1
_SEARCHED_BYTES = 512  # A generator has 2,500 or more.
_PROBES: Bounds = (9, 0.5, 1, 4999, 0.125, 2, 0.875, 257) * 2


def _choose_with_torch(bounds: Bounds, generator: torch.Generator) -> tuple[int, ...]:
    return tuple(
        int(
            torch.randint(0, bound, (), generator=generator)
            if type(bound) is int
            else torch.rand((), generator=generator) < bound
        )
        for bound in bounds
    )


def _engine_offset() -> int | None:
    """Where a CPU generator keeps its Mersenne Twister. None unless the engine's draws from there,
    and the state that they leave, are torch's. It makes none while there are other threads."""
    ours, torchs = (torch.Generator().manual_seed(_SEED) for _ in range(2))
    if _torch.generator_address is None:
        return None
    address = _torch.generator_address.__get__(ours)
    if (offset := ctypes.string_at(address, _SEARCHED_BYTES).find(struct.pack("Q", _SEED))) < 0:
        return None
    for generator in (ours, torchs):
        torch.rand((), generator=generator)  # This makes the first words.
    is_same = _core.draw_choices(address + offset, _PROBES) == _choose_with_torch(_PROBES, torchs)
    return offset if is_same and torch.equal(ours.get_state(), torchs.get_state()) else None


class Draws:
    """The engine draws in the generator's own memory where it can. Otherwise a method calls the
    kernel of torch's that the expression in its docstring ends up in."""

    def __init__(self) -> None:
        with torch.inference_mode(False):  # Or they could be written only in that mode.
            self._real = torch.empty(1, dtype=torch.float32, device="cpu")
            self._whole = torch.empty(1, dtype=torch.int64, device="cpu")
        self._reals = memoryview(self._real.numpy())
        self._wholes = memoryview(self._whole.numpy())

    @functools.cached_property
    def _engine(self) -> int | None:
        offset = _engine_offset()
        return offset and _torch.generator_address.__get__(torch.default_generator) + offset

    def choose(self, bounds: Bounds) -> tuple[int, ...]:
        """`torch.randint(bound, ())` for each int, and `torch.rand(1) < bound` for each float"""
        if self._engine and (choices := _core.draw_choices(self._engine, bounds)) is not None:
            return choices
        return tuple(map(self._choose_one, bounds))

    def _choose_one(self, bound: float) -> int:
        if type(bound) is not int:
            return self.uniform(0, 1) < bound
        self._whole.random_(0, bound)
        return self._wholes[0]

    def happens(self, chance: float) -> int:
        return self.choose((chance,))[0]

    def uniform(self, low: float, high: float) -> float:
        """`torch.empty(1).uniform_(low, high)`"""
        self._real.uniform_(low, high)
        return self._reals[0]

    def size(self, area: int, share: Pair, log_ratio: Pair) -> tuple[int, int]:
        """A width and a height, from a `uniform` share of the area and `torch.exp` of another."""
        if self._engine and (size := _core.draw_size(self._engine, area, *share, *log_ratio)):
            return size
        part = area * self.uniform(*share)
        self._real.uniform_(*log_ratio).exp_()
        ratio = self._reals[0]
        return round(math.sqrt(part * ratio)), round(math.sqrt(part / ratio))
