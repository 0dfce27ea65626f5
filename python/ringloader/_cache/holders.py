"""Notices what is stored in an object, by comparing identities. That is far quicker than a walk."""

import collections
import contextlib
import functools
import gc
import itertools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

from .._inspect import program
from .._inspect.objects import Kind, Part

MOST_ITEMS = 1024  # In a larger container, only the items at its end are compared.
ABSENT = object()

Items = dict[Any, Any]


@functools.lru_cache(256)
def _traits(kind: Any) -> frozenset[str]:
    bases = program.of_class(kind, "__mro__")
    members = (name for base in bases for name in program.of_class(base, "__dict__"))
    return frozenset({*map(program.class_name, bases), *members})


def has(value: Any, names: Iterable[str]) -> bool:
    """Whether its class has a member of one of these names, or a base of such a full name."""
    kind: Any = type(value)
    return not _traits(kind).isdisjoint(names)


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _variables(function: types.FunctionType) -> Items:
    names = program.read_code(function.__code__).names
    found = {name: function.__globals__.get(name) for name in names}
    for name, cell in _cells(function).items():
        with contextlib.suppress(ValueError):  # It has not been set.
            found[name] = cell.cell_contents
    return found


def _last_items(items: Any) -> Items:
    if isinstance(items, dict):
        return dict(itertools.islice(reversed(dict.items(items)), MOST_ITEMS))
    return dict(enumerate(itertools.islice(reversed(items), MOST_ITEMS)))


def _attributes(value: object) -> Items:
    found = program.attributes(value).copy()
    for base in type(value).__mro__ if has(value, ["__slots__"]) else ():
        for name, slot in vars(base).items() if vars(base).get("__slots__") else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # It has not been set.
                    found[name] = slot.__get__(value)
    return found


class Holder:
    """Something in which code can store an object, and a copy of what it held."""

    def __init__(self, value: Any, read: Callable[[Any], Items], is_own: bool) -> None:
        self.value = value
        self.is_own = is_own  # If so, its keys are the names of the program's variables.
        self.is_function = type(value) is types.FunctionType
        self.is_one_of_many = False  # Whether it lies in a large container.
        self.is_per_sample = False  # Whether only one sample's load has to do with it.
        self.read = functools.partial(read, value)
        self.held: Items = {}
        self.changes()

    @classmethod
    def of(cls, part: Part) -> "Holder | None":
        value, kind = part.value, type(part.value)
        if kind is types.FunctionType:
            is_own = program.is_own_namespace(value.__globals__)
            return cls(value, _variables, True) if is_own else None
        if issubclass(kind, type):
            is_own = program.is_own_class(value)
            return cls(value, lambda one: vars(one).copy(), True) if is_own else None
        if has(value, ["functools._lru_cache_wrapper"]):
            return cls(value, lambda one: _last_items(gc.get_referents(one)), False)
        if issubclass(kind, (dict, list, collections.deque)):
            return cls(value, _last_items, False)
        is_own = program.is_own_class(kind) or program.is_own_module(value)
        if is_own or (part.kind is Kind.DATA and program.attributes(value)):
            return cls(value, _attributes, is_own)
        return None

    @classmethod
    def of_dict(cls, value: Items) -> "Holder":
        return cls(value, _last_items, False)

    def get(self, name: str) -> Any:
        """What it holds now under that name, or ABSENT."""
        value = self.value
        if isinstance(value, dict):
            return dict.get(value, name, ABSENT)
        if not (self.is_function or issubclass(type(value), type)):
            found = program.attributes(value).get(name, ABSENT)
            if found is not ABSENT or name not in self.held:  # Otherwise it may be in a slot.
                return found
        return self.read().get(name, ABSENT)

    def changes(self) -> Items:
        """What has been stored since the last call."""
        self._earlier = old = self.held
        with contextlib.suppress(RuntimeError):  # Another thread is changing it.
            self.held = self.read()
        if len(old) == len(self.held) and all(map(operator.is_, old.values(), self.held.values())):
            return {}
        known = set(map(id, old.values()))
        return {key: value for key, value in self.held.items() if id(value) not in known}

    def undo(self) -> None:
        """Takes back the last changes."""
        for key, now in self.held.items():
            if (earlier := self._earlier.get(key, ABSENT)) is not now:
                self.put(key, earlier)

    def put(self, key: Any, item: Any) -> None:
        value, is_absent = self.value, item is ABSENT
        if self.is_function:
            if cell := _cells(value).get(key):
                cell.cell_contents = None if is_absent else item
            else:
                value.__globals__[key] = item
        elif isinstance(value, dict):
            value.pop(key, None) if is_absent else value.update({key: item})
        elif isinstance(key, str):
            delattr(value, key) if is_absent else setattr(value, key, item)
        elif has(value, ["cache_clear"]):
            value.cache_clear()
