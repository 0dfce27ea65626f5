"""Where an iterator's batches come from: workers on the ring, or the loop's own process."""

from __future__ import annotations

import functools
import multiprocessing
import warnings
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from torch.utils.data.graph_settings import apply_sharding

from .. import _core
from .._images import seam
from .._job.batch_loader import BatchLoader
from .._job.job import DATAPIPES, TorchJob
from .._job.stream import StreamReader
from .._job.watcher import Watcher
from .._placement import pinning
from .._placement.device_queue import CudaQueue
from .._random import states
from .._random.seeds import batch_seed, keys_of, seed_batch
from .._signals import ordinary_errors
from .._workers.group import WorkerGroup
from .._workers.idle import keeping_is_on
from .._workers.main import PartialBatch
from .._workers.reaper import reaper
from .._workers.runner import CLOSED_MESSAGE, Delivery, EpochPlan, EpochRunner, PipelineOptions
from .loader_state import LoaderState
from .staleness import StalenessCheck

if TYPE_CHECKING:
    from .._prefetch.next_epoch import Prefetcher
    from .._resume.trackers import Tracker

_core.set_device_queue(CudaQueue)


def _context_of(loader: Any) -> Any:
    return loader.multiprocessing_context or multiprocessing.get_context()


def starts_processes(loader: Any) -> bool:
    """False for a context that only looks like multiprocessing's, such as MONAI's threads."""
    process = _context_of(loader).Process
    return isinstance(process, type) and issubclass(process, BaseProcess)


def _with_pinning(pipeline: PipelineOptions) -> PipelineOptions:
    """That initialises the device, so the engine asks for it only once the workers have forked."""
    return pipeline._replace(pinning=pipeline.pinning and pinning.Pinning(*pipeline.pinning))


class RingSource:
    """The workers of one iterator. Persistent ones serve each of its epochs."""

    _pipeline: PipelineOptions
    _staleness: StalenessCheck | None

    def __init__(self, loader: Any, workers: int, base_seed: int) -> None:
        self._state = state = LoaderState.of(loader)
        self._context = _context_of(loader)
        self._forks = self._context.get_start_method() == "fork"
        self._persistent = bool(loader.persistent_workers)
        self._prefetcher: Prefetcher | None = None
        self.runner = EpochRunner(
            workers,
            base_seed,
            state.seeds,
            state.history,
            persistent=self._persistent,
            reusable=not self._forks and keeping_is_on(),
        )
        self.ready, self.fill, self.look_ahead = (
            self.runner.ready,
            self.runner.fill,
            self.runner.look_ahead,
        )

    def prepare(
        self,
        make_job: Callable[[], TorchJob],
        shared_seed: int | None,
        pipeline: PipelineOptions,
        prefetches: bool,
    ) -> None:
        """Brings the workers to the start of an epoch, or new ones in their place."""
        runner = self.runner
        if runner.supervisor.running and not self._state.wants_refresh:
            runner.drain()
        if runner.supervisor.running and (
            self._state.wants_refresh or runner.group.is_out_of_date()
        ):
            runner.hand_over()
        if not runner.supervisor.running:
            job, self._prefetcher = make_job(), None
            if prefetches:
                from .._prefetch.next_epoch import Prefetcher

                self._prefetcher = Prefetcher(self._state.prefetch, job)
            self._start(job, shared_seed, pipeline)
            return
        if pipeline != self._pipeline:
            runner.reconfigure(functools.partial(_with_pinning, pipeline))
            self._pipeline = pipeline
        if self._staleness and (changed := self._staleness.stale_attribute(runner.inspect)):
            self._staleness = None
            self._state.warned_stale = True
            warnings.warn(
                f"{changed} has changed, but the persistent workers still hold the old value. "
                "Call loader.refresh() before the epoch to send them the current dataset.",
                stacklevel=5,
            )

    def _start(self, job: TorchJob, shared_seed: int | None, pipeline: PipelineOptions) -> None:
        _core.load_torch()  # Once here, and not in every forked worker.
        seam.preload(job.dataset)
        self._pipeline = pipeline
        self._staleness = None
        is_datapipe = isinstance(job.dataset, DATAPIPES)  # It is reseeded for each epoch.
        if self._persistent and not (self._state.warned_stale or is_datapipe):
            self._staleness, job.watcher = StalenessCheck(job.dataset), Watcher()
        arguments = (job, shared_seed, self._context, self._state.history)
        if self._forks:
            group = WorkerGroup(*arguments)
        else:
            from .._workers.spawned import SpawnedGroup  # Its imports take some milliseconds.

            key = self._state.reuse_key(job.dataset, job.collate_fn, job.worker_init_fn)
            group = SpawnedGroup(*arguments, key)
        group.make_watch = self._prefetcher.watch_for if self._prefetcher else None
        self.runner.start(group, functools.partial(_with_pinning, pipeline))
        self._state.wants_refresh = False

    def begin_epoch(self, plan: EpochPlan) -> None:
        if self._prefetcher:
            self._prefetcher.begin_epoch(self.runner, plan)
            return
        if plan.guesses is not None:
            self._state.prefetch.skip("the workers were started without it: call refresh()")
            plan = plan._replace(guesses=None)
        self.runner.begin_epoch(plan)

    @property
    def pinner(self) -> _core.Pinner | None:
        return self.runner.supervisor.pinner

    def close(self) -> None:
        self.runner.close()

    def join(self) -> None:
        """Ends the epoch, and waits for the workers to exit."""
        if not self.runner.supervisor.inherited:
            self.runner.close(as_end=True)
            processes = self.runner.group.processes.values()
            reaper().stop(one for one in processes if one.worker.stopping or one.worker.claim())


class LocalSource:
    """Loads in the calling process."""

    pinner = None

    def __init__(self) -> None:
        self.ready: list[Delivery] = []
        self._closed = False

    def prepare(self, job: TorchJob, history: _core.LoaderHistory) -> None:
        self._job = job
        self._batches = BatchLoader(None, job.collate_fn)
        self._next_request, self._end_batch = self._batches.time_locally(history, job.dataset)
        if isinstance(job.dataset, DATAPIPES):
            apply_sharding(job.dataset, job.world_size, job.rank)

    def begin_epoch(self, plan: EpochPlan, stream: Any) -> None:
        job = self._job
        self.ready.clear()
        self._plan, self._number = plan, plan.first_number
        self._batches.skips_bad_samples = plan.arguments[0]["skips_bad_samples"]
        self._batches.images.findings.facts = plan.arguments[0]["image_facts"]
        self._reader = StreamReader(stream, job.batched, job.drop_last) if job.is_stream else None

    def fill(self) -> None:
        if self.ready:
            return
        request = self._next_request(self._plan.requests)
        if self._closed:
            raise RuntimeError(CLOSED_MESSAGE)
        number, seeds = self._number, self._plan.seeds
        self._number += 1
        try:
            batch = self._fetch(request) if seeds is None else self._seeded(seeds, number, request)
        except ordinary_errors() as error:
            if self._reader is not None and isinstance(error, StopIteration):
                raise
            self.ready.append(Delivery(number, error=error))
        else:
            if type(batch) is PartialBatch:
                self.ready.append(Delivery(number, batch[0], bad_samples=batch[1]))
            else:
                self.ready.append(Delivery(number, batch))
            self._end_batch(request if seeds is None else keys_of(request))

    def _seeded(self, seeds: _core.BatchSeeds, number: int, request: Any) -> Any:
        with states.preserved():
            seed_batch(batch_seed(seeds, number, request))
            return self._fetch(keys_of(request))

    def _fetch(self, request: Any) -> Any:
        if self._reader is not None:
            return self._batches.read(self._reader, request)
        return self._batches.load(self._job.dataset, request, self._job.batched)

    def look_ahead(self) -> None:
        """Loading ahead would change the order of the loop's draws and the dataset's."""

    def close(self) -> None:
        self._closed = True


class TrackedLocalSource(LocalSource):
    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self._tracker = tracker

    def fill(self) -> None:
        self._tracker.load_locally(super().fill, self.ready)
