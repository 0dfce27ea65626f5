"""A DataLoader that resumes in mid-epoch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import IterableDataset

from . import _settings, _torch
from ._inspect import launcher
from ._iteration.iterators import LocalIterator, RingIterator
from ._iteration.loader_state import LoaderState
from ._iteration.options import Options
from ._iteration.sources import starts_processes
from ._iteration.torch_warnings import call_as_torch
from ._loader import DataLoader, T_co, inherit_signature
from ._resume import fit
from ._resume import state as formats
from ._resume.format1 import migrate
from ._resume.generators import LoaderGenerators, own_generators
from ._resume.other_rank import rank_of
from ._resume.requests import Requests
from ._resume.restore import Resumption
from ._resume.sampler_trackers import DatasetTracker, SamplerTracker
from ._resume.source import forget_loaded_state, offers_state, states_of
from ._resume.state import Position, ResumeState, SamplerPosition
from ._resume.stream_trackers import LocalStreamTracker, StreamTracker
from ._resume.trackers import Tracker
from ._signals import IgnoringErrors


class StatefulDataLoader(DataLoader[T_co]):
    """A `DataLoader` with `state_dict()` and `load_state_dict()`, as torchdata's has.

    Args:
        snapshot_every_n_steps: A sampler or an iterable dataset that has a state is asked for it
            after this many of its batches, or with None only as a pass begins and ends. A resume
            reads again from the last snapshot before its position.
    """

    snapshot_every_n_steps: int | None = 1
    _tracker: Tracker | None = None  # That of the latest epoch. Its iterator sets it.
    _before_first: ResumeState | None = None  # Stands in for it until the first epoch has begun.
    _loaded: dict[str, Any] | None = None  # As it is stored, since pickled loaders hold it.
    _generators: LoaderGenerators | None = None
    _seed_at_load: int | None = None
    _has_resumed = False

    def __init__(self, *args: Any, snapshot_every_n_steps: int | None = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        every = snapshot_every_n_steps
        if every is not None and (not isinstance(every, int) or every < 0):
            raise ValueError(
                f"snapshot_every_n_steps should be non-negative: an int or None, not {every!r}"
            )
        if not getattr(self, "in_order", True):
            raise ValueError("StatefulDataLoader needs in_order=True: a position is a batch count")
        self.snapshot_every_n_steps = every

    def __iter__(self) -> Any:
        iterator = None if self._loaded is None else self._resume_now()
        if iterator is not None and not iterator.tracker.place.finished:
            return iterator
        generators = LoaderGenerators.of(self)
        if self._tracker is not None:
            self._tracker.place = self._tracker.frozen()
        elif self._before_first is None:
            self._before_first = generators.run(self._unstarted)
        if self._has_resumed and self._worker_count() == 0:
            forget_loaded_state(self.dataset)
        self._has_resumed = False
        generators.follow_new_seed()
        return generators.run(super().__iter__)

    def _get_iterator(self, resume: Resumption | None = None) -> Any:
        is_local = self._worker_count() == 0
        kind: type[Tracker] = DatasetTracker if offers_state(self.dataset) else SamplerTracker
        if isinstance(self.dataset, IterableDataset):
            kind = LocalStreamTracker if is_local else StreamTracker
        tracker = kind(self, LoaderState.of(self).seeds, is_local, resume)
        if is_local:
            return LocalIterator(self, Options.of, tracker)
        call_as_torch(self.check_worker_number_rationality)
        return RingIterator(self, Options.of, tracker)

    def _worker_count(self) -> int:
        _settings.tune(self)  # A state may be loaded or taken before the first iter().
        return self.num_workers if self.num_workers > 0 and starts_processes(self) else 0

    def _resume_now(self) -> Any:
        """Restores the loaded state, and returns the rest of its epoch, which may be empty. None
        if the state is from before the first epoch."""
        state, seeds, iterator = self._parse(self._loaded), LoaderState.of(self).seeds, None
        seeds.run_seed, seeds.epochs = state.run_seed, state.epoch
        seeds.generation = state.generation
        self._generators = self._iterator = None
        seed = torch.initial_seed() if self._seed_at_load is None else self._seed_at_load
        sizes = fit.saved_sizes(state.shape, self._shape(), _torch.index_sampler(self))
        resume = Resumption(state, LoaderGenerators.of(self), self._rank(), seed, sizes)
        try:
            if state.position.started:
                iterator = self._get_iterator(resume)
            else:
                resume.before_first_epoch(self._requests().cursor, self.dataset)
        finally:
            resume.leave_global_generators()
        self._iterator = iterator if self.persistent_workers else None
        self._has_resumed = iterator is not None
        if iterator is not None and state.position.finished:
            for _ in iterator:  # Nothing is left, but samplers and datasets see their pass end.
                pass
        self._loaded = None
        return iterator

    def _batches_left(self) -> int | None:
        return None if self._tracker is None else self._tracker.batches_left()

    def _requests(self) -> Requests:
        return Requests(_torch.index_sampler(self), LoaderGenerators.of(self), 0)

    def _unstarted(self) -> ResumeState:
        """The state before the first epoch. Some objects have no state to give until then."""
        position = Position(sampler=SamplerPosition(self._requests().cursor.unbegun()))
        if self._worker_count() == 0 and offers_state(self.dataset):
            with IgnoringErrors():
                position = position._replace(datasets=(states_of(self.dataset),))
        seeds, generators = LoaderState.of(self).seeds, LoaderGenerators.of(self)
        run_seed = seeds.run_seed if seeds.epochs else None
        saved = generators.worth_saving(generators.current())
        state = ResumeState({}, None, run_seed, seeds.epochs, seeds.generation, saved, position)
        return state._replace(scope=fit.scope_of(self.dataset, launcher.world_size()))

    def _rank(self) -> int | None:
        return rank_of(_torch.index_sampler(self), self.dataset)

    def _shape(self) -> dict[str, Any]:
        return fit.shape_of(self, self._worker_count())

    def state_dict(self) -> dict[str, Any]:
        """The position of the latest iterator: just after the last batch that it has yielded.

        It may be taken at any moment, and taking it changes nothing."""
        return self._bookmark(is_routine=False)()

    def _bookmark(self, is_routine: bool = True) -> Callable[[], dict[str, Any]]:
        """`state_dict()` in two steps, of which this one is cheap enough for every batch. The
        function that it returns gives the state of this moment, whenever it is called."""
        if (loaded := self._loaded) is not None:
            return lambda: formats.store(self._parse(loaded))
        # A dataset may save a global generator, and has to see the one that it draws from.
        run = (self._generators or LoaderGenerators()).run
        if (tracker := self._tracker) is None:
            state = self._before_first or run(self._unstarted)
        else:
            is_spared = is_routine and tracker.is_between_restore_points()
            state = run(tracker.state, tracker.frozen() if is_spared else tracker.place)
        return lambda: formats.store(state._replace(shape=self._shape(), rank=self._rank()))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Has the next `iter()` go on from that position. An empty dict starts afresh.

        Raises:
            ValueError: The state is damaged, or is that of another kind of loader.
        """
        is_empty = isinstance(state_dict, dict) and not state_dict
        self._loaded = None if is_empty else formats.store(self._parse(state_dict))
        self._seed_at_load = torch.initial_seed()
        self._iterator = self._tracker = self._before_first = None

    def _parse(self, stored: Any) -> ResumeState:
        shape, sampler = self._shape(), _torch.index_sampler(self)
        if formats.format_of(stored) == 1:
            own_names = list(own_generators(self.generator, sampler))
            stored = formats.store(migrate(stored, shape, sampler, own_names))
        state = formats.parse(stored)
        fit.check_fit(state, self, shape, self._worker_count())
        return state

    def __getstate__(self) -> dict[str, Any]:
        transient = dict.fromkeys(["_tracker", "_before_first", "_generators"])
        return super().__getstate__() | transient


inherit_signature(StatefulDataLoader)
