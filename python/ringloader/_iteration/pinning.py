"""Torch's part in pinning: its allocator, and its view of graph capture."""

import threading
import warnings

import torch

from .. import _core


class Pinning:
    def __init__(self, device: torch.device | None) -> None:
        """Initialises the accelerator, without which torch takes no memory for pinned."""
        accelerator = device or torch.accelerator.current_accelerator()
        assert accelerator is not None
        current = torch.accelerator.current_device_index()
        self._index = current if accelerator.index is None else accelerator.index
        self.cuda_device = self._index if accelerator.type == "cuda" else None

    def allocate(self, sizes: list[int], on_pin_thread: bool) -> list[torch.Tensor]:
        """The pin thread calls this for each staged batch, and then copies without the GIL."""
        if on_pin_thread:
            torch.accelerator.set_device_index(self._index)  # Or it would open device 0.
        return [
            torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) for size in sizes
        ]


def fence(pinner: _core.Pinner) -> None:
    """Lets the slots that the loop has dropped be freed, once the device has read them."""
    if pinner.needs_fence and not torch.cuda.is_current_stream_capturing():
        pinner.fence(threading.current_thread() is threading.main_thread())


def warn_of_fallback(pinner: _core.Pinner) -> None:
    if warning := pinner.take_warning():
        warnings.warn(warning, stacklevel=4)
