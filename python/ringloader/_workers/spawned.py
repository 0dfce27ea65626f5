"""The workers of one iterator, under spawn and forkserver."""

import contextlib
import time
from typing import Any

from .. import _core
from .group import WorkerGroup
from .idle import IdlePool, KeptProcess, keeping_is_on
from .main import Job
from .packed_job import PackedJob
from .receiver import USED_CUDA, JobSource
from .restarts import Needs, Restarts, ReuseKey, WorkerRecord


def _why_not_kept(last: WorkerRecord, needs: Needs) -> str:
    if not keeping_is_on():
        return "RINGLOADER_RESTART_WORKERS is set"
    return last.mismatch(needs) or (
        "the last worker has ended, is busy, or had to give way to another loader's"
    )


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
        for index in self.processes:
            record = self._restarts.last.get(index)
            # A successor would hold memory on the device if the script uses CUDA as it is imported.
            if record and record.reason_to_leave() not in (None, USED_CUDA):
                with contextlib.suppress(OSError):  # The next epoch tries again, and reports it.
                    self._start_process(self._needs()).worker.park()

    def _needs(self) -> Needs:
        return Needs(self._context, self._key, self._packed.inherited)

    def _start_process(self, needs: Needs) -> KeptProcess:
        # Those that were started just now have yet to take their memory.
        starting = sum(not one.worker.joined for one in self.processes.values())
        IdlePool.free_memory_for(starting + 1)
        return KeptProcess(needs, self._owner)

    def _get_process(self, index: int) -> KeptProcess:
        needs, last = self._needs(), self._restarts.last.get(index)
        is_first = index not in self.processes  # The successor of one that has failed is new.
        kept = IdlePool.claim(self._owner, needs) if is_first and keeping_is_on() else None
        process = kept or self._start_process(needs)
        if last is not None and last is not process.record:
            if reason := last.reason_to_leave():
                self._restarts.reasons[reason] += 1
            elif is_first and kept is None:
                self._restarts.reasons[_why_not_kept(last, needs)] += 1
        self._restarts.last[index] = process.record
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
            [process.record.places[id(item)] for item in self._packed.inherited],
            self._packed.modules if keeping_is_on() else None,
            self._packed.packages,
            process.share_log(),
            process.has_waited,
        )
