"""Brings the moments of all ranks to rank 0, which writes the checkpoint.

A checkpoint may be saved by one rank alone, on an exception or in a signal handler, and a
collective would then hang before the file is written. So the moments travel through the job's
key-value store, where rank 0 can give up waiting.
"""

import pickle
import time
import warnings
from typing import Any

from ... import _torch
from ..._inspect import launcher

PATIENCE = 15.0  # Seconds.
_PIECE = 1 << 22  # The store refuses a message of more than 8 MiB.


def collect(own: Any, place: str, rank: int, world_size: int) -> list[Any]:
    """The values that all ranks give for this place, on rank 0. Otherwise only `own`."""
    if world_size == 1 or not launcher.has_process_group():
        return [own]
    store = _torch.default_store()
    keys = [f"ringloader/{place}/{other}" for other in range(1, world_size)]
    try:
        if rank == 0:
            return [own, *_receive(store, keys)]
        _send(store, keys[rank - 1], pickle.dumps(own))
    except (RuntimeError, TimeoutError) as error:  # The store's host may have died.
        warnings.warn(
            f"This checkpoint holds the loaders' states of rank 0 alone: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
    return [own]


def _send(store: Any, key: str, data: bytes) -> None:
    store.set(key, data[:_PIECE])
    for start in range(_PIECE, len(data), _PIECE):
        store.append(key, data[start : start + _PIECE])
    store.set(f"{key}/whole", b"1")


def _receive(store: Any, keys: list[str]) -> list[Any]:
    flags, deadline = [f"{key}/whole" for key in keys], time.monotonic() + PATIENCE
    while not store.check(flags):
        if time.monotonic() > deadline:
            raise TimeoutError(f"another rank has not saved it within {PATIENCE:g} seconds")
        time.sleep(0.005)
    values = [pickle.loads(store.get(key)) for key in keys]
    for key in [*flags, *keys]:
        store.delete_key(key)
    return values
