"""Times a user's own loader under torch and under ringloader."""

import copy
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.utils.data
from tqdm import tqdm

from . import _patch, _torch
from ._core import MOST_WORKERS_ADVISED as MOST_WORKERS
from ._diagnosis.copies import rebuild
from ._diagnosis.isolation import undisturbed, with_own_positions
from ._diagnosis.measure import usable_cores
from ._frameworks.wrappers import unwrap
from ._loader import DataLoader, options_of
from ._signals import ordinary_errors
from ._stats.tables import html_table, text_table

# Settings within this factor of the fastest are as good, and then the cheapest is advised.
_AS_GOOD = 1.05
# Twice the workers are tried as long as the last step up has gained this factor.
_WORTH_MORE = 1.15
_ROUNDS = 3
_HEADER = ("loader", "workers", "persistent", "batches/s", "spread", "first batch, ms")

_Setting = tuple[str, int, bool]
_Timing = tuple[list[float], float]  # The rate of each round, and the time to the first batch.


class Trial(NamedTuple):
    loader: str
    """ "torch" or "ringloader"."""
    num_workers: int
    persistent_workers: bool
    batches_per_second: float
    """The median of the rounds."""
    first_batch_seconds: float


@dataclass(frozen=True)
class Comparison:
    """What `compare()` measured. `print()` shows a table and the advice."""

    trials: list[Trial]
    spreads: tuple[tuple[float, float], ...]
    """For each trial, the batches a second of its slowest round and of its fastest."""

    def _spread(self, trial: Trial) -> tuple[float, float]:
        return self.spreads[self.trials.index(trial)]

    def _as_fast_as(self, leader: Trial) -> list[Trial]:
        """The trials that `leader` has not beaten in every round, and by a margin."""
        enough = self._spread(leader)[0] / _AS_GOOD
        return [trial for trial in self.trials if self._spread(trial)[1] >= enough]

    @property
    def best(self) -> Trial:
        """The cheapest setting that cannot be told from the fastest."""
        good = self._as_fast_as(max(self.trials, key=lambda trial: trial.batches_per_second))
        return min(good, key=lambda t: (t.num_workers, t.persistent_workers, -t.batches_per_second))

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for trial in self.trials:
            name, workers, persistent, rate, first = trial
            slowest, fastest = self._spread(trial)
            spread = f"+/-{(fastest - slowest) / 2 / rate:.0%}"
            kept = "yes" if persistent else "no"
            yield name, str(workers), kept, f"{rate:.1f}", spread, f"{first * 1e3:.0f}"

    def _advice(self) -> list[str]:
        best = self.best
        settings = f"num_workers={best.num_workers}"
        settings += ", persistent_workers=True" if best.persistent_workers else ""
        if any(one != best and one[1:3] == best[1:3] for one in self._as_fast_as(best)):
            return [
                f"Recommended: {settings}",
                "There is no clear winner: at that setting the two loaders are within the noise.",
            ]
        module = "ringloader" if best.loader == "ringloader" else "torch.utils.data"
        lines = [f"Recommended: {module}.DataLoader(..., {settings})"]
        if any(trial.batches_per_second > best.batches_per_second for trial in self.trials):
            lines.append("The settings that look faster are within the noise, and cost more.")
        if best.num_workers == 0:
            lines.append(
                "No training step ran here. Workers load during the step, so may still pay."
            )
        return lines

    def __str__(self) -> str:
        return text_table(_HEADER, self._rows(), self._advice())

    def _repr_html_(self) -> str:
        return html_table(_HEADER, self._rows(), self._advice())


def _time(loader: Any, batches: int, seconds: float) -> _Timing:
    """The first epoch only warms up, unless it is all that a stream has."""
    start = time.perf_counter()
    first, rates = None, []
    for _ in range(1 + _ROUNDS):
        begun, count = time.perf_counter(), 0
        for _ in itertools.islice(loader, batches):
            count += 1
            now = time.perf_counter()
            first = first or now - start
            if now - begun > seconds / 2 and count > 2 * loader.num_workers:
                break
        rates.append(count / (time.perf_counter() - begun))
    if first is None:
        raise ValueError("an epoch of the loader yields no batch, so there is nothing to compare")
    return [rate for rate in rates[1:] if rate] or rates[:1], first


def _time_as_main_process(loader: Any, batches: int, seconds: float, _: object) -> Any:
    _torch.set_worker_info()
    loader.pin_memory = False
    return _time(loader, batches, seconds)


def _time_without_workers(loader: Any, batches: int, seconds: float) -> _Timing:
    """In a child process, since a dataset may change as it is read."""
    trial = rebuild(loader, torch.utils.data.DataLoader, 0, False)
    context = loader.multiprocessing_context
    host = DataLoader[int](
        [0],
        num_workers=1,
        collate_fn=functools.partial(_time_as_main_process, trial, batches, seconds),
        worker_init_fn=with_own_positions(context, None),
        multiprocessing_context=context,
    )
    try:
        with host:
            return cast(_Timing, next(iter(host)))
    except ordinary_errors():
        if loader.num_workers:
            raise
    # The dataset may work only in this process, as one of tensors on a GPU does.
    dataset, collate_fn = copy.deepcopy((loader.dataset, loader.collate_fn))
    copies = {"dataset": dataset, "collate_fn": collate_fn}
    return _time(rebuild(loader, torch.utils.data.DataLoader, 0, False, **copies), batches, seconds)


def _time_setting(
    loader: Any, setting: _Setting, batches: int, seconds: float, bad: int
) -> _Timing:
    name, workers, persistent = setting
    if workers == 0:
        return _time_without_workers(loader, batches, seconds)
    if name == "torch":
        stock = rebuild(loader, torch.utils.data.DataLoader, workers, persistent)
        return _time(stock, batches, seconds)
    with rebuild(loader, DataLoader, workers, persistent, max_bad_samples=bad) as ours:
        return _time(ours, batches, seconds)


def _settings_with(workers: int) -> list[_Setting]:
    if workers == 0:
        return [("torch", 0, False)]
    return [(name, workers, kept) for name in ("torch", "ringloader") for kept in (False, True)]


def _more_workers(trials: list[Trial]) -> int | None:
    """The next count to try, if the highest so far has helped. Workers that wait need no core."""
    most = max((trial.num_workers for trial in trials), default=0)
    rate = max((t.batches_per_second for t in trials if t.num_workers == most), default=0)
    before = max((t.batches_per_second for t in trials if 0 < t.num_workers < most), default=0)
    helps = 0 < most < MOST_WORKERS and rate >= _WORTH_MORE * before
    return min(2 * most, MOST_WORKERS) if helps else None


def compare(
    loader: Iterable[Any],
    num_workers: Iterable[int] | None = None,
    *,
    batches: int = 1000,
    seconds: float = 3.0,
) -> Comparison:
    """Times `loader`'s job under torch and under ringloader, prints the result and returns it.

    Each setting runs one epoch to warm up and three that count, each cut off after `batches`
    batches or about half of `seconds`. Without `num_workers`, the count doubles up to the number of
    cores, and beyond it while that helps. The loader, its dataset and the random state are left
    as they were.
    """
    inner = unwrap(loader, "compare")
    usual = [0, inner.num_workers, *(n for n in (1, 2, 4, 8, 16) if n <= usable_cores())]
    counts = sorted(set(usual if num_workers is None else num_workers))
    if not counts or batches < 1:
        raise ValueError("compare() needs at least one worker count and one batch")
    settings = [setting for count in counts for setting in _settings_with(count)]
    bad = options_of(inner).max_bad_samples
    trials, spreads = [], []
    with undisturbed(inner) as undo, _patch.suspended(), tqdm(total=len(settings)) as progress:
        for setting in settings:  # It grows on the way.
            progress.set_description("{}, {} workers".format(*setting))
            try:
                rates, first = _time_setting(inner, setting, batches, seconds, bad)
                trials.append(Trial(*setting, statistics.median(rates), first))
                spreads.append((min(rates), max(rates)))
            except ordinary_errors() as error:
                # Torch cannot spawn a lambda, for one.
                if not trials and setting == settings[-1]:
                    raise
                progress.write(f"That setting is left out. It fails with {error!r}", sys.stderr)
            undo()
            is_last = num_workers is None and setting == settings[-1]
            if is_last and (more := _more_workers(trials) or 0) > setting[1]:
                settings += _settings_with(more)
            progress.total = len(settings)
            progress.update()
    comparison = Comparison(trials, tuple(spreads))
    print(comparison)
    return comparison
