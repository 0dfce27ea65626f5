"""Statistics of a loader."""

from dataclasses import dataclass, field
from typing import Any

from .. import _core
from .._images.findings import ImageSteps, describe_steps
from .._transport.errors import describe_samples
from .advice import Circumstances, verdict_on
from .tables import html_table, text_table

_MOST_REASONS_SHOWN = 3


def _counted(reasons: tuple[tuple[str, int], ...]) -> list[str]:
    return [f"{count} x {reason}" for reason, count in reasons[:_MOST_REASONS_SHOWN]]


def _encodable(text: str) -> str:
    """An error may quote a file's name that is no UTF-8."""
    return text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals since the loader was made. `print()` shows a table and a verdict."""

    batches: int
    """Batches that the loader has delivered."""
    bytes: int
    """Their size in the ring, which is 0 without workers."""
    wait_seconds: float
    """Time that the loop spent in `iter()` and `next()`."""
    device_busy_seconds: float = 0.0
    """The part of it in which the GPU still had work, and which so has cost nothing."""
    compute_seconds: float
    """Time that the loop spent on batches, between two calls of `next()`."""
    fetch_seconds: float
    """Time in the dataset, summed over the workers if there are any, as are the next three."""
    collate_seconds: float
    send_seconds: float
    idle_seconds: float
    sampler_seconds: float = 0.0
    """Without workers, the part of `wait_seconds` that the sampler took."""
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
    """Processor time of the loading."""
    starved_seconds: float
    """Time in which it had work and no core. Only Linux tells this."""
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
    _circumstances: Circumstances = field(default=Circumstances(), repr=False)

    @property
    def verdict(self) -> str:
        """Whether the loader holds the loop back, why, and what would help."""
        return verdict_on(self, _core.diagnose(self._figures()))

    def _figures(self) -> dict[str, Any]:
        """The fields as the engine takes them, with keys as text."""

        def name(keys: Any) -> str:
            return _encodable(describe_samples(keys, most=8))

        return vars(self) | {
            "pin_route": self.pin_route or "",
            "slowest": [(seconds, name(keys)) for seconds, keys in self.slowest],
            "slowest_samples": [(seconds, name(key)) for seconds, key in self.slowest_samples],
            "bad_samples": [(name(key), _encodable(error)) for key, error in self.bad_samples],
        }

    def _rows(self) -> list[tuple[str, str]]:
        native, others = describe_steps(self.image_steps)
        own = {
            "not kept": _counted(self.restart_reasons),
            "not ahead": _counted(self.prefetch_skips),
            "native": native,
            "not native": others,
        }
        return _core.table_of(self._figures()) + [
            ("" if place else name, line) for name in own for place, line in enumerate(own[name])
        ]

    def __str__(self) -> str:
        return text_table((), self._rows(), [self.verdict])

    def _repr_html_(self) -> str:
        return html_table((), self._rows(), [self.verdict])
