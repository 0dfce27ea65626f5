"""Notes what one function does with the items of containers that all loads share."""

import dis
import types
from typing import Any, NamedTuple

from .values import Value

_CATCH_MISSES = {"KeyError", "LookupError", "Exception", "BaseException"}
_BARE_EXCEPTS = ("PUSH_EXC_INFO POP_TOP", "POP_TOP POP_TOP POP_TOP")  # The second is Python 3.10's.


class Rewrite(NamedTuple):
    """An operator such as `*=` is applied to a part of a container's item."""

    container: str
    route: tuple[Any, ...]  # The attributes, constant keys and `Key`s that lead there.
    is_stored: bool  # Whether the result is put in that place, and not in a local variable.


class ItemRead(NamedTuple):
    """An item is read from a container."""

    container: str
    after: frozenset[str]  # The functions that have run before, with no lock held since.
    hides_miss: bool


def _lock(stack: list[Value]) -> frozenset[int]:
    held = (one for one in stack if one.is_manager and "lock" in str(one.reads).lower())
    return next((one.objects for one in held), frozenset())


class ItemUses:
    def __init__(self, code: types.CodeType, steps: list[dis.Instruction]) -> None:
        self.function = code.co_name
        text = " ".join(step.opname for step in steps)
        self.catches_misses = any(one in text for one in _BARE_EXCEPTS)
        self.catches_misses |= not _CATCH_MISSES.isdisjoint(code.co_names)
        self.filled: dict[str, int] = {}  # With the end of the block that has stored an item.
        self.refined: set[str] = set()  # Those whose items may be changed after they are stored.
        self.reads: list[ItemRead] = []
        self.rewrites: set[Rewrite] = set()
        self.called: dict[str, frozenset[int]] = {}  # With the lock that was held.
        self._containers: dict[int, str] = {}  # The one that holds each object.

    def open(self, container: Value, offset: int) -> Value:
        """From then on, the container's parts say where they belong."""
        if not container.is_shared_container:
            return container
        self._containers[offset] = name = container.path[-1]
        return container._replace(objects=frozenset([offset]), route=(name,))

    def store(self, container: Value, item: Value, block_end: int, stack: list[Value]) -> None:
        if container.is_shared_container:
            name = container.path[-1]
            self.filled[name] = block_end
            self._containers |= dict.fromkeys(item.objects | item.holds, name)
            self.call(self.function, stack)  # To what follows, it is as if a helper had stored.
            if item.is_empty:
                self.refined.add(name)

    def call(self, function: str, stack: list[Value]) -> None:
        self.called[function] = _lock(stack)

    def read(self, item: Value, stack: list[Value], hides_miss: bool) -> None:
        lock = _lock(stack)
        after = frozenset(name for name, held in self.called.items() if not held & lock)
        self.reads += [ItemRead(name, after, hides_miss) for name in item.path[-1:]]

    def change(self, value: Value, offset: int) -> None:
        names = (self._containers[one] for one in value.objects & self._containers.keys())
        self.refined.update(name for name in names if offset <= self.filled.get(name, 0))

    def rewrite(self, value: Value, offset: int, is_stored: bool = False) -> None:
        self.change(value, offset)
        if value.route:
            self.rewrites.add(Rewrite(value.route[0], value.route[1:], is_stored))
