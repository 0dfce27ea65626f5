"""The states of the global generators."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .. import _torch


def get_state() -> dict[str, Any]:
    """Of types that `torch.load(weights_only=True)` accepts."""
    name, words, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "numpy": (name, torch.from_numpy(np.asarray(words, np.int64)), *rest),
        "python": random.getstate(),
    }


def set_state(state: dict[str, Any]) -> None:
    name, words, *rest = state["numpy"]
    torch.set_rng_state(state["torch"].cpu())
    np.random.set_state((name, words.cpu().numpy().astype(np.uint32), *rest))
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))


def continue_from(state: dict[str, Any]) -> None:
    """As `set_state`, but `torch.initial_seed()` stays this worker's own."""
    set_state({**state, "torch": _torch.with_current_initial_seed(state["torch"])})


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Leaves the generators as they were."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)
