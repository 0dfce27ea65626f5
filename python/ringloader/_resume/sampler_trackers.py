"""The trackers of map-style loaders."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._job.job import TorchJob
from .._random.states import PackedStates
from .._signals import IgnoringErrors
from .jobs import Answer, StatefulDatasetJob, read_note
from .requests import Requests
from .restore import Resumption
from .source import states_of
from .state import Position, ResumeState
from .trackers import Place, Tracker


class _IndexSampler:
    """Stands in for a map-style loader's index sampler. Each `iter()` begins the pass anew."""

    def __init__(self, sampler: Any, begin: Callable[[], Iterator[Any]]) -> None:
        self._sampler, self._begin = sampler, begin

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._begin()


class SamplerTracker(Tracker):
    def index_sampler(self) -> Any:
        return _IndexSampler(self._index_sampler, self._begin_pass)

    def _begin_pass(self) -> Iterator[Any]:
        self._generators.find_own()
        skipped = self._resume.skipped if self._resume else 0
        self._requests = Requests(self._index_sampler, self._generators, self._every, skipped)
        self._cursor = self._requests.cursor
        self._cursor.is_after_break = self._is_after_break
        if self._resume is None:
            self.place = Place(step=self._requests.begin())
        # The engine knows that a built-in iterator stays ended, so it can release the workers.
        return map(next, itertools.repeat(self._requests))

    def seeds(self, base_seed: int, shared_seed: int | None) -> tuple[int, Any]:
        """Workers that join an epoch get new seeds, or they would repeat its draws."""
        base_seed, shared_seed = super().seeds(base_seed, shared_seed)
        saved = self._resume and self._resume.state.position
        if saved and not self._is_local and (saved.batches or not saved.new_workers):
            base_seed = self._seeds.resume(base_seed, saved.batches)
        return base_seed, shared_seed

    def _resume_epoch(self, resume: Resumption) -> Sequence[object]:
        self.place = Place(step=resume.sampler(self._requests, self._index_sampler))
        return ()

    def await_workers(self, answers: Callable[[], list[Answer | None]]) -> list[Answer | None]:
        return []

    def batches_left(self) -> int | None:
        with contextlib.suppress(TypeError):
            return self._requests.batches_left(self.place.step)
        return None

    def state(self, place: Place) -> ResumeState:
        state = super().state(place)
        return state._replace(scope=state.scope._replace(skipped=self._requests.skipped))

    def _freeze(self, place: Place, generators: PackedStates) -> Place:
        requests = self._requests
        return Place(*place[:5], requests.before_read or generators, requests.position(place.step))

    def _describe(self, position: Position, place: Place, ask: bool) -> Position:
        mark = self._requests.cursor.described(place.sampler.cursor, ask)
        return position._replace(sampler=place.sampler._replace(cursor=mark))


class DatasetTracker(SamplerTracker):
    """For a map-style dataset that has a state of its own."""

    allows_guesses = False  # What it has loaded ahead could not be put back.
    _reports: tuple[Any, ...] = (None,)
    await_workers = Tracker.await_workers

    def _begin_pass(self) -> Iterator[Any]:
        super()._begin_pass()
        return self._requests  # The workers must stay, to answer, even if the epoch is empty.

    def job(self, job: TorchJob) -> TorchJob:
        return job if self._is_local else StatefulDatasetJob(**vars(job))

    def _resume_epoch(self, resume: Resumption) -> Sequence[object]:
        super()._resume_epoch(resume)
        if not self._is_local:
            return resume.state.position.datasets
        resume.local_dataset(self._dataset)
        return ()

    def _end_load(self) -> None:
        with IgnoringErrors():  # The loader's state_dict() asks again.
            if self._is_local:
                self._reports = (states_of(self._dataset),)

    def _describe(self, position: Position, place: Place, ask: bool) -> Position:
        if self._is_local:
            datasets = (states_of(self._dataset),) if ask else place.reports
        else:
            datasets = tuple(note and read_note(note) for note in place.reports)
        return super()._describe(position, place, ask)._replace(datasets=datasets)
