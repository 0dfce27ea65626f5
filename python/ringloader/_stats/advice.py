"""Adds to the engine's diagnosis what a Python program can do about it.

Under `ringloader run` the script is taken for one that cannot be edited, and the advice is a flag.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from .. import _settings
from .._core import Cause, Diagnosis
from .._images.findings import describe_steps
from .caching import find_room

if TYPE_CHECKING:
    from . import Stats

_SHORT_EPOCH_SECONDS = 2  # Starting workers for each epoch would take a good part of it.
_MOST_STEPS_NAMED = 3
_LARGEST_PREFETCH_FACTOR = 32


class Circumstances(NamedTuple):
    """What decides, beside the figures and the traits, whether a remedy can be had."""

    gives_flags: bool = False
    prefetch_factor: int = 2
    samples: int | None = None  # The dataset's length, if it is of a kind that can be cached.
    is_batched: bool = True
    why_no_workers: str | None = None
    refusal: str | None = None  # Why the loader has not been given what the patch asks for.
    cache_finding: str | None = None  # What `profile()` has found out about caching.
    is_rebuilt: bool = False  # The script builds the loader anew for each epoch.


def _spelled(stats: "Stats", **options: int) -> str:
    if stats._circumstances.gives_flags:
        return " ".join(
            _settings.flag_of(name) + ("" if value is True else f" {value}")
            for name, value in options.items()
        )
    return " and ".join(f"{name}={value}" for name, value in options.items())


def _workers(stats: "Stats", count: int) -> str:
    """The options that give the loader that many workers. Empty if it cannot have them."""
    if not count or stats._circumstances.why_no_workers or stats._circumstances.refusal:
        return ""
    options = {"num_workers": count}
    seconds = stats.wait_seconds + stats.compute_seconds
    is_short = stats.epochs > 1 and seconds < _SHORT_EPOCH_SECONDS * stats.epochs
    if is_short and "persistent_workers" not in stats.traits:
        options["persistent_workers"] = True
    return _spelled(stats, **options)


def _try_workers(stats: "Stats", count: int) -> str:
    if options := _workers(stats, count):
        return f"Try {options}{', with as many shards' if 'stream' in stats.traits else ''}."
    reason = stats._circumstances.why_no_workers
    if count and reason and not stats._circumstances.refusal:
        return f"Workers would help, about {count} of them, but {reason}."
    return ""


def _profile(stats: "Stats") -> str:
    if stats._circumstances.cache_finding is not None:  # It has been run.
        return ""
    how = "--profile" if stats._circumstances.gives_flags else "ringloader.profile(loader)"
    return f"{how} shows which steps take the time."


def _slow_sample(stats: "Stats", workers: int) -> list[str]:
    if "no workers" in stats.traits:
        return [_try_workers(stats, workers)]
    if not stats._circumstances.gives_flags:
        return ["If the order may vary, in_order=False lets other batches pass."]
    # Workers that have time to spare can load enough batches ahead to last through the slow one.
    step = (stats.compute_seconds + stats.device_busy_seconds) / stats.batches
    ahead = stats.slowest[0][0] / max(step * len(stats.worker_batches), 1e-9)
    factor = min(math.ceil(ahead) + 1, _LARGEST_PREFETCH_FACTOR)
    if (
        stats.idle_seconds < stats.wait_seconds / 2
        or factor <= stats._circumstances.prefetch_factor
    ):
        return []
    return [f"Until then, try {_spelled(stats, prefetch_factor=factor)}."]


def _slow_start(stats: "Stats", workers: int) -> list[str]:
    traits, circumstances = stats.traits, stats._circumstances
    is_kept = bool(traits & {"persistent_workers", "no workers"})
    if circumstances.is_rebuilt and not is_kept:
        return ["The script builds this loader anew each time, so no worker can be kept."]
    options = {} if is_kept else {"persistent_workers": True}
    if not traits & {"stream", "prefetch_next_epoch", "no workers"}:
        options["prefetch_next_epoch"] = True
    if options and (is_kept or not circumstances.refusal):
        return [f"{'Add' if circumstances.gives_flags else 'Set'} {_spelled(stats, **options)}."]
    if "stream" in traits:
        return ["Open the stream faster, shrink its shuffle buffer, or make epochs longer."]
    tried = "Loading ahead has not hidden that, so make" if is_kept and stats.worker_batches else ""
    return [f"{tried or 'Make'} the sampler's start cheaper."]


def _idle_workers(stats: "Stats", workers: int) -> list[str]:
    more = _spelled(stats, prefetch_factor=4 * stats._circumstances.prefetch_factor)
    return [f"Try {more}, or larger batches."]


def _sending(stats: "Stats", workers: int) -> list[str]:
    return ["Send less, and put it in tensors or arrays, since other objects have to be pickled."]


def _collating(stats: "Stats", workers: int) -> list[str]:
    rewrite = (
        "Have it work on whole tensors, or move its work for each sample into the dataset, where "
        "it can be done once."
    )
    rewrite *= not stats._circumstances.gives_flags
    return [rewrite, _try_workers(stats, workers), _profile(stats)]


def _storage(stats: "Stats", workers: int) -> list[str]:
    if "stream" in stats.traits or stats._circumstances.gives_flags:
        return [_try_workers(stats, workers)]
    threads = "Wrap the dataset in ringloader.ThreadedDataset"
    if "ThreadedDataset" in stats.traits:
        threads = "Give the ThreadedDataset more threads"
    options = _workers(stats, workers)
    return [f"{threads}, or try {options}." if options else f"{threads}."]


def _spare_cores(stats: "Stats", workers: int) -> list[str]:
    can_have_them = _workers(stats, workers)
    return [_try_workers(stats, workers), "" if can_have_them else _profile(stats)]


def _cache_bytes(stats: "Stats") -> int | None:
    """What the samples would take as they are delivered. None if the cache would refuse them."""
    circumstances = stats._circumstances
    keys = stats.slowest[0][1] if stats.slowest else [0]
    keys = keys if circumstances.is_batched else [keys]
    if circumstances.samples is None or not isinstance(keys, (list, tuple, range)) or not keys:
        return None
    if not all(hasattr(key, "__index__") and not getattr(key, "ndim", 0) for key in keys):
        return None
    return stats.bytes * circumstances.samples // (stats.batches * len(keys))


def _saturated_cores(stats: "Stats", workers: int) -> list[str]:
    if finding := stats._circumstances.cache_finding:
        return [finding]
    if stats._circumstances.gives_flags:
        return [_profile(stats)]
    do_less = "Do less for each sample, or do it before training."
    if (size := _cache_bytes(stats)) is None:
        return [do_less, _profile(stats)]
    cache, remark = find_room(size)
    once = f"Do the repeatable steps once, with {cache}, and give the random ones to its transform."
    return [once if cache else do_less, remark, _profile(stats)]


_REMEDIES: dict[Cause, Callable[["Stats", int], list[str]]] = {
    Cause.SLOW_SAMPLE: _slow_sample,
    Cause.EPOCH_START: _slow_start,
    Cause.IDLE_WORKERS: _idle_workers,
    Cause.SENDING: _sending,
    Cause.COLLATING: _collating,
    Cause.STORAGE: _storage,
    Cause.SPARE_CORES: _spare_cores,
    Cause.SATURATED_CORES: _saturated_cores,
}


def verdict_on(stats: "Stats", diagnosis: Diagnosis) -> str:
    if stats.batches == 0:
        return stats.left_alone or diagnosis.finding
    sentences = [diagnosis.finding]
    if remedy := _REMEDIES.get(diagnosis.cause):
        sentences += remedy(stats, diagnosis.workers)
    if diagnosis.cause != Cause.NONE:
        _, others = describe_steps(stats.image_steps)
        sentences += [f"The native kernels do not run {one}." for one in others[:_MOST_STEPS_NAMED]]
    if diagnosis.workers and stats.starved_seconds > stats.cpu_seconds > stats.wait_seconds / 20:
        sentences.append("Workers gain less while other programs keep the cores as busy as now.")
    text = " ".join(filter(None, [*sentences, stats._circumstances.refusal]))
    return text.replace("to spare. Try", "to spare: try")
