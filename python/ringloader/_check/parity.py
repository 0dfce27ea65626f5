"""Runs one job under torch's loader and under ringloader, and compares the batches."""

import functools
import multiprocessing
import random
from typing import Any

import numpy as np
import torch
import torch.utils.data

from .._loader import DataLoader
from .outcome import Failed

_EPOCHS = 2
_TIMEOUT_SECONDS = 40


class Mixed(torch.utils.data.Dataset[dict[str, Any]]):
    """Large and small samples that draw from each global generator."""

    def __len__(self) -> int:
        return 62

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {
            "image": torch.rand(3, 96, 96),
            "array": np.random.rand(5),
            "weight": random.random(),
            "label": index,
            "name": f"sample {index}",
        }


def _batches(kind: Any, method: str) -> list[dict[str, Any]]:
    """It keeps every batch to the end, so one that is overwritten shows."""
    loader = kind(
        Mixed(),
        batch_size=4,
        shuffle=True,
        num_workers=2,
        timeout=_TIMEOUT_SECONDS,
        multiprocessing_context=method,
        generator=torch.Generator().manual_seed(0),
    )
    try:
        return [batch for _ in range(_EPOCHS) for batch in loader]
    finally:
        if kind is DataLoader:
            loader.close()


@functools.cache
def _torchs_batches() -> list[dict[str, Any]]:
    """They are the same under every start method, so the quickest one makes them."""
    forks = "fork" in multiprocessing.get_all_start_methods()
    return _batches(torch.utils.data.DataLoader, "fork" if forks else "spawn")


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.dtype == other.dtype and torch.equal(one, other)
    return type(one) is type(other) and bool(one == other)


def check_parity(method: str) -> str:
    expected, got = _torchs_batches(), _batches(DataLoader, method)
    if len(got) != len(expected):
        raise Failed(f"{len(got)} batches came, where torch gives {len(expected)}")
    for number, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        for key in ours.keys() | theirs.keys():
            if not _is_same(ours.get(key), theirs.get(key)):
                raise Failed(f"{key!r} of batch {number} differs from torch's")
    return f"{len(got)} batches of {_EPOCHS} epochs are torch's, bit for bit"
