"""The random generators that decide a loader's order, as bytes and as short text."""

import array
import base64
import random
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from .._inspect.samplers import SamplerChain

T = TypeVar("T")
States = dict[str, bytes]  # By name: one of GLOBALS, "loader", or "sampler" and its depth.

NO_STATES: States = {}  # States are replaced, and never edited.
GLOBALS = ("torch", "numpy", "python")
_NUMPY_TAIL = struct.Struct("<iid")  # The position, and a spare normal deviate if there is one.
_PYTHON_TAIL = struct.Struct("<?d")
_SIZES = {
    "torch": len(torch.Generator().get_state()),
    "numpy": 4 * 624 + _NUMPY_TAIL.size,
    "python": 4 * 625 + _PYTHON_TAIL.size,
}
_MOST_DRAWS = 1 << 16  # How far from its seed a torch generator is searched for.


def pack_torch(state: torch.Tensor) -> bytes:
    return state.cpu().numpy().tobytes()


def pack_numpy(state: Any) -> bytes:
    return np.asarray(state[1], np.uint32).tobytes() + _NUMPY_TAIL.pack(*state[2:])


def pack_python(state: Any) -> bytes:
    _, words, spare = state
    return array.array("I", words).tobytes() + _PYTHON_TAIL.pack(spare is not None, spare or 0)


def _set_torch(generator: torch.Generator, state: bytes) -> torch.Generator:
    return generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _set_numpy(state: bytes) -> None:
    words = array.array("I", state[: -_NUMPY_TAIL.size]).tolist()
    np.random.set_state(("MT19937", words, *_NUMPY_TAIL.unpack(state[-_NUMPY_TAIL.size :])))


def _set_python(state: bytes) -> None:
    has_spare, spare = _PYTHON_TAIL.unpack(state[-_PYTHON_TAIL.size :])
    words = array.array("I", state[: -_PYTHON_TAIL.size])
    random.setstate((3, tuple(words), spare if has_spare else None))


def initial_seed(state: bytes) -> int:
    return _set_torch(torch.Generator(), state).initial_seed()


def _draw(generator: torch.Generator, count: int) -> bytes:
    words = torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=generator)
    return words.numpy().tobytes()


def _after_draws(seed: int, draws: int) -> bytes:
    generator = torch.Generator().manual_seed(seed)
    _draw(generator, draws)
    return pack_torch(generator.get_state())


def to_text(state: bytes) -> str:
    """`seed:draws` for a torch generator that is still near its seed, and otherwise base64."""
    if len(state) == _SIZES["torch"]:
        seed, upcoming = initial_seed(state), _draw(_set_torch(torch.Generator(), state), 2)
        draws = _draw(torch.Generator().manual_seed(seed), _MOST_DRAWS).find(upcoming) // 4
        if draws >= 0 and _after_draws(seed, draws) == state:
            return f"{seed}:{draws}"
    return base64.b64encode(zlib.compress(state)).decode()


def from_text(name: str, text: str) -> bytes:
    seed, colon, draws = text.partition(":")
    if colon and int(draws) <= _MOST_DRAWS:
        state = _after_draws(int(seed), int(draws))
    else:
        state = zlib.decompress(base64.b64decode(text, validate=True))
    if len(state) != _SIZES.get(name, len(state)):
        raise ValueError("wrong size")
    return state


def changed(before: States, after: States) -> set[str]:
    return {name for name, state in after.items() if before.get(name, state) != state}


def only(states: States, names: Iterable[str]) -> States:
    return {name: states[name] for name in sorted(names) if name in states}


def own_generators(generator: object, index_sampler: object) -> dict[str, torch.Generator]:
    """The `generator` of a loader and those of its samplers. One may have several names."""
    found = {"loader": generator}
    for depth, sampler in enumerate(SamplerChain(index_sampler)):
        found[f"sampler{depth}"] = getattr(sampler, "generator", None)
    return {name: one for name, one in found.items() if isinstance(one, torch.Generator)}


class Generators:
    """The global generators of this process, and a loader's own.

    A resumed loader goes on from the saved states, but must not set the global generators. So
    where they differ, it keeps a private copy, which takes their place while `run` runs.
    """

    def __init__(self) -> None:
        self.used = {"torch"}  # The global ones that the loader is known to draw from.
        self._own: dict[str, torch.Generator] = {}
        self._private: States = {}
        self._running = False
        self._old_seeds: set[int] = set()

    def set_own(self, own: Mapping[str, torch.Generator]) -> None:
        first_names = {id(generator): name for name, generator in reversed(list(own.items()))}
        self._own = {name: own[name] for name in first_names.values()}

    def capture(self) -> States:
        return {
            "torch": pack_torch(torch.get_rng_state()),
            "numpy": pack_numpy(np.random.get_state()),
            "python": pack_python(random.getstate()),
            **{name: pack_torch(generator.get_state()) for name, generator in self._own.items()},
        }

    def restore(self, states: States) -> None:
        generators = {"torch": torch.default_generator, **self._own}
        for name, state in states.items():
            if name == "numpy":
                _set_numpy(state)
            elif name == "python":
                _set_python(state)
            elif name in generators:
                _set_torch(generators[name], state)

    def current(self) -> States:
        """What the loader's next draws come from."""
        return self.capture() | ({} if self._running else self._private)

    def note_use(self, before: States) -> None:
        if len(self.used) < len(GLOBALS):
            self.used |= changed(before, self.capture()) & set(GLOBALS)

    def worth_saving(self, states: States) -> States:
        return only(states, self.used | (states.keys() - set(GLOBALS)))

    def go_on_from(self, saved: States, script_seed: int) -> None:
        """`script_seed` is what `torch.initial_seed()` was as the state was loaded."""
        self.restore({name: state for name, state in saved.items() if name not in GLOBALS})
        self._private = only(saved, changed(saved, self.capture()) & set(GLOBALS))
        self._old_seeds = {script_seed, *map(initial_seed, only(saved, ["torch"]).values())}
        self.used |= saved.keys() & set(GLOBALS)

    def follow_new_seed(self) -> None:
        """A script that seeds torch anew, as some do for each epoch, means that seed to count."""
        if torch.initial_seed() not in self._old_seeds:
            self._private = {}

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._running or not self._private:
            return function(*arguments)
        scripts = only(self.capture(), self._private)
        try:
            self.restore(self._private)
            self._running = True
            return function(*arguments)
        finally:
            try:
                if self._running:
                    self._private = only(self.capture(), self._private)
            finally:
                self._running = False
                self.restore(scripts)
