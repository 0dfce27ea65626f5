"""The workers of one iterator, under spawn and forkserver."""

import contextlib
import time
import weakref
from typing import Any

from .. import _core
from .group import WorkerGroup
from .idle import IdlePool, KeptProcess, ReuseKey, keeping_is_on
from .main import Job
from .packed_job import PackedJob
from .receiver import USED_CUDA, JobSource
from .restarts import Restarts, Served, Surroundings


class SpawnedGroup(WorkerGroup):
    """Takes idle workers where it can, and sends them all one packed job."""

    def __init__(
        self, job: Job, job_setup: Any, context: Any, owner: object, key: ReuseKey
    ) -> None:
        super().__init__(job, job_setup, context, owner)
        self._key = key
        self._packed = PackedJob(job)
        self._restarts = Restarts.of(owner)
        self._has_ended = False
        self._settle_by = time.monotonic() + _core.GRACE_SECONDS

    def is_out_of_date(self) -> bool:
        tensors = self._packed.tensors
        return tensors is not None and tensors.have_moved_on()

    def end_epoch(self) -> None:
        """Starts successors to the workers that have left, so that they import the script while
        the program does something else. A loader that is iterated only once gets none."""
        had_ended, self._has_ended = self._has_ended, True
        if had_ended or not (self._restarts.reasons and keeping_is_on()):
            return
        for served in list(map(self._restarts.last.get, self.processes)):
            if served and served.reason_given() not in (
                None,
                USED_CUDA,
            ):  # Importing may use it too.
                with contextlib.suppress(OSError):  # The next epoch tries again, and reports it.
                    successor = self._start_process()
                    successor.assign(self._owner, self._key)
                    successor.worker.park()

    def _start_process(self) -> KeptProcess:
        # Those that were started just now have yet to take their memory.
        starting = sum(not one.worker.joined for one in self.processes.values())
        IdlePool.free_memory_for(starting + 1)
        return KeptProcess(self._context, self._owner, self._packed.inherited)

    def _get_process(self, index: int) -> KeptProcess:
        needs = Surroundings.now(), self._key, self._packed.inherited
        kept, last = None, self._restarts.last.get(index)
        is_first = index not in self.processes  # The successor of one that has failed is new.
        if is_first and keeping_is_on():
            kept = IdlePool.claim(self._owner, lambda idle: idle.suits(self._context, *needs))
        process = kept or self._start_process()
        process.assign(self._owner, self._key)
        process.has_waited = kept is not None
        if last is not None and last.log is not process.log:
            reason = last.reason_given()
            if is_first and kept is None and not reason:
                is_set = not keeping_is_on()
                reason = "RINGLOADER_RESTART_WORKERS is set" if is_set else last.unfit_for(*needs)
            self._restarts.reasons.update([reason] if reason else [])
        inherited = list(map(weakref.ref, self._packed.inherited))
        served = Served(process.log, process.surroundings, weakref.ref(self._key), inherited)
        self._restarts.last[index] = served
        return process

    def _prepare(self) -> None:
        IdlePool.make_room(len(self.processes))
        for process in IdlePool.members():
            process.settle(0)
        for own in self.processes.values():
            assert isinstance(own, KeptProcess)
            own.settle(self._settle_by - time.monotonic() if own.worker.joined else 0)
        self._packed.write(self._owner)  # While the new processes start.
        super()._prepare()

    def _job_source(self, process: KeptProcess) -> JobSource:
        packed, tensors, share = self._packed.segment, self._packed.tensors, process.worker.share
        process.segment_readers = packed.readers
        packed.readers.add(process)
        return JobSource(
            share(packed.segment),
            list(map(share, tensors.segments)) if tensors else [],
            tensors.layout if tensors else [],
            process.places_of(self._packed.inherited),
            self._packed.modules if keeping_is_on() else None,
            self._packed.packages,
            process.share_log(),
            process.has_waited,
        )
