"""Finds out which steps of a dataset take the time."""

import cProfile
import functools
import itertools
import marshal
import os
import pstats
import time
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import _core, _patch
from ._diagnosis.cache_trial import why_uncacheable
from ._diagnosis.generators import StepGenerators
from ._diagnosis.measure import traits_of, usable_cores
from ._diagnosis.probe import probing
from ._diagnosis.tracer import LOADER, StepTotals, Trace, Tracer
from ._frameworks.wrappers import unwrap
from ._images.findings import Facts, ImageSteps, describe_steps, is_switched_on, steps_in
from ._iteration.sources import starts_processes
from ._job.job import EpochArgument, TorchJob
from ._loader import options_of
from ._stats.caching import find_room
from ._stats.tables import html_table, text_table

_LEAST_SHARE_SHOWN = 0.005
_LEAST_SAVING = 0.05
_MOST_CALLS_SHOWN = 3
_HEADER = ("step", "share", "ms/sample", "random")


class Step(NamedTuple):
    name: str
    share: float
    """Of the time of loading, without the other steps that this one calls."""
    seconds_per_sample: float
    is_random: bool
    """It was seen to draw random numbers."""
    is_cacheable: bool
    """It draws none, and comes before every step that does."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What `profile()` measured. `print()` ranks the steps, and says what a cache would save."""

    steps: list[Step]
    """The slowest first."""
    batches: int
    samples: int
    cache_saving: float | None
    """The share of the time that comes before each sample's first random step. None for a stream,
    for a dataset that is cached already, and for one that the cache would refuse."""
    cache_bytes: int | None
    """What the whole dataset would take in a cache, as it is at that point."""
    image_steps: ImageSteps
    """As in `stats()`. `steps` has the times that they take as their library runs them."""
    _calls: dict[Any, Any] = field(repr=False)  # cProfile's figures.
    _cache_refusal: str | None = field(default=None, repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes every call's time in cProfile's format, which pstats, SnakeViz and tuna open."""
        with open(path, "wb") as file:
            marshal.dump(self._calls, file)

    def _shown(self) -> list[Step]:
        return [step for step in self.steps if step.share >= _LEAST_SHARE_SHOWN]

    def _rows(self) -> list[tuple[str, str, str, str]]:
        return [
            (
                step.name,
                f"{step.share:.0%}",
                f"{step.seconds_per_sample * 1e3:.3f}",
                "yes" if step.is_random else "no, cacheable" if step.is_cacheable else "no",
            )
            for step in self._shown()
        ]

    def _summary(self) -> str:
        ranking = ", ".join(f"{step.name} {step.share:.0%}" for step in self._shown()[:4])
        return f"{self.samples} samples in {self.batches} batches: {ranking}"

    def _notes(self) -> list[str]:
        own_seconds = {call: figures[2] for call, figures in self._calls.items()}
        total = sum(own_seconds.values()) or 1
        calls = [
            f"{call[2]} ({os.path.basename(call[0])}) {own_seconds[call] / total:.0%}"
            for call in sorted(own_seconds, key=own_seconds.__getitem__, reverse=True)
            if own_seconds[call] >= _LEAST_SHARE_SHOWN * total
        ]
        slowest = ", ".join(calls[:_MOST_CALLS_SHOWN])
        notes = [f"The slowest functions, libraries' included: {slowest}."]
        native, others = describe_steps(self.image_steps)
        notes += [
            f"The loader runs these natively, in less time than shown: {one}." for one in native
        ]
        notes += [f"Not native is {one}." for one in others]
        return [*notes, *filter(None, [self._cache_finding()])]

    def _cache_finding(self) -> str | None:
        if self.cache_saving is None:
            return self._cache_refusal and f"The dataset cannot be cached: {self._cache_refusal}."
        if self.cache_saving < _LEAST_SAVING:
            return "Caching would save little: a random step or collating takes the time."
        large = (step for step in self.steps if step.share >= _LEAST_SAVING)
        names = ", ".join(step.name for step in large if step.is_cacheable)
        cache, remark = find_room(self.cache_bytes or 0)
        if cache is None:
            return remark
        end = f". {remark}" if remark else f", and take {_core.format_size(self.cache_bytes or 0)}."
        return (
            f"Caching {names or 'the first steps'} with {cache} would save about "
            f"{self.cache_saving:.0%} of the time{end}"
        )

    def __str__(self) -> str:
        return f"{self._summary()}\n{text_table(_HEADER, self._rows(), self._notes())}"

    def _repr_html_(self) -> str:
        return html_table(_HEADER, self._rows(), [self._summary(), *self._notes()])


class _Measured(NamedTuple):
    """What a worker sends in the place of a batch."""

    figures: Any  # A Trace, or cProfile's.
    samples: int
    is_first: bool
    image_facts: Facts
    cache_refusal: str | None


@dataclass(eq=False)
class _ProfilingJob(TorchJob):
    """Traces the steps in its first epoch, and runs cProfile in its second. Together, each would
    count the other's time. Image steps run natively only in the second, as that fuses them."""

    tries_cache: bool = False
    _epochs = 0
    _draws = False

    def begin_epoch(self, argument: EpochArgument) -> Any:
        self.watcher = None  # Its walk over the dataset would pass for a part of the loading.
        self._epochs += 1
        self._loaded = 0
        self._batches.images.is_on = self._epochs > 1 and is_switched_on()
        return super().begin_epoch(argument)

    def load(self, number: int, request: Any, seeds: _core.BatchSeeds | None) -> Any:
        load = functools.partial(super().load, number, request, seeds)
        figures: Any
        refusal = None
        if self._epochs == 1:
            if self._loaded < 2:  # The first batch may create generators.
                self._generators = StepGenerators([self.dataset, self.collate_fn])
            figures = Tracer(self._generators, self.is_stream).run(load)
            self._draws |= figures.has_random_samples
        else:
            # With built-in calls, Python 3.12 loses its place at each method of pybind11's.
            profiler = cProfile.Profile(builtins=False)
            profiler.runcall(load)
            profiler.create_stats()
            figures = profiler.stats
            if self.tries_cache and self._loaded == 0 and self._index == 0:
                keys = list(request) if self.batched else [request]
                refusal = why_uncacheable(self.dataset, keys, self._draws)
        self._loaded += 1
        samples = len(request) if self.batched and isinstance(request, Sized) else 1
        facts = self._batches.images.findings.facts
        return _Measured(figures, samples, self._loaded == 1, facts, refusal)


def _measure(loader: Any, batches: int, seconds: float) -> list[_Measured]:
    """A worker's first batch also imports modules and opens files, so counts only if it must."""
    measured: list[_Measured] = []
    for one in itertools.islice(loader, batches + loader.num_workers):
        measured.append(one)
        if len(measured) == 1:
            deadline = time.perf_counter() + seconds
        elif time.perf_counter() > deadline and not one.is_first:
            break
    chosen = ([one for one in measured if not one.is_first] or measured)[:batches]
    return [one._replace(cache_refusal=measured[0].cache_refusal) for one in chosen]


def _merge_calls(measured: list[_Measured]) -> dict[Any, Any]:
    merged: Any = pstats.Stats()
    for one in measured:
        part: Any = pstats.Stats()
        part.stats = one.figures
        merged.add(part)
    return dict(merged.stats)


def _rank(traces: list[Trace], samples: int, can_cache: bool) -> tuple[list[Step], float]:
    """The steps, and the share of the time that a cache would save."""
    totals: dict[str, StepTotals] = {}
    for name, step in (item for trace in traces for item in trace.steps.items()):
        total = totals.setdefault(name, StepTotals())
        total.seconds += step.seconds
        total.draws |= step.draws
        total.cacheable_seconds += step.cacheable_seconds if name != LOADER else 0
    whole = sum(step.seconds for step in totals.values())
    steps = [
        Step(
            name,
            step.seconds / whole,
            step.seconds / samples,
            step.draws,
            can_cache and not step.draws and step.cacheable_seconds > step.seconds / 2,
        )
        for name, step in totals.items()
    ]
    saving = sum(step.cacheable_seconds for step in totals.values()) / whole
    return sorted(steps, key=lambda step: -step.share), saving


def profile(loader: Iterable[Any], *, batches: int = 20, seconds: float = 5.0) -> Profile:
    """Loads some of `loader`'s batches in workers of its own, and tells where their time goes.

    It makes two passes, each of up to `batches` batches or about half of `seconds`. The loader, its
    dataset and the random state are left as they were.
    """
    inner = unwrap(loader, "profile")
    if batches < 1:
        raise ValueError(f"profile() needs at least one batch, not {batches!r}")
    has_threads = inner.num_workers and not starts_processes(inner)
    context = None if has_threads else inner.multiprocessing_context
    workers = max(1, min(inner.num_workers, usable_cores()))  # A wait for a core is no step's time.
    may_cache = not traits_of(inner) & {"stream", "CachedDataset"}
    job = functools.partial(_ProfilingJob, tries_cache=may_cache)
    bad = options_of(inner).max_bad_samples
    with (
        _patch.suspended(),
        probing(inner, job, workers, bad, multiprocessing_context=context) as copy,
    ):
        traced = _measure(copy, batches, seconds / 2)
        profiled = _measure(copy, batches, seconds / 2)
    if not traced:
        raise ValueError("the loader yields no batch, so there is nothing to profile")
    traces, samples = [one.figures for one in traced], sum(one.samples for one in traced)
    refusal = profiled[0].cache_refusal if profiled else None
    can_cache = may_cache and refusal is None
    steps, saving = _rank(traces, samples, can_cache)
    cache_bytes = None
    if can_cache and isinstance(inner.dataset, Sized):
        cache_bytes = sum(trace.cacheable_bytes for trace in traces) * len(inner.dataset) // samples
    return Profile(
        steps=steps,
        batches=len(traced),
        samples=samples,
        cache_saving=saving if can_cache else None,
        cache_bytes=cache_bytes,
        image_steps=steps_in({key: None for one in profiled for key in one.image_facts}),
        _calls=_merge_calls(profiled),
        _cache_refusal=refusal,
    )
