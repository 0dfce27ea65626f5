"""A checksum of keys and samples of any type, which is the same in every process.

Saved states hold it, so its results must never change.
"""

import collections
import types
import zlib
from typing import Any

import numpy as np
import torch

from .._signals import ordinary_errors

_SCALARS = frozenset({bool, int, float, complex, str, type(None)})
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
_DEEPEST = 12


def digest(value: object, start: int = 0) -> int:
    """The CRC-32 of the value's contents, continued from `start`."""
    return _fold(value, start, _DEEPEST, {})


def _text(text: str, crc: int) -> int:
    return zlib.crc32(text.encode(errors="backslashreplace"), crc)


def _fold(value: Any, crc: int, depth: int, seen: dict[int, object]) -> int:
    kind = type(value)
    try:
        if kind in _SCALARS or (kind in (list, tuple) and _SCALARS.issuperset(map(type, value))):
            return _text(repr(value), crc)
        crc = _text(kind.__name__, crc)
        return _fold_contents(value, crc, depth - 1, seen) if depth else crc
    except ordinary_errors():
        # Of an object that hides its contents, such as a file, only the type counts.
        return crc


def _fold_contents(value: Any, crc: int, depth: int, seen: dict[int, object]) -> int:
    if isinstance(value, (list, tuple, collections.deque)):
        for item in value:
            crc = _fold(item, crc, depth, seen)
        return _text(str(len(value)), crc)
    if isinstance(value, (dict, set, frozenset)):  # Their order can depend on the hash seed.
        items = value.items() if isinstance(value, dict) else value
        return _text(str(sum([_fold(item, 0, depth, seen) for item in items])), crc)
    if isinstance(value, torch.Tensor):
        return _fold_tensor(value, crc, depth, seen)
    if isinstance(value, (bytes, bytearray)):
        return zlib.crc32(value, crc)
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.hasobject or value.dtype.names:  # The bytes hold addresses, or padding.
            return _fold(value.tolist(), crc, depth, seen)
        return zlib.crc32(value.tobytes(), _text(f"{value.dtype.str}{value.shape}", crc))
    if isinstance(value, _NAMED):
        return _text(value.__name__, crc)
    if id(value) in seen:
        return crc
    seen[id(value)] = value
    return _fold(value.__reduce_ex__(4)[1:3], crc, depth, seen)


def _fold_tensor(tensor: torch.Tensor, crc: int, depth: int, seen: dict[int, object]) -> int:
    if tensor.is_nested:
        return _fold(tensor.unbind(), crc, depth, seen)
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return _fold((sparse.indices(), sparse.values()), crc, depth, seen)
    crc = _text(f"{tensor.dtype}{tuple(tensor.shape)}", crc)
    if type(tensor) is torch.Tensor:
        try:  # NumPy's view takes a fraction of the time, where there is one.
            return zlib.crc32(tensor.numpy().data, crc)
        except (TypeError, RuntimeError, ValueError, BufferError):
            pass
    plain = tensor.int_repr() if tensor.is_quantized else tensor.detach().as_subclass(torch.Tensor)
    flat = plain.cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    return zlib.crc32(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data, crc)
