"""A job, serialised once into a segment that all spawned workers map copy-on-write."""

import queue
import threading
import weakref

from .. import _core
from .._inspect.program import no_collections
from .idle import spare_segments
from .job_pickler import dump_job
from .process import WorkerProcess

_MOST_SPARES = 2
_IDLE_SECONDS = 1.7  # An idle ring gives its memory back after the same time.
_LEAST_EXPIRING = 16 * 2**20  # A smaller spare is not worth a thread.


class JobSegment:
    """A segment for packed jobs. A private mapping shows later writes on the pages that it has not
    dirtied, which would tear a dataset; so it is used again only when no worker maps it."""

    def __init__(self, size: int) -> None:
        self.segment = _core.Segment(size + size // 64)  # A dataset may grow a little.
        self.memory = self.segment.map(writable=True)
        self.readers: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()
        self.job: weakref.ref[PackedJob]  # While it lives, a dead reader gets a successor.
        # It gets an item when a job in this segment dies, and when the segment does.
        self.deaths: queue.SimpleQueue[object] = queue.SimpleQueue()
        if size >= _LEAST_EXPIRING:
            arguments = (weakref.ref(self, self.deaths.put), self.deaths)
            threading.Thread(target=_expire, args=arguments, name="ringloader", daemon=True).start()

    def can_take(self, size: int) -> bool:
        fits = size <= self.segment.size <= 2 * size
        if self.job() is not None:
            return fits and not self.readers
        return fits and all(reader.worker.dead for reader in self.readers)


def _expire(segment: weakref.ref[JobSegment], deaths: queue.SimpleQueue[object]) -> None:
    """Drops the spare once no job has used it for a while. Until then it sleeps."""
    timeout = None
    while segment() is not None:
        try:
            deaths.get(timeout=timeout)
            timeout = _IDLE_SECONDS
        except queue.Empty:
            timeout = None
            _drop_if_unused(segment())


def _drop_if_unused(segment: JobSegment | None) -> None:
    if segment is None or segment.job() is not None:
        return
    spares = spare_segments()
    for reference in spares.keyrefs():
        if (owner := reference()) is not None and spares.get(owner) is segment:
            spares.pop(owner, None)


class PackedJob:
    segment: JobSegment

    @no_collections()
    def __init__(self, job: object) -> None:
        pickler = dump_job(job)
        self._pickle, self._leaves = pickler.file.getvalue(), pickler.leaves.items
        self.inherited, self.tensors = pickler.inherited, pickler.tensors
        self.modules, self.packages = pickler.modules, pickler.packages()

    @no_collections()
    def write(self, owner: object) -> None:
        if self.tensors:
            self.tensors.move()
        packer = _core.JobPacker(self._pickle, self._leaves)
        spares = spare_segments()
        spare = spares.pop(owner, None)
        if spare is None or not spare.can_take(packer.size):
            del spare
            spare = JobSegment(packer.size)
        spare.job = weakref.ref(self, spare.deaths.put)
        self.segment = spares[owner] = spare
        for oldest in spares.keyrefs()[:-_MOST_SPARES]:
            spares.pop(oldest() or self, None)
        packer.write(spare.memory)
        self._pickle, self._leaves = b"", []
