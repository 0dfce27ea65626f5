"""The iterators that a program sees. Each composes a source, a tracker and a placer.

They subclass torch's, because frameworks know iterators by those classes and by their private
attributes. Torch's base class also draws the seeds and starts the sampler, at the moments at which
torch's own iterators do.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .. import _torch
from .._job.job import TorchJob
from .._placement.move import mover_to
from .._placement.placer import Placer
from .._random.seeds import draw_base_seed
from .._resume.state import Position
from .._signals import ordinary_errors
from .._workers.runner import Delivery, EpochPlan, PipelineOptions
from .bad_samples import BadSampleBudget
from .loader_state import LoaderState
from .options import Options, check_arguments
from .plan import plan_epoch
from .sources import LocalSource, RingSource, TrackedLocalSource
from .torch_warnings import call_as_torch, length_warning

if TYPE_CHECKING:
    from .._resume.trackers import Tracker

ReadOptions = Callable[[Any], Options]

_forks: list[None] = []  # Its length tells a child from its parent, and takes no system call.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=functools.partial(_forks.append, None))


class _Iterator(_torch.BaseIterator):
    _source: RingSource | LocalSource
    _placer: Placer | None = None
    _base_seed: int
    _later_seed: int | None = None  # The base seed that a new iterator would have for this epoch.

    def __init__(self, loader: Any, read_options: ReadOptions, tracker: Tracker | None) -> None:
        check_arguments(loader)
        self._read_options = read_options
        self._options = read_options(loader)
        self.tracker = tracker
        # Threads that share the iterator take turns, unless all that it does is call the dataset.
        # Each process has its own lock, since a fork may come while another thread holds it.
        is_plain = tracker is None and isinstance(self, LocalIterator)
        self._locks: dict[int, contextlib.AbstractContextManager[Any]] = collections.defaultdict(
            contextlib.nullcontext if is_plain else threading.RLock
        )
        call_as_torch(_torch.BaseIterator.__init__, self, loader)
        self._state = LoaderState.of(loader)
        if tracker is not None:
            self._base_seed, self._shared_seed = tracker.seeds(self._base_seed, self._shared_seed)

    @property
    def _index_sampler(self) -> Any:
        return self._sampler if self.tracker is None else self.tracker.index_sampler()

    @_index_sampler.setter
    def _index_sampler(self, sampler: Any) -> None:
        """Torch's base class sets this before it starts the sampler."""
        self._sampler = sampler

    def _make_job(self, loader: Any) -> TorchJob:
        job = TorchJob(
            self._dataset,
            _torch.reads_a_stream(self),
            _torch.is_batched(self),
            loader.collate_fn,
            self._drop_last,
            loader.worker_init_fn,
            self._world_size,
            self._rank,
        )
        return job if self.tracker is None else self.tracker.job(job)

    def _plan_epoch(self, loader: Any, is_first: bool, workers: int, window: int) -> EpochPlan:
        options, base_seed = self._options, self._base_seed
        plan = plan_epoch(
            loader,
            options,
            self._sampler_iter,
            Position(True, False, 0, base_seed, self._shared_seed, new_workers=is_first),
            self.tracker,
            drawn_seed=base_seed if self._later_seed is None else self._later_seed,
            workers=workers,
            window=window,
        )
        self._bad_samples = BadSampleBudget(
            options.max_bad_samples, self._state.bad_samples, self._dataset
        )
        self._num_yielded = plan.first_number
        self._state.iterators.add(self)
        pinner, device = self._source.pinner, options.device
        self._placer = None
        if pinner is not None or self._pin_memory or device is not None:
            self._placer = Placer(pinner, self._pin_memory, self._pin_memory_device, device)
        return plan

    def __next__(self) -> Any:
        ready, tracker = self._source.ready, self.tracker
        while True:
            with self._locks[len(_forks)]:
                if _torch.profiler_may_be_on():
                    with torch.autograd.profiler.record_function(self._profile_name):
                        delivery, batch, error = self._prepare()
                else:
                    delivery, batch, error = self._prepare()
                place = tracker.after(delivery) if tracker else None
            # From here to the return there is no call, and so no signal handler runs: a batch
            # counts as delivered exactly if the loop gets it.
            if not ready or ready[0] is not delivery:  # Another thread has taken it.
                continue
            del ready[0]
            if tracker and place:
                tracker.place = place
            if delivery.exhausted:
                continue
            if error is None:
                self._num_yielded += 1
                return batch
            try:
                raise error
            finally:
                del error, delivery  # Or its traceback would keep this frame, and the workers.

    _next_data = __next__

    def _prepare(self) -> tuple[Delivery, Any, Exception | None]:
        source, placer = self._source, self._placer
        if placer is not None:
            placer.fence()
        try:
            first: list[Delivery] = []
            while not first:  # A signal handler or another thread may empty `ready` again.
                source.fill()
                first = source.ready[:1]
        except StopIteration:
            if self.tracker is not None:
                self.tracker.end_epoch()
            raise
        delivery = first[0]
        if (error := delivery.error) is not None:
            return delivery, None, error if isinstance(error, Exception) else error.exception()
        if delivery.exhausted:
            return delivery, None, None
        if delivery.findings:
            self._state.image_facts.update(delivery.findings)
        if delivery.bad_samples and (one_too_many := self._bad_samples.admit(delivery)) is not None:
            return delivery, None, one_too_many
        if self._IterableDataset_len_called is not None:
            self._check_length(self._IterableDataset_len_called)
        if placer is None:
            return delivery, delivery.batch, None
        try:
            batch = placer.place(delivery)
        except ordinary_errors() as failure:
            return delivery, None, failure
        if placer.looks_ahead and len(source.ready) == 1:
            source.look_ahead()  # The next batch's copy runs beside the step for this one.
            for following in source.ready[1:]:
                placer.send_ahead(following)
        return delivery, batch, None

    def _check_length(self, length: int) -> None:
        if self._num_yielded >= length:
            text = length_warning(self._dataset, length, self._num_yielded + 1, self._num_workers)
            warnings.warn(text, stacklevel=4)

    def close(self) -> None:
        self._source.close()
        if self._placer is not None:
            self._placer.fence()


class RingIterator(_Iterator, _torch.WorkersIterator):
    """The iterator of a loader that has worker processes."""

    _source: RingSource

    def __init__(
        self, loader: Any, read_options: ReadOptions, tracker: Tracker | None = None
    ) -> None:
        super().__init__(loader, read_options, tracker)
        if loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._profile_name = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
        self._prefetch_factor = loader.prefetch_factor
        self._in_order = getattr(loader, "in_order", True)
        self._source = RingSource(loader, self._num_workers, self._base_seed)
        self._reset(loader, first_iter=True)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        begun = time.perf_counter_ns()
        options = self._options = self._read_options(loader)
        if self._source.runner.supervisor.inherited:
            self._state = LoaderState.of(loader)
            self._base_seed = self._state.seeds.renew(self._base_seed)
            self._source = RingSource(loader, self._num_workers, self._base_seed)
        if self.tracker is not None and not first_iter:
            self.tracker = self.tracker.following(loader)
        pipeline = self._pipeline_options()
        make_job = functools.partial(self._make_job, loader)
        self._source.prepare(make_job, self._shared_seed, pipeline, options.prefetch_next_epoch)
        if options.prefetch_next_epoch and options.shuffles_itself:
            from .._prefetch.guesser import make_shuffle_foreseeable

            make_shuffle_foreseeable(_torch.index_sampler(loader))
        if options.seed_per_batch and not first_iter:
            # The shuffle must not depend on the workers, so draw as a new iterator would.
            iter(self._index_sampler)
            self._later_seed = draw_base_seed(loader.generator)
        shared_seed = self._shared_seed
        _torch.BaseIterator._reset(self, loader, first_iter)
        if first_iter:  # Torch draws a second one here, but workers use the first.
            self._shared_seed = shared_seed
        plan = self._plan_epoch(loader, first_iter, self._num_workers, pipeline.window)
        self._source.begin_epoch(plan)
        if self.tracker is not None:
            self.tracker.await_workers(self._source.runner.answers)
            loader._tracker = self.tracker
        self._state.history.record_epoch(time.perf_counter_ns() - begun, self._num_workers)

    def _pipeline_options(self) -> PipelineOptions:
        device = self._options.device
        cuda_device = device if device is not None and device.type == "cuda" else None
        return PipelineOptions(
            self._num_workers,
            self._prefetch_factor * self._num_workers,
            self._in_order,
            self._options.seed_per_batch,
            (self._pin_memory, cuda_device) if self._pin_memory or cuda_device else None,
        )

    @property
    def _workers(self) -> list[Any]:  # type: ignore[override]
        return [one.process for one in self._source.runner.group.processes.values()]

    @property
    def _shutdown(self) -> bool:  # type: ignore[override]
        return not self._source.runner.supervisor.running

    @property
    def _tasks_outstanding(self) -> int:  # type: ignore[override]
        return self._source.runner.supervisor.in_flight + len(self._source.ready)

    @property
    def _rcvd_idx(self) -> int:  # type: ignore[override]
        return self._num_yielded

    @property
    def _send_idx(self) -> int:  # type: ignore[override]
        return self._rcvd_idx + self._tasks_outstanding

    def _shutdown_workers(self) -> None:
        if self.tracker is not None:
            self.tracker.abandon_epoch()
        self._source.join()

    # The supervisor releases its workers as it is dropped. Any Python code here, even an empty
    # method, could swallow the exception of a signal handler.
    __del__ = staticmethod(int)  # type: ignore[assignment]


class LocalIterator(_Iterator, _torch.LocalIterator):
    """The iterator of a loader that loads in the calling process."""

    _source: LocalSource

    def __init__(
        self, loader: Any, read_options: ReadOptions, tracker: Tracker | None = None
    ) -> None:
        super().__init__(loader, read_options, tracker)
        if self._timeout != 0 and self._num_workers == 0:
            raise AssertionError("timeout needs num_workers > 0")
        begun = time.perf_counter_ns()
        self._profile_name = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
        if self._options.seed_per_batch:  # The shuffle must be the one that workers would get.
            self._sampler_iter = iter(self._index_sampler)
        self._source = LocalSource() if tracker is None else TrackedLocalSource(tracker)
        self._source.prepare(self._make_job(loader), self._state.history)
        plan = self._plan_epoch(loader, is_first=True, workers=1, window=0)
        self._source.begin_epoch(plan, self._dataset if tracker is None else tracker.stream())
        if tracker is not None:
            loader._tracker = tracker
        self._state.history.record_epoch(time.perf_counter_ns() - begun, 0)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        tracker = self.tracker and self.tracker.following(loader)
        self.__init__(loader, self._read_options, tracker)  # type: ignore[misc]


class ThreadedIterator(_torch.WorkersIterator):
    """Torch's iterator, on a context of threads, with its batches moved to a device."""

    def __init__(self, loader: Any, options: Options) -> None:
        super().__init__(loader)
        self._mover = mover_to(options.device)

    def _next_data(self) -> Any:
        batch = super()._next_data()  # type: ignore[no-untyped-call]
        return batch if self._mover is None else self._mover.receive(self._mover.send(batch))
