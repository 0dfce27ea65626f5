"""Brings a new cursor to a saved mark: restore a state, skip to the mark, compare the checksum."""

import enum
import random
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from .._random.seeds import seed_batch
from .._random.states import PackedStates
from .._signals import ordinary_errors
from .cursors import Cursor, StreamCursor
from .generators import GLOBALS, NO_STATES, changed, only
from .source import load_own_iterator, load_states
from .state import Mark, RestorePoint, unpickled

_QUIET_SECONDS = 2.0


class Match(enum.Enum):
    """How the items of a replay compare with those of the saved run."""

    UNCHECKED = enum.auto()  # Nothing had to be read again, or there is nothing to compare with.
    SAME = enum.auto()
    DIFFERENT = enum.auto()


class Route(NamedTuple):
    """One way to read from `base` to the mark."""

    base: RestorePoint
    first: PackedStates  # The generators for the first item.
    later: PackedStates = NO_STATES  # Those for the rest. With any, the draws have to match too.
    loads: bool = True
    breaks: bool = False  # Whether a pass is first begun from `base`, and left as by `break`.


class Replay:
    """It sets the generators of this process, which the caller has to put back if they are not
    the source's alone. `loaded` then names those that the source has restored by itself."""

    def __init__(self, cursor: Cursor, mark: Mark) -> None:
        self._cursor, self._mark, self._saved = cursor, mark, mark.restore_point
        self._plain = Route(self._saved, mark.at_first)
        self._most_errors: float = mark.errors
        self._entry = cursor.generators.capture()
        self._followed: Route | None = None  # The route at whose end the cursor stands.
        self._failure: RuntimeError | None = None
        self._last_batch: list[Any] = []
        self.loaded: set[str] = set()
        cursor.drawn |= mark.at_first.keys()

    def run(self) -> Match:
        """Raises a RuntimeError if the source fails or ends before it comes to the mark."""
        cursor, mark, match = self._cursor, self._mark, Match.UNCHECKED
        if not mark.begun:
            self._load(self._plain)
            cursor.may_be_stale = self._may_be_stale(self._plain.base)
            cursor.is_after_break = self._saved.is_left_over
            cursor.mark = mark if cursor.is_after_break else cursor.mark
            return match
        if mark.ended and (isinstance(cursor, StreamCursor) or self._saved.count == mark.count > 0):
            self._restore_end()
        else:
            match = self._find_mark()
        cursor.ended, cursor.is_after_break = mark.ended, self._saved.is_left_over
        cursor.go_on_from(mark._replace(errors=cursor.errors, digest=cursor.digest, last_key=None))
        return match

    def _find_mark(self) -> Match:
        return self._settle_on(self._plain)

    def _settle_on(self, route: Route) -> Match:
        """Leaves the cursor at the end of this route, whether or not its items are the same."""
        cursor, mark = self._cursor, self._mark
        is_same = self._repeats(route)
        if self._failure is not None and not mark.ended:
            raise self._failure
        if mark.ended and not cursor.ended:
            cursor.attempt()  # The source sees its pass end.
        cursor.count = mark.count
        if route.base.count == mark.count:
            self._begin_generator()
            return Match.UNCHECKED
        # A worker's generators, as the replay has left them, may be behind the saved ones.
        if cursor.in_worker and self._saved.generators and not self._has_same_draws():
            cursor.generators.restore(self._saved.generators)
            if self._saved.count < mark.count:
                self._reseed()
        return Match.SAME if is_same else Match.DIFFERENT

    def _repeats(self, route: Route) -> bool:
        """Follows the route, and says whether it has given the saved items."""
        if self._followed is not route:
            self._restore(route)
            self._skip(route)
        is_same = self._failure is None and self._cursor.digest == self._mark.digest
        return is_same and (not route.later or self._has_same_draws())

    def _load(self, route: Route) -> list[Any]:
        """Sets the samplers' epochs and the source's state. Returns that and the iterator's."""
        cursor = self._cursor
        saved = unpickled(route.base.states) if route.loads else []
        source, iterator, *inner = saved or (None, None)
        cursor.generators.restore(self._entry | self._mark.at_first | self._mark.at_iter)
        cursor.set_epochs(self._mark.epochs)
        before = cursor.generators.capture()
        load_states([cursor.source, *cursor.inner], [source, *inner])
        self.loaded = changed(before, cursor.generators.capture())
        return [source, iterator]

    def _restore(self, route: Route) -> None:
        """The order is torchdata's: the source's state, `iter()`, and then the iterator's."""
        cursor, base, generators = self._cursor, route.base, self._cursor.generators
        self._followed = self._failure = None
        cursor.count, cursor.errors, cursor.digest = base.count, base.errors, base.digest
        cursor.ended, cursor.may_be_stale, cursor.peeked = False, False, []
        source, iterator = self._load(route)
        cursor.iterator = iter(cursor.source)
        before = generators.capture()
        own_state = source if iterator is None else iterator
        if cursor.iterator is cursor.source and own_state is not None:
            load_own_iterator(cursor.source, own_state, base.count > 0)
        else:
            load_states([cursor.iterator], [iterator])
        self.loaded |= changed(before, generators.capture())
        generators.restore(only(route.first, route.first.keys() - self.loaded))
        cursor.may_be_stale = self._may_be_stale(base)

    @staticmethod
    def _may_be_stale(base: RestorePoint) -> bool:
        return base.count == 0 and base.states is not None and not base.is_left_over

    def _go_on_with_later(self, route: Route) -> None:
        """Reads the first item ahead, and sets the generators for the others."""
        cursor = self._cursor
        if route.later and route.later is not route.first:
            cursor.peeked = [cursor.attempt()]
            cursor.generators.restore(only(route.later, route.later.keys() - self.loaded))

    def _skip(self, route: Route) -> None:
        cursor, count = self._cursor, self._mark.count
        self._go_on_with_later(route)
        for _ in self._steps():
            try:
                self._last_batch = cursor.skip(min(cursor.size, count - cursor.count))
            except StopIteration:
                pass
            except ordinary_errors() as error:
                if cursor.errors > self._most_errors:
                    self._fail(f"raised {error!r} at item {cursor.count}", error)
            if cursor.ended and cursor.count < count:
                self._fail(f"ended after {cursor.count} items", None)
        self._followed = route

    def _steps(self) -> Iterator[None]:
        """Yields until the cursor is at the mark, and shows the progress of a long replay."""
        cursor, count = self._cursor, self._mark.count
        quiet_until = time.monotonic() + _QUIET_SECONDS
        while cursor.count < count and self._failure is None and time.monotonic() < quiet_until:
            yield
        if cursor.count < count and self._failure is None:
            from tqdm import tqdm  # It starts a thread and makes a lock, so only when needed.

            worker = get_worker_info()
            title = f"ringloader: replaying the {cursor.noun}"
            title += f" of worker {worker.id}" if worker else ""
            with tqdm(desc=title, initial=cursor.count, total=count, leave=False) as bar:
                while cursor.count < count and self._failure is None:
                    yield
                    bar.update(cursor.count - bar.n)

    def _has_same_draws(self) -> bool:
        cursor = self._cursor
        return cursor.digest_of_draws(cursor.generators.capture()) == self._mark.draws

    def _reseed(self) -> None:
        self._cursor.drawn.update(GLOBALS)
        seed_batch(random.getrandbits(64) ^ self._mark.draws)

    def _fail(self, what: str, cause: Exception | None) -> None:
        self._failure = RuntimeError(
            f"cannot resume: the {self._cursor.noun} had given {self._mark.count} items when the "
            f"state was saved, but it {what} when it was read again"
        )
        self._failure.__cause__ = cause

    def _begin_generator(self) -> None:
        """A generator does nothing until it is asked, and may then draw its order. So it gives its
        first item with the generators of the pass's start, which it must not go on from."""
        cursor, mark = self._cursor, self._mark
        started_with = mark.at_first.keys() - self.loaded
        if started_with and mark.count and not mark.ended:
            cursor.peeked = [cursor.attempt()]
            cursor.generators.restore(only(self._saved.generators, started_with))

    def _restore_end(self) -> None:
        """Reads nothing again, but leaves the source and the generators as its end did."""
        cursor, mark, saved = self._cursor, self._mark, self._saved
        if saved.states is not None:
            self._restore(self._plain)
            cursor.may_be_stale = False
            if not isinstance(cursor.attempt()[1], StopIteration):  # It had turned to a new pass.
                source, iterator, *_ = unpickled(saved.states)
                is_own = cursor.iterator is cursor.source and source is None
                load_states([cursor.source], [iterator if is_own else source])
        cursor.count, cursor.errors, cursor.digest = mark.count, mark.errors, mark.digest or 0
        if mark.snapshots:
            cursor.generators.restore(saved.generators)
        elif cursor.in_worker and (mark.at_iter or mark.at_first):
            # The end is not on record, and a persistent worker must not draw this epoch again.
            cursor.generators.restore(mark.at_first | mark.at_iter)
            self._reseed()
