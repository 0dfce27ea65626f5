"""Applies the seeds of the engine's `SeedPlan` to the three global generators that datasets draw
from: torch's, NumPy's and Python's."""

import collections
import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import numpy.random  # NumPy would import it on first use, which is anew in every forked worker.
import torch

from .. import _core
from .._inspect import launcher
from .._inspect.samplers import SamplerChain

_LOW_WORD = 0xFFFFFFFF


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


def batch_seed(seeds: _core.BatchSeeds, number: int, request: Any) -> int:
    keys = repr(_plain(request)).encode() if seeds.by_keys else b""
    return seeds.of(number, keys and hashlib.sha256(keys).digest())


def seed_batch(seed: int) -> None:
    """Saved loader states depend on this: never change it."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    # The third word keeps NumPy's stream apart from Python's, which has the same algorithm.
    np.random.seed([seed & _LOW_WORD, seed >> 32, 1])


class KeyedSeeds:
    """One loader's batch seeds under `patch(seed_per_batch=True)`.

    Frameworks resume by building a new loader that skips the first batches, and that knows nothing
    of earlier epochs. So a seed follows from the sampler's epoch and the batch's keys.
    """

    def __init__(self) -> None:
        self._passes = collections.Counter[int]()  # How often each epoch has begun.

    def begin_epoch(
        self, samplers: SamplerChain, generator: torch.Generator | None, wrapper: object
    ) -> tuple[_core.BatchSeeds, _core.BatchSeeds] | None:
        """The seeds of this epoch and of the next. None if neither a sampler nor Accelerate's
        `wrapper` tells the epoch."""
        epoch = samplers.number("epoch")
        if epoch is None and (epoch := getattr(wrapper, "iteration", None)) is None:
            return None
        repeats = self._passes[epoch]  # A program that never calls `set_epoch` gets new draws too.
        self._passes[epoch] += 1
        run_seed = samplers.number("initial_seed")  # Accelerate's sampler reseeds the generator.
        if run_seed is None:
            run_seed = (generator or torch.default_generator).initial_seed()
        following = (epoch, repeats + 1) if repeats else (epoch + 1, 0)
        return _seeds_of(run_seed, epoch, repeats), _seeds_of(run_seed, *following)


def _seeds_of(*parts: object) -> _core.BatchSeeds:
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return _core.BatchSeeds(int.from_bytes(digest[:8], "little"), False, True)
