"""Moves the tensors of a batch to a device."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, MutableMapping, MutableSequence
from typing import Any, TypeGuard

import torch

_SCALARS = frozenset({bool, bytes, float, int, str, type(None)})


def _are_scalars(values: Collection[Any]) -> bool:
    """Lists of token ids are too long to look at each item in Python."""
    return _SCALARS.issuperset(map(type, values))


def _has_own_to(value: object) -> bool:
    """As a PackedSequence has, or a graph of PyG's."""
    return inspect.ismethod(getattr(value, "to", None))


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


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


def _moved(value: Any, device: torch.device, copies: list[torch.Tensor]) -> Any:
    """Each occurrence of a tensor gets a copy of its own, which is added to `copies`."""
    if isinstance(value, torch.Tensor):
        result = value.to(device, non_blocking=device.type == "cuda")
        if result is not value and _is_dense(result):
            copies.append(result)
        return result
    if type(value) in _SCALARS:
        return value
    if type(value) in (list, tuple) and _are_scalars(value):
        return value[:]
    if isinstance(value, Mapping):
        items = {key: _moved(item, device, copies) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return type(value)(items)  # type: ignore[call-arg]
        mapping = copy.copy(value)
        mapping.update(items)
        return mapping
    if _has_own_to(value):
        queues = device.type == "cuda" and _takes_non_blocking(value.to.__func__)
        result = value.to(device, non_blocking=True) if queues else value.to(device)
        return value if result is None else result
    if isinstance(value, tuple):
        parts = [_moved(item, device, copies) for item in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        sequence = copy.copy(value)
        for index, item in enumerate(value):
            sequence[index] = _moved(item, device, copies)
        return sequence
    if _is_record(value):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            item = _moved(getattr(value, field.name), device, copies)
            object.__setattr__(record, field.name, item)
        return record
    return value


def _parts_of(value: Any) -> Collection[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, (tuple, MutableSequence)):
        return value
    if _is_record(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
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
        return self._move(batch, [])

    def receive(self, sent: Any) -> Any:
        return sent

    def _move(self, batch: Any, copies: list[torch.Tensor]) -> Any:
        # A batch is sent ahead, so the caller's mode now need not be the one in which it is used.
        with torch.inference_mode(False):
            return _moved(batch, self.device, copies)


class CudaMover(Mover):
    """Copies on a stream of its own, beside the step that the caller has queued last."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(self.device)
        self._readers: set[torch.cuda.Stream] = set()

    def send(self, batch: Any) -> Any:
        # Torch gives the memory of a dropped tensor back to the stream that it was made on. The
        # tensors in sight are recorded on their reader, and this wait guards those inside objects.
        for reader in tuple(self._readers):
            self._stream.wait_stream(reader)
        copies: list[torch.Tensor] = []
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            batch = self._move(batch, copies)
        return batch, copies, self._stream.record_event()

    def receive(self, sent: Any) -> Any:
        batch, copies, copied = sent
        reader = torch.cuda.current_stream(self.device)
        reader.wait_event(copied)
        self._readers.add(reader)
        for tensor in copies:
            tensor.record_stream(reader)
        return batch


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
