"""Shares a job's tensors with spawned workers, so that each side sees the other's edits.

Torch moves each storage into shared memory of its own, which takes a descriptor for each. Here all
the storages that are not shared yet move into one segment. They stay there for later epochs.
"""

import functools
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _core
from .._inspect.program import import_torch
from .._transport import pickling

_ALIGNMENT = 64
_PLACE = "_ringloader_place"  # The attribute of a storage that has been moved.

# For each storage: the number of its segment, its offset there, and its size.
Layout = list[tuple[int, int, int]]


class _Place(NamedTuple):
    segment: _core.Segment
    offset: int
    address: int


@functools.cache
def _lock_of(pid: int) -> threading.RLock:
    """If two threads moved one storage, the first one's workers would be left behind."""
    return threading.RLock()


def _place_of(storage: Any) -> _Place | None:
    """None also if torch has since moved the storage on, to send it to a process of its own."""
    place: _Place | None = getattr(storage, _PLACE, None)
    return place if place is not None and place.address == storage.data_ptr() else None


class SharedTensors:
    """The parent's side. It collects the storages as the job is pickled, and then moves them."""

    def __init__(self) -> None:
        self.segments: list[_core.Segment] = []
        self.layout: Layout = []
        self._torch = import_torch()
        self._storages: list[Any] = []
        self._holders: list[Any] = []  # For each storage, a tensor on it or None.
        self._numbers: dict[int, int] = {}
        self._addresses: list[int] = []

    def reduce(self, obj: Any) -> Any:
        """The reduction of a plain tensor or a storage on the CPU. Otherwise NotImplemented."""
        if type(obj) is self._torch.Tensor and _core.is_leaf(obj, True):
            if (number := self._number(obj.untyped_storage(), obj)) is not None:
                view = obj.dtype, obj.storage_offset(), tuple(obj.shape), obj.stride()
                return pickling.from_worker, ("tensor", number, *view, obj.requires_grad)
        elif (
            type(obj) is self._torch.UntypedStorage
            and obj.device.type == "cpu"
            and (number := self._number(obj, None)) is not None
        ):
            return pickling.from_worker, ("storage", number)
        return NotImplemented

    def _number(self, storage: Any, holder: Any) -> int | None:
        """None for an empty storage, which a worker may grow, and for one that torch shares."""
        if (number := self._numbers.get(id(storage))) is not None:
            return number
        if _place_of(storage) is None:
            if not storage.nbytes() or self._torch.is_shared_by_torch(storage):
                return None
            if not self._torch.can_move(storage, holder):
                storage.share_memory_()
                return None
        number = self._numbers[id(storage)] = len(self._storages)
        self._storages.append(storage)
        self._holders.append(holder)
        return number

    def move(self) -> None:
        with _lock_of(os.getpid()):
            places = list(map(_place_of, self._storages))
            if private := [number for number, place in enumerate(places) if place is None]:
                self._move_into_one_segment(private)
                places = list(map(_place_of, self._storages))
        numbers: dict[_core.Segment, int] = {}
        for storage, place in zip(self._storages, places, strict=True):
            assert place is not None
            number = numbers.setdefault(place.segment, len(numbers))
            self.layout.append((number, place.offset, storage.nbytes()))
            self._addresses.append(place.address)
        self.segments, self._holders, self._numbers = list(numbers), [], {}

    def _move_into_one_segment(self, numbers: list[int]) -> None:
        sizes = [self._storages[one].nbytes() for one in numbers]
        sizes = [size + -size % _ALIGNMENT for size in sizes]
        segment = _core.Segment(sum(sizes))
        memory, offset = segment.map(writable=True), 0
        for number, size in zip(numbers, sizes, strict=True):
            old, holder = self._storages[number], self._holders[number]
            storage = self._storages[number] = self._torch.move(old, holder, memory, offset)
            setattr(storage, _PLACE, _Place(segment, offset, storage.data_ptr()))
            offset += size

    def have_moved_on(self) -> bool:
        """Whether a storage has left its segment, so that the workers no longer see its edits."""
        return [storage.data_ptr() for storage in self._storages] != self._addresses


class MappedTensors:
    """A worker's side. Only the tensors that it has made keep the segments mapped."""

    def __init__(self, segments: Sequence[_core.Segment], layout: Layout) -> None:
        self._torch = import_torch()
        self._memories = [segment.map(writable=True) for segment in segments]
        self._layout = layout
        self._storages: dict[int, Any] = {}
        self.mappings = list(map(weakref.ref, self._memories))

    def storage(self, number: int) -> Any:
        if number not in self._storages:
            self._first_tensor(number, self._torch.BYTE)
        return self._storages[number]

    def tensor(
        self,
        number: int,
        dtype: Any,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        requires_grad: bool,
    ) -> Any:
        size = self._layout[number][2]
        if number in self._storages or size % dtype.itemsize:
            storage = self.storage(number)
            tensor = self._torch.tensor_on(storage, dtype, offset, shape, strides)
        else:
            tensor = self._first_tensor(number, dtype)
            if strides != (1,) or shape[0] * dtype.itemsize != size:
                tensor.as_strided_(shape, strides, offset)
        return tensor.requires_grad_() if requires_grad else tensor

    def _first_tensor(self, number: int, dtype: Any) -> Any:
        """A flat one, on the whole of a new storage."""
        segment, offset, size = self._layout[number]
        tensor, storage = self._torch.shared_on(self._memories[segment], offset, size, dtype)
        self._storages[number] = storage
        return tensor
