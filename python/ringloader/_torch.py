"""What the engine needs to know of torch, which it does not link."""

import functools
import sys
from typing import Any

import numpy as np
import torch

# torch.as_tensor() keeps the bits of these scalars when it is given a list of them.
_EXACT_SCALARS = {"bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"}
_IN_NUMPY = _EXACT_SCALARS | {"uint16", "uint32", "uint64", "float16", "complex64", "complex128"}


def dtypes() -> list[tuple[torch.dtype, np.dtype[Any], bool, type | None]]:
    """The rows of `TorchApi::Dtype`, in an order that is the same in every process."""
    found = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    rows = []
    for dtype in sorted(found, key=str):
        name = str(dtype).removeprefix("torch.")
        if name.startswith("q"):  # A quantized tensor is more than its elements.
            continue
        carrier = np.dtype(name if name in _IN_NUMPY else f"i{dtype.itemsize}")
        scalar = carrier.type if name in _EXACT_SCALARS else None
        rows.append((dtype, carrier, name in _IN_NUMPY, scalar))
    return rows


def tensor_on(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: list[int],
    strides: list[int],
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def _holders(tensor: Any) -> tuple[int, int, int]:
    storage = tensor.untyped_storage()
    in_torch = torch._C._storage_Use_Count(storage._cdata)
    return tensor._use_count(), in_torch, sys.getrefcount(storage)


@functools.cache
def _holders_of_a_new_tensor() -> tuple[int, int, int]:
    return _holders(torch.empty(1, device="cpu"))


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether nothing else holds the tensor or its storage, and torch allocated its memory."""
    if not hasattr(torch._C, "_storage_Use_Count"):  # Older builds without CUDA cannot tell.
        return False
    return _holders(tensor) == _holders_of_a_new_tensor() and tensor.untyped_storage().resizable()


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def divert(obj: object, protocol: int, keep_shared: bool) -> Any:
    """A reduction that turns the CPU memory in `obj` into plain tensors, or NotImplemented."""
    if type(obj) is torch.UntypedStorage:
        if obj.device.type != "cpu" or (keep_shared and obj.is_shared()):
            return NotImplemented
        return _storage_of, (tensor_on(obj, torch.uint8, 0, [obj.nbytes()], [1]),)
    if type(obj) is torch.storage.TypedStorage:
        return torch.multiprocessing.reductions.reduce_typed_storage(obj)
    if type(obj) is torch.Tensor:
        if obj.is_conj() or obj.is_neg():
            return _same, (obj.resolve_conj().resolve_neg(),)
    elif isinstance(obj, torch.Tensor) and obj.is_cpu:
        return _divert_subclass(obj, protocol)
    return NotImplemented


def _divert_subclass(tensor: torch.Tensor, protocol: int) -> Any:
    """Has a subclass pickle a plain view in place of its storage, so that it can be compacted."""
    reduction = tensor.__reduce_ex__(protocol)
    if reduction[0] is not torch._tensor._rebuild_from_type_v2:
        return NotImplemented
    rebuild, subclass, arguments, state = reduction[1]
    if rebuild not in (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3):
        return reduction
    return reduction[0], (_same, subclass, (rebuild(*arguments),), state), *reduction[2:]
