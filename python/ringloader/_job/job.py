"""What a worker does for a torch DataLoader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch.utils.data import IterDataPipe, _DatasetKind
from torch.utils.data.graph_settings import apply_random_seed

from .. import _core, _seeds, _torch
from .._workers.main import Exhausted
from .collate import BatchLoader


class Setup(TypedDict):
    base_seed: int
    shared_seed: int | None  # For DataPipes.
    random_state: dict[str, Any] | None  # A predecessor's, to go on from.


class Epoch(TypedDict):
    shared_seed: int | None  # None where the one in Setup still holds.
    seed: int | None  # With seed_per_batch.
    resume: Any


def _same(samples: Any) -> Any:
    return samples


@dataclass(eq=False)
class TorchJob:
    dataset: Any
    dataset_kind: int
    auto_collation: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    worker_init_fn: Callable[[int], None] | None
    num_workers: int

    def start(self, loop: _core.WorkerLoop, index: int, setup: Setup) -> None:
        self._loop = loop
        self._index = index
        self._batches = BatchLoader(loop, self.collate_fn)
        _torch.prepare_worker()
        torch.set_num_threads(1)
        _seeds.seed_worker(setup["base_seed"], index)
        self._seed_datapipe(setup["shared_seed"])
        _torch.set_worker_info(
            id=index,
            num_workers=self.num_workers,
            seed=setup["base_seed"] + index,
            dataset=self.dataset,
        )
        if self.worker_init_fn is not None:
            self.worker_init_fn(index)
        if setup["random_state"] is not None:
            _seeds.set_state(setup["random_state"])

    def _seed_datapipe(self, seed: int | None) -> None:
        if seed is not None and isinstance(self.dataset, IterDataPipe):
            self.dataset = apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))

    def begin_epoch(self, epoch: Epoch) -> None:
        self._seed = epoch["seed"]
        self._seed_datapipe(epoch["shared_seed"])
        self._fetcher = _DatasetKind.create_fetcher(
            self.dataset_kind, self._source(epoch), self.auto_collation, _same, self.drop_last
        )
        self._exhausted = False

    def _source(self, epoch: Epoch) -> Any:
        return self.dataset

    def load(self, number: int, request: Any) -> Any:
        if self.dataset_kind == _DatasetKind.Iterable:
            return self._load_next(request)
        if self._seed is not None:
            _seeds.seed_batch(_core.derive_seed(self._seed, number))
        return self._batches.load(self.dataset, request, self.auto_collation)

    def _load_next(self, request: Any) -> Any:
        if not self._exhausted:
            try:
                return self._batches.collate(self._fetcher.fetch(request))
            except StopIteration:
                self._exhausted = True
        raise Exhausted

    def hand_over(self) -> dict[str, Any]:
        return _seeds.get_state()

    def stop(self) -> None:
        _torch.set_worker_info()
        self._batches.close()
