"""Says where a value on the interpreter's stack has come from.

A variable is known by its name alone, be it an attribute, a global or a constant key. A read of a
container's contents is its name with a suffix: ALL for the whole, ITEM for any one item, and KEY
for an item under a constant key.
"""

import enum
from typing import Any, NamedTuple

ALL, ITEM, KEY = "[:]", "[i]", "[k]"


class Key(enum.Enum):
    INDEX = enum.auto()  # The argument of `__getitem__`.
    SLICE = enum.auto()
    OTHER = enum.auto()
    COPY = enum.auto()  # A shallow one, whose items are the original's.


class Value(NamedTuple):
    reads: frozenset[str] = frozenset()
    path: tuple[str, ...] = ()
    is_shared: bool = False  # Whether the path starts at `self`, a global or a closure.
    is_item: bool = False
    is_index: bool = False  # Whether it is the argument of `__getitem__`.
    is_manager: bool = False  # Whether it is a method that `with` calls.
    constant: Any = ...
    objects: frozenset[int] = frozenset()  # Offsets that name what it is, or is a part of.
    holds: frozenset[int] = frozenset()  # So for its items, if the code has built it.
    is_empty: bool = False  # Whether the code has built it with no items.
    route: tuple[Any, ...] = ()  # The name of a shared container, and the way from there to it.
    owner: "Value | None" = None  # If it is an attribute.
    callee: "Value | None" = None  # If it is the result of a call.
    arguments: "tuple[Value, ...]" = ()

    @property
    def is_shared_container(self) -> bool:
        return self.is_shared and bool(self.path) and not self.route

    def used(self, suffix: str = ALL) -> frozenset[str]:
        is_variable = self.path and not self.is_item
        return self.reads | {self.path[-1] + suffix} if is_variable else self.reads

    def member(self, name: str) -> "Value":
        value = Value(self.reads | {name}, (*self.path, name), self.is_shared, owner=self)
        return self.part(name, value)

    def part(self, key: Any, value: "Value") -> "Value":
        return value._replace(objects=self.objects, route=self.route and (*self.route, key))


def joined(values: list[Value]) -> Value:
    return Value(frozenset().union(*(value.used() for value in values)))
