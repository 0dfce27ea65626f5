"""Notices when the program edits memory that its dataset shares with the workers.

A shared epoch counter is the usual way to reach persistent workers. Batches that were loaded ahead
have not seen such an edit, and so have to be dropped.
"""

import ctypes
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import numpy as np
import torch

from .. import _torch
from .._job.fingerprint import nearest_attributes
from .._signals import IgnoringErrors
from .._workers.runner import Delivery

_MOST_BYTES = 1 << 16
_EDITS = "edits of "
_CTYPES = (ctypes.Array, ctypes.Structure, ctypes.c_int.__mro__[1])


def _contents(value: Any) -> bytes | None:
    """The first bytes of anything that may lie in shared memory."""
    kind = type(value)
    if issubclass(kind, SynchronizedBase):
        return _contents(value.get_obj())
    if issubclass(kind, _CTYPES):
        return ctypes.string_at(ctypes.addressof(value), min(ctypes.sizeof(value), _MOST_BYTES))
    if kind is torch.Tensor and value.is_shared():
        return _contents(value.detach().numpy())
    if kind in (np.ndarray, np.memmap) and not value.flags.owndata and value.flags.writeable:
        return bytes(value.flat[: _MOST_BYTES // value.itemsize].tobytes())
    return None


class SharedEdits:
    """Workers write to shared memory too, and their edits do not count. Contents are taken for
    theirs if they have changed while the loop waited for an epoch's first batch, before any step
    could edit them, and for as long as they change in every epoch. A tensor's count of edits is
    this process's own, and always counts."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        self._written_by_workers: set[str] = set()
        self._changing: set[str] = set()
        self._at_start: dict[str, object] | None = None  # Until the first batch has come.
        self._at_guess: dict[str, object] = {}

    def _marks(self) -> dict[str, object]:
        marks: dict[str, object] = {}
        for path, value in nearest_attributes(self._dataset):
            with IgnoringErrors():  # NumPy lacks some of torch's dtypes.
                if type(value) is torch.Tensor and value.is_shared():
                    marks[_EDITS + path] = _torch.edit_count(value)
                marks[path] = _contents(value)
        return marks

    def _changed_since(self, before: dict[str, object]) -> set[str]:
        now = self._marks()
        return {path for path in before if path in now and now[path] != before[path]}

    def fill(self, wait_for_batch: Callable[[], None]) -> None:
        """Call this for each batch."""
        before, self._at_start = self._at_start, None
        wait_for_batch()
        if before:
            changed = self._changed_since(before)
            self._written_by_workers |= {path for path in changed if not path.startswith(_EDITS)}

    def watch(self, guesses: Iterator[Any], ready: list[Delivery]) -> Iterator[Any]:
        """Call this as an epoch begins. It passes the guesses on, and notes when they start."""
        at_start = self._at_start = self._marks()
        self._at_guess = {}

        def noting_the_first() -> Iterator[Any]:
            if ready and ready[0].number > 0:  # Or the workers may have had nothing to load.
                self._changing = set()
            self._changing |= self._changed_since(at_start)
            self._at_guess = self._marks()
            yield from guesses

        return noting_the_first()

    def exist(self) -> bool:
        theirs = self._written_by_workers & self._changing
        return bool(self._at_guess and self._changed_since(self._at_guess) - theirs)
