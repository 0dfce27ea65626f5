"""A shorter way for small images, such as CIFAR's, whose steps only crop, pad, resize and flip.

Working out their operations takes longer than running them. Such steps choose among few outcomes,
so the operations for each outcome are worked out once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image

from .. import _core
from .conversion import Table
from .draws import Bounds, Draws
from .pending import CHANNELS, PendingImage, pixels_of
from .run import Run
from .steps import apply_all

_MOST_PIXELS = 128 * 128
_MOST_SIZES = 8
_MOST_OUTCOMES = 5000


class _Blank(NamedTuple):
    """Stands for an image and its pixels, where only the operations are wanted."""

    width: int
    height: int
    channels: int


class _NeedsPillow(Exception):
    pass


class _BlankImage(PendingImage):
    def hand_to(self, step: Callable[[Any], Any]) -> None:
        raise _NeedsPillow


class _GivenDraws(Draws):
    """Answers with the given choices, and after them with zeros. It notes what it is asked."""

    def __init__(self, choices: Sequence[int] = ()) -> None:
        self._choices = iter(choices)
        self.bounds: list[float] = []

    def choose(self, bounds: Bounds) -> tuple[int, ...]:
        self.bounds += bounds
        return tuple(next(self._choices, 0) for _ in bounds)


class _Outcomes(NamedTuple):
    """Those for one size and mode."""

    blank: _Blank
    bounds: Bounds
    writers: dict[tuple[int, ...], Callable[[Any, int], None]]  # By the choices.
    table: Table
    model: torch.Tensor  # It has the layout of the results.


def suits(run: Run) -> bool:
    return run.conversion is not None and all(step.has_few_outcomes for step in run.steps)


class Thumbnails:
    def __init__(
        self, run: Run, otherwise: Callable[[Any], Any], is_trusted: Callable[[], bool]
    ) -> None:
        self._run, self._otherwise, self._is_trusted = run, otherwise, is_trusted
        self._choose = run.draws.choose
        self._known: dict[tuple[str, tuple[int, int]], _Outcomes | None] = {}

    def apply(self, image: Any) -> Any:
        if type(image) is not Image.Image:
            return self._otherwise(image)
        try:
            core = image.im
            outcomes = self._known[core.mode, core.size]
        except KeyError:
            outcomes = self._learn(core.mode, core.size)
        except (ValueError, AssertionError, AttributeError):  # It is closed, or has no pixels.
            outcomes = None
        if outcomes is None:
            return self._otherwise(image)
        _, bounds, writers, table, model = outcomes
        choices = self._choose(bounds)
        write = writers.get(choices) or self._prepare(outcomes, choices)
        tensor = torch.empty_like(model)
        write(pixels_of(image, core), tensor.data_ptr())
        return tensor if table.kind is torch.Tensor else tensor.as_subclass(table.kind)

    def _prepare(self, outcomes: _Outcomes, choices: tuple[int, ...]) -> Callable[[Any, int], None]:
        blank, _, writers, table, model = outcomes
        operations = self._work_out(blank, _GivenDraws(choices)).operations
        target = table.values, table.channels_last, model.nbytes
        writers[choices] = _core.PreparedSteps(*blank, operations, *target).write
        return writers[choices]

    def _work_out(self, blank: _Blank, draws: Draws) -> PendingImage:
        image = _BlankImage(blank, blank, self._run.pass_order)
        apply_all(self._run.steps, image, draws)
        return image

    def _learn(self, mode: str, size: tuple[int, int]) -> _Outcomes | None:
        is_small = mode in CHANNELS and 0 < math.prod(size) <= _MOST_PIXELS
        if not (is_small and len(self._known) < _MOST_SIZES and self._is_trusted()):
            return None
        outcomes = self._known[mode, size] = self._outcomes_for(_Blank(*size, CHANNELS[mode]))
        return outcomes

    def _outcomes_for(self, blank: _Blank) -> _Outcomes | None:
        draws = _GivenDraws()
        try:
            image = self._work_out(blank, draws)
        except _NeedsPillow:
            return None
        count = math.prod(bound if type(bound) is int else 2 for bound in draws.bounds)
        table = self._run.conversion.table_for(image) if self._run.conversion else None
        if table is None or count > _MOST_OUTCOMES:
            return None
        shape = image.channels, image.height, image.width
        model = torch.empty_strided(shape, table.strides_for(shape), dtype=table.dtype)
        # For a channel by itself any stride would do, and a copy need not get the same.
        if torch.empty_like(model).stride() != model.stride():
            return None
        return _Outcomes(blank, tuple(draws.bounds), {}, table, model)
