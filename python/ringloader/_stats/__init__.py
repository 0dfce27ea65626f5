"""Statistics of a loader."""

from dataclasses import dataclass
from typing import Any

from .._images.findings import ImageSteps, describe_steps
from .._transport.errors import describe_samples
from .tables import format_size, html_table, text_table
from .verdict import verdict_on

_MOST_BAD_SAMPLES_SHOWN = 10
_MOST_REASONS_SHOWN = 3


def _counted(reasons: tuple[tuple[str, int], ...]) -> list[str]:
    return [f"{count} x {reason}" for reason, count in reasons[:_MOST_REASONS_SHOWN]]


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals since the loader was made. `print()` shows a table and a verdict."""

    batches: int
    """Batches that the ring has delivered."""
    bytes: int
    """Their size."""
    wait_seconds: float
    """Time that the loop spent in `iter()` and `next()`."""
    compute_seconds: float
    """Time that the loop spent on batches, between two calls of `next()`."""
    fetch_seconds: float
    """Workers' time in the dataset, summed over the workers, as are the next three."""
    collate_seconds: float
    send_seconds: float
    idle_seconds: float
    slowest: list[tuple[float, Any]]
    """The slowest batches: seconds of fetching and collating, and the sampler's indices."""
    restarts: int
    """Dead workers that were replaced."""
    pin_route: str | None
    """ "direct", "staged", or None where nothing is pinned."""
    ring_bytes: int
    """Shared memory of the process's ring, which all its loaders share."""
    ring_bytes_in_use: int
    """The part of it that is lent to workers or held by batches."""
    prefetch_hits: int
    """With `prefetch_next_epoch`, the epochs whose first batches had been loaded ahead."""
    prefetch_misses: int
    """Those for which the guess was wrong."""
    prefetch_skips: tuple[tuple[str, int], ...] = ()
    """Why nothing was loaded ahead, or the batches were dropped, and how often."""
    epochs: int
    """Epochs that have begun."""
    start_seconds: float
    """The part of `wait_seconds` that came before the first batch of an epoch."""
    first_start_seconds: float
    """The part of that which belongs to the first epoch."""
    cpu_seconds: float
    """Processor time of the workers."""
    starved_seconds: float
    """Time in which they had work and no core. Only Linux tells this."""
    cores: int
    """The cores that this process, or this rank, can use."""
    worker_batches: tuple[int, ...]
    """The batches of each worker."""
    first_fetch_seconds: tuple[float, ...]
    """Each worker's longest fetch of an epoch's first batch."""
    slowest_samples: tuple[tuple[float, Any], ...]
    """The slowest samples that took 17 ms or more: seconds, and the sampler's index."""
    bad_samples: tuple[tuple[Any, str], ...]
    """The samples that `max_bad_samples` has left out: the sampler's index, and the error."""
    image_steps: ImageSteps
    """Each step of a `Compose` by name, with None where it has run natively, or else the reason."""
    traits: frozenset[str]
    """The kind of dataset and the options in use, as far as the verdict depends on them."""
    restart_reasons: tuple[tuple[str, int], ...] = ()
    """What has forced a restart of a spawned worker between epochs, and how often."""
    left_alone: str | None
    """Why this loader does not run on the ring, if it does not."""

    @property
    def verdict(self) -> str:
        """Whether the loader holds the loop back, why, and what would help."""
        return verdict_on(self)

    def _rows(self) -> list[tuple[str, str]]:
        def listed(name: str, values: list[str]) -> list[tuple[str, str]]:
            return [("" if place else name, value.strip()) for place, value in enumerate(values)]

        loop = [
            f"{self.wait_seconds:.3f} s waiting, {self.compute_seconds:.3f} s computing",
            f"{self.start_seconds:.3f} s of the waiting at the starts of epochs",
        ]
        workers = [
            f"{self.fetch_seconds:.3f} s fetching, {self.collate_seconds:.3f} s collating, "
            f"{self.send_seconds:.3f} s sending, {self.idle_seconds:.3f} s idle",
            f"{self.cpu_seconds:.3f} s on a core, {self.starved_seconds:.3f} s waiting for one",
            f"{', '.join(map(str, self.worker_batches)) or 0} batches each",
        ]
        rows = [
            ("delivered", f"{self.batches} batches, {format_size(self.bytes)}"),
            *listed("loop", loop),
            *listed("workers", workers),
            (
                "ring",
                f"{format_size(self.ring_bytes)}, {format_size(self.ring_bytes_in_use)} in use",
            ),
        ]
        if self.pin_route:
            rows.append(("pinning", self.pin_route))
        if self.restarts:
            rows.append(("restarts", str(self.restarts)))
        rows += listed("not kept", _counted(self.restart_reasons))
        if self.prefetch_hits or self.prefetch_misses:
            rows.append(("prefetch", f"{self.prefetch_hits} hits, {self.prefetch_misses} misses"))
        rows += listed("not ahead", _counted(self.prefetch_skips))
        slowest = [(time, describe_samples(keys, most=8)) for time, keys in self.slowest]
        slowest += [
            (time, f"sample {describe_samples(key)}") for time, key in self.slowest_samples[:1]
        ]
        rows += listed("slowest", [f"{time * 1e3:.2f} ms  {what}" for time, what in slowest])
        shown = self.bad_samples[:_MOST_BAD_SAMPLES_SHOWN]
        bad = [f"sample {describe_samples(key)}: {error}" for key, error in shown]
        if more := len(self.bad_samples) - len(shown):
            bad.append(f"and {more} more")
        native, others = describe_steps(self.image_steps)
        return (
            rows + listed("native", native) + listed("not native", others) + listed("left out", bad)
        )

    def __str__(self) -> str:
        return text_table((), self._rows(), [self.verdict])

    def _repr_html_(self) -> str:
        return html_table((), self._rows(), [self.verdict])
