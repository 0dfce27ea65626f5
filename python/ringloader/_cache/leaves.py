"""Stores the tensors and arrays of a sample, its *leaves*, with their strides and their aliasing.

Leaves whose memory overlaps form a *region*. A region is stored as the bytes that it spans or, if
most of those belong to no leaf, as each leaf's elements. Either way it is rebuilt as one piece of
memory, with the leaves as views of it.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from .. import _core

Dims = tuple[int, ...]

# Views with wide gaps keep their strides as long as they span no more than one of these two.
_MOST_SPANNED_BYTES = 1 << 20
_MOST_SPANNED_RATIO = 16

# How a region is stored, and rebuilt.
_OWN_MEMORY = 0  # One small leaf, which gets memory from torch or NumPy, as a new one does.
_SPANNED_BYTES = 1
_ELEMENTS = 2


class Parts(Protocol):
    """What `_core.Record` offers for reading."""

    def copy(self, part: int, /) -> bytes: ...
    def read(self, part: int, address: int, /) -> None: ...
    def take(self, part: int, /) -> Any: ...


def _bounds(shape: Dims, strides: Dims, item_size: int) -> tuple[int, int]:
    """The first byte of a view and the byte after its last, counted from its first element."""
    if 0 in shape:
        return 0, 0
    low, high = 0, item_size
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high


def _raw_view(memory: Any, offset: int, shape: Dims, strides: Dims, item_size: int) -> Any:
    """A view's elements as bare bits, without the repeats of a broadcast."""
    shape = tuple(length if stride else 1 for length, stride in zip(shape, strides, strict=True))
    dtype = f"u{item_size}" if item_size in (1, 2, 4, 8) else f"V{item_size}"
    return np.ndarray(shape, dtype, memory, offset, strides)


class Leaf:
    """A strided tensor or array. Strides are in bytes."""

    def __init__(self, number: int, owner: Any) -> None:
        self.number, self.owner, self.shape = number, owner, tuple(owner.shape)
        self.item_size: int = owner.itemsize
        self.is_tensor = not isinstance(owner, np.ndarray)
        if self.is_tensor:
            self.address: int = owner.data_ptr()
            self.strides: Dims = tuple([stride * self.item_size for stride in owner.stride()])
            self.dtype = str(owner.dtype).removeprefix("torch.")
        else:
            self.address, self.strides = _core.address_of(owner), owner.strides
            self.dtype = owner.dtype.char if owner.dtype.isbuiltin == 1 else owner.dtype
        low, high = _bounds(self.shape, self.strides, self.item_size)
        self.start, self.end = self.address + low, self.address + high
        self.dense_size = math.prod(self.shape) * self.item_size
        if self.is_tensor and high:
            room = owner.untyped_storage().nbytes() - owner.storage_offset() * self.item_size
            if high > room:
                raise ValueError("a tensor reaches outside its storage")

    def elements(self) -> Any:
        if not self.dense_size:
            return np.empty(0, np.uint8)
        memory = _core.memory_at(self.start, self.end - self.start)
        offset = self.address - self.start
        return _raw_view(memory, offset, self.shape, self.strides, self.item_size)

    def could_be_new(self) -> bool:
        """Whether a new tensor or array can be laid out like this one."""
        if self.is_tensor:
            return True
        return bool(self.owner.flags.c_contiguous) and (
            1 not in self.shape or self.strides == np.empty(self.shape, self.dtype).strides
        )

    def narrowed_strides(self) -> Dims:
        """Strides in the same order, with each gap cut to one element. A view stays as contiguous
        as it was, or as far from it, so that operations on it take the same course."""
        strides = list(self.strides)
        old = new = self.item_size
        for dim in sorted(range(len(strides)), key=lambda dim: abs(strides[dim])):
            length, stride = self.shape[dim], strides[dim]
            if length > 1 and stride:
                step = new if abs(stride) == old else new + self.item_size
                strides[dim] = step if stride > 0 else -step
                old, new = abs(stride) * length, step * length
        return tuple(strides)

    def describe(self, offset: int, strides: Dims, alone: bool) -> tuple[Any, ...]:
        # A read-only array becomes writable, unless a write would show in a second place.
        repeats = self.dense_size > self.end - self.start
        writable = self.is_tensor or (alone and not repeats) or self.owner.flags.writeable
        if self.is_tensor and offset % self.item_size:
            raise ValueError("tensors share memory at offsets that do not suit their dtypes")
        return (
            *(self.number, self.is_tensor, self.dtype, self.item_size),
            *(self.shape, strides, offset, writable),
        )


class _Region(NamedTuple):
    form: int
    size: int
    views: list[tuple[Any, ...]]
    parts: list[Any]


def _overlapping(leaves: list[Leaf]) -> list[list[Leaf]]:
    groups = [[leaf] for leaf in leaves if not leaf.dense_size]
    end = 0
    for leaf in sorted((leaf for leaf in leaves if leaf.dense_size), key=lambda leaf: leaf.start):
        if leaf.start >= end:
            groups.append([])
        groups[-1].append(leaf)
        end = max(end, leaf.end)
    return groups


def _regions(group: list[Leaf]) -> Iterator[_Region]:
    first, alone = group[0], len(group) == 1
    start = first.start
    if not alone:  # Every leaf keeps its alignment.
        start -= start % max(math.gcd(leaf.item_size, 16) for leaf in group)
    size = max(leaf.end for leaf in group) - start
    used = sum(min(leaf.dense_size, leaf.end - leaf.start) for leaf in group)
    views = [leaf.describe(leaf.address - start, leaf.strides, alone) for leaf in group]
    if size <= 2 * used + 256:
        is_new = alone and size < _core.LEAST_MAPPED and first.could_be_new()
        spanned = _core.memory_at(start, size) if size else b""
        yield _Region(_OWN_MEMORY if is_new else _SPANNED_BYTES, size, views, [spanned])
    elif size <= max(_MOST_SPANNED_BYTES, _MOST_SPANNED_RATIO * used):
        yield _Region(_ELEMENTS, size, views, [leaf.elements().tobytes() for leaf in group])
    elif alone:
        strides = first.narrowed_strides()
        low, high = _bounds(first.shape, strides, first.item_size)
        views = [first.describe(-low, strides, alone)]
        yield _Region(_ELEMENTS, high - low, views, [first.elements().tobytes()])
    else:
        for one, other in itertools.combinations([leaf.elements() for leaf in group], 2):
            if np.shares_memory(one, other, max_work=100_000):
                raise ValueError(
                    "it holds overlapping views that are spread over a far larger array; "
                    "return copies of them"
                )
        for leaf in group:
            yield from _regions([leaf])


def pack(leaves: list[Leaf]) -> tuple[Any, list[Any]]:
    """A picklable plan, and buffers that are valid for as long as the leaves live."""
    regions = [region for group in _overlapping(leaves) for region in _regions(group)]
    plan = len(leaves), [(region.form, region.size, region.views) for region in regions]
    return plan, [part for region in regions for part in region.parts]


def unpack(plan: Any, parts: Parts, part: int) -> list[Any]:
    """New leaves. The buffers of `pack` begin at number `part`."""
    count, regions = plan
    leaves: list[Any] = [None] * count
    for form, size, views in regions:
        if form == _OWN_MEMORY:
            leaves[views[0][0]] = _new_leaf(views[0], parts, part)
            part += 1
            continue
        if form == _SPANNED_BYTES:
            memory = parts.take(part)
            part += 1
        else:
            memory = np.zeros(size, np.uint8)
            for _, _, _, item_size, shape, strides, offset, _ in views:
                target = _raw_view(memory, offset, shape, strides, item_size)
                target[...] = np.ndarray(target.shape, target.dtype, parts.take(part))
                part += 1
        _place_views(views, memory, leaves)
    return leaves


def _new_leaf(view: tuple[Any, ...], parts: Parts, part: int) -> Any:
    _, is_tensor, dtype, item_size, shape, strides, _, _ = view
    if not is_tensor:
        array = np.empty(shape, dtype)
        parts.read(part, _core.address_of(array))
        return array
    import torch

    strides = [stride // item_size for stride in strides]
    tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
    parts.read(part, tensor.data_ptr())
    return tensor


def _place_views(views: list[tuple[Any, ...]], memory: Any, leaves: list[Any]) -> None:
    storage = None
    for number, is_tensor, dtype, item_size, shape, strides, offset, writable in views:
        if not is_tensor:
            leaves[number] = np.ndarray(shape, dtype, memory, offset, strides)
            leaves[number].flags.writeable = writable
            continue
        import torch

        from .._torch import tensor_on

        if storage is None:
            storage = torch.from_numpy(memory).untyped_storage()
        strides = [stride // item_size for stride in strides]
        leaves[number] = tensor_on(
            storage, getattr(torch, dtype), offset // item_size, shape, strides
        )
