"""The three global generators that datasets draw from: torch's, NumPy's and Python's."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.random  # NumPy would import it on first use, which is anew in every forked worker.
import torch

_LOW_WORD = 0xFFFFFFFF


@contextlib.contextmanager
def _no_tracebacks() -> Iterator[None]:
    """For each kind of device, seeding formats the stack, which takes a new process 3 ms."""
    before = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        del sys.tracebacklimit
        if before is not None:
            sys.tracebacklimit = before


def seed_worker(base_seed: int, index: int) -> None:
    """Seeds as torch seeds worker number `index`."""
    random.seed(base_seed + index)
    with _no_tracebacks():
        torch.manual_seed(base_seed + index)
    entropy = [index, base_seed & _LOW_WORD, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


def seed_batch(seed: int) -> None:
    """Saved loader states depend on this: never change it."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    # The third word keeps NumPy's stream apart from Python's, which has the same algorithm.
    np.random.seed([seed & _LOW_WORD, seed >> 32, 1])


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


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Leaves the generators as they were."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)
