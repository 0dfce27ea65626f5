"""Tells the engine's clocks whether the GPU still has work. See pipeline/device_queue.hpp."""

import threading
from typing import Any

import torch

from .._signals import IgnoringErrors


def _may_ask() -> bool:
    """A query breaks a graph capture, and only the main thread can know that there is none."""
    return (
        torch.cuda.is_initialized()
        and threading.current_thread() is threading.main_thread()
        and not torch.cuda.is_current_stream_capturing()
    )


class CudaQueue:
    """The loop's current stream. An error of the device is left for the program's own call."""

    _stream: Any
    _end: Any
    _second_mark: Any

    def mark_end(self) -> bool:
        if not _may_ask():
            return False
        with IgnoringErrors():
            self._stream = torch.cuda.current_stream()
            if not self._stream.query():
                self._end = self._mark()
                return True
        return False

    def mark_if_drained(self) -> bool:
        self._second_mark = None
        with IgnoringErrors():
            if not self._end.query():
                return False
            self._second_mark = self._mark()
        return True

    def idle_seconds(self) -> float | None:
        with IgnoringErrors():
            if self._second_mark is not None and _may_ask() and self._second_mark.query():
                return float(self._end.elapsed_time(self._second_mark)) / 1e3
        return None

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event
