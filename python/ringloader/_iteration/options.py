"""The options that ringloader adds to torch's."""

import math
import operator
from typing import Any, NamedTuple

import torch

from .. import _settings, _torch
from .._inspect.samplers import SamplerChain


def _check_count(name: str, value: Any) -> None:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} should be an int, not {value!r}") from None
    if not 0 <= number <= _settings.LARGEST_COUNT:
        raise ValueError(f"{name} should be between 0 and {_settings.LARGEST_COUNT}, not {value!r}")


def check_arguments(loader: Any) -> None:
    """Refuses the values that torch accepts at first, and later fails on or ignores."""
    _check_count("num_workers", loader.num_workers)
    if loader.num_workers == 0:
        return
    _check_count("prefetch_factor", loader.prefetch_factor)
    try:
        is_seconds = not math.isnan(loader.timeout) and loader.timeout >= 0
    except (TypeError, OverflowError):
        is_seconds = False
    if not is_seconds:
        raise ValueError(
            f"timeout should be a non-negative number of seconds, not {loader.timeout!r}"
        )


def _device_of(value: Any) -> torch.device | None:
    try:
        return None if value is None else torch.device(value)
    except TypeError:
        raise TypeError(
            f"device should be a torch.device, a str or an int, not {value!r}"
        ) from None


def mark_as_own_shuffle(sampler: object) -> None:
    """Notes that `shuffle=True` made this sampler. The note is on the sampler, because that is what
    frameworks pass on when they rebuild a loader."""
    vars(sampler)["_made_by_shuffle"] = True


def _why_unfit(name: str, loader: Any) -> str | None:
    """Why this loader cannot have the keyword, if it cannot."""
    if _torch.reads_a_stream(loader):
        reason = _settings.KEYWORDS[name].why_not_for_streams
        return f"{name} needs a map-style dataset: an IterableDataset {reason}"
    if name == "prefetch_next_epoch" and not loader.persistent_workers:
        return (
            "prefetch_next_epoch needs persistent_workers=True and num_workers > 0, since the "
            "workers of one epoch load the first batches of the next"
        )
    return None


class Options(NamedTuple):
    device: torch.device | None = None
    seed_per_batch: bool = False
    max_worker_restarts: int = 0
    prefetch_next_epoch: bool = False
    max_bad_samples: int = 0
    shuffles_itself: bool = False  # A RandomSampler among the samplers is what `shuffle=True` made.
    seeds_by_keys: bool = False  # It is the patch that has set `seed_per_batch`.

    @classmethod
    def of(cls, loader: Any) -> "Options":
        """Reads and checks the attributes of one of our loaders."""
        own = {
            name: value
            for name, default in _settings.DEFAULTS.items()
            if (value := getattr(loader, name)) is not default
        }
        _settings.check(own)
        own = {name: value for name, value in own.items() if value}
        for name in own:
            if reason := _why_unfit(name, loader):
                raise ValueError(reason)
        return cls._with_patch(loader, own, _device_of(loader.device))

    @classmethod
    def of_stock(cls, loader: Any) -> "Options":
        """What the patch gives a loader that has no such attributes."""
        return cls._with_patch(loader, {}, None)

    @classmethod
    def _with_patch(
        cls, loader: Any, own: dict[str, Any], device: torch.device | None
    ) -> "Options":
        check_arguments(loader)
        added = {
            name: value
            for name, value in _settings.of_patch.items()
            if value
            and name in _settings.KEYWORDS
            and name not in own
            and not _why_unfit(name, loader)
        }
        # A stock loader does not record where its RandomSampler came from.
        shuffles = "prefetch_next_epoch" in added or (
            "prefetch_next_epoch" in own
            and any(
                getattr(sampler, "_made_by_shuffle", False) is True
                for sampler in SamplerChain(_torch.index_sampler(loader))
            )
        )
        return cls(
            device,
            **own,
            **added,
            shuffles_itself=shuffles,
            seeds_by_keys="seed_per_batch" in added,
        )
