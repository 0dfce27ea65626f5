"""Tries a loader's job in workers of its own, to see whether it gives the right data there."""

import contextlib
import functools
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from .. import _core
from .._diagnosis.obstacles import TRIAL_SECONDS, UNSHARDED, may_shard_itself
from .._diagnosis.probe import probing
from .._inspect.objects import Kind, Snapshot, private_generators
from .._job.job import TorchJob, seed_datapipe
from .._loader import options_of
from .._random import states
from .._random.seeds import seed_batch
from .._workers.main import Exhausted

_LEAST_SAMPLES = 8  # Those of a stream that are read however long they take.
_LEAST_PASSES, _MOST_PASSES = 3, 16  # Passes beyond the least are made for up to a second.
_TIMEOUT = 300  # A fork can leave a library's lock held for good.
_NO_PROOF = "so no trial can show that workers would repeat no sample"

Pass = list[bytes]  # A digest of each sample.


class Outcome(NamedTuple):
    """What one worker has seen."""

    batch: Any  # It is sent only to show that it can be.
    copied_generators: Sequence[str] = ()  # Those that it drew from as they were in the parent.
    goes_on: bool = False  # A second pass over a stream, or load of a sample, depends on the first.
    passes: Sequence[Pass] = ()  # Its whole passes over a stream.


def _digest(sample: Any) -> bytes:
    return Snapshot(sample, "sample").digest


def _own_state(dataset: Any) -> Snapshot:
    """It leaves out what all the workers have in common."""
    return Snapshot(dataset, ignore=lambda part: part.kind in (Kind.SHARED_MEMORY, Kind.PROXY))


@dataclass(eq=False)
class _TrialJob(TorchJob):
    seconds: float = 0  # How long one pass over a stream may take.
    _has_loaded = False
    _batch = None

    def start(self, loop: _core.WorkerLoop, start: _core.Start, setup: int | None) -> None:
        private = private_generators(self.dataset)
        private |= private_generators(self.collate_fn, "collate_fn")
        self._inherited = states.capture(private)
        self._generators = private | states.global_generators()
        self.watcher = None
        super().start(loop, start, setup)
        for reseeded in states.changed(self._inherited):
            del self._inherited[reseeded]

    def _open_stream(self, argument: Any) -> Any:
        return None

    def load(self, number: int, request: Any, seeds: _core.BatchSeeds | None) -> Outcome:
        if self._has_loaded:
            raise Exhausted
        self._has_loaded = True
        if self.is_stream:
            return self._try_stream()
        batch = self._batches.load(self.dataset, request, self.batched)
        outcome = Outcome(batch, states.changed(self._inherited))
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

    def _read(self, seconds: float, number: int = 0) -> tuple[Pass, bool]:
        """One pass, and whether it has ended in time. From pass 1 on, each sample after the first
        gets the same random numbers, so that noise cannot hide which sample it is."""
        seed_datapipe(self.dataset, number)
        digests, deadline = [], time.monotonic() + seconds
        for sample in self.dataset:
            digests.append(_digest(sample))
            if self._batch is None:
                with states.preserved():
                    self._batch = self.collate_fn([sample] if self.batched else sample)
            if len(digests) >= _LEAST_SAMPLES and time.monotonic() > deadline:
                return digests, False
            if number:
                seed_batch(0)
        return digests, True

    def _try_stream(self) -> Outcome:
        before, info = _own_state(self.dataset), get_worker_info()
        assert info is not None
        with states.preserved():
            digests, has_ended = self._read(self.seconds)
        has_changed = not before.compare(_own_state(self.dataset)).unchanged
        goes_on = has_changed and self._read(0)[0][:_LEAST_SAMPLES] != digests[:_LEAST_SAMPLES]
        # Later passes have the seeds of later epochs, since shares may be apart by chance.
        passes: list[Pass] = []
        until = time.monotonic() + 1
        while has_ended and self.seconds:
            passes.append(digests)
            if len(passes) >= (_MOST_PASSES if time.monotonic() < until else _LEAST_PASSES):
                break
            object.__setattr__(info, "seed", seed := info.seed + info.num_workers)
            seed_batch(seed)
            digests, has_ended = self._read(self.seconds, len(passes))
        # A stream's own generator may give an order that all the workers are meant to share.
        copied = [path for path in states.changed(self._inherited) if path.startswith("collate_fn")]
        return Outcome(self._batch, copied, goes_on, passes)


def run_trial(loader: Any, workers: int, reads_whole: bool = False) -> list[Outcome]:
    """One outcome for each worker."""
    job = functools.partial(_TrialJob, seconds=TRIAL_SECONDS if reads_whole else 0)
    bad = options_of(loader).max_bad_samples
    with probing(loader, job, workers, bad, prefetch_factor=1, timeout=_TIMEOUT) as probe:
        return list(itertools.islice(probe, workers))


def _joined_passes(outcomes: list[Outcome]) -> list[Pass]:
    """What all the workers have given together, in each pass that all have finished."""
    passes = zip(*(one.passes for one in outcomes), strict=False)
    return [list(itertools.chain(*shares)) for shares in passes]


def _is_alike(one: Pass, other: Pass, workers: int) -> bool:
    """Each worker's first sample has noise of its own, in either pass."""
    return len(set(one) - set(other)) <= 2 * workers


def why_not_sharded(loader: Any, outcomes: list[Outcome]) -> str | None:
    """Only a whole pass shows that the workers share no sample. Each must give as many samples as
    one with the loader's own workers, and no more repeats."""
    new, own_workers = _joined_passes(outcomes), max(loader.num_workers, 1)
    old = _joined_passes(run_trial(loader, own_workers, True)) if new else []
    if min(len(new), len(old)) < _LEAST_PASSES:
        too_long = f"the stream does not end within {TRIAL_SECONDS:g} seconds, {_NO_PROOF}"
        return too_long if may_shard_itself(loader) else UNSHARDED
    for theirs, ours in zip(old, new, strict=False):
        if len(ours) < len(theirs):
            return "the stream would give fewer samples with that many workers"
        if len(ours) > len(theirs):
            return UNSHARDED
        if len(set(ours)) < len(set(theirs)):
            return "the stream does not shard itself into separate parts, so samples would repeat"
    # Samples may differ from worker to worker, as by its id. Then each share has to stay the same.
    is_same_data = _is_alike(new[1], old[1], len(outcomes) + own_workers)
    pairs = [pair for one in outcomes for pair in itertools.pairwise(one.passes[1:])]
    if not (is_same_data or all(_is_alike(*pair, 1) for pair in pairs)):
        return f"the stream's samples vary, {_NO_PROOF}"
    return None
