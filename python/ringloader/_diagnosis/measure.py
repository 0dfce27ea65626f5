"""Gathers what a `Stats` holds."""

import os
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Subset

from .. import _settings, _torch
from .._cached_dataset import CachedDataset
from .._images.findings import steps_in
from .._inspect import launcher
from .._iteration.loader_state import LoaderState
from .._iteration.sources import starts_processes
from .._job.batch_loader import loads_one_by_one
from .._random.seeds import keys_of
from .._signals import IgnoringErrors
from .._stats import Stats
from .._stats.advice import Circumstances
from .._threaded_dataset import ThreadedDataset
from .._workers.restarts import Restarts
from .obstacles import TRIAL_SECONDS, is_sharded_by_library, why_no_workers


def usable_cores() -> int:
    """This process's share of the cores, where a launcher has put several ranks on the machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // launcher.ranks_on_this_machine())


def traits_of(loader: Any) -> frozenset[str]:
    """What the verdict has to know, so that it advises nothing that is in use or cannot be."""
    dataset, is_stream = loader.dataset, _torch.reads_a_stream(loader)
    times_samples = is_stream or (_torch.is_batched(loader) and loads_one_by_one(dataset))
    traits = {"stream"} if is_stream else set()
    traits |= {"persistent_workers"} if loader.persistent_workers else set()
    traits |= set() if times_samples else {"__getitems__"}
    wrappers = (CachedDataset, ThreadedDataset)
    while isinstance(dataset, (Subset, *wrappers)):
        traits |= {kind.__name__ for kind in wrappers if isinstance(dataset, kind)}
        dataset = dataset.dataset
    return frozenset(traits)


def title_of(loader: Any) -> str:
    batch_size = getattr(_torch.index_sampler(loader), "batch_size", None)
    arguments = [type(loader.dataset).__name__, f"num_workers={loader.num_workers}"]
    if batch_size is not None:
        arguments.insert(1, f"batch_size={batch_size}")
    return f"{type(loader).__name__}({', '.join(arguments)})"


def one_line_on(error: Exception) -> str:
    """A worker's error holds its whole traceback, which ends with what was raised there."""
    name, lines = type(error).__name__, str(error).splitlines() or [""]
    raised = [line for line in lines if line.partition(":")[0].endswith(name)]
    return (raised[-1] if raised else f"{name}: {lines[0]}").rstrip(".")


def why_not_tunable(loader: Any) -> str | None:
    """Why the patch cannot set this loader's workers, whatever its dataset."""
    maker = getattr(getattr(type(loader), "_get_iterator", None), "__module__", "")
    if not isinstance(loader, DataLoader) or not maker.startswith(("torch.", "ringloader.")):
        return "the loader makes its iterators in a way of its own"
    return None


class Description(NamedTuple):
    """What a `Stats` says of the loader itself. It does not keep the loader alive."""

    traits: frozenset[str]
    left_alone: str | None
    circumstances: Circumstances


def _why_left_alone(loader: Any) -> str | None:
    """Why no batch of this loader can come through the ring, as far as its attributes tell."""
    if loader.num_workers == 0:
        return "This loader has no workers (num_workers=0), so its batches need no ring."
    if not starts_processes(loader):
        return "This loader's workers are threads, which have no use for the ring."
    return None


def describe(loader: Any) -> Description:
    state, traits, samples = LoaderState.of(loader), traits_of(loader), None
    if not traits & {"stream", "CachedDataset"}:
        with IgnoringErrors():
            samples = len(loader.dataset)
    obstacle = why_not_tunable(loader) if _settings.is_under_run else None
    if loader.num_workers == 0 and obstacle is None:
        if state.why_no_workers is ...:  # That walks the whole dataset.
            state.why_no_workers = why_no_workers(loader)
        obstacle = state.why_no_workers
    needs_trial = "stream" in traits and not is_sharded_by_library(loader.dataset)
    circumstances = Circumstances(
        gives_flags=_settings.is_under_run,
        prefetch_factor=loader.prefetch_factor or 2,
        samples=samples,
        is_batched=_torch.is_batched(loader),
        why_no_workers=obstacle,
        trial_seconds=TRIAL_SECONDS if needs_trial else None,
        refusal=state.refusal,
    )
    return Description(traits, _why_left_alone(loader), circumstances)


def stats_of(state: LoaderState, description: Description) -> Stats:
    fields, traits = state.history.stats(), description.traits
    if not fields.pop("has_workers"):
        traits |= {"no workers"}
    if fields["prefetch_hits"] or fields["prefetch_misses"] or state.prefetch.skips:
        traits |= {"prefetch_next_epoch"}
    fields["slowest"] = [(seconds, keys_of(request)) for seconds, request in fields["slowest"]]
    fields["slowest_samples"] = tuple(
        (seconds, keys[place])
        for seconds, request, place in fields["slowest_samples"]
        if hasattr(keys := keys_of(request), "__getitem__") and type(keys) is not str
    )
    return Stats(
        **fields,
        cores=usable_cores(),
        traits=traits,
        left_alone=description.left_alone,
        prefetch_skips=tuple(state.prefetch.skips.most_common()),
        restart_reasons=tuple(Restarts.of(state.history).reasons.most_common()),
        bad_samples=tuple(state.bad_samples),
        image_steps=steps_in(state.image_facts),
        _circumstances=description.circumstances,
    )
