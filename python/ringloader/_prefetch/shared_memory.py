"""Notices edits of the memory that the program shares with its workers.

A shared epoch counter is the usual way to reach persistent workers. Batches that were loaded ahead
have not seen such an edit, and so have to be dropped. Nobody can tell who has written to shared
memory, so the workers' own writes count too.
"""

import itertools
import types
from collections.abc import Mapping
from typing import Any

import torch

from .. import _torch
from .._inspect.installed import InstalledState
from .._inspect.layout import memory_of
from .._inspect.objects import Snapshot
from .inputs import Inputs

# Each epoch reads all of it twice, and more would take longer than loading ahead can save.
_MOST_BYTES, _MOST_PIECES = 256 << 20, 1000
_MOST_FLAG_BYTES, _MOST_FLAGS = 1 << 16, 64

Hashes = dict[str, object]


def _size_of(value: object) -> int:
    return memory.size if (memory := memory_of(value)) else 0


def flags_among(shared: Mapping[str, Any]) -> dict[str, Any]:
    """The pieces that are small enough for workers to read with each batch that they load ahead."""
    small = (item for item in shared.items() if _size_of(item[1]) <= _MOST_FLAG_BYTES)
    return dict(itertools.islice(small, _MOST_FLAGS))


def hashes_of(pieces: Mapping[str, Any]) -> Hashes:
    """A hash of each, which is the same in every process. None for one that cannot be read."""
    numbered = {str(place): piece for place, piece in enumerate(pieces.values())}
    snapshot = Snapshot(types.SimpleNamespace(**numbered), "piece", most_bytes=_MOST_BYTES)
    hashes = snapshot.hashes | dict.fromkeys(snapshot.unread)
    return {name: hashes[f"piece.{place}"] for place, name in enumerate(pieces)}


class SharedEdits:
    """Workers keep the objects that they were started with, so one walk finds them for good."""

    def __init__(self, inputs: Inputs) -> None:
        self.pieces = inputs.shared | InstalledState(inputs.libraries).shared_memory
        self.obstacle = inputs.obstacle
        self._caches = inputs.caches
        size = sum(map(_size_of, inputs.shared.values()))
        if size > _MOST_BYTES or len(self.pieces) > _MOST_PIECES:
            self.obstacle = "the dataset has more shared memory than is worth checking for edits"
        self.hashes: Hashes = {}
        self._latest: Hashes = {}

    def changed_since_prefetch(self) -> str | None:
        """The name of a piece that has changed since the last call, or of a cache that has been
        cleared. A tensor's count of edits also shows one that has been undone."""
        self.hashes = hashes_of(self.pieces)
        now = self.hashes | {
            name: one._cache.store.generation for name, one in self._caches.items()
        }
        for name, piece in self.pieces.items():
            if isinstance(piece, torch.Tensor) and now[name] is not None:
                now[name] = now[name], _torch.edit_count(piece)
        before, self._latest = self._latest, now
        changed = (name for name, one in now.items() if one is None or one != before.get(name))
        return next(changed, None)
