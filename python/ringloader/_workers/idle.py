"""Spawned workers take seconds to start, and so are kept from one iterator to the next."""

import functools
import os
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .. import _core
from .log import WorkerLog
from .process import WorkerProcess
from .reaper import reaper
from .restarts import Surroundings

_LOG_BYTES = 4096


def keeping_is_on() -> bool:
    return os.environ.get("RINGLOADER_RESTART_WORKERS", "") in ("", "0")


def spare_segments() -> weakref.WeakKeyDictionary[object, Any]:
    """For each loader, the memory of its last packed job. A forked child has its own."""
    return _spare_segments_of(os.getpid())


@functools.cache
def _spare_segments_of(pid: int) -> weakref.WeakKeyDictionary[object, Any]:
    return weakref.WeakKeyDictionary()


class ReuseKey:
    """The objects whose code has run in a worker. A worker serves only the same ones again, since
    a file that one dataset has cached in a global could be read by the next."""

    def __init__(self, dataset: object, collate_fn: object, worker_init_fn: object) -> None:
        self.parts = (dataset, collate_fn, worker_init_fn)

    def reference(self, place: int, callback: Callable[[Any], None]) -> Callable[[], object]:
        """A weak reference to a part. For one that allows none, such as a list, the key's own life
        stands in."""
        part = self.parts[place]
        if part is None:
            return lambda: None
        try:
            return weakref.ref(part, callback)
        except TypeError:
            key = weakref.ref(self, callback)
            return lambda: (alive := key()) and alive.parts[place]

    def matches(self, parts: Sequence[object]) -> bool:
        return all(map(_is_same, self.parts, parts))


def _is_same(one: Any, other: Any) -> bool:
    """Each look at `module.collate` makes a new bound method."""
    return one is other or (type(one) is type(other) is types.MethodType and one == other)


class KeptProcess(WorkerProcess):
    """A spawned worker. It is stopped once anything that it was started for has died here."""

    def __init__(self, context: Any, owner: object, inherited: Sequence[Any]) -> None:
        self.kind = context.Process
        self.surroundings = Surroundings.now()
        self.has_waited = False  # Whether it was idle before its job.
        self._unsent_log: _core.Segment | None = _core.Segment(_LOG_BYTES)
        self.log = WorkerLog(self._unsent_log)  # Why it has left, if it has.
        self.segment_readers: Any = None  # It is among these until it has unmapped its job.
        self._key: list[Callable[[], object]] = []
        self._places = {id(item): place for place, item in enumerate(inherited)}
        super().__init__(context, owner, None, inherited)
        self._watches = [weakref.ref(item, self.worker.forbid_reuse) for item in inherited]

    def assign(self, owner: object, key: ReuseKey) -> None:
        self.owner = weakref.ref(owner)
        self._key = [key.reference(place, self.worker.forbid_reuse) for place in range(3)]

    def share_log(self) -> int | None:
        segment, self._unsent_log = self._unsent_log, None
        return None if segment is None else self.worker.share(segment)

    def places_of(self, inherited: Sequence[Any]) -> list[int]:
        """Where in its arguments the worker has these."""
        return [self._places[id(item)] for item in inherited]

    def suits(
        self, context: Any, surroundings: Surroundings, key: ReuseKey, inherited: Sequence[Any]
    ) -> bool:
        return (
            self.kind is context.Process
            and self.surroundings == surroundings
            and key.matches([part() for part in self._key])
            and all(id(item) in self._places for item in inherited)
        )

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
    def claim(cls, owner: object, suits: Callable[[KeptProcess], bool]) -> KeptProcess | None:
        """A loader gets its own workers back first, in their old order."""
        for process in sorted(cls.members(), key=lambda one: one.owner() is not owner):
            if suits(process) and process.worker.claim():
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
