"""One pass over a sampler or a stream, which knows its position after each batch."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from .._signals import IgnoringErrors, ordinary_errors
from .checksum import digest
from .generators import GLOBALS, Generators, States, changed, only
from .source import offers_state, states_of
from .state import Mark, Snapshot

# In the loop's process, snapshots are spaced so that they copy about this much for each batch.
_BYTES_PER_BATCH = 1 << 16


class Cursor:
    """Iterates `source` in steps of one batch, from `begin_step` to `end_step`.

    `mark` changes only as a step ends, so it is right whatever interrupts one. It holds what a
    replay needs: the generators that the pass has drawn from, a checksum of the items, and the
    latest snapshot of a source that has a state.

    Args:
        size: The number of items in a batch.
        collate: What a stream's batches go through. None for a sampler.
        samplers: The source and the samplers that it wraps, if it is one.
        in_worker: Whether the process has no loop, and so draws only for this source.
    """

    def __init__(
        self,
        source: Any,
        generators: Generators,
        size: int,
        snapshot_every: int,
        *,
        collate: Callable[[list[Any]], object] | None = None,
        samplers: Sequence[Any] = (),
        in_worker: bool = False,
    ) -> None:
        self.source, self.generators, self.size = source, generators, size
        self.collate, self.in_worker = collate, in_worker
        self.inner = [one for one in samplers[1:] if offers_state(one)]
        self.epochal = [
            one
            for one in samplers
            if hasattr(one, "set_epoch") and type(getattr(one, "epoch", None)) is int
        ]
        self.iterator: Any = None
        self.peeked: list[tuple[Any, Exception | None]] = []
        self.may_be_stale = False  # A state loaded at the start may be that of the last pass's end.
        self.mark = Mark()
        self.count = self.errors = self.digest = self._count_before = 0
        self.ended = False
        self.drawn: set[str] = set()  # The generators that the items have drawn from.
        self.draws_as_it_goes = False
        self.is_cut_short = False  # An interrupt has ended the source's generator.
        self._every = snapshot_every
        self._has_rank = any(hasattr(one, "rank") for one in samplers)
        # Torch's own samplers draw from global generators only as they begin.
        self._is_quiet = bool(samplers) and all(
            type(one) in (list, tuple, range)
            or type(one).__module__.startswith("torch.utils.data.")
            for one in samplers
        )
        self._at_first: States = {}
        self._latest = Snapshot()
        self.before: States | None = None  # The generators as the step began, if it may draw.
        self._before_peek: States | None = None
        self._keys: list[Any] = []
        self._in_step = self._was_interrupted = False
        self._has_stepped = False  # Until then, a generator has not taken up a loaded state.
        self._takes_snapshot, self._digests = False, True

    @property
    def is_wrapper(self) -> bool:
        """Whether the state is only that of wrapped samplers, from which the source may have
        taken more than it has given."""
        return bool(self.inner) and not (offers_state(self.source) or offers_state(self.iterator))

    @property
    def may_draw(self) -> bool:
        return not (self._is_quiet and self.mark.count)

    def _epochs(self) -> tuple[int, ...]:
        return tuple(max(sampler.epoch, 0) for sampler in self.epochal)

    def snapshot(self, generators: States) -> Snapshot:
        source = None if self.iterator is self.source else self.source
        states = states_of(source, self.iterator, *(self.inner if self.is_wrapper else ()))
        return Snapshot(self.count, self.errors, self.digest, states, generators)

    def unbegun(self) -> Mark:
        """The position before `start`. Some sources have no state to give until then."""
        snapshot = Snapshot()
        with IgnoringErrors():
            snapshot = self.snapshot({})
        return Mark(epochs=self._epochs(), snapshots=(snapshot,) if snapshot.states else ())

    def start(self) -> None:
        earlier = self.unbegun().snapshots if self.inner else ()
        epochs, before = self._epochs(), self.generators.capture()
        self.iterator = iter(self.source)
        self._at_first = self.generators.capture()
        at_iter = only(before, changed(before, self._at_first))
        self.generators.used |= at_iter.keys() & set(GLOBALS)
        snapshots = earlier if self.is_wrapper else self.unbegun().snapshots
        self.go_on_from(Mark(True, epochs=epochs, at_iter=at_iter, snapshots=snapshots))

    def state_after_first_item(self) -> Snapshot:
        """Reads that item ahead of its step, which still counts what it draws."""
        self._before_peek = self.generators.capture()
        self.peeked = [self.attempt()]
        return self.snapshot({})._replace(count=1)

    def confirm_start(self) -> None:
        """After an unfinished pass, a source may give that pass's state until it is asked for an
        item. The state after the first item lets a replay find out."""
        if self.mark.snapshots:
            with IgnoringErrors():
                both = (self.mark.snapshots[0], self.state_after_first_item())
                self.mark = self.mark._replace(snapshots=both)

    def go_on_from(self, mark: Mark) -> None:
        """The iterator stands at `mark`."""
        self._at_first = (self._at_first or self.generators.capture()) | mark.at_first
        self._latest = mark.snapshots[0] if mark.snapshots else Snapshot()
        self.draws_as_it_goes = bool(self._latest.generators)
        self.mark = mark._replace(at_first=only(self._at_first, self.drawn))

    def begin_step(self) -> None:
        self._was_interrupted, self._in_step = self._in_step, True
        self._count_before = self.count + len(self._keys)
        self.before = self._before_peek or (self.generators.capture() if self.may_draw else None)
        self._before_peek = None
        if self.before is not None and self.count == 0 and not self._was_interrupted:
            self._at_first = self.before
            if self.epochal and inspect.isgenerator(self.iterator):  # Only now does it begin.
                self.mark = self.mark._replace(epochs=self._epochs())
        latest, every = self._latest, self._every
        if every and not self.in_worker:
            every = max(every, len(latest.states or b"") // _BYTES_PER_BATCH)
        behind = self.count - latest.count
        is_due = self.count == 0 or behind + self.size >= every * self.size
        has_state = latest.states is not None or self.count == 0
        self._takes_snapshot = bool(every) and is_due and has_state
        # No replay reads a batch that lies between two snapshots, unless it tries the earlier one.
        is_covered = self.in_worker and self._takes_snapshot and behind == 0 < self.count
        self._digests = bool(self.drawn) or not is_covered

    def end_step(self) -> None:
        if not self._in_step or self.is_cut_short:
            return
        mark, after, drew = self.mark, {}, False
        if self.before is not None:
            after = self.generators.capture()
            names = changed(self.before, after)
            self.drawn |= names
            self.generators.used |= names & set(GLOBALS)
            drew = bool(names)
            self.draws_as_it_goes |= drew and mark.count > 0
        snapshots = self._snapshots(after, drew or self.draws_as_it_goes)
        at_first = only(self._at_first, self.drawn) if drew else mark.at_first
        self.mark = Mark(
            True,
            self.count,
            self.errors,
            self.digest,
            None,
            self.digest_of_draws(after) if drew else mark.draws,
            self.ended,
            mark.epochs,
            mark.at_iter,
            at_first,
            snapshots,
        )
        self._in_step, self._has_stepped = False, True

    def digest_of_draws(self, generators: States) -> int:
        return digest(list(only(generators, self.drawn).values()))

    def _snapshots(self, after: States, draws: bool) -> tuple[Snapshot, ...]:
        """A source that draws as it goes may or may not need the generators of the pass's start to
        take up its state. So the snapshot before the last batch stays, for a replay to try both."""
        if not (self._takes_snapshot or self.ended):
            return self.mark.snapshots if self.is_wrapper else self.mark.snapshots[:1]
        earlier = self._latest
        if earlier.count == self.mark.count and earlier.generators and self.before is not None:
            earlier = earlier._replace(generators=only(self.before, self.drawn))
        keeps_generators = self.in_worker if self.ended else draws
        try:
            latest = self.snapshot(only(after, self.drawn) if keeps_generators else {})
        except ordinary_errors():
            if self.in_worker:
                raise
            return self.mark.snapshots[:1]  # It is asked again by the loader's state_dict().
        if latest.states is None and not (self.ended and self.in_worker):
            return ()
        self._latest = latest
        if self.is_wrapper:
            first = self.mark.snapshots[0] if self.mark.snapshots else Snapshot()
            return (first, earlier, latest) if earlier.count else (first, latest)
        keeps_earlier = (draws or self._has_rank) and self._digests and not self.ended
        return (latest, earlier) if keeps_earlier else (latest,)

    def described(self, mark: Mark, ask: bool) -> Mark:
        """`mark`, with what is known by now. With `ask`, a source that stands there is asked for
        its state, which the loop may have changed since the step."""
        ask = ask and mark is self.mark and not (self._in_step or self.peeked or self.may_be_stale)
        if not mark.begun:
            return self.unbegun() if ask else mark
        mark = mark._replace(at_first=only(self._at_first, self.drawn))
        saved = mark.snapshots[0] if mark.snapshots else Snapshot()
        is_behind = saved.count < mark.count
        if not (ask and self._has_stepped) or self.is_wrapper or (is_behind and self.drawn):
            return mark
        fresh = self.snapshot({})
        is_same = fresh.states is None or (fresh.states == saved.states and not is_behind)
        return mark if is_same else mark._replace(snapshots=(fresh,))

    def attempt(self) -> tuple[Any, Exception | None]:
        """The source's next item or exception. It is not counted."""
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
        got_nothing = self._in_step and self.count + len(self._keys) == self._count_before
        self.is_cut_short |= self._was_interrupted and got_nothing
        self.ended = True

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        """A stream's next sample. Unlike a generator, it goes on after an exception."""
        if self.ended:
            raise StopIteration
        item, error = self.attempt()
        if isinstance(error, StopIteration):
            self._end()
        else:
            self.count += 1
            self.errors += error is not None
            if self._digests:
                self.digest = digest(item, self.digest)
        if error is None:
            return item
        try:
            raise error
        finally:
            del error  # Or its traceback would keep this frame, and the loader's workers.

    def take(self, count: int) -> list[Any]:
        """A sampler's next items: `count` of them, or fewer at its end."""
        keys = self._keys  # They outlast an interrupt.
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
