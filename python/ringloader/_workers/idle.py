"""Spawned workers take seconds to start, and so are kept from one iterator to the next."""

import functools
import os
import weakref
from typing import Any

from .. import _core
from .process import WorkerProcess
from .reaper import reaper
from .restarts import Needs, ReuseKey, WorkerRecord


def keeping_is_on() -> bool:
    return os.environ.get("RINGLOADER_RESTART_WORKERS", "") in ("", "0")


def spare_segments() -> weakref.WeakKeyDictionary[object, Any]:
    """For each loader, the memory of its last packed job. A forked child has its own."""
    return _spare_segments_of(os.getpid())


@functools.cache
def _spare_segments_of(pid: int) -> weakref.WeakKeyDictionary[object, Any]:
    return weakref.WeakKeyDictionary()


class KeptProcess(WorkerProcess):
    """A spawned worker. It is stopped once anything that it was started for has died here."""

    def __init__(self, needs: Needs, owner: object) -> None:
        self.record = WorkerRecord(needs)
        self.has_waited = False  # Whether it was idle before its job.
        self.segment_readers: Any = None  # It is among these until it has unmapped its job.
        super().__init__(needs.context, owner, None, needs.inherited)
        self._watches = [weakref.ref(item, self.worker.forbid_reuse) for item in needs.inherited]
        self.assign(owner, needs.key)

    def assign(self, owner: object, key: ReuseKey) -> None:
        self.owner = weakref.ref(owner)
        self.record.key = key.references(None)
        self._key_watches = key.references(self.worker.forbid_reuse)

    def share_log(self) -> int | None:
        segment, self.record.unsent_log = self.record.unsent_log, None
        return None if segment is None else self.worker.share(segment)

    def settle(self, seconds: float) -> None:
        """Waits until the worker has dropped its last job, and frees that job's memory."""
        if self.segment_readers is not None and self.worker.await_release(seconds):
            self.segment_readers.discard(self)
            self.segment_readers = None


class IdlePool:
    """The workers that wait for a job, oldest first."""

    _largest = 0  # The most workers that any iterator has had.

    @staticmethod
    def members() -> list[KeptProcess]:
        everyone = reaper().processes[:]
        return [one for one in everyone if isinstance(one, KeptProcess) and one.worker.idle]

    @classmethod
    def claim(cls, owner: object, needs: Needs) -> KeptProcess | None:
        """A loader gets its own workers back first, in their old order."""
        for process in sorted(cls.members(), key=lambda one: one.owner() is not owner):
            if not process.record.mismatch(needs) and process.worker.claim():
                process.assign(owner, needs.key)
                process.has_waited = True
                return process
        return None

    @classmethod
    def free_memory_for(cls, starting: int) -> None:
        """Stops the oldest until there is memory for that many new workers, and for one to spare.
        Torch would have ended them, and on Windows each can hold 2 GB of the commit limit."""
        idle = cls.members()
        each = max((_core.private_memory(one.process.pid or 0) for one in idle), default=0)
        for process in idle:
            if _core.spare_private_memory() >= (starting + 1) * each:
                return
            if process.worker.claim():
                reaper().stop([process])

    @classmethod
    def make_room(cls, count: int) -> None:
        """Stops the oldest, so that `count` more can join. The pool holds enough for a training
        loader and a validation loader that cannot share workers."""
        cls._largest = max(cls._largest, count)
        for process in cls.members()[: count - 2 * cls._largest]:
            if process.worker.claim():
                process.worker.stop(_core.GRACE_SECONDS if process.worker.joined else 0)
