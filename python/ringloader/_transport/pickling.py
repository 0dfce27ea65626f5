"""Pickles what the engine's encoding has no tag for.

Tensors and arrays stay out of the pickle. They are its *leaves*: the engine places them in shared
memory, and the pickle refers to them by number.
"""

import io
import pickle
import sys
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from .. import _core
from .._inspect.program import import_torch
from . import module_globals

PROTOCOL = 4
Sources = dict[str, Callable[..., Any]]

# Classes that went to spawned workers by value, under the same token on both sides. No name finds
# them, so their instances come back by token.
sent_by_value: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


# Pickles name these two functions, and `_Unpickler` puts others in their place.
def _leaf(number: int) -> Any:
    raise pickle.UnpicklingError("this pickle can only be loaded together with its tensors")


def from_worker(source: str, *arguments: Any) -> Any:
    """Stands for a call of one of the `sources` that a worker gives to `load_job`."""
    raise pickle.UnpicklingError("this pickle can only be loaded by a ringloader worker")


def _class_by_token(token: int) -> type:
    return sent_by_value[token]


def reduce_class(kind: type) -> Any:
    tokens = [token for token, known in sent_by_value.items() if known is kind]
    return (_class_by_token, (tokens[0],)) if tokens else NotImplemented


def _retype(raw: np.ndarray[Any, Any], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    return raw.view(dtype).reshape(shape)


class Leaves:
    """Collects the leaves of one pickle."""

    def __init__(self, keep_shared: bool) -> None:
        self.items: list[Any] = []
        self._keep_shared = keep_shared

    def reduce(self, obj: object) -> Any:
        if _core.is_leaf(obj, self._keep_shared):
            self.items.append(obj)
            return _leaf, (len(self.items) - 1,)
        if type(obj) is np.memmap:
            return np.ndarray.view, (np.asarray(obj), np.memmap)
        if type(obj) is np.ndarray:  # Of strings, dates or records, or in another byte order.
            if obj.dtype.kind not in "SUMmVbiufc" or obj.dtype.hasobject:
                return NotImplemented
            if not (obj.flags.c_contiguous and obj.nbytes):
                return NotImplemented
            if self._keep_shared and not (obj.dtype.isnative or obj.dtype.names):
                return NotImplemented  # NumPy's own pickle changes the byte order, as under torch.
            return _retype, (obj.reshape(-1).view(np.uint8), obj.dtype, obj.shape)
        if "torch" not in sys.modules:
            return NotImplemented
        return import_torch().divert(obj, PROTOCOL, self._keep_shared)


class _Diverting(pickle.Pickler):
    leaves: Leaves

    def reducer_override(self, obj: object) -> Any:
        return reduce_class(obj) if isinstance(obj, type) else self.leaves.reduce(obj)


class _DivertingForWorkers(_Diverting, ForkingPickler):
    """Shared storages, CUDA tensors and the like go by the routes that torch has registered."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, leaves: list[Any], sources: Sources) -> None:
        super().__init__(io.BytesIO(data))
        self._stand_ins = {
            _leaf.__name__: leaves.__getitem__,
            from_worker.__name__: lambda source, *arguments: sources[source](*arguments),
        }

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self._stand_ins:
            return self._stand_ins[name]
        return super().find_class(module, name)


def dumps(value: object, keep_shared: bool) -> tuple[bytes, list[Any]]:
    file = io.BytesIO()
    pickler = (_DivertingForWorkers if keep_shared else _Diverting)(file, PROTOCOL)
    pickler.leaves = Leaves(keep_shared)
    pickler.dump(value)
    return file.getvalue(), pickler.leaves.items


def loads(data: bytes, leaves: list[Any]) -> Any:
    return _Unpickler(data, leaves, {}).load()


def load_job(data: bytes, leaves: list[Any], sources: Sources) -> Any:
    """Loads what `job_pickler` wrote: the job, then the classes that came by value."""
    unpickler = _Unpickler(data, leaves, sources)
    with module_globals.loading() as loaded:
        loaded.append(unpickler.load())
        sent_by_value.update(unpickler.load())
    return loaded[0]
