"""Copies a sample's container, so that its items can be replaced."""

import contextlib
import copy
import types
from collections.abc import Iterator, MutableMapping, MutableSequence
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_LAYERS = 3  # A container may refer back to what holds it.


def _attribute_names(value: object) -> Iterator[str]:
    yield from [*getattr(value, "__dict__", ())]
    for base in type(value).__mro__:
        members = vars(base).items() if "__slots__" in vars(base) else ()
        yield from (name for name, one in members if type(one) is types.MemberDescriptorType)


def editable_copy(container: T, layers: int = _MOST_LAYERS) -> T:
    """`copy.copy` alone would share the dict or list in which a user's class keeps its items."""
    result = copy.copy(container)
    if isinstance(container, (dict, list)) or hasattr(type(container), "__copy__") or not layers:
        return result
    for name in _attribute_names(result):
        with contextlib.suppress(AttributeError):  # The slot has not been set.
            inner: Any = object.__getattribute__(result, name)
            if isinstance(inner, (MutableMapping, MutableSequence)):
                object.__setattr__(result, name, editable_copy(inner, layers - 1))
    return result
