"""Turns a sample into the parts of a record, and back: a pickle, a plan for its leaves, and their
memory. Unlike a batch, which only has to hold the same values, a sample goes on to a transform,
whose result may depend on strides, aliasing and attributes."""

import io
import pickle
import sys
from typing import Any

import numpy as np

from .. import _core
from .._signals import ordinary_errors
from .._transport.pickling import reduce_class
from . import leaves
from .images import UnreadableImage, reduce_image

_PROTOCOL = 5


def _same(leaf: Any) -> Any:
    return leaf


def _dress_tensor(tensor: Any, requires_grad: bool, grad: Any, attributes: dict[str, Any]) -> Any:
    vars(tensor).update(attributes)
    tensor.grad = grad
    return tensor.requires_grad_(requires_grad)


def _dress_array(array: Any, kind: type, attributes: dict[str, Any]) -> Any:
    array = array.view(kind)
    getattr(array, "__dict__", {}).update(attributes)
    return array


class _Pickler(pickle.Pickler):
    """Each leaf leaves the mark of an out-of-band buffer, where `pickle.loads` puts the next object
    that it has been given."""

    def __init__(self, file: io.BytesIO) -> None:
        mark = self._mark = pickle.PickleBuffer(bytearray())
        super().__init__(file, _PROTOCOL, buffer_callback=lambda buffer: buffer is not mark)
        self.leaves: list[leaves.Leaf] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type):
            return reduce_class(obj)
        if isinstance(obj, np.ndarray):
            return self._reduce_array(obj)
        if torch := sys.modules.get("torch"):
            if type(obj) is torch.Tensor:
                return self._reduce_tensor(obj)
            if isinstance(obj, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)):
                from .._torch import divert

                if isinstance(obj, torch.Tensor):
                    _check_tensor(obj)
                return divert(obj, _PROTOCOL, False)
        if isinstance(obj, getattr(sys.modules.get("PIL.Image"), "Image", ())):
            return reduce_image(obj)
        return NotImplemented

    def _reduce_leaf(self, leaf: Any) -> Any:
        self.leaves.append(leaves.Leaf(len(self.leaves), leaf))
        return _same, (self._mark,)

    def _reduce_array(self, array: Any) -> Any:
        kind = type(array)
        if kind is np.ndarray:
            has_memory = array.nbytes and not array.dtype.hasobject
            return self._reduce_leaf(array) if has_memory else NotImplemented
        hooks = "__reduce_ex__", "__reduce__"
        if any(getattr(kind, hook) is not getattr(np.ndarray, hook) for hook in hooks):
            return NotImplemented
        attributes = dict(getattr(array, "__dict__", {}))  # NumPy's own way would drop them.
        if isinstance(array, np.memmap):
            attributes["_mmap"] = None
        return _dress_array, (array.view(np.ndarray), kind, attributes)

    def _reduce_tensor(self, tensor: Any) -> Any:
        import torch

        _check_tensor(tensor)
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return NotImplemented
        if tensor.requires_grad or vars(tensor):
            state = tensor.requires_grad, tensor.grad, dict(vars(tensor))
            return _dress_tensor, (tensor.detach(), *state)
        if tensor.is_conj() or tensor.is_neg():
            return NotImplemented
        return self._reduce_leaf(tensor)


def _check_tensor(tensor: Any) -> None:
    if not tensor.is_cpu:
        raise ValueError(f"it holds a tensor on {tensor.device}")
    if tensor.grad_fn is not None:
        raise ValueError("it holds a tensor with an autograd graph; detach it")


class Encoded:
    """The parts of a sample, which point into its memory. They can be read like a record's."""

    def __init__(self, sample: object) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(sample)
        self._leaves = pickler.leaves
        plan, buffers = leaves.pack(self._leaves)
        self.parts = [file.getvalue(), pickle.dumps(plan, _PROTOCOL), *buffers]

    def copy(self, part: int) -> bytes:
        return bytes(self.parts[part])

    def read(self, part: int, address: int) -> None:
        if size := len(self.parts[part]):
            _core.memory_at(address, size)[:] = self.parts[part]

    def take(self, part: int) -> Any:
        return np.frombuffer(self.parts[part], np.uint8).copy()


def decode(parts: leaves.Parts) -> Any:
    """A sample that shares no memory that anyone else can write."""
    return pickle.loads(parts.copy(0), buffers=leaves.unpack(pickle.loads(parts.copy(1)), parts, 2))


class _ValuePickler(_Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj).__name__ == "Encoding" and hasattr(obj, "ids"):
            return list, (obj.ids,)  # A tokenizer's result pickles a hash map, in a random order.
        if type(obj) is np.ndarray and (obj.dtype.names or obj.dtype.char in "gG"):
            return str, (repr(obj.tolist()),)  # The padding in its elements may hold anything.
        return super().reducer_override(obj)


def fingerprint(sample: object) -> list[bytes] | None:
    """Equal for samples of equal values, whichever of their parts are one object. None for a sample
    that cannot be pickled in this way."""
    file = io.BytesIO()
    pickler = _ValuePickler(file)
    pickler.fast = True
    try:
        pickler.dump(sample)
    except UnreadableImage as unreadable:
        raise unreadable.error from None
    except ordinary_errors():
        return None
    layouts = repr([(leaf.dtype, leaf.shape) for leaf in pickler.leaves]).encode()
    return [file.getvalue(), layouts, *(leaf.elements().tobytes() for leaf in pickler.leaves)]
