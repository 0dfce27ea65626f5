"""Times a user's own loader under torch and under ringloader."""

import contextlib
import functools
import itertools
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.utils.data

from . import _patch, _seeds, _torch
from ._loader import DataLoader

# Settings within this factor of the fastest are as good, and then the cheapest is advised.
_AS_GOOD = 1.05


class Trial(NamedTuple):
    loader: str
    """ "torch" or "ringloader"."""
    num_workers: int
    persistent_workers: bool
    batches_per_second: float
    first_batch_seconds: float


@dataclass(frozen=True)
class Comparison:
    """What `compare()` measured. `print()` shows a table and the advice."""

    trials: list[Trial]

    @property
    def best(self) -> Trial:
        """The cheapest setting that is about as fast as the fastest."""
        enough = max(trial.batches_per_second for trial in self.trials) / _AS_GOOD
        good = [trial for trial in self.trials if trial.batches_per_second >= enough]
        return min(good, key=lambda t: (t.num_workers, t.persistent_workers, -t.batches_per_second))

    def __str__(self) -> str:
        row = "{:11}{:>8}{:>12}{:>12}{:>17}".format
        lines = [row("loader", "workers", "persistent", "batches/s", "first batch, ms")]
        lines += [
            row(name, workers, "yes" if persistent else "no", f"{rate:.1f}", f"{first * 1e3:.0f}")
            for name, workers, persistent, rate, first in self.trials
        ]
        best = self.best
        settings = f"num_workers={best.num_workers}"
        settings += ", persistent_workers=True" if best.persistent_workers else ""
        module = "ringloader" if best.loader == "ringloader" else "torch.utils.data"
        lines.append(f"Recommended: {module}.DataLoader(..., {settings})")
        if best.num_workers == 0:
            lines.append(
                "No training step ran here. Workers load during the step, so may still pay."
            )
        return "\n".join(lines)


def _rebuild(loader: Any, name: str, workers: int, persistent: bool) -> Any:
    batching: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        unbatched = {"batch_size": None, "sampler": loader.sampler}
        batching = (
            {"batch_sampler": loader.batch_sampler} if _torch.is_batched(loader) else unbatched
        )
    kept = ["collate_fn", "pin_memory", "worker_init_fn", "generator", "in_order"]
    kept += ["multiprocessing_context", "prefetch_factor", "timeout"] if workers else []
    kind = DataLoader if name == "ringloader" else torch.utils.data.DataLoader
    return kind(
        loader.dataset,
        num_workers=workers,
        persistent_workers=persistent,
        **batching,
        **{option: getattr(loader, option) for option in kept},
    )


def _time(loader: Any, batches: int, seconds: float) -> tuple[float, float]:
    """Batches a second in a second epoch, and the time to the first batch of the first."""
    start = time.perf_counter()
    first = None
    for _ in range(2):
        begun, count = time.perf_counter(), 0
        for _ in itertools.islice(loader, batches):
            count += 1
            now = time.perf_counter()
            first = first or now - start
            if now - begun > seconds and count > 2 * loader.num_workers:
                break
    if first is None:
        raise ValueError("the loader yields no batch, so there is nothing to compare")
    return count / (time.perf_counter() - begun), first


def _time_as_main_process(loader: Any, batches: int, seconds: float, _: object) -> Any:
    _torch.set_worker_info()
    loader.pin_memory = False
    return _time(loader, batches, seconds)


def _time_setting(
    loader: Any, setting: tuple[str, int, bool], batches: int, seconds: float
) -> tuple[float, float]:
    trial = _rebuild(loader, *setting)
    if trial.num_workers == 0 and loader.num_workers > 0:
        # In a child: a file that the dataset opened here would be shared by all later workers.
        timer = functools.partial(_time_as_main_process, trial, batches, seconds)
        context = loader.multiprocessing_context
        with DataLoader[int](
            [0], num_workers=1, collate_fn=timer, multiprocessing_context=context
        ) as host:
            return cast(tuple[float, float], next(iter(host)))
    with trial if isinstance(trial, DataLoader) else contextlib.nullcontext():
        return _time(trial, batches, seconds)


def _show_progress(done: int, total: int, label: str) -> None:
    bar = "#" * (20 * done // total)
    end = "\n" if done == total else ""
    print(f"\r[{bar:20}] {done}/{total} {label:40}", end=end, file=sys.stderr, flush=True)


def _default_worker_counts(loader: Any) -> list[int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return [0, loader.num_workers, *(count for count in (1, 2, 4, 8, 16) if count <= (cores or 1))]


def compare(
    loader: torch.utils.data.DataLoader[Any],
    num_workers: Iterable[int] | None = None,
    *,
    batches: int = 1000,
    seconds: float = 3.0,
) -> Comparison:
    """Times `loader`'s job under torch and under ringloader, prints the result and returns it.

    Each setting runs two epochs, cut off after `batches` batches or about `seconds` seconds. The
    global generators, and the loader's, are left as they were.
    """
    counts = sorted(set(_default_worker_counts(loader) if num_workers is None else num_workers))
    if not counts or batches < 1:
        raise ValueError("compare() needs at least one worker count and one batch")
    settings = [("torch", 0, False)] if 0 in counts else []
    settings += [
        (name, count, persistent)
        for count in filter(None, counts)
        for name in ("torch", "ringloader")
        for persistent in (False, True)
    ]
    trials = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(_seeds.preserved())
        stack.enter_context(_patch.suspended())
        if loader.generator is not None:
            stack.callback(loader.generator.set_state, loader.generator.get_state())
        for done, setting in enumerate(settings):
            _show_progress(done, len(settings), "{}, {} workers".format(*setting))
            try:
                trials.append(Trial(*setting, *_time_setting(loader, setting, batches, seconds)))
            except Exception as error:  # Torch cannot spawn a lambda, for one.
                if not trials and setting == settings[-1]:
                    raise
                print(f"\nThat setting is left out. It fails with {error!r}", file=sys.stderr)
    _show_progress(len(settings), len(settings), "done")
    comparison = Comparison(trials)
    print(comparison)
    return comparison
