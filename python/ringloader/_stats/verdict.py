"""Reads from a loader's statistics why it is slow, and what would help.

Each rule returns its advice if its cause is the main one. The first such rule wins.
"""

import math
from typing import TYPE_CHECKING

from .._transport.errors import describe_samples

if TYPE_CHECKING:
    from . import Stats

# A loop that waits for less than this share of its time is not held back by its loader.
_NEGLIGIBLE_WAIT = 0.05
MOST_WORKERS = 64
_PROFILE = "ringloader.profile(loader) shows which steps take the time."


def _work(stats: "Stats") -> float:
    return stats.fetch_seconds + stats.collate_seconds + stats.send_seconds


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"


def _too_few_shards(stats: "Stats") -> str | None:
    counts = stats.worker_batches
    if "stream" not in stats.traits or max(counts) < 2 * stats.epochs:
        return None
    busy = sum(count > 0 for count in counts)
    remedy = (
        "Split the data into more shards of even size, at least one for each worker. Until then, "
        "more workers cannot help."
    )
    if busy < len(counts):
        return f"The stream has too few shards: {busy} of {len(counts)} workers get data. {remedy}"
    is_uneven = max(counts) - min(counts) > stats.epochs  # A `break` leaves them one apart.
    if is_uneven and sum(counts) <= 2 / 3 * len(counts) * max(counts):
        return (
            f"The stream has too few shards to share evenly: one worker gave {max(counts)} batches "
            f"and another {min(counts)}. {remedy}"
        )
    return None


def _slow_samples(stats: "Stats") -> str | None:
    """Where samples are not timed one by one, it is the batch that is named."""
    slowest = stats.slowest_samples or (
        stats.slowest if "__getitems__" in stats.traits and not _starts_slowly(stats) else ()
    )
    if not slowest:
        return None
    seconds: dict[str, float] = {}
    slow = [(time, key) for time, key in slowest if time >= slowest[0][0] / 4]
    for time, key in slow:
        seconds.setdefault(describe_samples(key, most=8), time)
    cost = sum(time for time, _ in slow)
    if len(slow) == len(slowest) > len(seconds):  # They recur, and not every time is on the list.
        cost = max(cost, sum(seconds.values()) * stats.epochs)
    others = stats.batches - len(slow)
    usual = max(_work(stats) - cost, 0) / others if others > 0 else math.inf
    if slowest[0][0] < 4 * usual or cost < 0.4 * stats.wait_seconds or len(seconds) > others:
        return None
    first, *more = seconds
    which = "at index" if stats.slowest_samples else "among the indices"
    return (
        f"One slow sample holds up the batches behind it: the one {which} {first} takes "
        f"{_duration(seconds[first])}, and a usual batch {_duration(usual)}. "
        + (f"Others like it are at {', '.join(more)}. " if more else "")
        + "Mend it or leave it out. If the order may vary, in_order=False lets other batches pass."
    )


def _starts_slowly(stats: "Stats") -> bool:
    """Whether the slowest batch may be no more than a worker's first."""
    return (
        bool(stats.slowest) and min(stats.first_fetch_seconds, default=0) > stats.slowest[0][0] / 2
    )


def _slow_start(stats: "Stats") -> str | None:
    workers, traits = len(stats.worker_batches), stats.traits
    is_kept = "persistent_workers" in traits
    slow_firsts = sum(stats.first_fetch_seconds) * (1 if is_kept else stats.epochs)
    later = stats.batches - stats.epochs * workers
    usual = (
        max(_work(stats) - slow_firsts, 0) / later if later > 0 else _work(stats) / stats.batches
    )
    # Any loader takes a batch's time for its first batch. That counts only if it is all the wait.
    is_only_wait = (
        later >= stats.epochs * workers and stats.start_seconds >= 0.8 * stats.wait_seconds
    )
    if not is_only_wait and stats.start_seconds - stats.epochs * usual < stats.wait_seconds / 2:
        return None
    recurring = stats.start_seconds - stats.first_start_seconds
    if is_kept and recurring < stats.first_start_seconds / 2:
        return (
            f"Most of that was the start of the first epoch, {_duration(stats.first_start_seconds)}"
            ", which is paid only once. Measure over more epochs."
        )
    each = recurring / (stats.epochs - 1) if is_kept else stats.start_seconds / stats.epochs
    cause = f"Each epoch starts slowly: its first batch takes {_duration(each)} to come."
    if "stream" in traits and is_kept:
        return f"{cause} Open the stream faster, shrink its shuffle buffer, or make epochs longer."
    if "stream" in traits:
        return f"{cause} Set persistent_workers=True."
    if not is_kept:
        return f"{cause} Set persistent_workers=True and prefetch_next_epoch=True."
    if "prefetch_next_epoch" not in traits:
        return f"{cause} Set prefetch_next_epoch=True."
    return f"{cause} Loading ahead has not hidden that, so make the sampler's start cheaper."


def _idle_workers(stats: "Stats") -> str | None:
    if stats.idle_seconds <= _work(stats):
        return None
    return (
        "The workers are mostly idle, so the time goes to uneven batches, to the sampler or to "
        "receiving batches: try a higher prefetch_factor or larger batches."
    )


def _slow_collate(stats: "Stats") -> str | None:
    work = _work(stats)
    if stats.fetch_seconds >= work / 2:
        return None
    if stats.send_seconds > stats.collate_seconds:
        return (
            f"Sending batches takes {stats.send_seconds / work:.0%} of the workers' time. Send "
            "less, and put it in tensors or arrays, since other objects have to be pickled."
        )
    return (
        f"Most of the work is in collating: collate_fn takes {stats.collate_seconds / work:.0%} of "
        "the workers' time. Have it work on whole tensors, or move its work for each sample into "
        f"the dataset, where it can be done once. {_PROFILE}"
    )


def _workers_needed(stats: "Stats", most: float) -> int:
    """Enough to make batches as fast as the loop takes them."""
    needed = _work(stats) / stats.compute_seconds if stats.compute_seconds else math.inf
    return max(len(stats.worker_batches) + 1, math.ceil(min(1.2 * needed, most, MOST_WORKERS)))


def _fills_the_cores(stats: "Stats") -> bool:
    return stats.cpu_seconds >= 0.75 * stats.cores * (stats.wait_seconds + stats.compute_seconds)


def _slow_storage(stats: "Stats") -> str | None:
    work = _work(stats)
    blocked = work - stats.cpu_seconds - stats.starved_seconds
    # On a busy machine each wait for storage ends in a wait for a core, so that is left aside.
    is_most = blocked > max(stats.cpu_seconds, work / 8)
    if not is_most or _fills_the_cores(stats):
        return None
    workers = _workers_needed(stats, stats.cores * work / (stats.cpu_seconds or 1e-9))
    cause = f"The workers wait for storage or a network for {blocked / work:.0%} of their time."
    if "stream" in stats.traits:
        return f"{cause} Waiting needs no core, so try num_workers={workers}, with as many shards."
    if "ThreadedDataset" in stats.traits:
        return f"{cause} Give the ThreadedDataset more threads, or try num_workers={workers}."
    return f"{cause} Wrap the dataset in ringloader.ThreadedDataset, or try num_workers={workers}."


def _busy_cores(stats: "Stats") -> str:
    is_starved = stats.starved_seconds > _work(stats) / 4
    if len(stats.worker_batches) < stats.cores and not (is_starved or _fills_the_cores(stats)):
        return (
            "Most of the work is computing in the dataset, and there are cores to spare: try "
            f"num_workers={_workers_needed(stats, stats.cores)}."
        )
    cause = "The cores are saturated by the work in the dataset, so more workers cannot help."
    if stats.traits & {"stream", "CachedDataset"}:
        return f"{cause} Do less for each sample, or do it before training. {_PROFILE}"
    return f"{cause} Do the repeatable steps once, with ringloader.CachedDataset. {_PROFILE}"


_RULES = (_too_few_shards, _slow_samples, _slow_start, _idle_workers, _slow_collate, _slow_storage)


def verdict_on(stats: "Stats") -> str:
    if stats.batches == 0:
        return stats.left_alone or "No batch has come through the ring yet."
    waiting = stats.wait_seconds / (stats.wait_seconds + stats.compute_seconds or 1)
    if waiting < _NEGLIGIBLE_WAIT:
        return f"The loader keeps up: the loop waits for {waiting:.0%} of its time."
    advice = next(filter(None, (rule(stats) for rule in _RULES)), None) or _busy_cores(stats)
    return f"The loader holds the loop back, for {waiting:.0%} of its time. {advice}"
