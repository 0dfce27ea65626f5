"""Guesses at the next epoch's first requests, from a copy of the sampler."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import RandomSampler

from .._inspect.objects import Snapshot
from .._inspect.program import is_own_class
from .._inspect.samplers import SamplerChain
from .._random import states
from .._random.seeds import draw_base_seed
from .._signals import ordinary_errors
from .inputs import Inputs
from .record import PrefetchRecord

_HARMLESS = ("torch", "builtins", "numpy", "ringloader")  # Their samplers change only themselves.
_MOST_BYTES = 1 << 20


class Guesser:
    """Make one as an epoch begins, and iterate it once that epoch's sampler has ended. It leaves
    every generator as it was."""

    def __init__(
        self,
        loader: Any,
        index_sampler: Any,
        record: PrefetchRecord,
        *,
        epochs: int,
        count: int,
        draws_seed: bool,
    ) -> None:
        """`epochs` have begun. With `draws_seed`, a base seed is drawn before each shuffle."""
        self._record = record
        self._generator = loader.generator
        self._dataset = loader.dataset
        self._count = count
        self._draws_seed = draws_seed
        self._samplers = SamplerChain(index_sampler)
        # Read now, since some samplers count up by themselves as they end.
        epoch = self._samplers.number("epoch")
        self._next_epoch = epochs if epoch is None else epoch + 1

    def __iter__(self) -> Iterator[Any]:
        outermost, kinds = self._samplers.samplers[0], list(map(type, self._samplers))
        if all(kind.__module__.partition(".")[0] in _HARMLESS for kind in kinds):
            yield from self._draw()
            return
        inputs = Inputs(outermost)
        if inputs.shared and any(map(is_own_class, kinds)):
            self._record.skip(f"a copy of the sampler could write to {next(iter(inputs.shared))}")
            return
        before = Snapshot(outermost, "sampler", most_bytes=_MOST_BYTES)
        with states.preserved(inputs.generators):
            guesses = self._draw()
        if changed := before.compare(
            Snapshot(outermost, "sampler", most_bytes=_MOST_BYTES)
        ).changed:
            self._record.give_up(
                f"its sampler changes the dataset or another object, {changed[0]}, and has now "
                "done so once more"
            )
        else:
            yield from guesses

    def _draw(self) -> list[Any]:
        try:
            with states.preserved():
                index_sampler, generator = self._samplers.copy_with(self._generator, self._dataset)
                SamplerChain(index_sampler).set_epoch(self._next_epoch)
                if self._draws_seed:
                    iter(index_sampler)
                    draw_base_seed(generator)
                return list(itertools.islice(index_sampler, self._count))
        except ordinary_errors() as error:
            self._record.give_up(f"its sampler cannot be copied and run: {error!r}")
            return []


def make_shuffle_foreseeable(index_sampler: Any) -> None:
    """`shuffle=True` draws from the global generator, after all the loop's own draws. So it gets a
    generator of its own, seeded once from that one."""
    for sampler in SamplerChain(index_sampler):
        if type(sampler) is RandomSampler and sampler.generator is None:
            sampler.generator = torch.Generator().manual_seed(draw_base_seed(None))
