"""The batch seeds of `patch(seed_per_batch=True)`, which follow from no count.

Frameworks resume by building a new loader that skips the first batches. Such a loader knows neither
how many epochs have passed nor how many batches it has skipped.
"""

import hashlib
from typing import Any

import torch

from .. import _core, _torch
from .._inspect.samplers import SamplerChain
from .loader_state import LoaderState


def _seeds_of(*numbers: int) -> _core.BatchSeeds:
    digest = hashlib.sha256(repr(numbers).encode()).digest()
    return _core.BatchSeeds(int.from_bytes(digest[:8], "little"), False, True)


def begin_epoch(loader: Any) -> tuple[_core.BatchSeeds, _core.BatchSeeds] | None:
    """The seeds of this epoch and of the next. None where nothing tells the epoch."""
    state = LoaderState.of(loader)
    samplers = SamplerChain(_torch.index_sampler(loader))
    epoch = samplers.number("epoch")
    if epoch is None:
        epoch = getattr(state.prepared(), "iteration", None)
    if epoch is None:
        return None
    # A program that never calls `set_epoch` must still get new draws.
    repeats = state.passes[epoch]
    state.passes[epoch] += 1
    run_seed = samplers.number("initial_seed")  # Accelerate's sampler reseeds the generator.
    if run_seed is None:
        run_seed = (loader.generator or torch.default_generator).initial_seed()
    following = (epoch, repeats + 1) if repeats else (epoch + 1, 0)
    return _seeds_of(run_seed, epoch, repeats), _seeds_of(run_seed, *following)
