"""The options that ringloader adds to torch's."""

from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset


class Options(NamedTuple):
    device: torch.device | None = None
    seed_per_batch: bool = False
    max_worker_restarts: int = 0

    @classmethod
    def of(cls, loader: Any) -> "Options":
        """Reads and checks the attributes of one of our loaders."""
        restarts = loader.max_worker_restarts
        if isinstance(restarts, bool) or not isinstance(restarts, int) or restarts < 0:
            raise ValueError(f"max_worker_restarts should be a non-negative int, not {restarts!r}")
        if not isinstance(loader.seed_per_batch, bool):
            raise ValueError(f"seed_per_batch should be a bool, not {loader.seed_per_batch!r}")
        for name in ("seed_per_batch", "max_worker_restarts"):
            if getattr(loader, name) and isinstance(loader.dataset, IterableDataset):
                raise ValueError(
                    f"{name} needs a map-style dataset: a batch of an IterableDataset depends on "
                    "all that its worker has read before, so no other worker can load it"
                )
        device = None if loader.device is None else torch.device(loader.device)
        return cls(device, loader.seed_per_batch, restarts)
