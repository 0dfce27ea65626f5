"""Follows one epoch of an iterator, and starts it from a loaded state. Each kind of position has a
subclass: that in a sampler, in a sampler and a dataset that has a state, and in a stream."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _core, _torch
from .._inspect import launcher
from .._job.job import TorchJob, seed_datapipe
from .._random.states import PackedStates
from .._workers.runner import Delivery
from .cursors import Cursor
from .fit import scope_of
from .generators import LoaderGenerators
from .jobs import Answer, author_of, write_note
from .requests import SamplerStep
from .restore import Resumption
from .state import Mark, Position, ResumeState, SamplerPosition, Scope


class Place(NamedTuple):
    """Where the loop stands. It is replaced as a whole, and so moves in one step."""

    batches: int = 0
    step: SamplerStep | None = None
    # For each process that loads: a worker's last note, or else a Mark or the dataset's state.
    reports: tuple[Any, ...] = ()
    next_worker: int = 0
    finished: bool = False
    # Only a frozen place has these two. Otherwise they are read as the state is taken.
    generators: PackedStates | None = None
    sampler: SamplerPosition = SamplerPosition()


class Tracker:
    """The iterator stores `after(delivery)` in `place` as it hands the delivery to the loop."""

    place = Place()
    allows_guesses = True  # Whether the next epoch's first batches may be loaded ahead.
    _cursor: Cursor | None = None  # Unless the workers have the cursors.
    _reports: tuple[Any, ...] = ()  # Where there are no workers, those after the latest load.
    _is_abandoned = False

    def __init__(
        self, loader: Any, seeds: _core.SeedPlan, is_local: bool, resume: Resumption | None = None
    ) -> None:
        self._dataset, self._seeds = loader.dataset, seeds
        self._is_local, self._resume = is_local, resume
        self._index_sampler = _torch.index_sampler(loader)
        self._size, self._every = loader.batch_size or 1, loader.snapshot_every_n_steps or 0
        self._generators = LoaderGenerators.of(loader)
        self._world_size = launcher.world_size()  # The process group may end before the last state.
        previous = loader._tracker and loader._tracker._cursor
        self._is_after_break = bool(previous and previous.is_unfinished)

    def following(self, loader: Any) -> "Tracker":
        """The tracker of the same iterator's next epoch."""
        return type(self)(loader, self._seeds, self._is_local)

    def index_sampler(self) -> Any:
        """What the iterator reads in the place of the loader's, like `stream` and `job`."""
        return self._index_sampler

    def stream(self) -> Any:
        return self._dataset

    def job(self, job: TorchJob) -> TorchJob:
        return job

    def seeds(self, base_seed: int, shared_seed: int | None) -> tuple[int, Any]:
        saved = self._resume and self._resume.state.position
        return (saved.base_seed, saved.shared_seed) if saved else (base_seed, shared_seed)

    def begin_epoch(self, start: Position) -> tuple[Position, Sequence[bytes | None]]:
        """Returns where the epoch starts, and the notes that resumed workers start from."""
        notes: Sequence[bytes] = ()
        if self._resume is not None:
            saved, is_resized = self._resume.state.position, self._resume.sizes is not None
            if self._is_local:
                seed_datapipe(self._dataset, saved.shared_seed)
            notes = [write_note(*one) for one in enumerate(self._resume_epoch(self._resume))]
            self._resume.finish()
            start = start._replace(
                batches=saved.batches,
                next_worker=saved.next_worker,
                seeds_by_keys=saved.seeds_by_keys or (start.seeds_by_keys and is_resized),
                new_workers=saved.new_workers or not saved.streams,
            )
        self._epoch, self._start = self._seeds.epochs, start
        self._begin()
        reports = self._reports if self._is_local else tuple(notes)
        self.place = Place(start.batches, self.place.step, reports, start.next_worker)
        return start, notes

    def _resume_epoch(self, resume: Resumption) -> Sequence[object]:
        """Restores what is in this process, and returns what each worker has to restore."""
        raise NotImplementedError

    def _begin(self) -> None:
        self._end_load()

    def await_workers(self, answers: Callable[[], list[Answer | None]]) -> list[Answer | None]:
        """A worker that gives no answer has failed, and each of its batches raises the error."""
        given = answers()
        known = self.place.reports or (None,) * len(given)
        reports = tuple(new.note if new else old for new, old in zip(given, known, strict=True))
        self.place = self.place._replace(reports=reports)
        return given

    def load_locally(self, load: Callable[[], None], ready: list[Delivery]) -> None:
        """Has `load` put a delivery into `ready`, unless an interrupt has left one there."""
        self._generators.run(self._load, load, ready)

    def _load(self, load: Callable[[], None], ready: list[Delivery]) -> None:
        if not ready:
            before = self._generators.current()
            self.place = self.frozen(before)
            self._begin_load()
            try:
                load()
            except StopIteration:
                self._end_load()
                raise
            self._generators.note_use(before)
        self._end_load()

    def _begin_load(self) -> None:
        pass

    def _end_load(self) -> None:
        pass

    def after(self, delivery: Delivery) -> Place:
        batches, step, reports, next_worker = self.place[:4]
        if step is None:
            batches += not delivery.exhausted
        else:
            batches = delivery.number + 1
            step = step.after(batches)
        if self._is_local:
            reports = self._reports
        elif delivery.note is not None:
            index = author_of(delivery.note)
            reports = (*reports[:index], delivery.note, *reports[index + 1 :])
            next_worker = index + 1
        return Place(batches, step, reports, next_worker)

    def batches_left(self) -> int | None:
        """None where the length is not known."""
        return None

    def abandon_epoch(self) -> None:
        """The end that the iterator reports from now on is not the end of its epoch."""
        self._is_abandoned = True

    def end_epoch(self) -> None:
        place = self.place
        if self._is_abandoned or place.finished or (self._cursor and self._cursor.is_cut_short):
            return
        reports = self._reports if self._is_local else place.reports
        step = place.step and place.step.after(float("inf"))
        self.place = Place(place.batches, step, reports, place.next_worker, finished=True)

    def is_between_restore_points(self) -> bool:
        mark = self._cursor.mark if self._cursor else Mark()
        return mark.restore_point.count < mark.count

    def frozen(self, generators: PackedStates | None = None) -> Place:
        """The place, with the generators and the sampler as they are now. It still gives this
        moment's state after they have moved, as in a load that an interrupt cuts off."""
        place = self.place
        if place.generators is not None:
            return place
        return self._freeze(place, generators or self._generators.current())

    def _freeze(self, place: Place, generators: PackedStates) -> Place:
        return place._replace(generators=generators)

    def state(self, place: Place) -> ResumeState:
        """It lacks the loader's shape and rank. This changes nothing, at any moment."""
        ask = place.generators is None
        place = self._freeze(place, self._generators.current()) if ask else place
        position = self._start._replace(finished=place.finished, batches=place.batches)
        generators, seeds = self._generators.worth_saving(place.generators or {}), self._seeds
        position = self._describe(position, place, ask)
        counts = seeds.run_seed, self._epoch, seeds.generation
        return ResumeState({}, None, *counts, generators, position, self._scope)

    @functools.cached_property
    def _scope(self) -> Scope:
        """It is read once in an epoch, as a split may have millions of indices."""
        return scope_of(self._dataset, self._world_size)

    def _describe(self, position: Position, place: Place, ask: bool) -> Position:
        """Fills in this tracker's fields. With `ask`, the program's objects stand at `place`."""
        raise NotImplementedError
