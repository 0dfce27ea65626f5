"""Gathers what a `Stats` holds."""

import os
from typing import Any

from torch.utils.data import Subset

from .. import _torch
from .._cached_dataset import CachedDataset
from .._images.findings import steps_in
from .._inspect import launcher
from .._iteration.loader_state import LoaderState
from .._iteration.sources import starts_processes
from .._job.batch_loader import loads_one_by_one
from .._random.seeds import keys_of
from .._stats import Stats
from .._threaded_dataset import ThreadedDataset
from .._workers.restarts import Restarts


def usable_cores() -> int:
    """This process's share of the cores, where a launcher has put several ranks on the machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // launcher.ranks_on_this_machine())


def traits_of(loader: Any) -> frozenset[str]:
    """What the verdict has to know, so that it advises nothing that is in use or cannot be."""
    dataset, is_stream = loader.dataset, _torch.reads_a_stream(loader)
    traits = {
        "stream": is_stream,
        "persistent_workers": loader.persistent_workers,
        "__getitems__": not (
            is_stream or (_torch.is_batched(loader) and loads_one_by_one(dataset))
        ),
    }
    while isinstance(dataset, (Subset, CachedDataset, ThreadedDataset)):
        for kind in (CachedDataset, ThreadedDataset):
            traits[kind.__name__] = traits.get(kind.__name__) or isinstance(dataset, kind)
        dataset = dataset.dataset
    return frozenset(name for name, holds in traits.items() if holds)


def why_left_alone(loader: Any) -> str | None:
    """Why no batch of this loader can come through the ring, as far as its attributes tell."""
    if loader.num_workers == 0:
        return (
            "This loader has no workers (num_workers=0), so the loop waits for all of its work. "
            "ringloader.compare(loader) shows whether workers would help."
        )
    if not starts_processes(loader):
        return "This loader's workers are threads, which have no use for the ring."
    return None


def stats_of(state: LoaderState, traits: frozenset[str], left_alone: str | None) -> Stats:
    fields = state.history.stats()
    if fields["prefetch_hits"] or fields["prefetch_misses"] or state.prefetch.skips:
        traits |= {"prefetch_next_epoch"}
    first_fetches = fields["first_fetch_seconds"]
    fields["slowest"] = [(seconds, keys_of(request)) for seconds, request in fields["slowest"]]
    # A sample is not to blame for opening the dataset, which each worker's first one may do.
    fields["slowest_samples"] = tuple(
        (seconds, keys_of(request)[place])
        for seconds, request, place, is_first in fields["slowest_samples"]
        if hasattr(keys_of(request), "__getitem__")
        and not (is_first and min(first_fetches) > seconds / 2)
    )
    return Stats(
        **fields,
        cores=usable_cores(),
        traits=traits,
        left_alone=left_alone,
        prefetch_skips=tuple(state.prefetch.skips.most_common()),
        restart_reasons=tuple(Restarts.of(state.history).reasons.most_common()),
        bad_samples=tuple(state.bad_samples),
        image_steps=steps_in(state.image_facts),
    )
