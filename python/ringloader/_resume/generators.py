"""The random generators that decide a loader's order, and their states as short text.

Each has a name: one of `GLOBALS`, "loader", or "sampler" and its depth among the samplers.
"""

import base64
import json
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from .. import _torch
from .._inspect.samplers import SamplerChain
from .._random import states
from .._random.states import PackedStates

T = TypeVar("T")

NO_STATES: PackedStates = {}  # It is shared, which is safe since no such dict is ever edited.
GLOBALS = ("torch", "numpy", "python")
_SIZES = {"torch": len(torch.Generator().get_state()), "numpy": 2512, "python": 2509}
_MOST_DRAWS = 1 << 16  # How far from its seed a torch generator is searched for.


def _generator_in(state: bytes) -> torch.Generator:
    states.set_state(generator := torch.Generator(), state)
    return generator


def initial_seed(state: bytes) -> int:
    return _generator_in(state).initial_seed()


def _draw(generator: torch.Generator, count: int) -> bytes:
    words = torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=generator)
    return words.numpy().tobytes()


def after_draws(seed: int, draws: int) -> bytes:
    generator = torch.Generator().manual_seed(seed)
    _draw(generator, draws)
    return states.state_of(generator)


def to_text(state: bytes) -> str:
    """`seed:draws` for a torch generator that is still near its seed, and otherwise base64."""
    if len(state) == _SIZES["torch"]:
        seed, upcoming = initial_seed(state), _draw(_generator_in(state), 2)
        draws = _draw(torch.Generator().manual_seed(seed), _MOST_DRAWS).find(upcoming) // 4
        if draws >= 0 and after_draws(seed, draws) == state:
            return f"{seed}:{draws}"
    return base64.b64encode(zlib.compress(state)).decode()


def from_text(name: str, text: str) -> bytes:
    seed, colon, draws = text.partition(":")
    if colon and int(draws) <= _MOST_DRAWS:
        state = after_draws(int(seed), int(draws))
    else:
        state = zlib.decompress(base64.b64decode(text, validate=True))
    if len(state) != _SIZES.get(name, len(state)):
        json.loads(state)["bit_generator"]  # NumPy's may be of another kind.
    return state


def changed(before: PackedStates, after: PackedStates) -> set[str]:
    return {name for name, state in after.items() if before.get(name, state) != state}


def only(packed: PackedStates, names: Iterable[str]) -> PackedStates:
    return {name: packed[name] for name in sorted(names) if name in packed}


def own_generators(generator: object, index_sampler: object) -> dict[str, torch.Generator]:
    """The `generator` of a loader and those of its samplers. One may have several names."""
    found = {"loader": generator}
    for depth, sampler in enumerate(SamplerChain(index_sampler)):
        found[f"sampler{depth}"] = getattr(sampler, "generator", None)
    return {name: one for name, one in found.items() if isinstance(one, torch.Generator)}


class LoaderGenerators:
    """The global generators of this process, and a loader's own.

    A resumed loader goes on from the saved states, but must not set the global generators. So
    where they differ, it keeps a private copy, which takes their place while `run` runs.
    """

    def __init__(self) -> None:
        self.used = {"torch"}  # The global ones that the loader is known to draw from.
        self._owners: tuple[object, object] = (None, None)
        self._own: dict[str, torch.Generator] = {}
        self._private: PackedStates = {}
        self._running = False
        self._old_seeds: set[int] = set()

    @classmethod
    def of(cls, loader: Any) -> "LoaderGenerators":
        """A loader's generators outlast its iterators."""
        generators: LoaderGenerators = vars(loader).get("_generators") or cls()
        vars(loader)["_generators"] = generators
        generators._owners = (loader.generator, _torch.index_sampler(loader))
        generators.find_own()
        return generators

    def find_own(self) -> None:
        """A generator that has several names is kept under the first."""
        own = own_generators(*self._owners)
        first_names = {id(generator): name for name, generator in reversed(list(own.items()))}
        self._own = {name: own[name] for name in first_names.values()}

    def shuffle_as_in(self, saved: PackedStates) -> None:
        """`prefetch_next_epoch` gives `shuffle=True` a generator, and may have been on in only one
        of the two runs."""
        generator, index_sampler = self._owners
        for depth, sampler in enumerate(SamplerChain(index_sampler)):
            if generator is None and getattr(sampler, "_made_by_shuffle", False):
                sampler.generator = torch.Generator() if f"sampler{depth}" in saved else None
        self.find_own()

    def capture(self) -> PackedStates:
        return states.pack(states.global_generators() | self._own)

    def capture_again(self, earlier: PackedStates) -> PackedStates:
        return states.pack_again(states.global_generators() | self._own, earlier)

    def restore(self, packed: PackedStates) -> None:
        states.unpack(packed, states.global_generators() | self._own)

    def current(self) -> PackedStates:
        """What the loader's next draws come from."""
        return self.capture() | ({} if self._running else self._private)

    def note_use(self, before: PackedStates) -> None:
        """Adds to `used` the global generators that have been drawn from since `before`."""
        unused = [one for one in states.global_generators().items() if one[0] not in self.used]
        self.used.update(states.changed({name: (one, before[name]) for name, one in unused}))

    def worth_saving(self, packed: PackedStates) -> PackedStates:
        return only(packed, self.used | (packed.keys() - set(GLOBALS)))

    def go_on_from(self, saved: PackedStates, script_seed: int) -> None:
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
        """Calls it with the private copies in the place of the global generators."""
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
