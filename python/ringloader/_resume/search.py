"""The routes that a replay tries besides the plain one, each for a kind of source that needs it.

A source's state is not taken on trust. The replay restores the state before the last batch, and
has to get that batch again. If it does not, the state leaves something out, such as a shuffle
buffer, and the replay reads from the start of the pass.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from .._signals import IgnoringErrors
from .after_break import AfterBreak
from .cursors import Cursor, StreamCursor
from .format1 import Format1Replay
from .replay import Replay, Route, Verdict
from .source import forget_loaded_state, has_unsaved_buffer
from .state import Mark, RestorePoint


def replay_of(cursor: Cursor, mark: Mark, is_foreign: bool = False) -> Replay:
    """The checksum in a foreign mark is that of another rank's items."""
    return Format1Replay(cursor, mark) if mark.digest is None else Search(cursor, mark, is_foreign)


class Search(Replay):
    def __init__(self, cursor: Cursor, mark: Mark, is_foreign: bool) -> None:
        super().__init__(cursor, mark)
        self._is_foreign = is_foreign
        self._new = cursor.unbegun().restore_point  # The source's state before any route.

    def run(self) -> Verdict:
        mark = self._mark
        route: Route | None = self._plain
        if mark.count == 0 and not mark.ended:
            start = AfterBreak(self._cursor, self._restore, self._plain)
            if len(mark.snapshots) > 1:
                route = start.by_first_item(mark.snapshots[1])
            elif self._saved.is_left_over:
                route = start.by_trial()
        self._plain = route or self._plain
        verdict = super().run()
        return verdict if route else Verdict.DIFFERENT

    def _find_mark(self) -> Verdict:
        cursor, mark = self._cursor, self._mark
        bases = [base for base in mark.snapshots or [self._saved] if base.count < mark.count]
        near, far = list(self._routes(bases[:1])), list(self._routes(bases[1:]))
        is_lossy = bool(bases and not bases[-1].count) and has_unsaved_buffer(cursor.source)
        if is_lossy:
            near, far = [], list(self._routes(bases[-1:]))
        for route in near:
            if self._tries(route):
                return self._settle_on(self._plain if self._loop_has_edited_source() else route)
        # A state that moves, and has come to the saved one, is a true position.
        is_placed = bool(near) and self._stands_at_saved() and bases[0].states != self._saved.states
        has_gone_astray = not is_placed and self._saved.count == mark.count
        if near and far and not (far[0].base.count or has_gone_astray):
            far = far if self._is_repeatable(near[-1]) else []
        for route in far:
            if self._tries(route) or (has_gone_astray and self._stands_at_saved()):
                return self._settle_on(route)
            if is_lossy and self._followed and not self._failure:
                return self._settle_on(route)
        if is_placed and self._saved.generators:
            return self._for_source_that_draws_order_and_items(near[-1])
        if self._for_wrapper_of_samplers():
            return Verdict.UNCHECKED
        verdict = self._settle_on(self._plain)
        # The loop may have steered a sampler, which no replay repeats.
        is_doubtful = has_gone_astray and far and isinstance(cursor, StreamCursor)
        return Verdict.DIFFERENT if is_doubtful else verdict

    def _routes(self, bases: Sequence[RestorePoint]) -> Iterator[Route]:
        at_first = self._mark.at_first
        for base in bases:
            if base.generators and base.count:
                yield Route(base, base.generators, base.generators)  # It draws as it goes.
                yield Route(base, at_first, base.generators)  # It first draws its order.
            if base.is_left_over:  # It begins again after a `break`.
                yield Route(base, at_first, loads=False, breaks=True)
            yield self._plain if base is self._saved else Route(base, at_first)
            if base.count == 0 and base.states:  # It would start each pass from a loaded state.
                yield Route(base, at_first, loads=False)

    def _load(self, route: Route) -> list[Any]:
        cursor = self._cursor
        if route.breaks:
            self._restore(Route(route.base, route.first))
            cursor.attempt()
        elif not (route.loads and route.base.states) and cursor.iterator is not None:
            super()._load(Route(self._new, route.first))
        if cursor.iterator is not None:
            cursor.iterator = None
            forget_loaded_state(cursor.source)
        return super()._load(route)

    def _tries(self, route: Route) -> bool:
        with IgnoringErrors():  # The plain route raises what matters.
            return self._repeats(route)
        return False

    def _is_repeatable(self, route: Route) -> bool:
        """Items that vary by themselves would differ from the start of the pass too."""
        if self._is_foreign:
            return False
        first, self._followed = self._cursor.digest, None
        self._tries(route)
        return self._cursor.digest == first

    def _stands_at_saved(self) -> bool:
        cursor, saved = self._cursor, self._saved
        if self._followed is None or self._failure is not None or saved.count != cursor.count:
            return False
        return cursor.restore_point({}).digest_of_states() == saved.digest_of_states()

    def _loop_has_edited_source(self) -> bool:
        """Then only the latest state has the edit."""
        mark = self._mark
        may_have = self._saved.count == mark.count and not (self._cursor.in_worker or mark.at_first)
        return may_have and not self._stands_at_saved()

    def _for_source_that_draws_order_and_items(self, route: Route) -> Verdict:
        """It gives other items on every route. This one brings it to its saved state, so only the
        generators are left to set."""
        self._repeats(route)
        self._cursor.digest = self._saved.digest
        self._cursor.generators.restore(self._saved.generators)
        return Verdict.UNCHECKED

    def _for_wrapper_of_samplers(self) -> bool:
        """Goes on from the latest state of a wrapped sampler, if that leaves all the batches."""
        cursor, mark = self._cursor, self._mark
        latest = mark.snapshots[-1] if mark.snapshots else self._saved
        if not (cursor.is_wrapper and latest.count == mark.count > 0):
            return False
        try:
            left = len(cursor.source) - mark.count
        except TypeError:
            return False
        self._restore(route := Route(latest, mark.at_first))
        if len(cursor.skip(left + 1)) != left:
            return False
        self._restore(route)
        return True
