"""Tells the program's edits from what loads keep, in a large table that both change.

The walk has one hash for all the plain rows of such a table. A load that keeps its result there
fills a gap, or puts something of another class in a cell. An edit gives a cell another value.
"""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from .._inspect.objects import Part, Snapshot

_LEAST_ROWS = 65  # The rows of a smaller table have hashes of their own.
_ROWS = (dict, list, tuple)


def _copy(table: Any) -> Any:
    def copy(row: Any) -> Any:
        return row.copy() if type(row) in (dict, list) else row

    return (
        dict(zip(table, map(copy, table.values()), strict=False))
        if type(table) is dict
        else [*map(copy, table)]
    )


def _edited_cells(old: Any, new: Any) -> Iterable[tuple[Any, Any, Any]]:
    """The key and both values of each cell that holds another object of the same class."""
    if type(old) is dict:
        cells = ((key, one, new.get(key, one)) for key, one in old.items())
    else:
        cells = zip(itertools.count(), old, new)  # type: ignore[assignment]
    return (cell for cell in cells if cell[1] is not cell[2] and type(cell[1]) is type(cell[2]))


def _differ(old: Any, new: Any) -> bool:
    return Snapshot(old).digest != Snapshot(new).digest


def _edited_columns(pattern: str, old: Any, new: Any) -> set[str]:
    edited = set()
    for _, was, row in _edited_cells(old, new):
        if type(row) in (int, float):  # Loads write such a table to count or to time themselves.
            continue
        if type(row) not in _ROWS:
            cells: Iterable[tuple[Any, Any, Any]] = [(None, was, row)]
        elif type(row) is dict and all(map(operator.is_, was.values(), row.values())):
            continue
        else:
            cells = _edited_cells(was, row)
        for key, before, now in cells:
            name = f"an item of {pattern}" if key is None else f"the column {key!r} of {pattern}"
            if name not in edited and _differ(before, now):
                edited.add(name)
    return edited


class Rows:
    """Copies of the rows of these parts."""

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self._tables = {
            part.pattern: _copy(part.value)
            for part in parts
            if type(part.value) in (list, dict) and len(part.value) >= _LEAST_ROWS
        }

    def __len__(self) -> int:
        return len(self._tables)

    def edited_since(self, earlier: "Rows") -> set[str]:
        edited: set[str] = set()
        for pattern in self._tables.keys() & earlier._tables.keys():
            old, new = earlier._tables[pattern], self._tables[pattern]
            edited |= _edited_columns(pattern, old, new) if type(old) is type(new) else set()
        return edited
