"""The loaders that a process has iterated, and what the report says of each."""

import dataclasses
import weakref
from typing import Any

from .._diagnosis.measure import Description, describe, one_line_on, stats_of
from .._iteration.iterators import LocalIterator, RingIterator
from .._iteration.loader_state import LoaderState
from .._profile import profile
from .._signals import ordinary_errors
from .._stats import Stats


@dataclasses.dataclass
class _Entry:
    """One loader. It outlives the loader, and then keeps only the figures."""

    loader: weakref.ref[Any]
    source: LoaderState | Stats
    description: Description

    def stats(self) -> Stats:
        source = self.source
        return source if isinstance(source, Stats) else stats_of(source, self.description)


class Group:
    """Loaders that were built alike on one dataset, as frameworks do for each evaluation."""

    def __init__(self, title: str) -> None:
        self.title = title
        self._entries: list[_Entry] = []
        self._steps: list[dict[str, Any]] | None = None
        self._cache_finding: str | None = None

    def add(self, iterator: object, loader: Any) -> None:
        for old in self._entries:
            is_gone = old.loader() is None
            if is_gone and isinstance(old.source, LoaderState) and not old.source.iterators:
                old.source = old.stats()
        state = LoaderState.of(loader)
        if any(one.loader() is loader and one.source is state for one in self._entries):
            return
        description = describe(loader)
        is_ours = isinstance(iterator, (RingIterator, LocalIterator))
        if description.left_alone is None and not is_ours:
            kind = f"{type(iterator).__module__}.{type(iterator).__qualname__}"
            description = description._replace(left_alone=f"It has an iterator of its own, {kind}.")
        self._entries.append(_Entry(weakref.ref(loader), state, description))

    def profile(self, loader: Any) -> str:
        try:
            found = profile(loader)
        except ordinary_errors() as error:
            return f"{self.title} cannot be profiled: {one_line_on(error)}\n"
        self._steps = [step._asdict() for step in found.steps]
        do_less = "Do less for each sample, or before training."
        self._cache_finding = found._cache_finding() or do_less
        return f"{self.title}: {found}\n"

    def summary(self) -> dict[str, Any] | None:
        """The figures are those of the busiest loader, but for the batches and the bad samples."""
        if not (group := [entry.stats() for entry in list(self._entries)]):
            return None
        busiest = max(reversed(group), key=lambda stats: stats.batches)
        is_rebuilt = len(group) > 1 and busiest.epochs == 1
        circumstances = busiest._circumstances._replace(
            is_rebuilt=is_rebuilt, cache_finding=self._cache_finding
        )
        return {
            "loader": self.title,
            "built": len(group),
            "verdict": dataclasses.replace(busiest, _circumstances=circumstances).verdict,
            **{name: value for name, value in vars(busiest).items() if name[0] != "_"},
            "batches": sum(stats.batches for stats in group),
            "bad_samples": [one for stats in group for one in stats.bad_samples],
            "traits": sorted(busiest.traits),
            "profile": self._steps,
        }


def as_text(summary: dict[str, Any]) -> str:
    is_left_alone = summary["left_alone"] and not summary["batches"]
    facts = ["left alone" if is_left_alone else f"{summary['batches']} batches"]
    if summary["built"] > 1:
        facts.append(f"built {summary['built']} times")
    if bad := summary["bad_samples"]:
        facts.append(f"{len(bad)} bad samples left out, first at index {bad[0][0]!r}")
    return f"{summary['loader']}: {', '.join(facts)}\n  {summary['verdict']}\n"
