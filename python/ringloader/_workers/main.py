"""The main function of a worker process. It needs no torch: what a batch is, a `Job` knows."""

import contextlib
import gc
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from .. import _core
from .._transport import pickling
from .._transport.errors import Failure
from .._transport.handles import InheritedHandle

# Exit codes by which a worker tells its parent something.
EXIT_FOR_RESTART = 86
EXIT_UNGUARDED_MAIN = 87


class Exhausted(BaseException):
    """This worker's stream has no more batches in this epoch."""


class Cancelled(BaseException):
    """Nobody wants the batch any more."""


class Job(Protocol):
    """What a worker does for one iterator. Under spawn it is pickled."""

    dataset: Any
    worker_init_fn: Any

    def start(self, loop: _core.WorkerLoop, index: int, setup: Any) -> None:
        """Makes the process ready, as a fresh one would be."""

    def begin_epoch(self, epoch: Any) -> None: ...

    def load(self, number: int, request: Any) -> Any:
        """Returns the batch, or raises `Exhausted` or `Cancelled`."""

    def hand_over(self) -> Any:
        """What a successor needs in order to go on where this worker stands."""

    def stop(self) -> None:
        """Undoes `start`, so that the process holds no reference to the job."""


class _Worker:
    """Answers tasks. A control message is the name of one of its methods, and the arguments."""

    _job: Job

    def __init__(self, loop: _core.WorkerLoop, job: Job | None, inherited: Sequence[Any]) -> None:
        if job is not None:
            self._job = job
        self._loop = loop
        self._heirlooms = inherited
        self._images: dict[int, _core.MappedImage] = {}
        self._old_datasets: list[weakref.ref[Any]] = []
        self._has_served = False
        self._where = ""
        self._start_failure: Failure | None = None
        self._failure: Failure | None = None

    def run(self) -> None:
        loop = self._loop
        while (task := loop.next()) is not None:
            # Both return before publish(), which so sees what the user's code still holds.
            loop.publish(self._obey(task) if task.is_control else self._load(task))

    def _load(self, task: _core.Task) -> _core.Status:
        failure, doing = self._failure, ""
        if failure is None:
            try:
                batch = self._job.load(task.number, task.request())
                doing = " while sending the batch, which has to be picklable"
                self._loop.pack(batch)
                return _core.Status.DONE
            except Exhausted:
                return _core.Status.EXHAUSTED
            except Cancelled:
                return _core.Status.SKIPPED
            except Exception as error:
                failure = Failure.of(error, self._where + doing)
        try:
            self._loop.pack(failure)
        except OSError:  # The parent knows that it could get no memory, and says so.
            return _core.Status.SKIPPED
        return _core.Status.FAILED

    def _obey(self, task: _core.Task) -> _core.Status:
        verb, *arguments = task.request()
        self._loop.pack(getattr(self, verb)(*arguments))
        return _core.Status.DONE

    def start(self, index: int, setup: Any, delivery: tuple[Any, ...] | None) -> None:
        # A cache at module level can hold on to each epoch's dataset, which only an exit frees.
        if max(len(self._images), len(self._old_datasets)) > 1:
            raise SystemExit(EXIT_FOR_RESTART)
        self._where = f"in DataLoader worker process {index}"
        self._start_failure = None
        doing = " while unpickling the dataset, collate_fn and worker_init_fn"
        try:
            if delivery is not None:
                self._receive(*delivery)
            doing = ""
            self._job.start(self._loop, index, setup)
        except Exception as error:
            if self._has_served:  # What an earlier job left behind may be to blame.
                raise SystemExit(EXIT_FOR_RESTART) from None
            self._start_failure = Failure.of(error, self._where + doing)
        self._has_served = True

    def _receive(
        self,
        image_id: int,
        heirloom_places: list[int],
        environment: dict[str, str],
        directory: str,
        path: list[str],
    ) -> None:
        image = self._images[image_id] = _core.MappedImage(self._loop.take_segment(image_id))
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())
        os.chdir(directory)
        sys.path[:] = path
        inherited = [self._heirlooms[place] for place in heirloom_places]
        with pickling.no_collections():
            self._job = pickling.load_job(*image.load(), inherited)

    def begin_epoch(self, epoch: Any) -> None:
        self._failure = self._start_failure
        if self._failure is None:
            try:
                self._job.begin_epoch(epoch)
            except Exception as error:
                self._failure = Failure.of(error, self._where)

    def catch_up(self, changed: list[tuple[int, int]]) -> None:
        self._images[max(self._images)].catch_up(changed)

    def hand_over(self) -> Any:
        return self._job.hand_over() if self._start_failure is None else None

    def release(self) -> list[int]:
        """Drops the job, as an exit would. Returns the images that something still refers to."""
        if hasattr(self, "_job"):
            self._job.stop()
            with contextlib.suppress(TypeError):
                self._old_datasets.append(weakref.ref(self._job.dataset))
            del self._job
        gc.collect()
        os.chdir(os.sep)  # Windows cannot remove a folder that an idle worker is in.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        self._old_datasets = [old for old in self._old_datasets if old() is not None]
        self._images = {key: image for key, image in self._images.items() if image.mapped}
        if not (self._old_datasets or self._images):
            gc.freeze()  # What is left is the job's modules, which no later collection need visit.
        return list(self._images)


def _read_stack(thread: int) -> bytes:
    frames = traceback.extract_stack(sys._current_frames()[thread])
    ours = [place for place, frame in enumerate(frames) if frame.filename == __file__]
    return "".join(traceback.format_list(frames[max(ours, default=0) :])).encode(errors="replace")


def main(parent: int, line: InheritedHandle, job: Job | None, inherited: Sequence[Any]) -> None:
    """A forked worker has its job from the start. A spawned one is sent one job after another."""
    gc.freeze()  # Or a collection would touch, and so copy, every page of a forked parent's heap.
    thread = threading.get_ident()
    loop = _core.WorkerLoop.join(parent, line.native, lambda: _read_stack(thread))
    _Worker(loop, job, inherited).run()
