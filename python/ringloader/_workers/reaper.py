"""Sees to it that every worker of this process ends."""

import contextlib
import functools
import multiprocessing.util
import os
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

from .. import _core


class Process(Protocol):
    worker: _core.Worker
    owner: weakref.ref[object]

    def exit_code(self) -> int: ...


class Reaper:
    """Holds each worker from its start until it has been reaped. Whether one is serving, idle or
    stopping is the engine's to say, so no interrupt can leave a worker out of this list."""

    def __init__(self) -> None:
        self.processes: list[Process] = []
        self.runners: weakref.WeakSet[Any] = weakref.WeakSet()
        self.exiting = False
        # This runs before multiprocessing joins its children with no deadline, and also in a
        # process that multiprocessing started, where atexit handlers may not run.
        multiprocessing.util.Finalize(None, self._exit, exitpriority=100)

    def stop(self, processes: Iterable[Process]) -> None:
        """Has the workers exit under one short deadline, and waits for them."""
        processes = list(processes)
        for process in processes:
            process.worker.stop(_core.STOP_SECONDS if process.worker.joined else 0)
        self._join(processes)

    def join_stopping(self) -> None:
        """Waits until the workers that are on their way out have gone."""
        self._join([one for one in self.processes[:] if one.worker.stopping or one.worker.dead])

    def _join(self, processes: list[Process]) -> None:
        for process in processes:
            process.worker.await_exit()
            process.exit_code()
            with contextlib.suppress(ValueError):  # Another thread has been here.
                self.processes.remove(process)

    def _exit(self) -> None:
        self.exiting = True
        for runner in list(self.runners):
            runner.close()
        self.stop(self.processes)


@functools.cache
def _reaper_of(pid: int) -> Reaper:
    return Reaper()


def reaper() -> Reaper:
    """A forked child has its own, and leaves its parent's workers alone."""
    return _reaper_of(os.getpid())
