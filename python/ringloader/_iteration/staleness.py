"""A cheap check for changes to a dataset that persistent workers have not seen."""

import itertools
import types
from typing import Any

import torch

from .. import _torch

_MOST_ATTRIBUTES = 256
_MOST_ITEMS = 16
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor)
# What changes inside these is either shared with the workers, or none of the dataset's business.
_OPAQUE_PACKAGES = ("multiprocessing", "threading", "logging", "queue", "concurrent", "ringloader")


def _mark(value: object, forked: bool) -> object:
    if isinstance(value, _PLAIN):
        return value if value == value else "nan"
    if type(value) in (list, tuple, dict, set):
        return id(value), len(value)  # type: ignore[arg-type]
    if forked and isinstance(value, torch.Tensor) and not value.is_inference():
        is_private = value.layout is torch.strided and not value.is_shared()
        return id(value), _torch.edit_count(value) if is_private else 0
    return id(value)


def _parts(path: str, value: Any) -> list[tuple[str, object]]:
    if type(value) in (list, tuple, dict):
        if len(value) > _MOST_ITEMS:
            return []
        items = value.items() if type(value) is dict else enumerate(value)
        return [(f"{path}[{key!r}]", item) for key, item in items]
    package = str(type(value).__module__).partition(".")[0]
    if isinstance(value, _PLAIN + _OPAQUE) or package in _OPAQUE_PACKAGES:
        return []
    attributes = itertools.islice(getattr(value, "__dict__", {}).items(), _MOST_ATTRIBUTES)
    return [(f"{path}.{name}", item) for name, item in attributes]


def fingerprint(dataset: object, forked: bool) -> dict[str, object]:
    """Marks of the dataset's nearest attributes, by path: values of scalars, and else identities.
    Forked workers do not see tensors' in-place edits either."""
    found: list[tuple[str, object]] = [("dataset", dataset)]
    for path, value in found:  # It grows on the way, breadth first.
        if len(found) >= _MOST_ATTRIBUTES:
            break
        found += _parts(path, value)
    return {path: _mark(value, forked) for path, value in found}


def first_change(before: dict[str, object], now: dict[str, object]) -> str | None:
    return next((path for path in before if path in now and before[path] != now[path]), None)
