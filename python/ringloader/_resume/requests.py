"""A map-style loader's batches of keys, and the sampler's position after each of them."""

import copy
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler

from .._random.states import PackedStates
from .._signals import IgnoringErrors, ordinary_errors
from .cursors import SamplerCursor
from .generators import LoaderGenerators
from .remainder import Remainder
from .source import offers_state
from .state import Mark, SamplerPosition


def is_plain_batch_sampler(index_sampler: Any) -> bool:
    """Torch's BatchSampler hides its sampler's iterator, so `Requests` batches in its place."""
    batches_as_torch = getattr(type(index_sampler), "__iter__", None) is BatchSampler.__iter__
    return batches_as_torch and not offers_state(index_sampler)


def keys_per_batch(index_sampler: Any) -> int:
    return index_sampler.batch_size if is_plain_batch_sampler(index_sampler) else 1


def source_of(index_sampler: Any) -> Any:
    return index_sampler.sampler if is_plain_batch_sampler(index_sampler) else index_sampler


@dataclass(slots=True)
class SamplerStep:
    """The position after `batches` batches. The loop holds one, and each later read adds one."""

    batches: int
    mark: Mark
    pending: tuple[Any, ...] = ()
    next: "SamplerStep | None" = None

    def after(self, batches: float) -> "SamplerStep":
        step = self
        while step.batches < batches and step.next is not None:
            step = step.next
        return step


class Requests:
    """One epoch of an index sampler. Unlike a generator, it goes on after an interrupt."""

    def __init__(
        self, index_sampler: Any, generators: LoaderGenerators, every: int, skipped: int = 0
    ) -> None:
        self._batches = is_plain_batch_sampler(index_sampler)
        self._drops_last = self._batches and index_sampler.drop_last
        self.skipped, source = skipped, source_of(index_sampler)
        source = Remainder(source, skipped) if skipped else source
        self.cursor = SamplerCursor(source, generators, keys_per_batch(index_sampler), every)
        self.last = SamplerStep(0, self.cursor.mark)
        self.before_read: PackedStates | None = None  # The generators, while a read is under way.
        self._ready: list[Any] = []

    def begin(self, batches: int = 0, pending: tuple[Any, ...] = ()) -> SamplerStep:
        """Returns the step at which the loop starts."""
        cursor = self.cursor
        if not cursor.mark.begun:
            if not self._batches:  # A BatchSampler starts its sampler only with the first read.
                cursor.start()
            elif not cursor.mark.snapshots:
                cursor.mark = cursor.unbegun()
        first = self.last = SamplerStep(batches, cursor.mark, pending)
        for count in range(1, len(pending) + 1):
            step = SamplerStep(batches + count, cursor.mark, pending[count:])
            self.last.next, self.last = step, step
        self._ready += pending
        return first

    def __iter__(self) -> "Requests":
        return self

    def __next__(self) -> Any:
        ready, cursor = self._ready, self.cursor
        if not ready:
            cursor.generators.run(self._read) if cursor.may_draw else self._read()
        if not ready:
            raise StopIteration
        request = ready[0]
        del ready[0]
        return request

    def _read(self) -> None:
        cursor = self.cursor
        if cursor.ended:
            return
        if not cursor.mark.begun:
            cursor.start()
            self.last.mark = cursor.mark
        cursor.begin_step()
        self.before_read = self.before_read or cursor.before
        try:
            keys = cursor.take(cursor.size)
        except ordinary_errors():
            cursor.ended = cursor.is_cut_short = self._batches  # As it ends torch's generator.
            raise
        cursor.end_step()
        if cursor.is_cut_short:
            return
        is_batch = len(keys) == cursor.size or (bool(keys) and not self._drops_last)
        step, request = (
            SamplerStep(self.last.batches + 1, cursor.mark),
            [keys] if self._batches else keys,
        )
        self.last.next, self.last, self.before_read = step, step, None
        self._ready += request if is_batch else ()

    def read_ahead(self, batches: int) -> None:
        """A sampler may fill one list again for each batch, so the keys that wait are copies."""
        for _ in range(batches):
            if self.cursor.ended:
                break
            waiting = len(self._ready)
            self._read()
            with IgnoringErrors():
                self._ready[waiting:] = copy.deepcopy(self._ready[waiting:])

    def batches_left(self, step: Any) -> int:
        """Raises a TypeError if the sampler has no length."""
        keys = 0 if step.mark.ended else max(len(self.cursor.source) - step.mark.count, 0)
        batches, extra = divmod(keys, self.cursor.size)
        return len(step.pending) + batches + (extra > 0 and not self._drops_last)

    def position(self, step: Any) -> SamplerPosition:
        ahead = max(self.last.batches - step.batches - len(step.pending), 0)
        return SamplerPosition(step.mark, ahead, step.pending)
