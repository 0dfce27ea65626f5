"""The rows of the batch that is being loaded, for images that no code of the program will see."""

from typing import Any

import torch

from .. import _core
from .._cache.images import Pixels
from .pending import PendingImage

_MOST_WAITING = 16


def _stacks_to_a_plain_tensor(kind: Any) -> bool:
    return (
        kind is torch.Tensor
        or type(torch.stack([torch.empty(1).as_subclass(kind)])) is torch.Tensor
    )


class Rows:
    """The first image decides their shape and dtype. One that differs gets no row, and collating
    then does with the batch what it does with any other."""

    def __init__(self, collator: _core.Collator, count: int, in_worker: bool) -> None:
        self._collator, self._count, self._in_worker = collator, count, in_worker
        self._model: tuple[Any, ...] | None = None
        self._free: list[torch.Tensor] = []  # The last is the next.
        self._waiting: list[tuple[PendingImage, _core.ImageTable, torch.Tensor]] = []

    def has_room(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, kind: Any
    ) -> bool:
        """Whether there is a packed row that can stand for such a tensor."""
        return bool(self._free) and (shape, strides, dtype, kind) == self._model

    def fill(self, image: PendingImage, table: _core.ImageTable) -> torch.Tensor:
        """Uses up the next row. The kernels push Python out of the processor's caches, so a cache's
        images wait to be written several at once: they neither change nor prove to be damaged."""
        if type(image.source) is not Pixels:
            image.write(table, False, self._free[-1])
            return self._free.pop()
        if len(self._waiting) >= _MOST_WAITING:
            self.finish()
        row = self._free.pop()
        self._waiting.append((image, table, row))
        return row

    def adopt(self, result: torch.Tensor) -> torch.Tensor:
        """Returns a row with a copy of the result, or else the result. The rows are reserved only
        once there is a first one, by when the loop has dropped the batch whose memory they get."""
        model = tuple(result.shape), result.stride(), result.dtype, type(result)
        if self._model is None:
            self._model = model
            like = torch.empty(result.shape, dtype=result.dtype)
            # Only in a worker does torch pack a batch whatever its samples' layout is.
            is_packed = self._in_worker or result.stride() == like.stride()
            if is_packed and _stacks_to_a_plain_tensor(type(result)):
                self._free = self._collator.reserve_rows(like, self._count)[::-1]
        if not self.has_room(*model):
            return result
        return self._free.pop().copy_(result.as_subclass(torch.Tensor))

    def finish(self) -> None:
        """Only after this may the rows be read."""
        while self._waiting:
            image, table, row = self._waiting[-1]
            image.write(table, False, row)
            self._waiting.pop()  # After an error it is still there, so that no batch lacks it.
