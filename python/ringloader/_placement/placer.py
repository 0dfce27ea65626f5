"""Pins batches, and moves them to a device."""

from typing import Any

import torch

from .. import _core, _torch
from .._signals import IgnoringErrors
from .._workers.runner import Delivery
from . import pinning
from .move import mover_to


class Placer:
    """Gives the batches of one epoch their place: pinned memory, a device, or both."""

    def __init__(
        self, pinner: _core.Pinner | None, pins: bool, accelerator: Any, device: torch.device | None
    ) -> None:
        self._pinner = pinner
        self._pins, self._accelerator = pins, accelerator
        self._mover = mover_to(device)
        self._sent: dict[int, Any] = {}  # Copies that have been started, by their batch's number.

    @property
    def looks_ahead(self) -> bool:
        return self._mover is not None

    def fence(self) -> None:
        if self._pinner is not None:
            pinning.fence(self._pinner)

    def send_ahead(self, delivery: Delivery) -> None:
        """Starts the copy of a batch that comes next. If that fails, `place` raises in its turn."""
        if delivery.error is None and delivery.number not in self._sent:
            with IgnoringErrors():
                self._sent[delivery.number] = self._send(delivery.batch)

    def place(self, delivery: Delivery) -> Any:
        was_sent = delivery.number in self._sent
        sent = self._sent.pop(delivery.number) if was_sent else self._send(delivery.batch)
        return sent if self._mover is None else self._mover.receive(sent)

    def _send(self, batch: Any) -> Any:
        if self._pinner is not None:
            pinning.warn_of_fallback(self._pinner)
            if isinstance(batch, pinning.PinFailure):
                raise batch.exception()
        elif self._pins:  # There is no pin thread.
            batch = _torch.pin_memory(batch, self._accelerator)
        return batch if self._mover is None else self._mover.send(batch)
