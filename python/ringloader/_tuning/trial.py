"""Tries a loader's job in workers of its own, to see whether it gives the right data there."""

import contextlib
import itertools
import time
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset, get_worker_info

from .. import _core
from .._diagnosis.copies import rebuild
from .._diagnosis.isolation import undisturbed
from .._diagnosis.obstacles import UNSHARDED
from .._inspect.objects import Kind, Snapshot
from .._iteration.iterators import RingIterator
from .._iteration.options import Options
from .._job.job import DATAPIPES, TorchJob
from .._loader import DataLoader, options_of
from .._random import states
from .._workers.main import Exhausted

_MOST_SAMPLES = 256  # Of a stream, in each worker.
_MOST_SECONDS = 2
_SAMPLES_READ_AGAIN = 8
_CHANCE_REPEATS = 4  # Samples that two workers may have in common by chance.
_TIMEOUT = 300  # A fork can leave a library's lock held for good.
_OVERLAP = "the stream does not shard itself into separate parts, so workers would repeat samples"


class Outcome(NamedTuple):
    """What one worker has seen."""

    batch: Any  # It is sent only to show that it can be.
    copied_generators: list[str]  # Those that it drew from as they were in the parent.
    digests: list[bytes]  # Of a stream's first samples.
    has_ended: bool = False
    asks_for_count: bool = False  # The job has read `get_worker_info().num_workers`.
    goes_on: bool = False  # A second pass over a stream, or load of a sample, depends on the first.
    drawn_before_sharding: tuple[bytes, ...] = ()  # The states of those global generators.


def _digest(sample: Any) -> bytes:
    return Snapshot(sample, "sample").digest


def _own_state(dataset: Any) -> Snapshot:
    """Without what all the workers would have in common."""
    return Snapshot(dataset, ignore=lambda part: part.kind in (Kind.SHARED_MEMORY, Kind.PROXY))


def _later_kinds(stream: Any) -> list[Any]:
    """One stream of each class that a chain comes to only after its first."""

    def links(one: Any) -> list[Any]:
        is_chain = type(one) is ChainDataset and isinstance(one.datasets, (list, tuple))
        return [link for inner in one.datasets for link in links(inner)] if is_chain else [one]

    return list({type(one): one for one in links(stream)}.values())[1:]


class _TrialJob(TorchJob):
    most_samples = _MOST_SAMPLES
    _asks_for_count = _has_loaded = False
    _at_start: states.States | None = None  # From the start of a pass until the stream shards.
    _drawn: tuple[bytes, ...] = ()

    def start(self, loop: _core.WorkerLoop, start: _core.Start, setup: int | None) -> None:
        generators = states.private_generators(self.dataset)
        generators |= states.private_generators(self.collate_fn, "collate_fn")
        self._inherited = states.capture(generators)
        self._generators = generators | states.global_generators()
        init, self.worker_init_fn = self.worker_init_fn, None
        super().start(loop, start, setup)
        self._watch_worker_info()
        if init is not None:
            init(start.index)
        for reseeded in states.changed(self._inherited):
            del self._inherited[reseeded]

    def _watch_worker_info(self) -> None:
        info = get_worker_info()

        def read(info: Any, name: str) -> Any:
            if name == "num_workers":
                self._note_sharding()
            return object.__getattribute__(info, name)

        watched = type("WorkerInfo", (type(info),), {"__slots__": (), "__getattribute__": read})
        object.__setattr__(info, "__class__", watched)

    def _note_sharding(self) -> None:
        self._asks_for_count = True
        if (at_start := self._at_start) is not None:
            drawn = states.changed(at_start)
            self._at_start = None
            self._drawn = tuple(states.state_of(at_start[name][0]) for name in drawn)

    def _open_stream(self, argument: Any) -> Any:
        return None

    def load(self, number: int, request: Any, seeds: _core.BatchSeeds | None) -> Outcome:
        if self._has_loaded:
            raise Exhausted
        self._has_loaded = True
        if self.is_stream:
            return self._read_stream()
        batch = self._batches.load(self.dataset, request, self.batched)
        outcome = Outcome(batch, states.changed(self._inherited), [])
        with contextlib.suppress(Exception):  # It may be a bad sample, or load only in batches.
            return outcome._replace(goes_on=self._goes_on(request[0] if self.batched else request))
        return outcome

    def _goes_on(self, key: Any) -> bool:
        """Whether the dataset takes its samples from an iterator of its own, or the like."""

        def load_again() -> bytes:
            with states.preserved(self._generators):
                return _digest(self.dataset[key])

        if load_again() == load_again():
            return False
        before = _own_state(self.dataset)
        load_again()
        return not before.compare(_own_state(self.dataset)).unchanged

    def _read_stream(self) -> Outcome:
        before, batch, has_ended = _own_state(self.dataset), None, False
        digests: list[bytes] = []
        with states.preserved():
            self._at_start = states.capture()
            for sample in self.dataset:
                digests.append(_digest(sample))
                if len(digests) == 1:
                    self._at_start = None
                    batch = self.collate_fn([sample] if self.batched else sample)
                    deadline = time.monotonic() + _MOST_SECONDS
                elif len(digests) > self.most_samples or time.monotonic() > deadline:
                    break
            else:
                has_ended = True
        goes_on = False
        if not before.compare(_own_state(self.dataset)).unchanged:
            count = min(len(digests), _SAMPLES_READ_AGAIN)
            goes_on = list(map(_digest, itertools.islice(self.dataset, count))) != digests[:count]
        for later in [] if has_ended else _later_kinds(self.dataset):
            digests += map(_digest, itertools.islice(later, _MOST_SAMPLES))
        asks = self._asks_for_count or isinstance(self.dataset, DATAPIPES)
        return Outcome(batch, [], digests, has_ended, asks, goes_on, self._drawn)


class _TrialIterator(RingIterator):
    def _make_job(self, loader: Any) -> TorchJob:
        job = _TrialJob(**vars(super()._make_job(loader)))
        job.most_samples = loader.most_samples
        return job


class TrialLoader(DataLoader[Any]):
    """No patch has a say in it."""

    most_samples = _MOST_SAMPLES

    def __iter__(self) -> Any:
        return _TrialIterator(self, lambda _: Options(max_bad_samples=self.max_bad_samples))


def run_trial(loader: Any, workers: int, most_samples: int = _MOST_SAMPLES) -> list[Outcome]:
    """One outcome for each worker. The loader and the random state are left as they were."""
    keywords = {"pin_memory": False, "prefetch_factor": 1, "timeout": _TIMEOUT, "in_order": True}
    keywords["max_bad_samples"] = options_of(loader).max_bad_samples
    with undisturbed(loader), rebuild(loader, TrialLoader, workers, False, **keywords) as copy:
        copy.most_samples = most_samples
        return list(itertools.islice(copy, workers))


def _count_repeats(*outcomes: Outcome) -> int:
    digests = [digest for one in outcomes for digest in one.digests]
    return len(digests) - len(set(digests))


def _overlap(one: Outcome, other: Outcome) -> bool:
    """Whether they share more samples than the repeats within each would explain."""
    by_chance = _CHANCE_REPEATS + 2 * (_count_repeats(one) + _count_repeats(other))
    return len(set(one.digests) & set(other.digests)) > min(by_chance, len(one.digests) / 2)


def why_not_sharded(loader: Any, outcomes: list[Outcome]) -> str | None:
    """A short stream has to give as many samples as with the loader's own workers, and no more
    repeats. Of a long one only the start is seen, so it must also have asked how many workers there
    are."""
    if len({one.drawn_before_sharding for one in outcomes}) > 1:
        return "the stream uses random numbers before it shards itself, so it may repeat samples"
    if all(one.has_ended for one in outcomes):
        total = sum(len(one.digests) for one in outcomes)
        own = run_trial(loader, max(loader.num_workers, 1), total)
        own_total = sum(len(one.digests) for one in own)
        if own_total > total:
            return "the stream would give fewer samples with that many workers"
        if own_total < total and all(one.has_ended for one in own):
            return UNSHARDED
        if own_total == total:
            return _OVERLAP if _count_repeats(*outcomes) > _count_repeats(*own) else None
    if not any(one.asks_for_count for one in outcomes):
        return UNSHARDED
    pairs = itertools.combinations(outcomes, 2)
    return _OVERLAP if any(itertools.starmap(_overlap, pairs)) else None
