"""One pass over a sampler or a stream, which knows its position after each batch."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

from .._inspect.samplers import SamplerChain
from .._job.job import TorchJob
from .._random.states import PackedStates
from .._signals import IgnoringErrors, ordinary_errors
from .checksum import digest
from .generators import GLOBALS, NO_STATES, LoaderGenerators, changed, only
from .source import offers_state, states_of
from .state import Mark, RestorePoint

# In the loop's process, restore points are spaced so that they copy about this much for each batch.
_BYTES_PER_BATCH = 1 << 16


class Cursor:
    """Iterates `source` in steps of one batch of `size` items, from `begin_step` to `end_step`.

    `mark` changes only as a step ends, so it is right whatever interrupts one. It holds what a
    replay needs: the generators that the pass has drawn from, a checksum of the items, and the
    restore points of a source that has a state, one for each `every` batches.
    """

    noun: str  # What messages call the source.
    in_worker = False  # Whether the process has no loop, and so draws only for this source.
    is_after_break = False  # Whether the source's last pass was left unfinished.
    inner: Sequence[Any] = ()  # The samplers that the source wraps, and that have a state.
    with_epoch: Sequence[Any] = ()  # The samplers that have `set_epoch()`.

    def __init__(self, source: Any, generators: LoaderGenerators, size: int, every: int) -> None:
        self.source, self.generators, self.size, self._every = source, generators, size, every
        self.iterator: Any = None
        self.peeked: list[tuple[Any, Exception | None]] = []  # An `attempt` that was made early.
        self.may_be_stale = False  # A state loaded at the start may be that of the last pass's end.
        self.mark = Mark()
        self.count = self.errors = self.digest = 0
        self.ended = False
        self.is_cut_short = False  # An interrupt has ended the source's generator.
        self.drawn: set[str] = set()  # The generators that the items have drawn from.
        self.before: PackedStates | None = None  # The generators as the step began, if it may draw.
        self._after: PackedStates | None = None  # In a worker, those as the last step ended.
        self._at_first: PackedStates = {}  # All of them, as before the first item.
        self._latest = RestorePoint()
        self._interrupted_at: int | None = None  # The items read, if the last step was cut off.
        self._in_step = False
        self._has_stepped = False  # Until then, a generator has not taken up a loaded state.

    @property
    def is_wrapper(self) -> bool:
        """Whether the state is only that of wrapped samplers, from which the source may have
        taken more than it has given."""
        return bool(self.inner) and not (offers_state(self.source) or offers_state(self.iterator))

    @property
    def is_unfinished(self) -> bool:
        return not self.ended and (self.count > 0 or self.is_after_break)

    @property
    def may_draw(self) -> bool:
        return True

    def skip(self, count: int) -> list[Any]:
        """Reads `count` items for a replay, as the saved run read them."""
        raise NotImplementedError

    def _items_read(self) -> int:
        return self.count

    def _epochs(self) -> tuple[int, ...]:
        return tuple(max(sampler.epoch, 0) for sampler in self.with_epoch)

    def set_epochs(self, epochs: Sequence[int]) -> None:
        for sampler, epoch in zip(self.with_epoch, epochs, strict=False):
            sampler.set_epoch(epoch)

    def digest_of_states(self) -> int:
        return self.restore_point().digest_of_states()

    def restore_point(self, generators: PackedStates = NO_STATES) -> RestorePoint:
        source = None if self.iterator is self.source else self.source
        states = states_of(source, self.iterator, *(self.inner if self.is_wrapper else ()))
        return RestorePoint(self.count, self.errors, self.digest, states, generators)

    def unbegun(self) -> Mark:
        """The position before `start`. Some sources have no state to give until then."""
        point = RestorePoint()
        with IgnoringErrors():
            point = self.restore_point()._replace(is_left_over=self.is_after_break)
        return Mark(epochs=self._epochs(), snapshots=(point,) if point.states else ())

    def start(self) -> None:
        earlier = self.unbegun().snapshots if self.inner or self.is_after_break else ()
        epochs, before = self._epochs(), self.generators.capture()
        self.iterator = iter(self.source)
        self._at_first = self.generators.capture()
        at_iter = only(before, changed(before, self._at_first))
        self.generators.used |= at_iter.keys() & set(GLOBALS)
        points = earlier if self.is_wrapper else self.unbegun().snapshots
        if points and points != earlier:  # Then it is `iter()` that resets the state.
            points = (points[0]._replace(is_left_over=False),)
        self.go_on_from(Mark(True, epochs=epochs, at_iter=at_iter, snapshots=points))

    def go_on_from(self, mark: Mark) -> None:
        """The iterator stands at `mark`."""
        self._at_first = (self._at_first or self.generators.capture()) | mark.at_first
        self._latest = mark.restore_point
        self.mark = mark._replace(at_first=only(self._at_first, self.drawn))

    def begin_step(self) -> None:
        self._interrupted_at, self._in_step = self._items_read() if self._in_step else None, True
        self.before = (self._after or self.generators.capture()) if self.may_draw else None
        self._after = None
        if self.before is not None and self.count == 0 and self._interrupted_at is None:
            self._at_first = self.before
            if self.with_epoch and inspect.isgenerator(self.iterator):  # Only now does it begin.
                self.mark = self.mark._replace(epochs=self._epochs())

    def end_step(self) -> None:
        if not self._in_step or self.is_cut_short:
            return
        mark, after, drew = self.mark, {}, set[str]()
        if self.before is not None:
            after = self.generators.capture_again(self.before)
            self._after = after if self.in_worker else None  # Nothing else draws there.
            drew = changed(self.before, after)
            self.drawn |= drew
            self.generators.used |= drew & set(GLOBALS)
        self.mark = Mark(
            begun=True,
            count=self.count,
            errors=self.errors,
            digest=self.digest,
            draws=self.digest_of_draws(after) if drew else mark.draws,
            ended=self.ended,
            epochs=mark.epochs,
            at_iter=mark.at_iter,
            at_first=only(self._at_first, self.drawn) if drew else mark.at_first,
            snapshots=self._restore_points(after, bool(drew)),
        )
        self._in_step, self._has_stepped = False, True

    def digest_of_draws(self, generators: PackedStates) -> int:
        return digest(list(only(generators, self.drawn).values()))

    def _is_due(self) -> bool:
        """Whether this step ends with a restore point. `mark` is still that of its start."""
        latest, every, count = self._latest, self._every, self.mark.count
        if not (every and count and latest.states):
            return bool(every and not count)
        if not self.in_worker:
            every = max(every, len(latest.states) // _BYTES_PER_BATCH)
        return count - latest.count + self.size >= every * self.size

    def _restore_points(self, after: PackedStates, drew: bool) -> tuple[RestorePoint, ...]:
        """The restore points after this step. The one before the latest stays, so that a replay
        has a batch to compare. So does the first, in case the state leaves something out."""
        kept, earlier = self.mark.snapshots, self._latest
        first = tuple(point for point in kept[1:] if point.count == 0)
        if not (self.ended or self._is_due()):
            return kept if self.is_wrapper else kept[:1] + first
        if earlier.count == self.mark.count and earlier.generators and self.before is not None:
            earlier = earlier._replace(generators=only(self.before, self.drawn))
        draws = self.in_worker if self.ended else drew or bool(earlier.generators)
        try:
            latest = self.restore_point(only(after, self.drawn) if draws else {})
        except ordinary_errors():
            if self.in_worker:
                raise
            return kept[:1] + first  # It is asked again by the loader's state_dict().
        if latest.states is None and not (self.ended and self.in_worker):
            return ()
        self._latest = latest
        if self.is_wrapper:
            return (self.mark.restore_point, *((earlier,) if earlier.count else ()), latest)
        return (latest,) if self.ended else (latest, earlier, *first)

    def described(self, mark: Mark, ask: bool) -> Mark:
        """`mark`, with what is known by now. With `ask`, a source that stands there is asked for
        its state, which the loop may have changed since the step."""
        ask = ask and mark is self.mark and not (self._in_step or self.peeked or self.may_be_stale)
        if not mark.begun:
            return self.unbegun() if ask and not mark.restore_point.is_left_over else mark
        mark = mark._replace(at_first=only(self._at_first, self.drawn))
        saved = mark.restore_point
        is_behind = saved.count < mark.count
        if not (ask and self._has_stepped) or self.is_wrapper or (is_behind and self.drawn):
            return mark
        fresh = self.restore_point()
        is_same = fresh.states is None or (fresh.states == saved.states and not is_behind)
        earlier = (mark.snapshots or (saved,)) if is_behind else ()
        if not (is_behind or mark.ended) and mark.count:  # The state as of the step can be checked.
            earlier = mark.snapshots
        return mark if is_same else mark._replace(snapshots=(fresh, *earlier))

    def attempt(self) -> tuple[Any, Exception | None]:
        """The source's next item or exception, which is not counted. If a stale state ends the pass
        at once, the pass is begun again."""
        if self.peeked:
            return self.peeked.pop()
        before = self.generators.capture() if self.may_be_stale else None
        self.may_be_stale = False
        try:
            return next(self.iterator), None
        except ordinary_errors(self.in_worker) as error:
            if before is None or not isinstance(error, StopIteration):
                return None, error
        self.generators.restore(before | self.mark.at_iter)
        self.iterator = iter(self.source)
        return self.attempt()

    def _end(self) -> None:
        """A generator that an interrupt has passed through ends at once, and that is no end of the
        pass."""
        self.is_cut_short |= self._in_step and self._interrupted_at == self._items_read()
        self.ended = True


class SamplerCursor(Cursor):
    noun = "sampler"

    def __init__(self, source: Any, generators: LoaderGenerators, size: int, every: int) -> None:
        super().__init__(source, generators, size, every)
        chain = SamplerChain(source)
        self.inner = [one for one in chain.samplers[1:] if offers_state(one)]
        self.with_epoch = chain.with_epoch
        self._draws_only_at_start = all(map(is_stock, chain))
        self._keys: list[Any] = []  # Those of this step. They outlast an interrupt.

    @property
    def may_draw(self) -> bool:
        return not (self._draws_only_at_start and self.mark.count)

    def _items_read(self) -> int:
        return self.count + len(self._keys)

    def take(self, count: int) -> list[Any]:
        """The next keys: `count` of them, or fewer at the end."""
        keys = self._keys
        try:
            if not self.ended and (self.peeked or self.may_be_stale):
                item, error = self.attempt()
                if error is not None:
                    raise error
                keys.append(item)
            if not self.ended:  # islice() would call iter(), which rewinds some samplers.
                keys.extend(map(next, itertools.repeat(self.iterator, count - len(keys))))
        except StopIteration:
            pass
        except ordinary_errors():
            self.count, self.errors = self.count + 1, self.errors + 1
            raise
        if len(keys) < count:
            self._end()
        if keys:
            self.digest, self.count = digest(keys, self.digest), self.count + len(keys)
        self._keys = []
        return keys

    skip = take


def is_stock(sampler: object) -> bool:
    """Torch's own samplers have no state, and draw from global generators only as they begin."""
    kind = type(sampler)
    return kind in (list, tuple, range) or kind.__module__.startswith("torch.utils.data.")


class StreamCursor(Cursor):
    noun = "dataset"
    _before_peek: PackedStates | None = None

    def __init__(self, job: TorchJob, generators: LoaderGenerators, size: int, every: int) -> None:
        super().__init__(job.dataset, generators, size, every)
        self._collate, self._is_batched = job.collate_fn, job.batched

    def note_first_item(self) -> None:
        """Reads it ahead of its step, which still counts what it draws. The state after it tells a
        replay where a pass after a `break` begins."""
        self._before_peek, self.peeked = self.generators.capture(), [self.attempt()]
        with IgnoringErrors():
            after_it = self.restore_point()._replace(count=1)
            self.mark = self.mark._replace(snapshots=(self.mark.restore_point, after_it))

    def begin_step(self) -> None:
        super().begin_step()
        if self._before_peek:
            self.before = self._at_first = self._before_peek
            self._before_peek = None

    def skip(self, count: int) -> list[Any]:
        samples = [next(self) for _ in range(count)]
        with IgnoringErrors():  # It may draw from the generators that the stream draws from.
            self._collate(samples if self._is_batched else samples[0])
        return samples

    def __iter__(self) -> "StreamCursor":
        return self

    def __next__(self) -> Any:
        """Unlike a generator, it goes on after an exception."""
        if self.ended:
            raise StopIteration
        item, error = self.attempt()
        if isinstance(error, StopIteration):
            self._end()
        else:
            self.count += 1
            self.errors += error is not None
            self.digest = digest(item, self.digest)
        if error is None:
            return item
        try:
            raise error
        finally:
            del error  # Or its traceback would keep this frame, and the loader's workers.
