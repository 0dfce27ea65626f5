"""Tells whether a kept worker, having dropped a job, is as good as a new one."""

import contextlib
import gc
import sys
import threading
import time
import types
import weakref
from collections.abc import Iterable

from .. import _core
from .._inspect.program import attributes, class_name, is_own_class, is_own_namespace, of_class

# A pool's threads end by themselves, soon after the pool has been dropped.
_THREAD_SECONDS = 0.2


def _own_survivor() -> str | None:
    """One of the program's functions or objects that has outlived the job, as where
    `worker_init_fn` has wrapped a library's function. What is older than the job is frozen."""
    survivors = gc.get_objects()
    for one in survivors:
        if type(one) is types.FunctionType and _has_own_code(one):
            return one.__code__.co_name
    kinds = {id(type(one)): type(one) for one in survivors}.values()
    own = (kind for kind in kinds if is_own_class(kind) and _has_source(kind))
    return next(map(class_name, own), None)


def _has_own_code(function: types.FunctionType) -> bool:
    """Libraries generate functions and classes that belong to no module."""
    return "__spec__" in function.__globals__ and is_own_namespace(function.__globals__)


def _has_source(kind: type) -> bool:
    return "__file__" in attributes(sys.modules.get(of_class(kind, "__module__")))


class Leftovers:
    """Make this once the first job's modules have been imported: what they hold open stays."""

    def __init__(self) -> None:
        self._files = _core.open_files()
        self._threads = set(threading.enumerate())
        self._thread_count: int | None = None
        self._objects: list[weakref.ref[object]] = []

    def watch(self, objects: Iterable[object]) -> None:
        """These have to die with their job. An `lru_cache` on a method keeps its object alive."""
        self._objects = []
        for item in objects:
            with contextlib.suppress(TypeError):
                self._objects.append(weakref.ref(item))

    def find(self) -> str | None:
        """Says what is left, once garbage has been collected."""
        for item in (one() for one in self._objects):
            if item is not None:
                return f"something still holds the last epoch's {type(item).__name__}"
        if name := _own_survivor():
            return f"a library still holds a {name} that the epoch made"
        if self._has_new_threads():
            return "a thread that the epoch started is still running"
        if not _core.open_files() <= self._files:
            return "a file that the epoch opened is still open"
        return None

    def _has_new_threads(self) -> bool:
        """A library may start a daemon thread once, but not one for each job."""
        deadline = time.monotonic() + _THREAD_SECONDS
        for thread in set(threading.enumerate()) - self._threads:
            if not thread.daemon:
                thread.join(max(0, deadline - time.monotonic()))
                if thread.is_alive():
                    return True
        before, self._thread_count = self._thread_count, threading.active_count()
        return before is not None and self._thread_count > before
