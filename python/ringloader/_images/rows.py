"""The rows of the batch that is being loaded, for images that no code of the program will see."""

from typing import Any

import torch

from .. import _core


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

    def next(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, kind: Any
    ) -> torch.Tensor | None:
        """A packed row that stands for such a tensor. It stays the next until it is `used`."""
        model = shape, strides, dtype, kind
        if self._model is None:
            self._model = model
            like = torch.empty(shape, dtype=dtype)
            # Only in a worker does torch pack a batch whatever its samples' layout is.
            if (self._in_worker or strides == like.stride()) and _stacks_to_a_plain_tensor(kind):
                self._free = self._collator.reserve_rows(like, self._count)[::-1]
        return self._free[-1] if self._free and model == self._model else None

    def use(self, result: torch.Tensor) -> torch.Tensor:
        """Returns the row that now holds the result, or else the result."""
        if not (self._free and result is self._free[-1]):
            row = self.next(tuple(result.shape), result.stride(), result.dtype, type(result))
            if row is None:
                return result
            row.copy_(result)
        return self._free.pop()
