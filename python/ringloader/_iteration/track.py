"""Knows how far an iterator's epoch has come, and starts it from there."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .. import _core
from .._job.job import EpochArgument, TorchJob, seed_datapipe
from .._job.stream import StreamReader
from .._resume.cursor import Cursor
from .._resume.requests import Requests
from .._workers.runner import Delivery, EpochPlan
from .state import LoaderState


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

    def _open_stream(self, argument: EpochArgument) -> StreamReader:
        self._cursor = Cursor(self.dataset, own_process=True)
        self._cursor.resume = argument["resume"]
        collate = self.collate_fn
        self._cursor.replay = (
            (self.batch_size, collate) if self.batch_size else (1, lambda group: collate(*group))
        )
        self._loaded = -1
        return StreamReader(self._cursor, self.batched, self.drop_last)

    def begin_epoch(self, argument: EpochArgument) -> Any:
        super().begin_epoch(argument)
        return self.note()

    def note(self) -> bytes | None:
        if self._reader is None:
            return None
        self._loaded += 1
        # The first batch too: before it, a generator's state may still be that of the last pass.
        ask = self.snapshot_every > 0 and (
            self._loaded == 1 or self._loaded % self.snapshot_every == 0
        )
        state = self._cursor.state(ask)
        if self._loaded > 1:
            del state["starts"]  # It is large, and does not change.
        return _core.flatten((self._index, state))

    def stop(self) -> None:
        vars(self).pop("_cursor", None)
        super().stop()


class Tracker:
    """Follows one iterator. `resume` is a `Progress.state()`."""

    position: Any = None

    def __init__(
        self, loader: Any, is_stream: bool, is_local: bool, resume: dict[str, Any] | None
    ) -> None:
        self._is_stream, self._is_local = is_stream, is_local
        self._resume = resume
        self._generator = loader.generator
        self._seeds = LoaderState.of(loader).seeds
        self._batch_size = loader.batch_size
        self._snapshot_every = loader.snapshot_every_n_steps or 0
        self._requests: Requests | None = None
        self._abandoned = False

    def watch(self, index_sampler: Any) -> Any:
        if self._is_stream:
            return index_sampler
        self._requests = Requests(index_sampler, self._generator)
        if self._resume is not None:
            self._requests.resume_from(self._resume["sampler"], self._resume["batches"])
        return self._requests

    def seeds(self, base_seed: int, shared_seed: int | None) -> tuple[int, Any]:
        """A stream is replayed, and needs its old seeds. Other workers would only repeat draws."""
        if (resume := self._resume) is None:
            return base_seed, shared_seed
        if self._is_stream or self._is_local or not resume["batches"]:
            return resume["base_seed"], resume["shared_seed"]
        return self._seeds.resume(resume["base_seed"], resume["batches"]), resume["shared_seed"]

    def adapt(self, job: TorchJob) -> TorchJob:
        if self._is_local or not self._is_stream:
            return job
        adapted = _StreamJob(**vars(job))
        adapted.snapshot_every, adapted.batch_size = self._snapshot_every, self._batch_size
        return adapted

    def begin_epoch(self, plan: EpochPlan, base_seed: int, shared_seed: int | None) -> None:
        resume, self._resume, self._abandoned = self._resume, None, False
        self._is_resumed = resume is not None
        self.progress = progress = Progress(base_seed, shared_seed, requests=self._requests)
        if self._is_stream:
            progress.streams = [None] * len(plan.arguments)
        if resume is not None:
            progress.batches = plan.first_number = resume["batches"]
            progress.next_worker = resume["next_worker"]
            progress.streams = [_at_its_end(item, resume["finished"]) for item in resume["streams"]]
        plan.first_worker = progress.next_worker if self._is_stream else progress.batches
        if self._is_stream:
            plan.arguments = [{**plan.arguments[0], "resume": item} for item in progress.streams]

    def started(self, answers: Callable[[], list[Any]]) -> None:
        turn = self.progress.next_worker
        for note in answers() if self._is_stream else ():
            self._note(note)
        self.progress.next_worker = turn

    def local_stream(self, dataset: Any) -> Any:
        if self._is_resumed:
            seed_datapipe(dataset, self.progress.shared_seed)
        if not self._is_stream:
            return dataset
        cursor = self.progress.local_stream = Cursor(dataset)
        cursor.resume = self.progress.streams[0]
        return cursor

    def _note(self, note: bytes | None) -> None:
        if note is not None:
            index, state = _core.unflatten(note)
            self.progress.streams[index] = {**(self.progress.streams[index] or {}), **state}
            self.progress.next_worker = index + 1

    def after(self, delivery: Delivery) -> Any:
        self._note(delivery.note)
        if self._requests is not None:
            self.progress.batches = delivery.number + 1
            self._requests.advance(self.progress.batches)
        elif not delivery.exhausted:
            self.progress.batches += 1

    def abandon_epoch(self) -> None:
        """The end that the iterator reports from now on is not the end of its epoch."""
        self._abandoned = True

    def end_epoch(self) -> None:
        self.progress.finished |= not self._abandoned
