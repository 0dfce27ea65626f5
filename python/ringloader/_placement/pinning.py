"""Torch's part in pinning: its own walk over a batch, and its view of graph capture."""

import threading
import warnings
from typing import Any

import torch

from .. import _core, _torch
from .._transport.errors import Failure
from .move import pin_sources


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class PinFailure(Failure):
    """Stands in for a batch that could not be pinned, so that what came with it still arrives."""


class Pinning:
    """The work of one pin thread, for `pin_memory=True`, for a CUDA `device`, or for both."""

    is_capturing = staticmethod(_torch.is_capturing)

    def __init__(self, pin_memory: bool, device: torch.device | None) -> None:
        # This initialises the accelerator, without which torch takes no memory for pinned.
        current = torch.accelerator.current_device_index()
        accelerator = device or torch.accelerator.current_accelerator()
        assert accelerator is not None
        self._type = accelerator.type
        self._index = current if accelerator.index is None else accelerator.index
        self.cuda_device = self._index if accelerator.type == "cuda" else None
        self.on_main_thread = _on_main_thread()
        self._pin_memory, self._will_move = pin_memory, device is not None
        self._has_started = False
        torch.get_num_threads()  # Settles this thread's number before the pin thread sets its own.

    def pin(self, batch: Any) -> Any:
        try:
            if not self._has_started:
                torch.set_num_threads(1)
                torch.accelerator.set_device_index(self._index)  # Or it would open device 0.
                self._has_started = True
            if self._pin_memory:
                batch = _torch.pin_memory(batch, self._type)
            if self._will_move:
                pin_sources(batch)
        except Exception as error:
            where = f"in pin memory thread for device {self._index}"
            return PinFailure.of(error, where)
        return batch


def fence(pinner: _core.Pinner) -> None:
    """Lets the slots that the loop has dropped be freed, once the device has read them."""
    if pinner.needs_fence and not _torch.is_capturing():
        pinner.fence(_on_main_thread())


def warn_of_fallback(pinner: _core.Pinner) -> None:
    if warning := pinner.take_warning():
        warnings.warn(warning, stacklevel=4)
