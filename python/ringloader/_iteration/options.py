"""The options that ringloader adds to torch's."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

_LARGEST_COUNT = 2**31 - 1


def _check_count(name: str, value: Any) -> None:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} should be an int, not {value!r}") from None
    if not 0 <= number <= _LARGEST_COUNT:
        raise ValueError(f"{name} should be between 0 and {_LARGEST_COUNT}, not {value!r}")


def check_arguments(loader: Any) -> None:
    """Refuses the values that torch accepts at first, and later fails on or ignores."""
    _check_count("num_workers", loader.num_workers)
    if loader.num_workers == 0:
        return
    _check_count("prefetch_factor", loader.prefetch_factor)
    try:
        is_seconds = not math.isnan(loader.timeout) and loader.timeout >= 0
    except (TypeError, OverflowError):
        is_seconds = False
    if not is_seconds:
        raise ValueError(
            f"timeout should be a non-negative number of seconds, not {loader.timeout!r}"
        )


def _device_of(value: Any) -> torch.device | None:
    try:
        return None if value is None else torch.device(value)
    except TypeError:
        raise TypeError(
            f"device should be a torch.device, a str or an int, not {value!r}"
        ) from None


def mark_as_own_shuffle(sampler: object) -> None:
    """Notes that `shuffle=True` made this sampler. The note is on the sampler, because that is what
    frameworks pass on when they rebuild a loader."""
    vars(sampler)["_made_by_shuffle"] = True


class Options(NamedTuple):
    device: torch.device | None = None
    seed_per_batch: bool = False
    max_worker_restarts: int = 0
    prefetch_next_epoch: bool = False
    shuffles_itself: bool = False  # The sampler is what `shuffle=True` made.

    @classmethod
    def of(cls, loader: Any) -> "Options":
        """Reads and checks the attributes of one of our loaders."""
        check_arguments(loader)
        restarts = loader.max_worker_restarts
        if isinstance(restarts, bool) or not isinstance(restarts, int) or restarts < 0:
            raise ValueError(f"max_worker_restarts should be a non-negative int, not {restarts!r}")
        _check_count("max_worker_restarts", restarts)
        if not isinstance(loader.seed_per_batch, bool):
            raise ValueError(f"seed_per_batch should be a bool, not {loader.seed_per_batch!r}")
        for name in ("seed_per_batch", "max_worker_restarts"):
            if getattr(loader, name) and isinstance(loader.dataset, IterableDataset):
                raise ValueError(
                    f"{name} needs a map-style dataset: a batch of an IterableDataset depends on "
                    "all that its worker has read before, so no other worker can load it"
                )
        ahead = loader.prefetch_next_epoch
        if not isinstance(ahead, bool):
            raise ValueError(f"prefetch_next_epoch should be a bool, not {ahead!r}")
        if ahead and isinstance(loader.dataset, IterableDataset):
            raise ValueError(
                "prefetch_next_epoch needs a map-style dataset: what has been read from an "
                "IterableDataset cannot be checked, or put back"
            )
        if ahead and not loader.persistent_workers:
            raise ValueError(
                "prefetch_next_epoch needs persistent_workers=True and num_workers > 0, since the "
                "workers of one epoch load the first batches of the next"
            )
        shuffles = getattr(loader.sampler, "_made_by_shuffle", False) is True
        return cls(_device_of(loader.device), loader.seed_per_batch, restarts, ahead, shuffles)
