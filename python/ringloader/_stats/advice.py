"""Adds to the engine's diagnosis what a Python program can do about it.

Under `ringloader run` the script is taken for one that cannot be edited, and the advice is a flag.
"""

import math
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
_SEND_LESS = "Send less, and put it in tensors or arrays, since other objects have to be pickled."
_REWRITE_COLLATE = (
    "Have it work on whole tensors, or move its work for each sample into the dataset, where it "
    "can be done once."
)


class Circumstances(NamedTuple):
    """What decides, beside the figures and the traits, whether a remedy can be had."""

    gives_flags: bool = False
    prefetch_factor: int = 2
    samples: int | None = None  # The dataset's length, if it is of a kind that can be cached.
    is_batched: bool = True
    why_no_workers: str | None = None
    trial_seconds: float | None = None  # The flag gives no workers to a stream that takes longer.
    refusal: str | None = None  # Why the loader has not been given what the patch asks for.
    cache_finding: str | None = None  # What `profile()` has found out about caching.
    is_rebuilt: bool = False  # The script builds the loader anew for each epoch.


class _Adviser:
    """Each remedy is a list of sentences, of which some may be empty."""

    def __init__(self, stats: "Stats", workers: int) -> None:
        self._stats, self._traits, self._given = stats, stats.traits, stats._circumstances
        self._workers = workers  # The number that the engine would try, or 0.

    def _spelled(self, **options: int) -> str:
        if self._given.gives_flags:
            return " ".join(
                _settings.flag_of(name) + ("" if value is True else f" {value}")
                for name, value in options.items()
            )
        return " and ".join(f"{name}={value}" for name, value in options.items())

    def _worker_options(self) -> str:
        """The options that give the loader those workers. Empty if it cannot have them."""
        stats, given = self._stats, self._given
        if not self._workers or given.why_no_workers or given.refusal:
            return ""
        seconds = (stats.wait_seconds + stats.compute_seconds) / max(stats.epochs, 1)
        longest = given.trial_seconds if given.gives_flags and given.trial_seconds else math.inf
        if stats.fetch_seconds / max(stats.epochs, 1) > longest:
            return f"num_workers={self._workers} in the script"
        is_short = stats.epochs > 1 and seconds < _SHORT_EPOCH_SECONDS
        if is_short and "persistent_workers" not in self._traits:
            return self._spelled(num_workers=self._workers, persistent_workers=True)
        return self._spelled(num_workers=self._workers)

    def _try_workers(self) -> str:
        if options := self._worker_options():
            return f"Try {options}{', with as many shards' if 'stream' in self._traits else ''}."
        if self._workers and (reason := self._given.why_no_workers) and not self._given.refusal:
            return f"Workers would help, about {self._workers} of them, but {reason}."
        return ""

    def _try_profile(self) -> str:
        how = "--profile" if self._given.gives_flags else "ringloader.profile(loader)"
        has_run = self._given.cache_finding is not None
        return "" if has_run else f"{how} shows which steps take the time."

    def _for_slow_sample(self) -> list[str]:
        stats = self._stats
        if "no workers" in self._traits:
            return [self._try_workers()]
        if not self._given.gives_flags:
            return ["If the order may vary, in_order=False lets other batches pass."]
        # Workers with time to spare can load enough batches ahead to last through the slow one.
        step = (stats.compute_seconds + stats.device_busy_seconds) / stats.batches
        ahead = stats.slowest[0][0] / max(step * len(stats.worker_batches), 1e-9)
        factor = min(math.ceil(ahead) + 1, _LARGEST_PREFETCH_FACTOR)
        if stats.idle_seconds < stats.wait_seconds / 2 or factor <= self._given.prefetch_factor:
            return []
        return [f"Until then, try {self._spelled(prefetch_factor=factor)}."]

    def _for_slow_start(self) -> list[str]:
        traits, given = self._traits, self._given
        is_kept = bool(traits & {"persistent_workers", "no workers"})
        if given.is_rebuilt and not is_kept:
            return ["The script builds this loader anew each time, so no worker can be kept."]
        options = {} if is_kept else {"persistent_workers": True}
        if not traits & {"stream", "prefetch_next_epoch", "no workers"}:
            options["prefetch_next_epoch"] = True
        if options and (is_kept or not given.refusal):
            return [f"{'Add' if given.gives_flags else 'Set'} {self._spelled(**options)}."]
        if "stream" in traits:
            return ["Open the stream faster, shrink its shuffle buffer, or make epochs longer."]
        if is_kept and self._stats.worker_batches:
            return ["Loading ahead has not hidden that, so make the sampler's start cheaper."]
        return ["Make the sampler's start cheaper."]

    def _for_storage(self) -> list[str]:
        if "stream" in self._traits or self._given.gives_flags:
            return [self._try_workers()]
        threads = "Wrap the dataset in ringloader.ThreadedDataset"
        if "ThreadedDataset" in self._traits:
            threads = "Give the ThreadedDataset more threads"
        options = self._worker_options()
        return [f"{threads}, or try {options}." if options else f"{threads}."]

    def _cache_bytes(self) -> int | None:
        """What the samples would take as they are delivered. None if the cache refuses them."""
        stats, samples = self._stats, self._given.samples
        keys = stats.slowest[0][1] if stats.slowest else [0]
        keys = keys if self._given.is_batched else [keys]
        if samples is None or not isinstance(keys, (list, tuple, range)) or not keys:
            return None
        if not all(hasattr(key, "__index__") and not getattr(key, "ndim", 0) for key in keys):
            return None
        return stats.bytes * samples // (stats.batches * len(keys))

    def _for_saturated_cores(self) -> list[str]:
        if self._given.cache_finding or self._given.gives_flags:
            return [self._given.cache_finding or self._try_profile()]
        size = self._cache_bytes()
        cache, remark = (None, "") if size is None else find_room(size)
        less = "Do less for each sample, or do it before training."
        once = f"Do the repeatable steps once, with {cache}, and give the random ones to its"
        return [f"{once} transform." if cache else less, remark, self._try_profile()]

    def remedy(self, cause: Cause) -> list[str]:
        match cause:
            case Cause.SLOW_SAMPLE:
                return self._for_slow_sample()
            case Cause.EPOCH_START:
                return self._for_slow_start()
            case Cause.IDLE_WORKERS:
                more = self._spelled(prefetch_factor=4 * self._given.prefetch_factor)
                return [f"Try {more}, or larger batches."]
            case Cause.SENDING:
                return [_SEND_LESS]
            case Cause.COLLATING:
                rewrite = "" if self._given.gives_flags else _REWRITE_COLLATE
                return [rewrite, self._try_workers(), self._try_profile()]
            case Cause.STORAGE:
                return self._for_storage()
            case Cause.SPARE_CORES:
                return [self._try_workers(), "" if self._worker_options() else self._try_profile()]
            case Cause.SATURATED_CORES:
                return self._for_saturated_cores()
        return []


def verdict_on(stats: "Stats", diagnosis: Diagnosis) -> str:
    if stats.batches == 0:
        return stats.left_alone or diagnosis.finding
    sentences = [diagnosis.finding, *_Adviser(stats, diagnosis.workers).remedy(diagnosis.cause)]
    if diagnosis.cause != Cause.NONE:
        _, others = describe_steps(stats.image_steps)
        sentences += [f"The native kernels do not run {one}." for one in others[:_MOST_STEPS_NAMED]]
    if diagnosis.workers and stats.starved_seconds > stats.cpu_seconds > stats.wait_seconds / 20:
        sentences.append("Workers gain less while other programs keep the cores as busy as now.")
    text = " ".join(filter(None, [*sentences, stats._circumstances.refusal]))
    return text.replace("to spare. Try", "to spare: try")
