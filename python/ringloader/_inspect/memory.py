"""Hashes the memory of arrays and tensors, and knows which of it shows a file or is shared."""

import bisect
import functools
import math
import os
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .. import _core

Array = np.ndarray[Any, Any]
_CHUNK = 1 << 20


class Memory(NamedTuple):
    """Elements as they lie in memory. It is valid only while their owner is left alone."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    itemsize: int
    may_be_mapped: bool  # False for what NumPy or torch allocated for this process alone.
    edits: int | None = None  # How often a tensor has been edited in place.

    @classmethod
    def of(cls, array: Array) -> "Memory":
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        address = array.__array_interface__["data"][0]
        return cls(address, array.shape, array.strides, array.itemsize, not owner.flags.owndata)

    @property
    def _counts(self) -> tuple[int, ...]:
        """The shape without the repeats of a broadcast."""
        if 0 not in self.strides:
            return self.shape
        return tuple(
            n if step else min(n, 1) for n, step in zip(self.shape, self.strides, strict=True)
        )

    @property
    def size(self) -> int:
        return self.itemsize * math.prod(self._counts)

    def elements(self, writable: bool = False) -> Array:
        if not self.size:
            return np.empty(0)
        layout = {
            "shape": self._counts,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
            "data": (self.address, not writable),
            "version": 3,
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=layout))

    def sample(self, count: int) -> bytes:
        """About that many elements, from all over it."""
        elements = self.elements()
        return bytes(elements.flat[:: elements.size // count + 1].tobytes())


class Region(NamedTuple):
    begin: int
    end: int
    shared: bool
    writable: bool
    file: bytes
    offset: int


def file_identity(status: os.stat_result) -> str:
    """It changes when the file is written or replaced."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _write_elements(array: Array, write: Callable[[Any], object]) -> None:
    if array.flags.c_contiguous or array.nbytes <= _CHUNK:
        write(np.ascontiguousarray(array))
    elif len(array) == 1:
        _write_elements(array[0], write)
    else:
        _write_elements(array[: len(array) // 2], write)
        _write_elements(array[len(array) // 2 :], write)


class MemoryReader:
    """It serves one walk, because it asks for the process's mappings only once."""

    def __init__(self) -> None:
        self._hashes: dict[Memory, bytes] = {}

    @functools.cached_property
    def _regions(self) -> Sequence[Region]:
        return list(map(Region._make, _core.mapped_regions()))

    @functools.cached_property
    def _written_files(self) -> set[bytes]:
        """A write through a mapping need not change the file's times."""
        return {region.file for region in self._regions if region.shared and region.writable}

    @functools.cached_property
    def _is_file(self) -> Callable[[bytes], bool]:
        return functools.cache(os.path.isfile)

    def region_of(self, memory: Memory) -> Region | None:
        if not memory.may_be_mapped:
            return None
        at = bisect.bisect(self._regions, memory.address, key=lambda region: region.begin) - 1
        return self._regions[at] if at >= 0 and memory.address < self._regions[at].end else None

    def is_shared(self, memory: Memory) -> bool:
        """Whether this process and others may see each other's writes to it."""
        region = self.region_of(memory)
        return region is not None and region.shared and self._file_of(region) is None

    def _file_of(self, region: Region) -> str | None:
        """The file, if its identity says all about the region."""
        is_fixed = not region.writable and region.file not in self._written_files
        return os.fsdecode(region.file) if is_fixed and self._is_file(region.file) else None

    def identity(self, memory: Memory) -> str | None:
        """What stands for memory that shows a file and is read-only."""
        if (region := self.region_of(memory)) is None or (file := self._file_of(region)) is None:
            return None
        place = region.offset + memory.address - region.begin
        return f"{file_identity(os.stat(file))} {place} {memory.strides}"

    def exceeds_memory(self, memory: Memory) -> bool:
        """Whether reading it would push the program's own data out of memory."""
        is_mapped = memory.size > 1 << 30 and self.region_of(memory) is not None
        return is_mapped and memory.size > _core.available_memory()

    def hash(self, memory: Memory) -> bytes:
        """Many slices may show one buffer. The walk keeps the owners of such memory alive."""
        if (known := self._hashes.get(memory)) is None:
            hasher = xxhash.xxh3_128()
            _write_elements(memory.elements(), hasher.update)
            known = hasher.digest()
            if memory.may_be_mapped:
                self._hashes[memory] = known
        return known
