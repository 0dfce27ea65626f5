"""The routes that a replay tries besides the plain one, each for a kind of source that needs it.

A source's state is not taken on trust. The replay restores the state before the last batch, and
has to get that batch again. A state that is more than a count must also pass a trial. If either
fails, the state leaves something out, such as a shuffle buffer, and the replay reads from the start
of the pass.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from .._random import states
from .._signals import IgnoringErrors
from . import trial
from .after_break import AfterBreak
from .cursors import Cursor, StreamCursor
from .format1 import Format1Replay
from .generators import only
from .replay import Match, Replay, Route
from .source import forget_loaded_state, generators_in, has_unsaved_buffer, is_hugging_face_stream
from .state import Mark, RestorePoint


def replay_of(cursor: Cursor, mark: Mark, is_foreign: bool = False) -> Replay:
    """The checksum in a foreign mark is that of another rank's items."""
    return Format1Replay(cursor, mark) if mark.digest is None else Search(cursor, mark, is_foreign)


class Search(Replay):
    def __init__(self, cursor: Cursor, mark: Mark, is_foreign: bool) -> None:
        super().__init__(cursor, mark)
        self._is_foreign = is_foreign
        self._new = cursor.unbegun().restore_point  # The source's state before any route.
        # Nor may one route's draws from the source's private generators count in the next.
        has_routes = any(point.states for point in mark.snapshots)
        self._private = states.capture(generators_in(cursor.source) if has_routes else {})

    def run(self) -> Match:
        mark = self._mark
        route: Route | None = self._plain
        if mark.count == 0 and not mark.ended:
            start = AfterBreak(self._cursor, self._restore, self._plain)
            if len(mark.snapshots) > 1:
                route = start.by_first_item(mark.snapshots[1])
            elif self._saved.is_left_over:
                route = start.by_trial()
        self._plain = route or self._plain
        match = super().run()
        return match if route else Match.DIFFERENT

    def _find_mark(self) -> Match:
        mark = self._mark
        bases = [base for base in mark.snapshots or [self._saved] if base.count < mark.count]
        near, far = list(self._routes(bases[:1])), list(self._routes(bases[1:]))
        start = bases[-1] if bases and not bases[-1].count else None
        if start and self._is_lossy_at_once(start):
            return self._from_start(start)
        found, unedited = next(filter(self._tries, near), None), self._before_edit()
        if not (found or unedited):
            return self._after_other_items(near, far)
        is_edited = unedited or self._loop_has_edited_source()
        route = found if found and not is_edited else self._plain
        if start and not self._is_complete(start, unedited or route.base, bool(found)):
            return self._from_start(start)
        return self._settle_on(route)

    def _after_other_items(self, near: list[Route], far: list[Route]) -> Match:
        """No route from the nearest restore point has given the saved items. That is harmless if
        only their noise differs, and not if their position or their order does."""
        saved = self._saved
        # A state that moves, and has come to the saved one, is a true position.
        is_placed = bool(near) and self._stands_at_saved() and near[0].base.states != saved.states
        is_misplaced = not is_placed and saved.count == self._mark.count
        has_lost_order = False
        if near and (far or is_placed) and not (is_misplaced or (far and far[0].base.count)):
            is_repeatable = not self._is_foreign and self._is_repeatable(near[-1])
            has_lost_order = not (is_repeatable or self._is_foreign) and self._draws_order(near[-1])
            far = far if is_repeatable or has_lost_order else []  # Noise would differ there too.
        for route in far:
            if self._tries(route) or (is_misplaced and self._stands_at_saved()):
                return self._settle_on(route)
        if is_placed and saved.generators:
            match = self._for_source_that_draws_order_and_items(near[-1])
        elif self._for_wrapper_of_samplers():
            return Match.UNCHECKED
        else:
            match = self._settle_on(self._plain)
        # A misplaced sampler is no fault: the loop may have steered it, which no replay repeats.
        is_doubtful = is_misplaced and far and isinstance(self._cursor, StreamCursor)
        return Match.DIFFERENT if is_doubtful or has_lost_order else match

    def _is_lossy_at_once(self, start: RestorePoint) -> bool:
        """No batch could tell for another rank's stream, whose samples always differ."""
        is_foreign_stream = self._is_foreign and isinstance(self._cursor, StreamCursor)
        if has_unsaved_buffer(self._cursor.source):
            return True
        return is_foreign_stream and not self._is_complete(start, self._saved, True)

    def _from_start(self, start: RestorePoint) -> Match:
        """For a state that leaves something out. What the loop has set in the source is lost."""
        for route in self._routes([start]):
            has_repeated = self._tries(route) or self._stands_at_saved()
            if has_repeated or (self._is_foreign and self._followed and not self._failure):
                break
        match, cursor = self._settle_on(route), self._cursor
        if self._before_edit() and not self._stands_at_saved():
            # Some states change whenever they are taken, as with the time in them.
            once, twice = (cursor.digest_of_states() for _ in range(2))
            return Match.DIFFERENT if once == twice else match
        return match

    def _is_complete(self, start: RestorePoint, base: RestorePoint, items_repeat: bool) -> bool:
        """Early in the pass, the source has to go on from its state as it does if left alone."""
        cursor, count = self._cursor, min(base.count, trial.ITEMS)
        if not count or is_hugging_face_stream(cursor.source) or trial.only_counts(start, base):
            return True
        with IgnoringErrors():
            self._restore(Route(start, self._mark.at_first))
            lead = trial.read(cursor, count)
            point = cursor.restore_point(only(cursor.generators.capture(), cursor.drawn))
            due = trial.read(cursor, trial.ITEMS)
            points = [point._replace(count=count)] if lead.length == count else []
            for route in self._routes(points):
                self._restore(route)
                self._go_on_with_later(route)
                got = trial.read(cursor, trial.ITEMS)
                is_placed = got.length == due.length and got.states == due.states != lead.states
                if got.items == due.items or (is_placed and not items_repeat):
                    return True
        return False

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
        states.restore(self._private)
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
        """Whether the route, which has just been followed, gives the same items once more."""
        first, self._followed = self._cursor.digest, None
        private, self._private = self._private, {}
        self._tries(route)
        self._private = private
        return self._cursor.digest == first

    def _draws_order(self, route: Route) -> bool:
        """Whether a source whose items vary takes their order from a private generator. Keys have
        no noise. A stream that draws only noise draws the same for an item, whether it has just
        begun or not."""
        cursor = self._cursor
        if not isinstance(cursor, StreamCursor):
            return True
        if not generators_in(cursor.source, cursor.iterator):
            return False

        def generators_after_item() -> list[bytes]:
            states.restore(self._private)
            cursor.attempt()
            found = generators_in(cursor.source, cursor.iterator)
            return sorted(map(states.state_of, found.values()))

        self._restore(route)
        cursor.attempt()
        point = cursor.restore_point()._replace(count=route.base.count + 1)
        in_mid_pass = generators_after_item()
        self._restore(Route(point, route.first))
        return generators_after_item() != in_mid_pass

    def _before_edit(self) -> RestorePoint | None:
        """The state as of the last step, if the source had another by `state_dict()`."""
        saved, later = self._saved, self._mark.snapshots[1:]
        points = [one for one in later if one.count == saved.count == self._mark.count]
        is_edited = points and points[-1].digest_of_states() != saved.digest_of_states()
        return points[-1] if is_edited and saved.count else None

    def _stands_at_saved(self) -> bool:
        cursor, saved = self._cursor, self._saved
        if self._followed is None or self._failure is not None or saved.count != cursor.count:
            return False
        return cursor.digest_of_states() == saved.digest_of_states()

    def _loop_has_edited_source(self) -> bool:
        """Then only the latest state has the edit."""
        mark = self._mark
        may_have = self._saved.count == mark.count and not (self._cursor.in_worker or mark.at_first)
        return may_have and not self._stands_at_saved()

    def _for_source_that_draws_order_and_items(self, route: Route) -> Match:
        """It gives other items on every route. This one brings it to its saved state, so only the
        generators are left to set."""
        self._repeats(route)
        self._cursor.digest = self._saved.digest
        self._cursor.generators.restore(self._saved.generators)
        return Match.UNCHECKED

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
