"""Finds where a pass begins, from the state that a `break` has left in its source.

Some sources go on from there, and others begin again, but only as they give their first item. So
the state just after `iter()` is the same for both kinds.
"""

from collections.abc import Callable
from typing import NamedTuple

from .checksum import digest
from .cursors import Cursor
from .replay import Route
from .source import forget_loaded_state
from .state import RestorePoint

_ITEMS = 16  # How many of a pass are compared.


class _Seen(NamedTuple):
    """Checksums of some items, and of the source's state after each."""

    items: list[int]
    states: list[int]


class AfterBreak:
    """`restore` brings the cursor to the start of a route, and `plain` loads the saved state."""

    def __init__(self, cursor: Cursor, restore: Callable[[Route], None], plain: Route) -> None:
        self._cursor, self._restore, self._plain = cursor, restore, plain
        self._fresh = plain._replace(loads=False)  # For a source that keeps a loaded state.
        self._again = plain._replace(loads=False, breaks=True)

    def _read(self, count: int) -> _Seen:
        seen, error = _Seen([], []), None
        while len(seen.items) < count and error is None:
            item, error = self._cursor.attempt()
            seen.items.append(digest((item, type(error))))
            seen.states.append(self._cursor.digest_of_states())
        return seen

    def _last_of_passes(self, *counts: int) -> _Seen:
        """From the saved state, reads so many items in one pass after another."""
        cursor = self._cursor
        self._restore(self._plain)
        for count in counts[:-1]:
            self._read(count)
            cursor.iterator = None
            forget_loaded_state(cursor.source)
            cursor.iterator = iter(cursor.source)
        return self._read(counts[-1])

    def by_first_item(self, after_it: RestorePoint) -> Route | None:
        """A worker notes the state after its first item, which settles it."""
        base = self._plain.base._replace(is_left_over=True)
        for route in (self._fresh, self._plain, self._again):
            self._restore(route := route._replace(base=base))
            if self._read(1).states == [after_it.digest_of_states()]:
                return route
        return None

    def by_trial(self) -> Route | None:
        """A source begins again if it makes no difference where its last pass was left. None if
        there is no telling, because its state stands still from one item to the next."""
        loaded = self._last_of_passes(_ITEMS)
        rest = (_ITEMS,) if len(loaded.items) < _ITEMS else ()  # Too short for the trial.
        trial = self._last_of_passes(*rest, _ITEMS) if rest else loaded
        early = self._last_of_passes(*rest, 1, _ITEMS)
        if len(set(trial.states[:-1])) < 2 and not (rest and trial == loaded):
            # A wrapper has then taken all of its sampler's keys, and so ended that one's pass.
            is_whole = self._cursor.is_wrapper or early == trial
            base = self._plain.base._replace(is_left_over=False)
            return self._plain._replace(base=base) if is_whole else None
        late = self._last_of_passes(*rest, max(len(trial.items) - 1, 1), _ITEMS)
        if early.items != late.items and early.states != late.states:
            return self._plain
        return self._fresh if early == loaded else self._again
