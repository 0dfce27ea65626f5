"""An immutable sequence in one segment of shared memory."""

import array
import operator
import pickle
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar, overload

from . import _core
from ._transport.handles import InheritedHandle, SharedAtStart
from ._transport.per_machine import share_on_machine

T_co = TypeVar("T_co", covariant=True)

FORMAT_VERSION = 1
_OFFSET_SIZE = 8


class Packed(SharedAtStart):
    """A segment of `count` records: `count + 1` offsets, then the records, mapped read-only."""

    def __init__(self, segment: _core.Segment, count: int) -> None:
        self.segment = segment
        self.count = count
        memory = memoryview(segment.map(writable=False))
        self._offsets = memory[: _OFFSET_SIZE * (count + 1)].cast("Q")
        self._records = memory[self._offsets.nbytes :]

    @classmethod
    def of(cls, items: Iterable[Any]) -> "Packed":
        offsets, records = array.array("Q", [0]), bytearray()
        for item in items:
            try:
                records += _core.flatten(item)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                message = f"item {len(offsets) - 1} of a SharedList cannot be pickled: {error}"
                raise TypeError(message) from error
            offsets.append(len(records))
        table = offsets.tobytes()
        segment = _core.Segment(len(table) + len(records))
        with memoryview(segment.map(writable=True)) as memory:
            memory[: len(table)] = table
            memory[len(table) :] = records
        return cls(segment, len(offsets) - 1)

    def read(self, index: int) -> Any:
        return _core.unflatten(self._records[self._offsets[index] : self._offsets[index + 1]])

    def _walked(self) -> dict[str, object]:
        return {"offsets": self._offsets, "records": self._records}

    def __deepcopy__(self, memo: object) -> "Packed":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None:
            return _inherit, (InheritedHandle(self.segment.native), self.segment.size, self.count)
        return restore, (FORMAT_VERSION, [self.read(index) for index in range(self.count)])


def _inherit(handle: InheritedHandle, size: int, count: int) -> Packed:
    return Packed(_core.Segment.inherit(handle.native, size), count)


def restore(version: int, items: list[Any]) -> Packed:
    """Stored pickles name this function, this module and `SharedList._packed`: keep all three."""
    if version != FORMAT_VERSION:
        raise pickle.UnpicklingError(
            f"this SharedList was stored in format {version}, and this release of ringloader "
            f"reads format {FORMAT_VERSION}: upgrade ringloader"
        )
    return Packed.of(items)


class SharedList(Sequence[T_co]):
    """An immutable sequence of tensors, arrays or picklable objects, usable as a dataset.

    All processes read one copy, through one descriptor, and reading grows no process's memory.
    Each read returns a private copy of the item, so editing it changes nothing for anyone else.
    """

    def __init__(self, iterable: Iterable[T_co] = ()) -> None:
        self._packed = Packed.of(iterable)

    @classmethod
    def per_machine(cls, build: Callable[[], Iterable[T_co]]) -> "SharedList[T_co]":
        """One list for all the ranks of a machine: its first rank calls `build`, and the others
        attach. Every rank must call this, after `torch.distributed.init_process_group`."""
        shared = cls.__new__(cls)
        shared._packed = share_on_machine(
            "SharedList",
            lambda: Packed.of(build()),
            lambda packed: ([packed.segment], packed.count),
            lambda segments, count: Packed(segments[0], count),
        )
        return shared

    def __len__(self) -> int:
        return self._packed.count

    @overload
    def __getitem__(self, index: int) -> T_co: ...

    @overload
    def __getitem__(self, index: slice) -> list[T_co]: ...

    def __getitem__(self, index: int | slice) -> Any:
        count = self._packed.count
        if isinstance(index, slice):
            return [self._packed.read(place) for place in range(count)[index]]
        place = operator.index(index)
        if not -count <= place < count:
            raise IndexError(f"index {place} is out of range for a SharedList of {count} items")
        return self._packed.read(place % count)

    def __repr__(self) -> str:
        return f"<SharedList of {len(self)} items in {self._packed.segment.size} bytes>"
