"""Pickles what the engine's encoding of a sample has no tag for, and compares samples.

Tensors and arrays stay out of the pickle. They are its *leaves*, which the engine stores with their
strides and their aliasing. Records on disk name the functions here that rebuild an object.
"""

import io
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from .. import _core
from .._signals import ordinary_errors
from .._transport.pickling import reduce_class
from . import images

_PROTOCOL = 5
_KEYS_OF_TRACES = {"id", "class", "tracing", "do_transforms"}

Decodable = _core.Record | _core.DiskRecord | _core.EncodedSample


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
        self.leaves: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type):
            return reduce_class(obj)
        if _core.is_sample_leaf(obj):
            self.leaves.append(obj)
            return _same, (self._mark,)
        if isinstance(obj, np.ndarray):
            return _reduce_array(obj)
        torch = sys.modules.get("torch")
        if torch and isinstance(obj, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)):
            return _reduce_tensor(obj, torch)
        return (images.rebuild, images.take_apart(obj)) if images.is_image(obj) else NotImplemented


def _reduce_array(array: Any) -> Any:
    kind = type(array)
    if kind is np.ndarray:  # Of strings, dates or records, or in another byte order.
        if array.dtype.hasobject or not array.nbytes:
            return NotImplemented
        return np.ndarray.view, (array.view(f"V{array.itemsize}"), array.dtype)
    hooks = "__reduce_ex__", "__reduce__"
    if any(getattr(kind, hook) is not getattr(np.ndarray, hook) for hook in hooks):
        return NotImplemented
    attributes = dict(getattr(array, "__dict__", {}))  # NumPy's own way would drop them.
    if isinstance(array, np.memmap):
        attributes["_mmap"] = None
    return _dress_array, (array.view(np.ndarray), kind, attributes)


def _reduce_tensor(tensor: Any, torch: Any) -> Any:
    from .._torch import divert

    if isinstance(tensor, torch.Tensor):
        if not tensor.is_cpu:
            raise ValueError(f"it holds a tensor on {tensor.device}")
        if tensor.grad_fn is not None:
            raise ValueError("it holds a tensor with an autograd graph; detach it")
    if type(tensor) is not torch.Tensor:
        return divert(tensor, _PROTOCOL, False)
    if tensor.layout is torch.strided and (tensor.requires_grad or vars(tensor)):
        state = tensor.requires_grad, tensor.grad, dict(vars(tensor))
        return _dress_tensor, (tensor.detach(), *state)
    return NotImplemented


def _dumps(sample: object) -> tuple[bytes, list[Any]]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(sample)
    return file.getvalue(), pickler.leaves


def _loads(data: bytes, leaves: list[Any]) -> Any:
    return pickle.loads(data, buffers=leaves)


def _pack_image(value: object) -> tuple[bytes, Any] | None:
    if not images.is_image(value):
        return None
    description, pixels = images.take_apart(value)
    data, leaves = _dumps(description)
    return None if leaves else (data, pixels)


_core.set_sample_callbacks(_dumps, _loads, _pack_image)


def decode(record: Decodable) -> Any:
    """A sample that shares no memory that anyone else can write."""
    return record.decode(images.open_image, False)[0]


def decode_in_place(record: Decodable, field: Any) -> Any:
    """The same, but with `Pixels` at `field` if the sample's only image is there, and is plain."""
    sample, count = record.decode(images.Pixels, True)
    if count == 1:
        try:
            part = sample if field is None else sample[field]
        except (LookupError, TypeError):
            part = None
        if type(part) is images.Pixels and part.array.ndim == 3:
            return sample
    return decode(record) if count else sample


def _is_trace(value: Any) -> bool:
    """Whether it is MONAI's note of a step that a tensor has been through, with the step's id."""
    return type(value) is dict and value.keys() >= _KEYS_OF_TRACES


def _traces(value: Any) -> Iterator[dict[str, Any]]:
    if _is_trace(value):
        yield value
    elif type(value).__name__ == "MetaTensor":
        value = value.applied_operations
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _traces(item)


def erase_step_ids(sample: Any) -> bool:
    """MONAI refuses to invert a step whose object has another id, as in another run, unless the
    note says "none". False if the sample has no such note."""
    traces = list(_traces(sample))
    for trace in traces:
        trace["id"] = "none"
    return bool(traces)


class _ValuePickler(_Pickler):
    def persistent_id(self, obj: Any) -> Any:
        if _is_trace(obj):
            return [item for item in obj.items() if item[0] != "id"]
        is_set = type(obj) in (set, frozenset)  # Equal sets may differ in their order.
        return sorted(_values_of(item) or [] for item in obj) if is_set else None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj).__name__ == "Encoding" and hasattr(obj, "ids"):
            return list, (obj.ids,)  # A tokenizer's result pickles a hash map, in a random order.
        if type(obj) is np.ndarray and (obj.dtype.names or obj.dtype.char in "gG"):
            return str, (repr(obj.tolist()),)  # The padding in its elements may hold anything.
        return super().reducer_override(obj)


def _hash_of_elements(leaf: Any) -> bytes:
    if not isinstance(leaf, np.ndarray):
        leaf = leaf.new_empty(leaf.numel()).copy_(leaf.reshape(-1))
        leaf = leaf.view(sys.modules["torch"].uint8).numpy()
    return xxhash.xxh3_128_digest(np.ascontiguousarray(leaf))


def _values_of(sample: object) -> list[bytes] | None:
    """Equal for samples of equal values, whichever of their parts are one object. None for a sample
    that cannot be pickled in this way."""
    file = io.BytesIO()
    pickler = _ValuePickler(file)
    pickler.fast = True
    try:
        pickler.dump(sample)
    except images.UnreadableImage as unreadable:
        raise unreadable.error from None
    except ordinary_errors():
        return None
    layouts = repr([(leaf.dtype, leaf.shape) for leaf in pickler.leaves]).encode()
    return [file.getvalue(), layouts, *map(_hash_of_elements, pickler.leaves)]


def are_equal(first: object, second: object) -> bool:
    """Also if there is no telling."""
    values = _values_of(first)
    return values is None or _values_of(second) == values


def is_stored_in(record: Decodable, sample: object) -> bool:
    """A copy may differ from its original in what is no value, such as an image's closed file."""
    stored = decode(record)
    try:
        return are_equal(stored, sample) or are_equal(stored, decode(_core.EncodedSample(sample)))
    except ordinary_errors():  # It can no longer be stored.
        return False
