"""What a worker does for a torch DataLoader."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch.utils.data import IterDataPipe, _DatasetKind, _utils
from torch.utils.data.graph_settings import apply_random_seed

from .. import _core, _seeds
from .._workers.main import Cancelled, Exhausted
from .collate import Collator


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
        self._divert_shared_storage()
        torch._C._set_worker_signal_handlers()
        torch.multiprocessing._set_thread_name("pt_data_worker")
        torch.set_num_threads(1)
        _seeds.seed_worker(setup["base_seed"], index)
        self._seed_datapipe(setup["shared_seed"])
        _utils.worker._worker_info = _utils.worker.WorkerInfo(
            id=index,
            num_workers=self.num_workers,
            seed=setup["base_seed"] + index,
            dataset=self.dataset,
        )
        if self.worker_init_fn is not None:
            self.worker_init_fn(index)
        if setup["random_state"] is not None:
            _seeds.set_state(setup["random_state"])

    def _divert_shared_storage(self) -> None:
        """In a worker, torch's collate functions and those of MONAI and PyG get their memory from
        `_new_shared`. If a later torch stops calling it, their batches are copied once."""
        claim, thread = self._loop.claim_storage, threading.get_ident()
        original: Any = torch.UntypedStorage._new_shared

        def new_shared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
            if threading.get_ident() == thread and torch.device(device).type == "cpu":
                return claim(size)
            return original(size, device=device)

        torch.UntypedStorage._new_shared = classmethod(new_shared)  # type: ignore[method-assign, assignment]

    def _seed_datapipe(self, seed: int | None) -> None:
        if seed is not None and isinstance(self.dataset, IterDataPipe):
            self.dataset = apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))

    def begin_epoch(self, epoch: Epoch) -> None:
        self._seed = epoch["seed"]
        self._seed_datapipe(epoch["shared_seed"])
        self._collator = Collator(self._loop, self.collate_fn)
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
        if not self.auto_collation:
            return self._collator.collate(self._fetcher.fetch(request))
        if (batch := self._collator.gather(self.dataset, request)) is not None:
            return batch
        if getattr(self.dataset, "__getitems__", None):
            return self._collator.collate(self._fetcher.fetch(request))
        if (samples := self._loop.fetch(self.dataset, request, self._collator.is_default)) is None:
            raise Cancelled
        return self._collator.collate(samples)

    def _load_next(self, request: Any) -> Any:
        if not self._exhausted:
            try:
                return self._collator.collate(self._fetcher.fetch(request))
            except StopIteration:
                self._exhausted = True
        raise Exhausted

    def hand_over(self) -> dict[str, Any]:
        return _seeds.get_state()

    def stop(self) -> None:
        _utils.worker._worker_info = None
        if "_new_shared" in vars(torch.UntypedStorage):
            del torch.UntypedStorage._new_shared
