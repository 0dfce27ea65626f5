"""Statistics of a loader."""

from dataclasses import dataclass
from typing import Any

from ._transport.errors import describe_samples

# A loop that waits for less than this share of its time is not held back by its loader.
_NEGLIGIBLE_WAIT = 0.05


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals since the loader was made. `print()` shows a table and a verdict."""

    batches: int
    """Batches that the ring has delivered."""
    bytes: int
    """Their size."""
    wait_seconds: float
    """Time that the loop spent in `next()`."""
    compute_seconds: float
    """Time that the loop spent between two batches of an epoch."""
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
    prefetch_hits: int = 0
    """With `prefetch_next_epoch`, the epochs whose first batches had been loaded ahead."""
    prefetch_misses: int = 0
    """Those for which the guess was wrong."""

    @property
    def verdict(self) -> str:
        """Whether the loader holds the loop back, and what would help."""
        if self.batches == 0:
            return "No batch has come through the ring yet."
        waiting = self.wait_seconds / (self.wait_seconds + self.compute_seconds or 1)
        if waiting < _NEGLIGIBLE_WAIT:
            return f"The loader keeps up: the loop waits for {waiting:.0%} of its time."
        work = self.fetch_seconds + self.collate_seconds + self.send_seconds
        if self.idle_seconds > work:
            advice = (
                "The workers are mostly idle, so the time goes to starting epochs, to uneven "
                "batches or to receiving them: try persistent_workers=True, a higher "
                "prefetch_factor or larger batches."
            )
        elif self.fetch_seconds >= work / 2:
            advice = "Most of the work is in the dataset: add workers, or make it cheaper."
        else:
            advice = "Most of the work is in collating and sending: add workers, or send less."
        return f"The loader holds the loop back, for {waiting:.0%} of its time. {advice}"

    def __str__(self) -> str:
        rows = [
            ("delivered", f"{self.batches} batches, {_size(self.bytes)}"),
            ("loop", f"{self.wait_seconds:.3f} s waiting, {self.compute_seconds:.3f} s computing"),
            (
                "workers",
                f"{self.fetch_seconds:.3f} s fetching, {self.collate_seconds:.3f} s collating, "
                f"{self.send_seconds:.3f} s sending, {self.idle_seconds:.3f} s idle",
            ),
            ("ring", f"{_size(self.ring_bytes)}, {_size(self.ring_bytes_in_use)} in use"),
        ]
        if self.pin_route:
            rows.append(("pinning", self.pin_route))
        if self.restarts:
            rows.append(("restarts", str(self.restarts)))
        if self.prefetch_hits or self.prefetch_misses:
            rows.append(("prefetch", f"{self.prefetch_hits} hits, {self.prefetch_misses} misses"))
        for place, (seconds, indices) in enumerate(self.slowest):
            samples = describe_samples(indices, most=8)
            rows.append(("" if place else "slowest", f"{seconds * 1e3:.2f} ms  {samples}".strip()))
        return "\n".join([*(f"{name:10} {value}" for name, value in rows), self.verdict])
