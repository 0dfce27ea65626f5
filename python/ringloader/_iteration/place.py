"""Moves batches to a device."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Mapping, MutableMapping, MutableSequence
from typing import Any

import torch


def _moved(value: Any, device: torch.device, seen: dict[int, Any]) -> Any:
    if id(value) not in seen:
        seen[id(value)] = value, _move(value, device, seen)  # Held, so that its id stays its own.
    return seen[id(value)][1]


def _move(value: Any, device: torch.device, seen: dict[int, Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, Mapping):
        items = {key: _moved(item, device, seen) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return type(value)(items)  # type: ignore[call-arg]
        mapping = copy.copy(value)
        mapping.update(items)
        return mapping
    if inspect.ismethod(getattr(value, "to", None)):  # PackedSequence, or a graph of PyG's.
        takes_flag = "non_blocking" in inspect.signature(value.to).parameters
        result = (
            value.to(device, non_blocking=device.type == "cuda") if takes_flag else value.to(device)
        )
        return value if result is None else result
    if isinstance(value, tuple):
        parts = [_moved(item, device, seen) for item in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        sequence = copy.copy(value)
        for index, item in enumerate(value):
            sequence[index] = _moved(item, device, seen)
        return sequence
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, _moved(getattr(value, field.name), device, seen))
        return record
    return value


def _is_dense(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_quantized)


class Mover:
    """`send` starts a batch's copy, and `receive` makes the batch safe to use."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def send(self, batch: Any) -> Any:
        return _moved(batch, self.device, {})

    def receive(self, sent: Any) -> Any:
        return sent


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
        seen: dict[int, Any] = {}
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            batch = _moved(batch, self.device, seen)
        copies = [new for old, new in seen.values() if new is not old and _is_dense(new)]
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
