"""What `ringloader run --stats` prints at exit."""

import multiprocessing.util
import os
import sys
import weakref
from dataclasses import dataclass
from typing import Any

from .. import _torch
from .._iteration.iterators import RingIterator
from .._iteration.loader_state import LoaderState
from .._stats import Stats
from .measure import stats_of, traits_of, why_left_alone


@dataclass
class _Entry:
    """One loader. It outlives the loader, and then keeps only the figures."""

    title: str
    dataset_id: int
    loader: weakref.ref[Any]
    source: LoaderState | Stats
    traits: frozenset[str] = frozenset()
    left_alone: str | None = None

    def stats(self) -> Stats:
        if isinstance(self.source, Stats):
            return self.source
        return stats_of(self.source, self.traits, self.left_alone)


_entries: dict[int, list[_Entry]] = {}  # By process, since a forked child reports only its own.


def _title(loader: Any) -> str:
    batch_size = getattr(_torch.index_sampler(loader), "batch_size", None)
    arguments = [type(loader.dataset).__name__, f"num_workers={loader.num_workers}"]
    if batch_size is not None:
        arguments.insert(1, f"batch_size={batch_size}")
    return f"{type(loader).__name__}({', '.join(arguments)})"


def note(iterator: object, loader: Any) -> None:
    """Call it for each new iterator, whoever's it is."""
    if os.getpid() not in _entries:  # Unlike atexit, this also runs in multiprocessing's children.
        multiprocessing.util.Finalize(None, _print_report, exitpriority=100)
    entries = _entries.setdefault(os.getpid(), [])
    for old in entries:
        if isinstance(old.source, LoaderState) and not old.source.iterators and not old.loader():
            old.source = old.stats()
    entry = next((one for one in entries if one.loader() is loader), None)
    if entry is None:
        entry = _Entry(
            _title(loader), id(loader.dataset), weakref.ref(loader), LoaderState.of(loader)
        )
        entries.append(entry)
    entry.left_alone = why_left_alone(loader)
    if isinstance(iterator, RingIterator):
        entry.traits = traits_of(loader)
    elif entry.left_alone is None:
        kind = type(iterator)
        entry.left_alone = f"It has an iterator of its own, {kind.__module__}.{kind.__qualname__}."


def is_empty() -> bool:
    return os.getpid() not in _entries


def _describe(title: str, group: list[Stats]) -> str:
    """Frameworks build a new loader for each evaluation. The busiest of them gives the verdict."""
    busiest = max(reversed(group), key=lambda stats: stats.batches)
    facts = [f"{sum(stats.batches for stats in group)} batches"]
    if busiest.left_alone and not busiest.batches:
        facts = ["left alone"]
    if len(group) > 1:
        facts.append(f"built {len(group)} times")
    if bad := [key for stats in group for key, _ in stats.bad_samples]:
        facts.append(f"{len(bad)} bad samples left out, first at index {bad[0]!r}")
    return f"{title}: {', '.join(facts)}\n  {busiest.verdict}\n"


def _print_report() -> None:
    groups: dict[tuple[str, int], list[Stats]] = {}
    for entry in _entries[os.getpid()]:
        groups.setdefault((entry.title, entry.dataset_id), []).append(entry.stats())
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
    prefix = "ringloader: " if rank is None else f"ringloader, rank {rank}: "
    # One write, so that the reports of several ranks do not mix.
    sys.stderr.write("".join(prefix + _describe(key[0], group) for key, group in groups.items()))
    sys.stderr.flush()
