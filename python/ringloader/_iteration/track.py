"""Iterators that know how far their epoch has come, and can start from there."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import _DatasetKind
from torch.utils.data.graph_settings import apply_random_seed

from .. import _core
from .._job.job import Epoch, TorchJob
from .._resume.cursor import Cursor
from .._resume.requests import Requests
from .local_iterator import LocalIterator
from .options import Options
from .ring_iterator import RingIterator


@dataclass
class Progress:
    """One epoch's position. It holds no workers, so a loader can keep it after a `break`."""

    base_seed: int = 0
    shared_seed: int | None = None  # What a DataPipe shuffles by.
    batches: int = 0
    finished: bool = False
    next_worker: int = 0
    requests: Requests | None = None  # Of a map-style dataset.
    streams: list[Any] = field(default_factory=list)  # Of an iterable one: a state for each worker.
    local_stream: Cursor | None = None  # In their place, where there are no workers.

    def state(self) -> dict[str, Any]:
        streams = self.streams
        if self.local_stream is not None:
            streams = [self.local_stream.state()]
        return {
            "base_seed": self.base_seed,
            "shared_seed": self.shared_seed,
            "batches": self.batches,
            "finished": self.finished,
            "next_worker": self.next_worker,
            "sampler": self.requests.state() if self.requests is not None else None,
            "streams": streams,
        }


def _at_its_end(stream: dict[str, Any] | None, finished: bool) -> dict[str, Any] | None:
    """A stream of a finished epoch need not be read again to find that out."""
    return {**stream, "ended": True} if stream and finished and stream["saved"] is None else stream


@dataclass(eq=False)
class _StreamJob(TorchJob):
    """Sends the position in an iterable dataset: alone at the start, and then with each batch."""

    snapshot_every: int = 1
    batch_size: int | None = None

    def _source(self, epoch: Epoch) -> Any:
        self._cursor = Cursor(self.dataset, own_process=True)
        self._cursor.resume = epoch["resume"]
        collate = self.collate_fn
        self._cursor.replay = (
            (self.batch_size, collate) if self.batch_size else (1, lambda group: collate(*group))
        )
        self._loaded = -1
        return self._cursor

    def load(self, number: int, request: Any) -> Any:
        batch = super().load(number, request) if self._loaded >= 0 else None
        self._loaded += 1
        # The first batch too: before it, a generator's state may still be that of the last pass.
        ask = self.snapshot_every > 0 and (
            self._loaded == 1 or self._loaded % self.snapshot_every == 0
        )
        state = self._cursor.state(ask)
        if self._loaded > 1:
            del state["starts"]  # It is large, and does not change.
        # As bytes, so that it is neither pinned nor moved to a device.
        return [_core.flatten((self._index, state)), batch]


class _Tracking:
    """What the two iterators share. `resume` is a `Progress.state()`."""

    _dataset_kind: int
    _base_seed: Any
    _dataset: Any
    _shared_seed: Any

    def _track(self, loader: Any, resume: dict[str, Any] | None) -> None:
        self._resume = resume
        self._generator = loader.generator
        self._requests: Requests | None = None

    @property
    def _index_sampler(self) -> Any:
        return self._own_sampler if self._requests is None else self._requests

    @_index_sampler.setter
    def _index_sampler(self, sampler: Any) -> None:
        """Torch's base class sets this before it starts the sampler."""
        self._own_sampler = sampler
        if self._dataset_kind == _DatasetKind.Map:
            self._requests = Requests(sampler, self._generator)
            if self._resume is not None:
                self._requests.resume_from(self._resume["sampler"], self._resume["batches"])

    def _new_progress(self, streams: int, shared_seed: int | None) -> Progress:
        resume, self._resume = self._resume, None
        self.progress = progress = Progress(self._base_seed, shared_seed, requests=self._requests)
        if self._requests is None:
            progress.streams = [None] * streams
        if resume is not None:
            progress.batches = self._num_yielded = resume["batches"]
            progress.next_worker = resume["next_worker"]
            progress.streams = [_at_its_end(item, resume["finished"]) for item in resume["streams"]]
        return progress

    def _advance(self, batches: int) -> None:
        self.progress.batches = batches
        if self._requests is not None:
            self._requests.advance(batches)


class TrackingRingIterator(_Tracking, RingIterator):
    def __init__(self, loader: Any, options: Options, resume: dict[str, Any] | None) -> None:
        self._track(loader, resume)
        self._batch_size = loader.batch_size
        self._snapshot_every = loader.snapshot_every_n_steps or 0
        super().__init__(loader, options)

    def _make_job(self, *fields: Any) -> TorchJob:
        if self._resume is not None:
            # A stream is replayed, and needs its old seeds. Other workers would only repeat draws.
            self._base_seed = self._resume["base_seed"]
            self._shared_seed = self._resume["shared_seed"]
            if self._requests is not None and self._resume["batches"]:
                self._base_seed = _core.derive_seed(self._base_seed, self._resume["batches"]) >> 1
        self._first_shared_seed = self._shared_seed
        if self._requests is not None:
            return super()._make_job(*fields)
        job = _StreamJob(*fields)
        job.snapshot_every, job.batch_size = self._snapshot_every, self._batch_size
        return job

    def _begin_epoch(self, epoch: Epoch) -> None:
        shared_seed = epoch["shared_seed"] or self._first_shared_seed
        progress = self._new_progress(self._num_workers, shared_seed)
        streams = progress.streams or [None] * self._num_workers
        first_worker = progress.next_worker if progress.streams else progress.batches
        epochs = [{**epoch, "resume": stream} for stream in streams]
        self._feed.begin_epoch(self._sampler_iter, epochs, progress.batches, first_worker)
        for _ in progress.streams:
            self._note(self._feed.next()[0])

    def _note(self, position: bytes) -> None:
        index, state = _core.unflatten(position)
        self.progress.streams[index] = {**(self.progress.streams[index] or {}), **state}
        self.progress.next_worker = index + 1

    def _next_data(self) -> Any:
        progress = self.progress
        try:
            batch = super()._next_data()
        except StopIteration:
            progress.finished = progress.finished or self._feed.ran_out
            raise
        finally:  # A batch whose exception is raised has had its turn too.
            if self._feed.ran_out or not self._feed.closed:
                not_batches = len(self._ahead) + len(progress.streams)
                self._advance(self._feed.pipeline.delivered - not_batches)
        if self._requests is not None:
            return batch
        self._note(batch[0])
        return batch[1]


class TrackingLocalIterator(_Tracking, LocalIterator):
    def __init__(self, loader: Any, options: Options, resume: dict[str, Any] | None = None) -> None:
        self._track(loader, resume)
        super().__init__(loader, options)

    def _begin_epoch(self) -> None:
        if self._resume is not None and self._resume["shared_seed"] is not None:
            self._shared_seed = self._resume["shared_seed"]
            apply_random_seed(self._dataset, torch.Generator().manual_seed(self._shared_seed))
        progress = self._new_progress(1, self._shared_seed)
        if self._requests is None:
            progress.local_stream = Cursor(self._dataset)
            progress.local_stream.resume = progress.streams[0]
        super()._begin_epoch()
        self._number = progress.batches

    def _source(self) -> Any:
        stream = self.progress.local_stream
        return self._dataset if stream is None else stream

    def _next_data(self) -> Any:
        try:
            batch = super()._next_data()
        except StopIteration:
            self.progress.finished = True
            raise
        except Exception:  # That batch has had its turn, unlike one that Ctrl-C cuts short.
            self._advance(self._number)
            raise
        self._advance(self._number)
        return batch
