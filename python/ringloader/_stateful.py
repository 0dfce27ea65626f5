"""A DataLoader that resumes in mid-epoch."""

from collections.abc import Callable, Sized
from typing import Any

import torch
from torch.utils.data import IterableDataset

from . import _torch
from ._inspect.samplers import SamplerChain
from ._iteration.iterators import LocalIterator, RingIterator
from ._iteration.loader_state import LoaderState
from ._iteration.options import Options
from ._iteration.sources import starts_processes
from ._iteration.torch_warnings import call_as_torch
from ._loader import DataLoader, T_co, inherit_signature
from ._resume import state as formats
from ._resume.format1 import migrate
from ._resume.generators import Generators, own_generators
from ._resume.other_rank import rank_of
from ._resume.replay import Replay
from ._resume.requests import Requests, keys_per_batch
from ._resume.restore import Resumption
from ._resume.source import forget_loaded_state, load_states, offers_state, states_of, unpickled
from ._resume.state import FORMAT, Position, ResumeState, SamplerPosition
from ._resume.trackers import Progress, Tracker, generators_of
from ._signals import IgnoringErrors


class StatefulDataLoader(DataLoader[T_co]):
    """A `DataLoader` with `state_dict()` and `load_state_dict()`, as torchdata's has.

    Args:
        snapshot_every_n_steps: A sampler or an iterable dataset that has a state is asked for it
            after this many of its batches, or with None only as a pass begins and ends. A resume
            reads again what came after the last snapshot.
    """

    snapshot_every_n_steps: int | None = 1
    _tracker: Tracker | None = None  # That of the latest iterator.
    _before_first: Progress | None = None  # Stands in for it until the first iter() has returned.
    _loaded: dict[str, Any] | None = None  # As it is stored, since pickled loaders hold it.
    _generators: Generators | None = None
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
        state = None if self._loaded is None else self._parse(self._loaded)
        iterator = None if state is None else self._resume(state)
        if iterator is None or (state and state.position.finished):
            iterator = self._begin_epoch()
        self._tracker = iterator.tracker
        self._loaded = self._before_first = None
        return iterator

    def _resume_now(self) -> Any:
        """The rest of the loaded state's epoch, even if that is empty. None if it had not begun."""
        iterator = self._resume(self._parse(self._loaded))
        self._tracker, self._loaded = getattr(iterator, "tracker", None), None
        return iterator

    def _batches_left(self) -> int | None:
        """Of the latest iterator's epoch, for a map-style dataset."""
        if self._tracker is None or isinstance(self.dataset, IterableDataset):
            return None
        return len(self) - self._tracker.position.batches

    def _begin_epoch(self) -> Any:
        generators = generators_of(self)
        if self._tracker is not None:
            self._tracker.hold()
        elif self._before_first is None:
            self._before_first = generators.run(self._unstarted)
        if self._has_resumed and self._worker_count() == 0:
            forget_loaded_state(self.dataset)
        self._has_resumed = False
        generators.follow_new_seed()
        return generators.run(super().__iter__)

    def _get_iterator(self, resume: Resumption | None = None) -> Any:
        is_local = self._worker_count() == 0
        tracker = Tracker(self, isinstance(self.dataset, IterableDataset), is_local, resume)
        if is_local:
            return LocalIterator(self, Options.of, tracker)
        call_as_torch(self.check_worker_number_rationality)
        return RingIterator(self, Options.of, tracker)

    def _worker_count(self) -> int:
        return self.num_workers if self.num_workers > 0 and starts_processes(self) else 0

    def _resume(self, state: ResumeState) -> Any:
        """Returns the iterator of the state's epoch, or None if that had not begun."""
        seeds, position = LoaderState.of(self).seeds, state.position
        seeds.run_seed, seeds.epochs = state.run_seed, state.epoch
        seeds.generation = state.generation
        self._generators = self._iterator = None
        seed = torch.initial_seed() if self._seed_at_load is None else self._seed_at_load
        resume = Resumption(state, generators_of(self), self._rank(), seed)
        try:
            if not position.started:
                self._restore_unstarted(resume)
                return None
            iterator = self._get_iterator(resume)
        finally:
            resume.leave_global_generators()
        self._iterator = iterator if self.persistent_workers else None
        self._has_resumed = True
        for _ in iterator if position.finished else ():
            pass  # Nothing is left, but samplers and datasets see their pass end.
        return iterator

    def _unstarted(self) -> Progress:
        """The position before the first epoch. Some objects have no state to give until then."""
        generators = generators_of(self)
        cursor = Requests(_torch.index_sampler(self), generators, 0).cursor
        position = Position(sampler=SamplerPosition(cursor.unbegun()))
        if self._worker_count() == 0 and offers_state(self.dataset):
            with IgnoringErrors():
                position = position._replace(datasets=(states_of(self.dataset),))
        epoch = LoaderState.of(self).seeds.epochs
        return Progress(epoch, generators.worth_saving(generators.current()), position)

    def _restore_unstarted(self, resume: Resumption) -> None:
        position = resume.state.position
        cursor = Requests(_torch.index_sampler(self), generators_of(self), 0).cursor
        with resume.watching_source():
            Replay(cursor, position.sampler.cursor._replace(epochs=())).run()
            for states in position.datasets:
                load_states([self.dataset], unpickled(states))
        resume.finish()

    def _rank(self) -> int | None:
        return rank_of(_torch.index_sampler(self), self.dataset)

    def _shape(self) -> dict[str, Any]:
        """What a state and a loader must agree on."""
        shape = {"batch_size": _plain(self.batch_size), "drop_last": self.drop_last}
        if isinstance(self.dataset, IterableDataset):
            return {"dataset": "iterable", "num_workers": self._worker_count(), **shape}
        outer = _torch.index_sampler(self)
        replicas = (getattr(one, "num_replicas", None) for one in SamplerChain(outer))
        return {
            "dataset": "map-style",
            "len(dataset)": len(self.dataset) if isinstance(self.dataset, Sized) else None,
            "sampler": type(outer if self.batch_size is None else self.sampler).__name__,
            "num_replicas": _plain(next((one for one in replicas if one is not None), None)),
            "seed_per_batch": self.seed_per_batch,
            **shape,
            "batch_sampler.batch_size": _plain(getattr(self.batch_sampler, "batch_size", None)),
            "num_workers": self._worker_count() if offers_state(self.dataset) else None,
        }

    def state_dict(self) -> dict[str, Any]:
        """The position of the latest iterator: just after the last batch that it has yielded.

        It may be taken at any moment, and taking it changes nothing."""
        return self._bookmark()()

    def _bookmark(self) -> Callable[[], dict[str, Any]]:
        """Notes the position cheaply. The result gives its `state_dict()` at any later time."""
        if (loaded := self._loaded) is not None:
            return lambda: formats.store(self._parse(loaded))
        ask = self._unstarted if self._tracker is None else self._tracker.progress
        # A dataset may save a global generator, and has to see the one that it draws from.
        progress = self._before_first or (self._generators or Generators()).run(ask)
        seeds = LoaderState.of(self).seeds
        run_seed = seeds.run_seed if progress.epoch or progress.position.started else None
        epoch, generators, position = progress
        state = ResumeState(
            self._shape(), self._rank(), run_seed, epoch, seeds.generation, generators, position
        )
        return lambda: formats.store(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Has the next `iter()` go on from that position. An empty dict starts afresh.

        Raises:
            ValueError: The state is damaged, or is that of another kind of loader.
        """
        loaded = None
        if not isinstance(state_dict, dict) or state_dict:
            loaded = formats.store(self._parse(state_dict))
        self._loaded, self._seed_at_load = loaded, torch.initial_seed()
        self._iterator = self._tracker = self._before_first = None

    def _parse(self, stored: Any) -> ResumeState:
        if not isinstance(stored, dict) or "ringloader_format" not in stored:
            raise ValueError(
                "this is not a state_dict() of ringloader's StatefulDataLoader: it lacks "
                "ringloader_format"
            )
        version, shape = stored["ringloader_format"], self._shape()
        sampler = _torch.index_sampler(self)
        if type(version) is not int or version < 1:
            raise formats.damaged("ringloader_format", f"should be 1 or 2, not {version!r:.60}")
        if version > FORMAT:
            raise ValueError(
                f"this state has ringloader_format {version}, and this release of ringloader "
                f"reads formats up to {FORMAT}: upgrade ringloader"
            )
        if version == 1:
            own_names = list(own_generators(self.generator, sampler))
            stored = formats.store(migrate(stored, shape, sampler, own_names))
        state = formats.parse(stored)
        formats.check_fit(state.shape, shape)
        is_stream, processes = shape["dataset"] == "iterable", max(self._worker_count(), 1)
        formats.check_position(state.position, is_stream, processes, keys_per_batch(sampler))
        return state

    def __getstate__(self) -> dict[str, Any]:
        transient = dict.fromkeys(["_tracker", "_before_first", "_generators"])
        return super().__getstate__() | transient


def _plain(number: Any) -> int | None:
    """NumPy's integers would keep a state from being JSON."""
    return int(number) if hasattr(number, "__index__") else None


inherit_signature(StatefulDataLoader)
