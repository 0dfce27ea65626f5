"""Threads that load samples. Those of concurrent.futures would delay an exit, and are lost in a
fork."""

import contextvars
import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from .._random.draws import LOADING_THREAD

_Task = tuple[Future[Any], contextvars.Context, Callable[[Any], Any], Any]


def _run(task: _Task) -> None:
    future, context, load, key = task
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(context.run(load, key))
        except BaseException as error:
            future.set_exception(error)


def _serve(tasks: "queue.SimpleQueue[_Task | None]") -> None:
    while (task := tasks.get()) is not None:
        _run(task)
        del task  # An idle thread must keep neither the dataset nor a sample alive.
    tasks.put(None)  # For the next thread.


class ThreadPool:
    """Its threads start as they are needed, and end when it is dropped. A copy has none yet."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._started = 0
        self._starting = threading.Lock()
        weakref.finalize(self, self._tasks.put, None).atexit = False  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadPool, ()

    def map(
        self, load: Callable[[Any], Any], keys: Sequence[Any], threads: int
    ) -> list[Future[Any]]:
        """Waits for the results up to the first error, and leaves out those after it."""
        futures: list[Future[Any]] = [Future() for _ in keys]
        try:
            for future, key in zip(futures, keys, strict=True):
                self._tasks.put((future, contextvars.copy_context(), load, key))
            self._start(min(threads, len(keys)))
            for count, future in enumerate(futures, 1):
                if future.exception() is not None:
                    return futures[:count]
            return futures
        finally:
            for future in futures:
                future.cancel()

    def _start(self, count: int) -> None:
        with self._starting:
            while self._started < count:
                threading.Thread(None, _serve, LOADING_THREAD, (self._tasks,), daemon=True).start()
                self._started += 1
