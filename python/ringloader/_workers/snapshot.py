"""A job, serialised once into a segment that all spawned workers map copy-on-write."""

import weakref
from collections.abc import Iterable
from typing import Any

from .. import _core
from .._transport.pickling import no_collections
from .idle import spare_images
from .job_pickler import dump_job
from .process import WorkerProcess

_MOST_SPARES = 2


class ImageSegment:
    """A segment for images. A private mapping shows later writes on the pages that it has not
    dirtied, which would tear a dataset; so it is used again only when no worker maps it."""

    def __init__(self, size: int) -> None:
        self.segment = _core.Segment(size + size // 64)  # A dataset may grow a little.
        self.memory = self.segment.map(writable=True)
        self.readers: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()
        self.snapshot: weakref.ref[Snapshot]  # While that lives, a dead reader may get a successor.

    def can_take(self, size: int) -> bool:
        fits = size <= self.segment.size <= 2 * size
        if self.snapshot() is not None:
            return fits and not self.readers
        return fits and all(reader.worker.dead for reader in self.readers)


def _versions(tensors: list[Any]) -> list[int | None]:
    if not tensors:
        return []
    from .._torch import edit_count

    return [edit_count(tensor) for tensor in tensors]


def _memory_of(tensors: Iterable[Any]) -> list[tuple[int, int]]:
    """The address and size of each one's storage, in rising order."""
    storages = (tensor.untyped_storage() for tensor in tensors if _core.is_leaf(tensor, False))
    return sorted({(storage.data_ptr(), storage.nbytes()) for storage in storages})


class Snapshot:
    image: ImageSegment

    @no_collections()
    def __init__(self, job: object, watch: bool) -> None:
        """With `watch`, `update` will follow the in-place edits of the job's tensors."""
        self._pickle, self._leaves, self.inherited, tensors = dump_job(job)
        self._watched = [tensor for tensor in tensors if not tensor.is_inference()] if watch else []
        self._versions = _versions(self._watched)

    @no_collections()
    def write(self, owner: object) -> None:
        image = _core.Image(self._pickle, self._leaves)
        spares = spare_images()
        spare = spares.pop(owner, None)
        if spare is None or not spare.can_take(image.size):
            del spare
            spare = ImageSegment(image.size)
        self.image = spares[owner] = spare
        spare.snapshot = weakref.ref(self)
        for oldest in list(spares)[:-_MOST_SPARES]:
            spares.pop(oldest, None)
        image.write(spare.memory)
        if not self._watched:
            self._pickle, self._leaves = b"", []

    def update(self) -> list[tuple[int, int]] | None:
        """Rewrites the tensors that have been edited, while the workers are idle, and returns
        their ranges. None if a tensor has changed its shape."""
        versions = _versions(self._watched)
        if versions == self._versions and None not in versions:
            return []
        edited = _memory_of(
            tensor
            for tensor, old, new in zip(self._watched, self._versions, versions, strict=True)
            if old != new
        )
        self._versions = versions
        return _core.Image(self._pickle, self._leaves).update(self.image.memory, edited)
