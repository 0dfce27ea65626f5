"""Reads an iterable dataset, batch by batch."""

from collections.abc import Callable, Iterable
from typing import Any

from .._workers.main import Cancelled


class StreamReader:
    """One pass over a stream. Dropping it closes the stream's generator."""

    def __init__(self, stream: Iterable[Any], batched: bool, drop_last: bool) -> None:
        self._iterator = iter(stream)
        self._batched = batched
        self._drop_last = drop_last
        self._ended = False

    def read(self, request: Any, cancelled: Callable[[], bool] = bool) -> Any:
        """What `collate_fn` gets: a sample for each place in `request`. Raises StopIteration."""
        if not self._batched:
            return next(self._iterator)
        samples: list[Any] = []
        try:
            while len(samples) < len(request) and not self._ended:
                if cancelled():
                    raise Cancelled
                samples.append(next(self._iterator))
        except StopIteration:
            self._ended = True
        if not samples or (self._ended and self._drop_last):
            raise StopIteration
        return samples
