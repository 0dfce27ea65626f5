"""Each loader, set up for a job. What it returns gives one epoch each time that it is iterated."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import BatchSampler, RandomSampler

from jobs import Job

WORKERS = 2


class Epochs:
    def __init__(self, begin: Callable[[], Iterator[Any]]) -> None:
        self.begin = begin

    def __iter__(self) -> Iterator[Any]:
        return self.begin()


def size_of(batch: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor))


def load(job: Job, indices: Iterable[int]) -> Any:
    return job.collate_fn([job.dataset[index] for index in indices])


def index_batches(job: Job) -> BatchSampler:
    return BatchSampler(RandomSampler(job.dataset), job.batch_size, drop_last=False)


def like_torch(kind: Any, job: Job, **options: Any) -> Any:
    options = {"num_workers": WORKERS, "shuffle": True, "collate_fn": job.collate_fn, **options}
    return kind(job.dataset, job.batch_size, **options)


def stock(job: Job, **options: Any) -> Any:
    return like_torch(torch.utils.data.DataLoader, job, **options)


def ring(job: Job, **options: Any) -> Any:
    import ringloader

    return like_torch(ringloader.DataLoader, job, **options)


def torchdata(job: Job) -> Any:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return like_torch(StatefulDataLoader, job, persistent_workers=True)


def spdl_builder(job: Job) -> Any:
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(index_batches(job), continuous=True)
    return builder.pipe(functools.partial(load, job), concurrency=WORKERS).add_sink(2 * WORKERS)


def spdl_threads(job: Job) -> Any:
    return spdl_builder(job).build(num_threads=WORKERS)


def spdl_arena(job: Job) -> Any:
    """Its threads in one subprocess, which sends batches through a pool of segments."""
    from spdl.pipeline import SharedMemorySegmentPool, run_pipeline_in_subprocess

    room = 2 * size_of(load(job, range(job.batch_size))) + 2**20
    arena = SharedMemorySegmentPool(room, count=8)
    config = spdl_builder(job).get_config()
    return run_pipeline_in_subprocess(config, num_threads=WORKERS, arena=arena)


def collate_to_arrays(collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    torch.set_num_threads(1)
    return tree_map_only(torch.Tensor, torch.Tensor.numpy, collate_fn(list(samples)))


def grain_processes(job: Job) -> Epochs:
    """One endless stream, whose batches are NumPy arrays, which Grain sends by shared memory."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batch_fn = functools.partial(collate_to_arrays, job.collate_fn)
    batches = grain.MapDataset.source(job.dataset).shuffle(seed=0).repeat()
    batches = batches.batch(job.batch_size, batch_fn=batch_fn)
    stream = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    options = grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=2)
    arrays = iter(stream.mp_prefetch(options))
    tensors = (tree_map_only(np.ndarray, torch.as_tensor, batch) for batch in arrays)
    return Epochs(lambda: itertools.islice(tensors, len(index_batches(job))))


# A name, the package that it needs, and how it is set up.
CONTENDERS: dict[str, tuple[str, Callable[[Job], Iterable[Any]]]] = {
    "ringloader": ("ringloader", ring),
    "ringloader, persistent": ("ringloader", functools.partial(ring, persistent_workers=True)),
    "ringloader, no workers": ("ringloader", functools.partial(ring, num_workers=0)),
    "torch": ("torch", stock),
    "torch, persistent": ("torch", functools.partial(stock, persistent_workers=True)),
    "torch, no workers": ("torch", functools.partial(stock, num_workers=0)),
    "torchdata, persistent": ("torchdata", torchdata),
    "SPDL, threads": ("spdl", spdl_threads),
    "SPDL, arena": ("spdl", spdl_arena),
    "Grain": ("grain", grain_processes),
}
