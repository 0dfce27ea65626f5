"""The iterator of a loader that has worker processes."""

import functools
import multiprocessing
import warnings
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data import dataloader as stock
from torch.utils.data._utils.pin_memory import pin_memory

from .. import _core
from .._job.job import Epoch, Setup, TorchJob
from .._workers.runner import Feed, FeedOptions
from . import pinning, staleness
from .options import Options, check_arguments
from .place import mover_to
from .state import LoaderState


def _context_of(loader: Any) -> Any:
    return loader.multiprocessing_context or multiprocessing.get_context()


def starts_processes(loader: Any) -> bool:
    """False for a context that only looks like multiprocessing's, such as MONAI's threads."""
    process = _context_of(loader).Process
    return isinstance(process, type) and issubclass(process, BaseProcess)


def draw_base_seed(loader: Any) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item())


def _with_new_seed(setup: Setup) -> Setup:
    """A successor with the same seed would repeat its predecessor's random draws."""
    return {
        **setup,
        "base_seed": _core.derive_seed(setup["base_seed"], 0) >> 1,
        "random_state": None,
    }


class RingIterator(stock._MultiProcessingDataLoaderIter):
    """Of torch's class it keeps the name, by which frameworks know it, and the base class's
    bookkeeping, which draws seeds and starts the sampler just as torch does."""

    _feed: Feed
    _workers: list[Any]
    _base_seed: int

    def __init__(self, loader: Any, options: Options = Options()) -> None:  # noqa: B008
        check_arguments(loader)
        stock._BaseDataLoaderIter.__init__(self, loader)
        if loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._profile_name = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
        self._options = options
        self._state = LoaderState.of(loader)
        self._state.iterators.add(self)
        self._feed_options = FeedOptions(
            context=_context_of(loader),
            prefetch=loader.prefetch_factor,
            persistent=self._persistent_workers,
            in_order=getattr(loader, "in_order", True),
            any_worker=options.seed_per_batch,
            max_restarts=options.max_worker_restarts,
            timeout=self._timeout,
        )
        self._to_cuda = options.device is not None and options.device.type == "cuda"
        self._ahead: list[tuple[Any, Exception | None]] = []
        self._start_workers(loader, [None] * self._num_workers)
        self._mover = mover_to(options.device)
        self._reset(loader, first_iter=True)

    def _make_job(self, *fields: Any) -> TorchJob:
        return TorchJob(*fields)

    def _start_workers(self, loader: Any, random_states: list[Any]) -> None:
        _core.load_torch()  # Once here, and not in every forked worker.
        init_fn = loader.worker_init_fn
        if isinstance(self._dataset, (IterDataPipe, MapDataPipe)):
            init_fn = functools.partial(
                stock._sharding_worker_init_fn, init_fn, self._world_size, self._rank
            )
        job = self._make_job(
            self._dataset,
            self._dataset_kind,
            self._auto_collation,
            loader.collate_fn,
            self._drop_last,
            init_fn,
            self._num_workers,
        )
        setups = [
            Setup(base_seed=self._base_seed, shared_seed=self._shared_seed, random_state=state)
            for state in random_states
        ]
        pinner = functools.partial(pinning.Pinning, self._options.device if self._to_cuda else None)
        self._feed = Feed(
            job,
            setups,
            self._feed_options,
            self._state.history,
            pinner if self._pin_memory or self._to_cuda else None,
            _with_new_seed,
        )
        self._workers = self._feed.processes
        self._pinner = self._feed.pipeline.pinner
        self._state.wants_refresh = False
        self._sent = self._fingerprint()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            self._ready_workers(loader)
            if self._options.seed_per_batch:
                # The shuffle must not depend on the workers, so draw as a new iterator would.
                iter(self._index_sampler)
                draw_base_seed(loader)
        stock._BaseDataLoaderIter._reset(self, loader, first_iter)
        seed = self._state.next_epoch_seed(self._base_seed)
        self._begin_epoch(
            Epoch(
                shared_seed=None if first_iter else self._shared_seed,
                seed=seed if self._options.seed_per_batch else None,
                resume=None,
            )
        )

    def _begin_epoch(self, epoch: Epoch) -> None:
        self._feed.begin_epoch(self._sampler_iter, [epoch] * self._num_workers)

    def _ready_workers(self, loader: Any) -> None:
        """Brings persistent workers to the start of an epoch, or new ones in their place."""
        self._ahead.clear()
        if not self._feed.usable:
            self._state = LoaderState.of(loader)
            self._state.iterators.add(self)
            self._base_seed = _core.derive_seed(self._base_seed, 0) >> 1
            self._start_workers(loader, [None] * self._num_workers)
            return
        self._feed.drain()
        if self._state.wants_refresh or not self._feed.catch_up():
            random_states = self._feed.hand_over()
            self._feed.close(keep=True)
            self._start_workers(loader, random_states)
        elif changed := staleness.first_change(self._sent, self._fingerprint()):
            self._state.warned_stale = True
            warnings.warn(
                f"{changed} has changed, but the persistent workers still hold the old value. "
                "Call loader.refresh() before the epoch to send them the current dataset.",
                stacklevel=4,
            )

    def _fingerprint(self) -> dict[str, object]:
        is_datapipe = isinstance(self._dataset, (IterDataPipe, MapDataPipe))  # Reseeded each epoch.
        if not self._persistent_workers or self._state.warned_stale or is_datapipe:
            return {}
        forked = self._feed_options.context.get_start_method() == "fork"
        return staleness.fingerprint(self._dataset, forked)

    def __next__(self) -> Any:
        if self._IterableDataset_len_called is not None or torch._C._autograd._profiler_enabled():
            return super().__next__()  # Its check and its profiler range cost several microseconds.
        batch = self._next_data()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        if self._pinner is None and self._mover is None:
            return self._feed.next()
        if self._pinner is not None:
            pinning.fence(self._pinner)
        if not self._ahead:
            sent = self._prepare(self._feed.next())
        else:
            sent, error = self._ahead.pop()
            self._feed.refill()
            if error is not None:
                raise error
        if self._mover is None:
            return sent
        batch = self._mover.receive(sent)
        try:  # The next batch's copy runs beside the step for this one.
            self._ahead += [(self._prepare(ready), None) for ready in self._feed.take_ready()]
        except Exception as error:
            self._ahead.append((None, error))
        return batch

    def _prepare(self, batch: Any) -> Any:
        if self._pinner is not None:
            pinning.warn_of_fallback(self._pinner)
        if self._pin_memory:  # What the engine has not pinned, and objects' own `pin_memory()`.
            batch = pin_memory(batch, self._pin_memory_device)
        return batch if self._mover is None else self._mover.send(batch)

    @property
    def _shutdown(self) -> bool:  # type: ignore[override]
        return self._feed.closed

    def _shutdown_workers(self) -> None:
        self._ahead.clear()
        self._feed.close(as_end=True)

    def close(self) -> None:
        if hasattr(self, "_pinner") and self._feed.usable:
            self._ahead.clear()
            self._feed.close()
            if self._pinner is not None:
                pinning.fence(self._pinner)

    def __del__(self) -> None:
        """The feed lets its workers go when it is dropped."""
