"""Hands a descriptor or Windows handle to a process that multiprocessing is starting."""

import sys
from typing import Any

if sys.platform == "win32":
    from multiprocessing.context import get_spawning_popen
    from multiprocessing.reduction import duplicate

    def _reduce(native: int) -> tuple[Any, ...]:
        child: Any = get_spawning_popen()
        return InheritedHandle, (duplicate(native, child.sentinel),)

else:
    from multiprocessing.reduction import DupFd

    def _detach(duplicate: Any) -> "InheritedHandle":
        return InheritedHandle(duplicate.detach())

    def _reduce(native: int) -> tuple[Any, ...]:
        return _detach, (DupFd(native),)


class InheritedHandle:
    """Among a process's arguments, this arrives holding the child's own copy of the handle."""

    def __init__(self, native: int) -> None:
        self.native = native

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce(self.native)


class SharedAtStart:
    """The base of objects that pickle as their handles while a process starts, and by value at any
    other time. A spawned worker has to get them among its arguments."""
