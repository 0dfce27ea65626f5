"""Guesses at the next epoch's first requests, for `prefetch_next_epoch`."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import RandomSampler

from .._inspect.samplers import SamplerChain
from .._iteration.loader_state import LoaderState
from .._job.fingerprint import fingerprint
from .._random import states
from .._random.seeds import draw_base_seed
from .._signals import ordinary_errors

MOST_MISSES = 3  # In a row.


def give_up(state: LoaderState, reason: str) -> None:
    state.guesses_next_epoch = False
    warnings.warn(
        f"prefetch_next_epoch is now off for this loader, because {reason}. Each epoch now waits "
        "for its first batch.",
        stacklevel=2,
    )


class Guesser:
    """Make one as an epoch begins, and iterate it once that epoch's sampler has ended. It draws
    from a copy of the sampler, and leaves every generator as it was."""

    def __init__(self, loader: Any, index_sampler: Any, count: int, draws_seed: bool) -> None:
        """With `draws_seed`, a base seed is drawn before each epoch's shuffle."""
        self._state = LoaderState.of(loader)
        self._generator = loader.generator
        self._dataset = loader.dataset
        self._count = count
        self._draws_seed = draws_seed
        self._samplers = SamplerChain(index_sampler)
        # Read now, since some samplers count up by themselves as they end.
        epoch = self._samplers.number("epoch")
        self._next_epoch = self._state.seeds.epochs if epoch is None else epoch + 1

    def __iter__(self) -> Iterator[Any]:
        before = fingerprint(self._dataset, edits_count=True)
        try:
            with states.preserved():
                guesses = self._draw()
        except ordinary_errors() as error:
            give_up(self._state, f"its sampler cannot be copied and run: {error!r}")
            return
        if fingerprint(self._dataset, edits_count=True) == before:
            yield from guesses
        else:
            give_up(
                self._state,
                "its sampler changes the dataset, and has now done so once more",
            )

    def _draw(self) -> list[Any]:
        index_sampler, generator = self._samplers.copy_with(self._generator, self._dataset)
        SamplerChain(index_sampler).set_epoch(self._next_epoch)
        if self._draws_seed:
            iter(index_sampler)
            draw_base_seed(generator)
        return list(itertools.islice(index_sampler, self._count))


def make_shuffle_foreseeable(index_sampler: Any) -> None:
    """`shuffle=True` draws from the global generator, after all the loop's own draws. So it gets a
    generator of its own, seeded once from that one."""
    for sampler in SamplerChain(index_sampler):
        if type(sampler) is RandomSampler and sampler.generator is None:
            sampler.generator = torch.Generator().manual_seed(draw_base_seed(None))
