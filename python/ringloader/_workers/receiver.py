"""A spawned worker's side of being kept: it takes one job after another."""

import gc
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._inspect.program import no_collections
from .._transport import pickling
from . import read_files
from .imported import ImportedState
from .leftovers import Leftovers
from .log import WorkerLog
from .shared_tensors import Layout, MappedTensors

USED_CUDA = "the worker has used CUDA, and would keep its memory on the device"
_LONGEST_REASON = 500


class JobSource(NamedTuple):
    """Where a worker finds its job. Segments are given by their ids from `Worker.share`."""

    packed: int
    tensor_segments: list[int]
    tensor_layout: Layout
    inherited_places: list[int]  # Among the worker's arguments.
    modules: dict[str, bool] | None  # For `ImportedState.prepare`, if the worker may be kept.
    packages: set[str]  # For that too.
    log: int | None  # With its first job.
    has_waited: bool  # Whether it was started before this iterator.


class JobReceiver:
    """If the worker is no longer as good as a new one, this tells the parent why, in its log."""

    def __init__(self, loop: _core.WorkerLoop, inherited: Sequence[Any]) -> None:
        self._loop = loop
        self._inherited = inherited
        self._imported = ImportedState()
        self._leftovers: Leftovers | None = None
        self._log: WorkerLog | None = None
        self._mapped: _core.MappedJob | None = None
        self._tensor_mappings: list[weakref.ref[_core.Memory]] = []

    def accepts(self, source: JobSource) -> bool:
        if source.log is not None:
            self._log = WorkerLog(self._loop.take_segment(source.log))
        if source.has_waited and (path := self._imported.written_file()):
            self.give_reason(f"{path} has been written since the worker imported its modules")
            return False
        return True

    def receive(self, source: JobSource) -> Any:
        self._mapped = _core.MappedJob(self._loop.take_segment(source.packed))
        read_files.watch(None)
        if source.modules is not None:
            self._imported.prepare(source.modules, source.packages)
            self._leftovers = self._leftovers or Leftovers()
            gc.freeze()  # No later collection need visit the modules, nor what earlier jobs left.
        inherited = [self._inherited[place] for place in source.inherited_places]
        sources: pickling.Sources = {"inherited": inherited.__getitem__}
        with no_collections():
            if segments := list(map(self._loop.take_segment, source.tensor_segments)):
                tensors = MappedTensors(segments, source.tensor_layout)
                sources |= {"storage": tensors.storage, "tensor": tensors.tensor}
                self._tensor_mappings = tensors.mappings
            return pickling.load_job(*self._mapped.load(), sources)

    def watch(self, owned_objects: Iterable[object]) -> None:
        """Call this before the job is dropped, and `can_stay` after."""
        if self._leftovers is not None:
            self._leftovers.watch(owned_objects)

    def can_stay(self) -> bool:
        if self._leftovers is None:
            return False
        gc.collect()
        reason = _used_cuda() or self._imported.restore() or self._leftovers.find() or self._held()
        if reason:
            self.give_reason(reason)
            return False
        self._mapped = None
        return True

    def _held(self) -> str | None:
        tensors = any(mapping() is not None for mapping in self._tensor_mappings)
        is_held = tensors or (self._mapped is not None and self._mapped.mapped)
        return "something still holds a tensor or an array of the dataset" if is_held else None

    def give_reason(self, reason: str) -> None:
        if self._log is not None:
            self._log.append(reason[:_LONGEST_REASON])


def _used_cuda() -> str | None:
    torch = sys.modules.get("torch")
    return USED_CUDA if torch is not None and torch.cuda.is_initialized() else None
