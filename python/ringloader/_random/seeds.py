"""The seeds of workers and batches, for the three global generators that datasets draw from:
torch's, NumPy's and Python's."""

import collections
import contextlib
import hashlib
import itertools
import random
import reprlib
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import numpy.random  # NumPy would import it on first use, which is anew in every forked worker.
import torch

from .. import _core, _torch
from .._inspect import launcher
from .._inspect.samplers import SamplerChain
from .._signals import IgnoringErrors

_LOW_WORD = 0xFFFFFFFF
_EVALUATING = ("evaluation_loop", "prediction_loop")


@contextlib.contextmanager
def _no_tracebacks() -> Iterator[None]:
    """For each kind of device, seeding formats the stack, which takes a new process 3 ms."""
    before = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        del sys.tracebacklimit
        if before is not None:
            sys.tracebacklimit = before


def seed_worker(base_seed: int, index: int) -> None:
    """Seeds as torch seeds worker number `index`."""
    random.seed(base_seed + index)
    with _no_tracebacks():
        torch.manual_seed(base_seed + index)
    entropy = [index, base_seed & _LOW_WORD, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


def draw_base_seed(generator: torch.Generator | None) -> int:
    """The draw that each new iterator of torch's makes."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def has_several_ranks(index_sampler: Any) -> bool:
    counts = [one.num_replicas for one in SamplerChain(index_sampler).having("num_replicas")]
    return _core.has_several_ranks() or max([launcher.world_size(), *counts]) > 1


def _plain(key: Any) -> Any:
    """A value whose repr is the same in every process that has drawn this key."""
    if isinstance(key, (int, float, str, bytes, type(None))):
        return key.item() if isinstance(key, np.generic) else key
    if hasattr(key, "tolist"):
        return key.tolist()
    if isinstance(key, Mapping):
        return _plain(list(key.items()))
    if isinstance(key, Set):
        return sorted(repr(_plain(item)) for item in key)
    if isinstance(key, Sequence):
        return [item if type(item) is int else _plain(item) for item in key]
    has_address = vars(object)["__repr__"] is type(key).__repr__
    return _plain(key.__reduce_ex__(4)[2:3]) if has_address else repr(key)


def text_of(keys: Any) -> str:
    """Equal for equal keys, be they ints, NumPy's or tensors."""
    return repr(_plain(keys))


def batch_seed(seeds: _core.BatchSeeds, number: int, request: Any) -> int:
    keys = text_of(keys_of(request)).encode() if seeds.by_keys else b""
    if type(request) is Repeated:
        keys += b" again %d" % request.times
    return seeds.of(number, keys and hashlib.sha256(keys).digest())


def seed_batch(seed: int) -> None:
    """Saved loader states depend on this: never change it."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    # The third word keeps NumPy's stream apart from Python's, which has the same algorithm.
    np.random.seed([seed & _LOW_WORD, seed >> 32, 1])


class Repeated(NamedTuple):
    """A request whose keys the epoch has asked for `times` before."""

    request: Any
    times: int

    def __repr__(self) -> str:
        return reprlib.repr(self.request)


def keys_of(request: Any) -> Any:
    return request.request if type(request) is Repeated else request


class MarkingRepeats:
    """An iterator that gives each request of an epoch as `Repeated` from its second time on."""

    def __init__(self, requests: Iterator[Any], sampler: Any = None) -> None:
        """If their `sampler` skips batches, those are drawn here instead, and count too."""
        self._to_skip, whole = _without_skipping(sampler)
        self._requests = itertools.chain.from_iterable([whole]) if self._to_skip else requests
        self._times: dict[int | None, int] = {}
        self._drawn: list[Any] = []  # A request stays here if an interrupt comes.

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        while True:
            if not self._drawn:
                self._drawn.extend(map(next, [self._requests]))
            if not self._drawn:
                raise StopIteration
            request, keys = self._drawn[0], None
            with IgnoringErrors():  # The batch's load raises it.
                keys = hash(text_of(request))
            if times := self._times.get(keys, 0):
                request = Repeated(request, times)
            self._times[keys] = times + 1
            del self._drawn[0]
            if not self._to_skip:
                return request
            self._to_skip -= 1


def _without_skipping(sampler: Any) -> tuple[int, Any]:
    """How many batches Accelerate's `skip_first_batches` skips, and of which sampler."""
    skipped = 0
    while type(sampler).__name__ == "SkipBatchSampler" and hasattr(sampler, "skip_batches"):
        skipped, sampler = skipped + sampler.skip_batches, sampler.batch_sampler
    return skipped, sampler


class _Pass(NamedTuple):
    """One loader's way through an epoch."""

    epoch: tuple[int, int]  # The sampler's, and how often the loader had begun it before.
    turn: int  # Tells it from other loaders' passes through that epoch.
    resumed: int | None  # If it skips batches, the id of their sampler.


# For loaders that are alike: their passes in order, by the base seed that each has drawn.
_passes: dict[object, dict[int, _Pass]] = collections.defaultdict(dict)


def _take_turn(passes: dict[int, _Pass], base_seed: int, this: _Pass) -> int:
    """A program that goes back, by seeding again or by resuming, gets its earlier turns again."""
    while base_seed in passes:
        passes.popitem()
    if this.resumed is not None:
        for seed, one in list(passes.items()):
            if one.epoch >= this.epoch and one.resumed in (None, this.resumed):
                del passes[seed]
    taken = {one.turn for one in passes.values() if one.epoch == this.epoch}
    turn = next(turn for turn in itertools.count() if turn not in taken)
    passes[base_seed] = this._replace(turn=turn)
    return turn


def _is_trainers_loop() -> bool:
    """Whether the Hugging Face Trainer is asking for training batches."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("ringloader", "torch", "accelerate"):
            return module == "transformers.trainer" and frame.f_code.co_name not in _EVALUATING
    return False


class KeyedSeeds:
    """One loader's batch seeds under `patch(seed_per_batch=True)`.

    Frameworks resume by building a new loader that skips the first batches, and that knows nothing
    of earlier epochs. So a seed follows from the sampler's epoch and the batch's keys, and counts
    serve only to tell apart the batches that agree in both.
    """

    def __init__(self) -> None:
        self._begun = collections.Counter[int]()  # How often each epoch has begun.

    def begin_epoch(
        self, loader: Any, wrapper: object, base_seed: int
    ) -> tuple[_core.BatchSeeds, _core.BatchSeeds] | None:
        """The seeds of this epoch and of the next. None if neither a sampler nor Accelerate's
        `wrapper` tells the epoch."""
        skipped, sampler = _without_skipping(_torch.index_sampler(loader))
        samplers = SamplerChain(sampler)
        epoch = samplers.number("epoch")
        if epoch is None and (epoch := getattr(wrapper, "iteration", None)) is None:
            return None
        repeats = self._begun[epoch]  # A program that never calls `set_epoch` gets new draws too.
        self._begun[epoch] += 1
        run_seed = samplers.number("initial_seed")  # Accelerate's sampler reseeds the generator.
        if run_seed is None:
            run_seed = (loader.generator or torch.default_generator).initial_seed()
        which: tuple[object, ...] = ()
        # The Trainer has one such loader, and resumes it in a process that has run nothing else.
        if not _is_trainers_loop():
            # Only loaders that are alike take turns, or evaluating would change training's seeds.
            kind = (_length(loader.dataset), type(samplers.samplers[-1]).__name__)
            which = (*kind, loader.generator is None)
            this = _Pass((epoch, repeats), 0, id(sampler) if skipped else None)
            which += (_take_turn(_passes[run_seed, which], base_seed, this),)
        following = (epoch, repeats + 1) if repeats else (epoch + 1, 0)
        return _seeds_of(run_seed, epoch, repeats, *which), _seeds_of(run_seed, *following, *which)


def _length(dataset: Any) -> int | None:
    with IgnoringErrors():
        return len(dataset)
    return None


def _seeds_of(*parts: object) -> _core.BatchSeeds:
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return _core.BatchSeeds(int.from_bytes(digest[:8], "little"), False, True)
