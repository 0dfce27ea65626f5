"""The routes that a replay tries besides the plain one, each for a kind of source that needs it."""

from collections.abc import Iterator

from .checksum import digest
from .cursors import Cursor, StreamCursor
from .format1 import Format1Replay
from .replay import Replay, Route, Verdict
from .source import unpickled
from .state import Mark, RestorePoint


def replay_of(cursor: Cursor, mark: Mark) -> Replay:
    return Format1Replay(cursor, mark) if mark.digest is None else Search(cursor, mark)


def _digest_of_states(point: RestorePoint) -> int:
    return digest(unpickled(point.states))


class Search(Replay):
    def _find_mark(self) -> Verdict:
        if self._mark.snapshots and self._mark.snapshots[-1].count > self._mark.count:
            return self._for_stream_after_break()
        for route in self._routes():
            if self._repeats(route):
                return self._settle_on(route)
        if self._for_source_that_draws_order_and_items() or self._for_wrapper_of_samplers():
            return Verdict.UNCHECKED
        return self._settle_on(self._plain)

    def _routes(self) -> Iterator[Route]:
        mark = self._mark
        for base in mark.snapshots or [self._saved]:
            if base.count >= mark.count:
                continue
            if base.generators and base.count:
                yield Route(base, base.generators, base.generators)  # It draws as it goes.
                yield Route(base, mark.at_first, base.generators)  # It first draws its order.
            yield self._plain if base is self._saved else Route(base, mark.at_first)
            if base.count == 0 and base.states:  # It resets its state only with its first item.
                yield Route(base, mark.at_first, loads=False)

    def _for_stream_after_break(self) -> Verdict:
        """The saved state is either where the pass began, or what the pass before it left."""
        cursor, wanted = self._cursor, _digest_of_states(self._mark.snapshots[-1])
        assert isinstance(cursor, StreamCursor)
        for loads in (False, True):
            self._restore(self._plain._replace(loads=loads))
            if _digest_of_states(cursor.state_after_first_item()) == wanted:
                return Verdict.SAME
        return Verdict.DIFFERENT

    def _for_source_that_draws_order_and_items(self) -> bool:
        """It gives other items on every route. If the last has brought it to its saved state, only
        the generators are left to set."""
        cursor, saved = self._cursor, self._saved
        if self._failure is not None or saved.count != cursor.count or not saved.generators:
            return False
        if _digest_of_states(cursor.restore_point({})) != _digest_of_states(saved):
            return False
        cursor.digest = saved.digest
        cursor.generators.restore(saved.generators)
        return True

    def _for_wrapper_of_samplers(self) -> bool:
        """Goes on from the latest state of a wrapped sampler, if that leaves all the batches."""
        cursor, mark = self._cursor, self._mark
        if not (cursor.is_wrapper and mark.snapshots and mark.snapshots[-1].count == mark.count):
            return False
        route = Route(mark.snapshots[-1], mark.at_first)
        try:
            left = len(cursor.source) - mark.count
        except TypeError:
            return False
        self._restore(route)
        if len(cursor.skip(left + 1)) != left:
            return False
        self._restore(route)
        return True
