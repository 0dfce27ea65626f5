"""What a worker does for a torch DataLoader."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch.utils.data import Dataset, IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_random_seed, apply_sharding

from .. import _core, _torch
from .._images.findings import Facts
from .._inspect.objects import Part, walk
from .._random import states
from .._random.seeds import batch_seed, keys_of, seed_batch, seed_worker
from .._workers.main import Exhausted, WithFindings
from .batch_loader import BatchLoader
from .stream import StreamReader
from .watcher import Hashes, Watcher

DATAPIPES = (IterDataPipe, MapDataPipe)


class EpochArgument(TypedDict):
    shared_seed: int | None  # What a DataPipe shuffles by. None where the last one still holds.
    resume: Any
    skips_bad_samples: bool
    image_facts: Facts  # What the loader has found out about its image steps so far.


def seed_datapipe(dataset: Any, seed: int | None) -> None:
    if seed is not None and isinstance(dataset, IterDataPipe):
        apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def _holds_no_dataset(part: Part) -> bool:
    value: Any = part.value
    kinds = set(map(type, value)) if type(value) in (list, tuple) else [type(value)]
    return part.parent is not None and not any(issubclass(kind, Dataset) for kind in kinds)


@dataclass(eq=False)
class TorchJob:
    dataset: Any
    is_stream: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    worker_init_fn: Callable[[int], None] | None
    world_size: int
    rank: int
    watcher: Watcher | None = None

    def _walked(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("dataset", "collate_fn", "worker_init_fn")}

    def start(self, loop: _core.WorkerLoop, start: _core.Start, setup: int | None) -> None:
        """`setup` is the first epoch's shared seed."""
        index, workers = start.index, start.workers
        self._loop = loop
        self._index = index
        self._batches = BatchLoader(loop, self.collate_fn)
        _torch.name_worker_thread()
        torch.set_num_threads(1)
        seed_worker(start.base_seed, index)
        seed_datapipe(self.dataset, setup)
        _torch.set_worker_info(
            id=index, num_workers=workers, seed=start.base_seed + index, dataset=self.dataset
        )
        if isinstance(self.dataset, DATAPIPES):
            shard = index * self.world_size + self.rank
            apply_sharding(self.dataset, workers * self.world_size, shard)
        if self.watcher is not None:
            self.watcher.begin(self.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(index)

    def begin_epoch(self, argument: EpochArgument) -> Any:
        seed_datapipe(self.dataset, argument["shared_seed"])
        self._batches.skips_bad_samples = argument["skips_bad_samples"]
        self._batches.images.findings.begin_epoch(argument["image_facts"])
        if self.is_stream:
            self._reader: StreamReader | None = self._open_stream(argument)

    def _open_stream(self, argument: EpochArgument) -> StreamReader:
        return StreamReader(self.dataset, self.batched, self.drop_last)

    def load(self, number: int, request: Any, seeds: _core.BatchSeeds | None) -> Any:
        if self.watcher is not None:
            self.watcher.count_batch()
        batches = self._batches
        if self.is_stream:
            batch = self._load_next(request)
        else:
            if seeds is not None:
                seed_batch(batch_seed(seeds, number, request))
                request = keys_of(request)
            batch = batches.load(self.dataset, request, self.batched)
        findings = batches.images.findings
        return WithFindings(batch, findings.take_news()) if findings.news else batch

    def _load_next(self, request: Any) -> Any:
        if self._reader is not None:
            try:
                return self._batches.read(self._reader, request)
            except StopIteration:
                self._reader = None
        raise Exhausted

    def note(self) -> bytes | None:
        return None

    def inspect(self, question: Hashes) -> dict[str, bool] | None:
        return None if self.watcher is None else self.watcher.compare(question)

    def hand_over(self) -> dict[str, Any]:
        return states.pack()

    def take_over(self, state: dict[str, Any]) -> None:
        states.continue_from(state)

    def owned_objects(self) -> Iterator[object]:
        """The dataset, those that it wraps, and functions that are objects with a state."""
        yield from (part.value for part in walk(self.dataset, ignore=_holds_no_dataset))
        for function in (self.collate_fn, self.worker_init_fn):
            if not (inspect.isroutine(function) or inspect.isclass(function)):
                yield function

    def stop(self) -> None:
        """A stream's `finally` blocks run now, while `get_worker_info()` still answers."""
        self._reader = None
        _torch.set_worker_info()
        self._batches.close()
