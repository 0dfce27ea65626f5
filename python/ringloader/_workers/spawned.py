"""The workers of one iterator, under spawn and forkserver."""

import os
import pickle
import sys
import time
from typing import Any

from .. import _core
from .group import WorkerGroup
from .idle import IdlePool, KeptProcess, ReuseKey, keeping_is_on
from .main import Job
from .packed_job import PackedJob


class SpawnedGroup(WorkerGroup):
    """Takes idle workers where it can, and sends them all one packed job."""

    def __init__(
        self, job: Job, job_setup: Any, context: Any, owner: object, key: ReuseKey
    ) -> None:
        super().__init__(job, job_setup, context, owner)
        self._key = key
        self._packed = PackedJob(job)
        self._settle_by = time.monotonic() + _core.GRACE_SECONDS

    def is_out_of_date(self) -> bool:
        tensors = self._packed.tensors
        return tensors is not None and tensors.have_moved_on()

    def _get_process(self, index: int) -> KeptProcess:
        inherited = self._packed.inherited
        # The successor of a worker that has failed is a new one.
        process = None
        if keeping_is_on() and index not in self.processes:
            process = IdlePool.claim(
                self._owner, lambda idle: idle.suits(self._key, self._context.Process, inherited)
            )
        if process is None:
            # Those that were started just now have yet to take their memory.
            starting = sum(not one.worker.joined for one in self.processes.values())
            IdlePool.free_memory_for(starting + 1)
            process = KeptProcess(self._context, self._owner, inherited)
        process.assign(self._owner, self._key)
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

    def _job_source(self, process: KeptProcess) -> tuple[Any, ...]:
        packed = self._packed.segment
        process.segment_readers = packed.readers
        packed.readers.add(process)
        places = process.places_of(self._packed.inherited)
        share, tensors = process.worker.share, self._packed.tensors
        shared = tensors and (list(map(share, tensors.segments)), pickle.dumps(tensors.layout))
        return share(packed.segment), shared, places, dict(os.environ), os.getcwd(), sys.path
