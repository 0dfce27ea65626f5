"""The main function of a worker process. It needs no torch: what a batch is, a `Job` knows."""

import gc
import multiprocessing.util
import sys
import threading
import traceback
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .. import _core
from .._transport.errors import Failure
from .._transport.handles import InheritedHandle

if TYPE_CHECKING:
    from .receiver import JobReceiver, JobSource

# A lookup on the class would take its time for each batch.
_DONE, _FAILED, _LEAVING = _core.Status.DONE, _core.Status.FAILED, _core.Status.LEAVING


class Exhausted(BaseException):
    """This worker's stream has no more batches in this epoch."""


class Cancelled(BaseException):
    """Nobody wants the batch any more."""


# A sample that was left out: its key, its error in one line, and that error.
BadSample = tuple[Any, str, Exception | Failure]


class PartialBatch(NamedTuple):
    """A batch without the samples that have failed."""

    batch: Any
    bad_samples: list[tuple[Any, str, Exception]]


class WithFindings(NamedTuple):
    """A batch or a `PartialBatch`, and what the worker has learnt that its loader should keep."""

    batch: Any
    findings: Any


class Job(Protocol):
    """What a worker does for one iterator. Under spawn it is pickled."""

    def start(self, loop: _core.WorkerLoop, start: _core.Start, setup: Any) -> None:
        """Makes the process ready, as a fresh one would be."""

    def begin_epoch(self, argument: Any) -> Any:
        """Returns the worker's answer to the message."""

    def load(self, number: int, request: Any, seeds: _core.BatchSeeds | None) -> Any:
        """Returns the batch, bare or in one of those two, or raises `Exhausted` or `Cancelled`."""

    def note(self) -> bytes | None:
        """What to send along with the outcome of the last `load`, whatever that was."""

    def inspect(self, question: Any) -> Any:
        """The answer to an Inspect message."""

    def hand_over(self) -> Any:
        """What it takes to go on where this worker stands."""

    def take_over(self, state: Any) -> None:
        """Goes on from there."""

    def owned_objects(self) -> Iterable[object]:
        """What has to die with the job."""

    def stop(self) -> None:
        """Undoes `start`, so that the process holds no reference to the job."""


class AheadWatch(Protocol):
    """Follows a worker while it loads the next epoch's batches ahead."""

    def start(self, loop: _core.WorkerLoop) -> None: ...

    def begin(self, job: object) -> None: ...

    def before_batch(self, job: object) -> None: ...

    def after_batch(self, job: object) -> None: ...

    def end(self, rewinds: bool) -> None: ...


# The request of a Start message: the job's own setup, a predecessor's `Job.hand_over()`, where a
# spawned worker finds the job, and the watch for a loader that loads ahead.
Setup = tuple[Any, Any, "JobSource | None", AheadWatch | None]


class _Server:
    """Answers the parent's messages."""

    _job: Job
    _receiver: "JobReceiver"  # Only a spawned worker has one, and only it is used again.

    def __init__(self, loop: _core.WorkerLoop, job: Job | None, inherited: Sequence[Any]) -> None:
        if job is None:
            from .receiver import JobReceiver

            self._receiver = JobReceiver(loop, inherited)
        else:
            self._job = job
        self._loop = loop
        self._has_served = False
        self._has_pickled = False
        self._where = ""
        self._start_failure: Failure | None = None
        self._failure: Failure | None = None
        self._seeds: _core.BatchSeeds | None = None
        self._rewind_to: tuple[_core.BatchSeeds | None, Any] = None, None
        self._watch: AheadWatch | None = None

    def run(self) -> None:
        loop = self._loop
        while (task := loop.next()) is not None:
            # Both return before publish(), which so sees what the user's code still holds.
            status = self._load(task) if type(task) is int else self._obey(task)
            loop.publish(status)
            if status is _LEAVING:
                if self._has_pickled:  # Unpickling a batch may call on the process that sent it.
                    loop.await_stop()
                break
        self._drop_job()

    def _load(self, number: int) -> _core.Status:
        value: Any
        status, value, note = _FAILED, self._failure, None
        try:
            if self._failure is None:
                status, value = self._attempt(number)
                note = self._job.note()
        except Cancelled:
            return _core.Status.SKIPPED
        except Exception as error:
            status, value = _FAILED, Failure.of(error, self._where)
        value, findings = value if type(value) is WithFindings else (value, None)
        bad_samples = None
        if type(value) is PartialBatch:
            bad_samples = [(*rest, Failure.of(error, self._where)) for *rest, error in value[1]]
            value = value.batch
        try:
            self._has_pickled |= self._loop.pack((value, note, bad_samples, findings))
            return status
        except Exception as error:
            doing = " while sending the batch, which has to be picklable"
            value = Failure.of(error, self._where + doing)
        try:
            self._loop.pack((value, note, None, None))
        except OSError:  # The parent knows that it could get no memory, and says so.
            return _core.Status.SKIPPED
        return _FAILED

    def _attempt(self, number: int) -> tuple[_core.Status, Any]:
        if self._watch:
            self._watch.before_batch(self._job)
        try:
            return _DONE, self._job.load(number, self._loop.request(), self._seeds)
        except Exhausted:
            return _core.Status.EXHAUSTED, None
        except Exception as error:
            return _FAILED, Failure.of(error, self._where)
        finally:
            if self._watch:
                self._watch.after_batch(self._job)

    def _obey(self, message: object) -> _core.Status:
        answer, stays = None, True
        match message:
            case _core.Start() as start:
                setup, handed_over, source, self._watch = self._loop.request()
                stays = self._start(start, setup, handed_over, source)
            case _core.Release(stay=stay):
                stays = self._release(stay)
            case _ if self._start_failure is not None:
                pass  # Each batch raises it.
            case _core.BeginEpoch(seeds=seeds):
                self._seeds = seeds
                if self._watch:
                    self._watch.end(rewinds=False)
                answer = self._begin_epoch(self._loop.request())
            case _core.LoadAhead(seeds=seeds):
                self._rewind_to = self._seeds, self._job.hand_over()
                self._seeds = seeds
                if self._watch:
                    self._watch.begin(self._job)
            case _core.Rewind():
                self._seeds, state = self._rewind_to
                self._job.take_over(state)
                if self._watch:
                    self._watch.end(rewinds=True)
            case _core.Inspect():
                answer = self._job.inspect(self._loop.request())
            case _core.HandOver():
                answer = self._job.hand_over()
        self._loop.pack(answer)
        return _DONE if stays else _LEAVING

    def _start(
        self, start: _core.Start, setup: Any, handed_over: Any, source: "JobSource | None"
    ) -> bool:
        """False if a new process might do better, as where an earlier job may be to blame."""
        if source is not None and not self._receiver.accepts(source):
            return False
        self._where = f"in DataLoader worker process {start.index}"
        self._start_failure = None
        was_used, self._has_served = self._has_served, True
        doing = " while unpickling the dataset, collate_fn and worker_init_fn"
        try:
            if source is not None:
                self._job = self._receiver.receive(source)
            doing = ""
            if self._watch:
                self._watch.start(self._loop)
            self._job.start(self._loop, start, setup)
            if handed_over is not None:
                self._job.take_over(handed_over)
        except Exception as error:
            self._start_failure = Failure.of(error, self._where + doing)
        self._failure = self._start_failure
        if self._failure is None or not was_used:
            return True
        self._receiver.give_reason("unpickling or worker_init_fn has raised in a used process")
        return False

    def _begin_epoch(self, argument: Any) -> Any:
        self._failure = None
        try:
            return self._job.begin_epoch(argument)
        except Exception as error:
            self._failure = Failure.of(error, self._where)
            return None

    def _release(self, stay: bool) -> bool:
        """Drops the job, as an exit would. Returns whether the process may serve another."""
        stay = stay and self._has_served and self._start_failure is None
        if stay:
            self._receiver.watch(self._job.owned_objects())
        self._drop_job()
        _flush_output()
        return stay and self._receiver.can_stay()

    def _drop_job(self) -> None:
        self._watch = None
        if hasattr(self, "_job"):
            if self._has_served:  # A forked worker may be stopped before it gets its Start.
                self._job.stop()
            del self._job


def _flush_output() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


def _close_files(loop: _core.WorkerLoop) -> None:
    """A forked worker's last finalizer. Only its threads could run any code after this."""
    if all(
        thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()
    ):
        _flush_output()
        loop.close_files()


def _read_stack(thread: int) -> bytes:
    frames = traceback.extract_stack(sys._current_frames()[thread])
    ours = [place for place, frame in enumerate(frames) if frame.filename == __file__]
    return "".join(traceback.format_list(frames[max(ours, default=0) :])).encode(errors="replace")


def main(parent: int, channel: InheritedHandle, job: Job | None, inherited: Sequence[Any]) -> None:
    """A forked worker has its job from the start. A spawned one is sent one job after another."""
    gc.freeze()  # Or a collection would touch, and so copy, every page of a forked parent's heap.
    thread = threading.get_ident()
    loop = _core.WorkerLoop.join(parent, channel.native, lambda: _read_stack(thread))
    _Server(loop, job, inherited).run()
    if job is not None:
        multiprocessing.util.Finalize(None, _close_files, (loop,), exitpriority=-sys.maxsize)
