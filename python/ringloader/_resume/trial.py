"""Tries out whether a source's state leaves something out, which one batch need not show."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .checksum import digest
from .cursors import Cursor
from .state import RestorePoint, unpickled

ITEMS = 61  # It is a prime, so that a trial seldom stops at the end of a source's own block.


class Reading(NamedTuple):
    """The number of some items, and checksums of them and of the source's state after them."""

    length: int
    items: int
    states: int


def read(cursor: Cursor, most: int) -> Reading:
    length = items = 0
    while length < most:
        item, error = cursor.attempt()
        if isinstance(error, StopIteration):
            break
        length, items = length + 1, digest((item, type(error)), items)
    return Reading(length, items, cursor.digest_of_states())


def _changes(old: Any, new: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old:
            yield from _changes(old[key], new[key])
    elif type(old) is type(new) and type(old) in (list, tuple) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _changes(*pair)
    elif digest(old) != digest(new):
        yield old, new


def only_counts(start: RestorePoint, point: RestorePoint) -> bool:
    """Whether the state has done nothing but count the items given. Then none are held back."""
    changes = list(_changes(unpickled(start.states), unpickled(point.states)))
    return bool(changes) and all(
        type(old) is type(new) is int and point.count in (new, new - old) for old, new in changes
    )
