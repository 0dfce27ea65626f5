"""Knows how far an iterator's epoch has come, and starts it from there."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._inspect.samplers import SamplerChain
from .._iteration.loader_state import LoaderState
from .._iteration.sources import LocalSource, RingSource
from .._job.job import TorchJob, seed_datapipe
from .._signals import IgnoringErrors
from .._workers.runner import Delivery, EpochPlan
from .cursors import Cursor
from .generators import Generators, States, own_generators
from .jobs import (
    Answer,
    StatefulDatasetJob,
    StreamJob,
    author_of,
    collate_of,
    read_note,
    write_note,
)
from .requests import Link, Requests
from .restore import Resumption
from .source import load_states, offers_state, states_of, unpickled
from .state import Mark, Pickled, Position, SamplerPosition


class _Epoch(NamedTuple):
    """What stays the same through an epoch. It holds no workers."""

    number: int
    start: Position
    requests: Requests | None = None  # Of a map-style dataset.
    stream: Cursor | None = None  # Of an iterable one, where there are no workers.


class _Place(NamedTuple):
    """Where the loop stands. It is replaced as a whole, and so moves in one step."""

    epoch: _Epoch
    batches: int
    link: Link | None
    # For each process that loads: a worker's last note, or else a Mark or the dataset's state.
    reports: tuple[Any, ...]
    next_worker: int
    finished: bool = False


class _Held(NamedTuple):
    """What `place` went with, before a step that may never end began to change it."""

    place: _Place
    generators: States
    link: Link | None
    ahead: int


class Progress(NamedTuple):
    epoch: int
    generators: States
    position: Position


def generators_of(loader: Any) -> Generators:
    """A loader's generators outlast its iterators."""
    generators: Generators = vars(loader).get("_generators") or Generators()
    vars(loader)["_generators"] = generators
    generators.set_own(own_generators(loader.generator, _torch.index_sampler(loader)))
    return generators


class _IndexSampler:
    """Stands in for a map-style loader's index sampler. Each `iter()` begins an epoch."""

    def __init__(self, sampler: Any, begin: Callable[[Any], Iterator[Any]]) -> None:
        self._sampler, self._begin = sampler, begin

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._begin(self._sampler)


class Tracker:
    """Follows one iterator. The iterator stores `after(delivery)` in `position` as it hands the
    delivery to the loop."""

    position: _Place

    def __init__(
        self, loader: Any, is_stream: bool, is_local: bool, resume: Resumption | None
    ) -> None:
        self._is_stream, self._is_local, self._resume = is_stream, is_local, resume
        self._dataset, self._generator = loader.dataset, loader.generator
        self._index_sampler = _torch.index_sampler(loader)
        self._batch_size = loader.batch_size or 1
        self._snapshot_every = loader.snapshot_every_n_steps or 0
        self._generators = generators_of(loader)
        self._seeds = LoaderState.of(loader).seeds
        self._dataset_has_state = not is_stream and offers_state(loader.dataset)
        if self._dataset_has_state:  # What it has loaded ahead could not be put back.
            LoaderState.of(loader).guesses_next_epoch = False
        self._requests: Requests | None = None
        self._held: _Held | None = None
        # Both are dropped once the epoch has begun, or they would keep all of its links.
        self._first_link: Link | None = None
        self._opening: _Place | None = None
        self._local_reports: tuple[Any, ...] = ()
        self._new_workers, self._abandoned = True, False

    def watch(self, index_sampler: Any) -> Any:
        return index_sampler if self._is_stream else _IndexSampler(index_sampler, self._sample)

    def _sample(self, sampler: Any) -> Iterator[Any]:
        self._generators.set_own(own_generators(self._generator, sampler))
        self._requests = Requests(sampler, self._generators, self._snapshot_every)
        if self._resume is None:
            self._first_link = self._requests.begin()
        if self._awaits_workers:
            return self._requests
        # The workers are released as soon as a built-in iterator ends, and then give no answers.
        return map(next, itertools.repeat(self._requests))

    def seeds(self, base_seed: int, shared_seed: int | None) -> tuple[int, Any]:
        """A stream is replayed, and needs its old seeds. Other workers would only repeat draws."""
        if self._resume is None:
            return base_seed, shared_seed
        saved = self._resume.state.position
        if self._is_stream or self._is_local or (saved.new_workers and not saved.batches):
            return saved.base_seed, saved.shared_seed
        return self._seeds.resume(saved.base_seed, saved.batches), saved.shared_seed

    def adapt(self, job: TorchJob) -> TorchJob:
        if self._is_local:
            self._collate = collate_of(job)
            return job
        if not self._is_stream:
            return StatefulDatasetJob(**vars(job)) if self._dataset_has_state else job
        return StreamJob(
            **vars(job), batch_size=self._batch_size, snapshot_every=self._snapshot_every
        )

    def begin_epoch(self, plan: EpochPlan, base_seed: int, shared_seed: int | None) -> None:
        by_keys = plan.seeds is not None and plan.seeds.by_keys
        start = Position(True, False, 0, base_seed, shared_seed, self._new_workers, by_keys)
        self._new_workers = self._abandoned = False
        stream = None
        if self._is_local and self._is_stream:
            size, every = self._batch_size, self._snapshot_every
            stream = Cursor(self._dataset, self._generators, size, every, collate=self._collate)
        reports: tuple[Any, ...] = ()
        if self._resume is not None:
            start, reports = self._take_up(self._resume, plan, start, stream)
        if self._is_local:
            if stream is not None and not stream.mark.begun:
                self._generators.run(stream.start)
            with IgnoringErrors():  # The loader's state_dict() asks again.
                self._local_reports = (None,) if self._dataset_has_state else ()
                self._local_reports = self._report_locally(stream)
            reports = self._local_reports
        epoch = _Epoch(self._seeds.epochs - 1, start, self._requests, stream)
        opening = _Place(epoch, start.batches, self._first_link, reports, start.next_worker)
        self._first_link = None
        if self._awaits_workers:
            self._opening = opening
        else:
            self.position, self._resume = opening, None

    @property
    def _awaits_workers(self) -> bool:
        return not self._is_local and (self._is_stream or self._dataset_has_state)

    def _take_up(
        self, resume: Resumption, plan: EpochPlan, start: Position, stream: Cursor | None
    ) -> tuple[Position, tuple[Any, ...]]:
        """Returns where the epoch starts, and the notes that its workers start from."""
        saved = resume.state.position
        reports: list[Any] = [None] * len(plan.arguments)
        if self._is_local:
            seed_datapipe(self._dataset, saved.shared_seed)
        if self._requests is not None:
            self._shuffle_as_saved(resume.state.generators)
            self._first_link = resume.sampler(self._requests, self._index_sampler)
        if stream is not None:
            resume.local_stream(stream)
        elif self._is_local and saved.datasets:
            with resume.watching_source():
                load_states([self._dataset], unpickled(saved.datasets[0]))
        else:
            marks = [resume.stream_mark(mark, in_worker=True) for mark in saved.streams]
            for index, report in enumerate(marks or saved.datasets):
                reports[index] = write_note(index, report)
        resume.finish()
        plan.arguments = [{**plan.arguments[0], "resume": report} for report in reports]
        plan.first_number = saved.batches
        plan.first_worker = saved.next_worker if self._is_stream else saved.batches
        if plan.seeds is not None:
            self._seeds.epochs -= 1  # The epoch begins again, with the seeds that it had.
            plan.seeds = self._seeds.begin_epoch(start.base_seed, saved.seeds_by_keys)
        start = start._replace(
            batches=saved.batches,
            next_worker=saved.next_worker,
            seeds_by_keys=saved.seeds_by_keys,
            new_workers=saved.new_workers or not self._is_stream,
        )
        return start, tuple(reports) if self._awaits_workers else ()

    def _shuffle_as_saved(self, saved: States) -> None:
        """`prefetch_next_epoch` gives `shuffle=True` a generator, and may have been on in only one
        of the two runs."""
        for depth, sampler in enumerate(SamplerChain(self._index_sampler)):
            if self._generator is None and getattr(sampler, "_made_by_shuffle", False):
                sampler.generator = torch.Generator() if f"sampler{depth}" in saved else None
                self._generators.set_own(own_generators(None, self._index_sampler))

    def started(self, answers: Callable[[], list[Answer | None]]) -> None:
        """A worker that gives no answer has failed, and each of its batches raises the error."""
        if (opening := self._opening) is None:
            return
        given, resume = answers(), self._resume
        known = opening.reports or (None,) * len(given)
        reports = tuple(new.note if new else old for new, old in zip(given, known, strict=True))
        self.position, self._resume, self._opening = opening._replace(reports=reports), None, None
        if resume is not None and self._is_stream:
            for answer, note in zip(given, known, strict=True):
                resume.report_stream(answer is not None and answer.differs, read_note(note))

    def local_stream(self, dataset: Any) -> Any:
        return self.position.epoch.stream or dataset

    def fill(self, source: RingSource | LocalSource) -> None:
        if self._is_local:
            self._generators.run(self._load_locally, source)
        else:
            source.fill()

    def _load_locally(self, source: LocalSource) -> None:
        stream = self.position.epoch.stream
        if not source.ready:
            before = self.hold()
            if stream is not None and not stream.ended:
                stream.begin_step()
            try:
                source.fill()
            except StopIteration:
                self._end_local_step(stream)
                raise
            self._generators.note_use(before)
        self._end_local_step(stream)

    def _end_local_step(self, stream: Cursor | None) -> None:
        if stream is not None:
            stream.end_step()
        if stream is not None or self._dataset_has_state:
            with IgnoringErrors():  # The loader's state_dict() asks again.
                self._local_reports = self._report_locally(stream)

    def _report_locally(self, stream: Cursor | None) -> tuple[Mark | Pickled | None, ...]:
        if stream is not None:
            return (stream.mark,)
        return (states_of(self._dataset),) if self._dataset_has_state else ()

    def hold(self) -> States:
        """Until the position moves, a state shows the generators and the sampler as they are now.
        Returns the generators."""
        place, generators = self.position, self._generators.current()
        if self._held is None or self._held.place is not place:
            link, requests = place.link, place.epoch.requests
            ahead = requests.ahead_of(link) if requests and link else 0
            copy = link and Link(link.batches, link.mark, link.pending)
            self._held = _Held(place, generators, copy, ahead)
        return generators

    def after(self, delivery: Delivery) -> _Place:
        epoch, batches, link, reports, next_worker, _ = self.position
        if link is None:
            batches += not delivery.exhausted
        else:
            batches = delivery.number + 1
            link = link.after(batches)
        if self._is_local:
            reports = self._local_reports
        elif delivery.note is not None:
            index = author_of(delivery.note)
            reports = (*reports[:index], delivery.note, *reports[index + 1 :])
            next_worker = index + 1
        return _Place(epoch, batches, link, reports, next_worker)

    def abandon_epoch(self) -> None:
        """The end that the iterator reports from now on is not the end of its epoch."""
        self._abandoned = True

    def end_epoch(self) -> None:
        place = self.position
        requests = place.epoch.requests
        cursor = requests.cursor if requests else place.epoch.stream
        if self._abandoned or place.finished or (cursor is not None and cursor.is_cut_short):
            return
        self.position = place._replace(
            finished=True,
            link=requests.last if requests else None,
            reports=self._local_reports if self._is_local else place.reports,
        )

    def progress(self) -> Progress:
        """This changes nothing, and may be called at any moment."""
        place, held = self.position, self._held
        epoch, reports = place.epoch, place.reports
        held = held if held is not None and held.place is place else None
        sampler = SamplerPosition()
        if epoch.requests is not None and (link := held.link if held else place.link):
            ahead = held.ahead if held else epoch.requests.ahead_of(link)
            mark = epoch.requests.cursor.described(link.mark, ask=held is None)
            sampler = SamplerPosition(mark, ahead, link.pending)
        if epoch.stream is not None:
            reports = (epoch.stream.described(reports[0], ask=held is None),)
        elif not self._is_local:
            unknown = Mark() if self._is_stream else None
            reports = tuple(unknown if note is None else read_note(note) for note in reports)
        elif held is None:
            reports = self._report_locally(None)
        position = epoch.start._replace(
            finished=place.finished,
            batches=place.batches,
            next_worker=place.next_worker if self._is_stream else 0,
            sampler=sampler,
            datasets=() if self._is_stream else reports,
            streams=reports if self._is_stream else (),
        )
        before_draw = epoch.requests and epoch.requests.before_draw
        generators = held.generators if held else before_draw or self._generators.current()
        return Progress(epoch.number, self._generators.worth_saving(generators), position)
