"""Moves the tensors of a batch to a device."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, MutableMapping, MutableSequence
from typing import Any, TypeGuard

import torch

from .._containers import editable_copy

_SCALARS = frozenset({bool, bytes, float, int, str, type(None)})


def _are_scalars(values: Collection[Any]) -> bool:
    """Lists of token ids are too long to look at each item in Python."""
    return _SCALARS.issuperset(map(type, values))


def _has_own_to(value: object) -> bool:
    """As a PackedSequence has, or a graph of PyG's."""
    return inspect.ismethod(getattr(value, "to", None))


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields_of(record: Any) -> dict[str, Any]:
    """A field that `__init__` leaves out may have no value yet."""
    names = [field.name for field in dataclasses.fields(record)]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _is_dense(value: object) -> TypeGuard[torch.Tensor]:
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


@functools.lru_cache
def _takes_non_blocking(to: Callable[..., Any]) -> bool:
    parameters = inspect.signature(to).parameters.values()
    return any(one.name == "non_blocking" or one.kind is one.VAR_KEYWORD for one in parameters)


def _to(device: torch.device, value: Any) -> Any:
    """Moves a tensor, or an object that has its own `to`."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=device.type == "cuda")
    queues = device.type == "cuda" and _takes_non_blocking(value.to.__func__)
    result = value.to(device, non_blocking=True) if queues else value.to(device)
    return value if result is None else result


def _mapping_like(original: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    if isinstance(original, MutableMapping):
        mapping = editable_copy(original)
        for key, item in items.items():  # A Counter's `update` would add.
            mapping[key] = item
        return mapping
    if all(original[key] is item for key, item in items.items()):
        return original
    try:
        return type(original)(items)  # type: ignore[call-arg]
    except TypeError:  # Torch's pinning gives a dict too.
        return items


def _tuple_like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """It goes around a subclass's constructor, which may take anything."""
    try:
        result = tuple.__new__(type(original), items)
    except TypeError:  # A native class, such as torch.Size, takes one sequence.
        return type(original)(items)
    if hasattr(original, "__dict__"):
        vars(result).update(vars(original))
    return result


def _mapped(move: Callable[[Any], Any], value: Any) -> Any:
    """Calls `move` for each occurrence of a tensor, and of an object that has its own `to`."""
    if isinstance(value, torch.Tensor):
        return move(value)
    if type(value) in _SCALARS:
        return value
    if type(value) in (list, tuple) and _are_scalars(value):
        return value[:]
    if isinstance(value, Mapping):
        return _mapping_like(value, {key: _mapped(move, item) for key, item in value.items()})
    if _has_own_to(value):
        return move(value)
    if isinstance(value, tuple):
        return _tuple_like(value, [_mapped(move, item) for item in value])
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        sequence = editable_copy(value)
        for index, item in enumerate(value):
            sequence[index] = _mapped(move, item)
        return sequence
    if _is_record(value):
        record = copy.copy(value)
        for name, item in _fields_of(value).items():
            object.__setattr__(record, name, _mapped(move, item))
        return record
    return value


def _parts_of(value: Any) -> Collection[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, (tuple, MutableSequence)):
        return value
    if _is_record(value):
        return _fields_of(value).values()
    return getattr(value, "__dict__", {}).values() if _has_own_to(value) else ()


def pin_sources(batch: Any) -> None:
    """Gives pinned memory to the tensors that a move will read, so that no copy blocks the loop.
    The batch must be one that the program has not seen."""
    seen, pending = {}, [batch]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # Held, so that its id stays its own.
        if not isinstance(value, torch.Tensor):
            if not _are_scalars(parts := _parts_of(value)):
                pending += parts
        elif _is_dense(value) and value.is_cpu and not value.is_pinned():
            plain = value.as_subclass(torch.Tensor).detach()
            value.data = torch.empty_like(plain, pin_memory=True).copy_(plain)


class Mover:
    """`send` starts a batch's copy, and `receive` makes the batch safe to use."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def send(self, batch: Any) -> Any:
        # A batch is sent ahead, so the caller's mode now need not be the one in which it is used.
        with torch.inference_mode(False):
            return _mapped(functools.partial(_to, self.device), batch)

    def receive(self, sent: Any) -> Any:
        return sent


class CudaMover(Mover):
    """Copies on a stream of its own, beside the step that the caller queues next. It deals with
    the caller's stream only while that is current, since later it may be capturing, or gone."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(self.device)

    def send(self, batch: Any) -> Any:
        copies: list[torch.Tensor] = []
        has_others = False

        def copy_if_dense(value: Any) -> Any:
            nonlocal has_others
            if not _is_dense(value):
                has_others = True
                return value
            result = _to(self.device, value)
            if result is not value:
                copies.append(result)
            return result

        # The batch may be the result of work that the caller has queued.
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(self._stream),
            torch.inference_mode(False),
        ):
            batch = _mapped(copy_if_dense, batch)
        return batch, copies, has_others, self._stream.record_event()

    def receive(self, sent: Any) -> Any:
        batch, copies, has_others, copied = sent
        reader = torch.cuda.current_stream(self.device)
        reader.wait_event(copied)
        # Torch gives a dropped tensor's memory back to the stream that made it, unless it is told
        # of the reader. That cannot be done for what an object hides, so the reader copies those.
        for tensor in copies:
            tensor.record_stream(reader)
        if not has_others:
            return batch
        with torch.cuda.device(self.device):
            return super().send(batch)


@functools.cache
def _cuda_mover(index: int) -> CudaMover:
    """One for each device: torch caches memory by stream, so each new stream would strand some."""
    return CudaMover(torch.device("cuda", index))


def mover_to(device: torch.device | None) -> Mover | None:
    if device is None:
        return None
    if device.type != "cuda":
        return Mover(device)
    return _cuda_mover(torch.cuda.current_device() if device.index is None else device.index)
