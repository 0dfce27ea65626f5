"""A cheap summary of a dataset's attributes, by which a change to them is noticed.

It may miss a change, but it reports none for an equal value. It runs none of the user's code:
objects are known by their exact types, and read through their `__dict__`.
"""

import enum
import itertools
import pathlib
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from .. import _torch
from .._signals import IgnoringErrors

Fingerprint = dict[str, object]

_MOST_ATTRIBUTES = 256
_MOST_ITEMS = 16
_SCALARS = (bool, int, str, bytes, type(None))
_VALUES = (float, complex, range, pathlib.PurePath, np.number, np.bool_, torch.dtype, torch.device)
_CONTAINERS = (list, tuple, dict, set, frozenset)
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor, enum.Enum, *_VALUES)
# What changes inside these is either shared with the workers, or none of the dataset's business.
_OPAQUE_PACKAGES = {"multiprocessing", "threading", "logging", "queue", "concurrent", "ringloader"}
_OPAQUE_PACKAGES |= {"random", "_io", "functools", "weakref"}


def _is_exactly(kind: type, kinds: tuple[type, ...]) -> bool:
    return type(kind) is type and kind in kinds  # A metaclass may define `==`.


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _attributes(value: object) -> dict[str, Any]:
    kind = type(value)
    is_opaque = _package_of(kind) in _OPAQUE_PACKAGES and not issubclass(kind, Dataset)
    if is_opaque or issubclass(kind, _OPAQUE):
        return {}
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if type(found) is dict else {}


def _is_private_tensor(value: Any) -> bool:
    """Memory that torch did not allocate may be shared, and then the workers see the edits."""
    return (
        (type(value) is torch.Tensor or type(value) is torch.nn.Parameter)
        and value.layout is torch.strided
        and value.untyped_storage().resizable()
        and not value.is_shared()
    )


def _mark(value: Any, edits_count: bool, most_items: int = _MOST_ITEMS) -> object:
    """A container's mark holds those of a sample of its items."""
    kind = type(value)
    if _is_exactly(kind, _SCALARS):
        return value
    if issubclass(kind, _VALUES) and _package_of(kind) in ("builtins", "pathlib", "numpy", "torch"):
        return (str(value),)
    if _is_exactly(kind, _CONTAINERS):
        if most_items == 0 or kind in (set, frozenset):
            return kind.__name__, len(value)
        if kind is dict:
            items = [
                *itertools.islice(value, most_items),
                *itertools.islice(value.values(), most_items),
            ]
        else:
            items = value[:: len(value) // (most_items + 1) + 1]
        return (
            kind.__name__,
            len(value),
            [_mark(item, edits_count, most_items // 5) for item in items],
        )
    if edits_count and _is_private_tensor(value):
        return id(value), _torch.edit_count(value)
    return (kind.__qualname__, "object") if _attributes(value) else ("id", id(value))


def _parts(path: str, value: Any) -> list[tuple[str, object]]:
    kind = type(value)
    if _is_exactly(kind, _SCALARS):
        return []
    if _is_exactly(kind, (list, tuple, dict)):
        items = (
            list(value.items() if kind is dict else enumerate(value))
            if len(value) <= _MOST_ITEMS
            else []
        )
        return [
            (f"{path}[{key!r}]", item) for key, item in items if _is_exactly(type(key), _SCALARS)
        ]
    attributes = list(itertools.islice(_attributes(value).items(), _MOST_ATTRIBUTES))
    # A transform's private flag is its last draw, which a worker's copy may keep by chance.
    return [
        (f"{path}.{name}", item)
        for name, item in attributes
        if not (type(item) is bool and callable(value) and str(name).startswith("_"))
    ]


def nearest_attributes(dataset: object) -> list[tuple[str, object]]:
    found: list[tuple[str, object]] = [("dataset", dataset)]
    for path, value in found:  # It grows on the way, breadth first.
        if len(found) >= _MOST_ATTRIBUTES:
            break
        with IgnoringErrors():  # Another thread may be changing it.
            found += _parts(path, value)
    return found[1:]


def _marks(values: Iterable[tuple[str, object]], edits_count: bool) -> Fingerprint:
    marks = {}
    for path, value in values:
        with IgnoringErrors():
            marks[path] = _mark(value, edits_count)
    return marks


def fingerprint(dataset: object, edits_count: bool) -> Fingerprint:
    """Marks of the dataset's nearest attributes, by path. With `edits_count`, an in-place edit of a
    tensor changes its mark."""
    return _marks(nearest_attributes(dataset), edits_count)


class Watcher:
    """Notes which attributes a worker's copy of the dataset changes by itself."""

    def begin(self, dataset: object) -> None:
        self._dataset = dataset
        self._unchanged = fingerprint(dataset, edits_count=True)
        # One that is replaced for each sample may be empty again whenever it is looked at.
        self._empty = {
            path: value
            for path, value in nearest_attributes(dataset)
            if _is_exactly(type(value), (list, dict)) and not value
        }
        self._batches = 0

    def count_batch(self) -> None:
        """An attribute may come back to its first value, so this looks often at first."""
        self._batches += 1
        if self._batches > 1 and self._batches.bit_count() == 1:
            self._look()

    def _look(self) -> None:
        values = dict(nearest_attributes(self._dataset))
        now = _marks(values.items(), edits_count=True)
        for path, mark in list(self._unchanged.items()):
            replaced = path in self._empty and self._empty[path] is not values.get(path)
            if replaced or path not in now or now[path] != mark:
                del self._unchanged[path]
                self._empty.pop(path, None)

    def compare(self, marks: Fingerprint) -> dict[str, bool]:
        """For each of those attributes that this copy has left alone, whether its mark differs."""
        self._look()
        return {
            path: self._unchanged[path] != marks[path] for path in marks if path in self._unchanged
        }
