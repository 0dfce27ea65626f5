"""Follows a worker while it loads ahead.

The worker logs the files and the shared memory that it reads, and the parent checks at `iter()`
that none has changed. Before each guess, the worker also rehearses undoing its loads. If that
fails, it logs the obstacle and loads nothing ahead, and the parent drops the guess.
"""

import collections
import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from .. import _core
from .._workers import read_files
from .._workers.log import WorkerLog
from .._workers.read_files import Stamp, has_changed, stamp_of
from . import passed_paths
from .inputs import Inputs
from .shared_memory import SharedEdits, flags_among, hashes_of
from .undo import Undo

_LOG_BYTES = 1 << 20
_POLL_SECONDS = 0.0002
_QUICK_SECONDS = 0.03
_MOST_ENTRIES = 1024  # Of a larger folder, only the arrival and removal of files is noticed.


def _stamps_in(folder: str) -> dict[str, Stamp]:
    paths: list[str] = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        paths = [entry.path for entry in itertools.islice(entries, _MOST_ENTRIES + 1)]
    paths = paths if len(paths) <= _MOST_ENTRIES else []
    return {path: stamp_of(path) for path in [folder, *paths]}


class WorkerWatch:
    """The worker's side. Its copy of the dataset may hold more than the parent's, such as a file
    or a connection that it opened on first use."""

    def __init__(self, log_id: int, parents_memory: set[str]) -> None:
        """`parents_memory` names the pieces of shared memory that the parent watches."""
        self._log_id, self._parents_memory = log_id, parents_memory
        self._inputs: Inputs | None = None
        self._undo: Undo | None = None
        self._obstacle: str | None = None  # Why this worker must never load ahead again.
        self._trace: str | None = None  # What a dropped batch has changed for good.
        self._is_ahead = self._has_guessed_right = False
        self._guesses, self._batches, self._next_rehearsal = 0, 0, 1
        self._shared: dict[str, Any] = {}
        self._flags: dict[str, Any] = {}
        self._noted: set[tuple[str, str]] = set()

    def start(self, loop: _core.WorkerLoop) -> None:
        self._log = WorkerLog(loop.take_segment(self._log_id))
        self._inherited = _core.open_files()

    def _try(self, find_obstacle: Callable[[], str | None]) -> None:
        if self._obstacle is None:
            try:
                self._obstacle = find_obstacle()
            except Exception as error:
                self._obstacle = f"a worker's look at its dataset has raised {error!r}"
            if self._obstacle:
                self._log.append(("obstacle", self._obstacle, None))

    def _rehearse(self, job: object) -> str | None:
        inputs = self._inputs = Inputs(job, self._inputs)
        if inputs.obstacle:
            return inputs.obstacle
        if self._undo is None:
            self._undo = Undo(job, inputs.libraries, self._inherited)
        elif lasting := self._undo.rehearse(inputs.libraries, not self._has_guessed_right):
            return f"a wrong guess could not be undone: as batches load, {lasting}"
        self._shared = inputs.shared | self._undo.installed.shared_memory
        unknown = (name for name in self._shared if name not in self._parents_memory)
        return next((f"{one} is shared memory that only the workers hold" for one in unknown), None)

    def before_batch(self, job: object) -> None:
        if self._trace:
            raise RuntimeError(
                "prefetch_next_epoch has loaded a batch that was not needed, and cannot undo what "
                f"that did to the worker's dataset: {self._trace}. Later samples could differ from "
                "torch's. Leave the option out for this dataset."
            )
        if self._is_ahead and self._obstacle:  # The parent reads the obstacle, and drops the guess.
            raise RuntimeError(f"the batch could not be loaded ahead, because {self._obstacle}")
        if self._is_ahead:
            self._note_flags()
            passed_paths.watch(self._note_path)
        elif self._inputs is None:
            self._try(lambda: self._rehearse(job))

    def after_batch(self, job: object) -> None:
        """Rehearses ever less often during the first epoch, to learn what loading changes."""
        self._batches += 1
        if self._is_ahead:
            passed_paths.watch(None)
            self._note_flags()
        elif self._batches == self._next_rehearsal and not self._guesses:
            start = time.process_time()
            self._try(lambda: self._rehearse(job))
            # The first batch is often unlike the others, so the second is always rehearsed too.
            is_quick = time.process_time() - start < _QUICK_SECONDS
            self._next_rehearsal *= 2 if is_quick or self._batches == 1 else 32

    def begin(self, job: object) -> None:
        self._try(lambda: self._rehearse(job))
        self._try(self._log_inputs)
        self._is_ahead, self._guesses = True, self._guesses + 1
        self._log.append(("begun", self._guesses, None))  # Any obstacle has been logged by now.
        read_files.watch(*(functools.partial(self._note, kind) for kind in ("file", "log")))

    def _log_inputs(self) -> None:
        assert self._inputs is not None
        self._flags = flags_among(self._shared)
        for path in set(self._inputs.paths):
            self._note_path(path, is_test=False)
        passed_paths.prepare()

    def _note(self, kind: str, path: str) -> None:
        if (kind, path) not in self._noted:
            self._noted.add((kind, path))
            self._log.append((kind, path, stamp_of(path)))

    def _note_path(self, path: str, is_test: bool) -> None:
        if not os.path.isdir(path):
            self._note("file" if is_test else "named", path)
        elif is_test:  # Only its removal counts, since checkpoints may come and go in it.
            self._note("tested folder", path)
        else:
            self._note_folder(path)

    def _note_folder(self, path: str) -> None:
        if ("folder", path) not in self._noted:
            self._noted |= {("folder", path), ("file", path)}  # This listing is not the dataset's.
            self._log.append(("folder", path, _stamps_in(path)))
            self._noted.remove(("file", path))

    def _note_flags(self) -> None:
        """A flag may be set for a validation pass, and be back by the next epoch."""
        if self._flags:
            self._log.append(("flags", None, hashes_of(self._flags)))

    def end(self, rewinds: bool) -> None:
        read_files.watch(None)
        self._has_guessed_right = self._is_ahead and not rewinds
        self._is_ahead, self._flags, self._noted = False, {}, set()
        if rewinds:
            self._try(self._rewind)
        else:
            self._log.clear()
            if self._obstacle:
                self._log.append(("obstacle", self._obstacle, None))

    def _rewind(self) -> str | None:
        assert self._undo is not None
        self._trace = "an attempt to undo it has failed"  # In case that the next line raises.
        self._trace = self._undo.rewind()
        return self._trace


class WorkerReports:
    """The parent's side."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        self.has_guessed = False  # Whether all the present workers have been sent a guess.
        self._logs: dict[int, WorkerLog] = {}
        self._judged: dict[int, int] = {}  # The number of each worker's last guess that was seen.

    def watch_for(self, index: int, worker: _core.Worker, memory: set[str]) -> WorkerWatch:
        self.has_guessed = False
        segment = _core.Segment(_LOG_BYTES)
        self._logs[index], self._judged[index] = WorkerLog(segment), 0
        return WorkerWatch(worker.share(segment), memory)

    def workers_obstacle(self) -> str | None:
        records = (record for log in self._logs.values() for record in log.read() or ())
        return next((text for kind, text, _ in records if kind == "obstacle"), None)

    def _await_workers(self) -> bool:
        """Each worker decides whether it can load ahead just before it would. Until it has begun
        the last epoch, its log is still that of the guess before."""
        deadline = time.monotonic() + _core.GRACE_SECONDS
        for index, log in self._logs.items():
            while (records := log.read()) is not None:
                begun = max((number for kind, number, _ in records if kind == "begun"), default=0)
                if begun > self._judged[index]:
                    self._judged[index] = begun
                    break
                if time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        return True

    def faults(self, edits: SharedEdits) -> Iterator[str]:
        """The reasons to drop the batches. What a worker has not logged yet, it reads later."""
        if not self._await_workers():
            yield "a worker was too slow to begin"
        found: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)
        for records in (log.read() for log in self._logs.values()):
            if records is None:
                yield "the workers have opened more files than the loader can keep track of"
            for kind, subject, details in records or ():
                found[kind].append((subject, details))
        for self.obstacle, _ in found["obstacle"]:
            yield self.obstacle
        for _, hashes in found["flags"]:
            yield from (
                f"{one} has changed" for one in hashes if hashes[one] != edits.hashes.get(one)
            )
        gone = (path for path, _ in found["tested folder"] if not os.path.isdir(path))
        yield from (f"{path} has been removed" for path in gone)
        logs = {path for path, _ in found["log"]}  # The workers only append to these.
        files = {*found["file"], *(one for one in found["named"] if one[0] not in logs)}
        yield from (f"{path} has been written" for path in _written(files, found["folder"]))


def _written(
    files: set[tuple[str, Stamp]], folders: list[tuple[str, dict[str, Stamp]]]
) -> Iterator[str]:
    """A folder that the dataset names counts as a whole if no file in it is known to have been
    read, since native code may have."""
    unseen = {
        item
        for folder, stamps in folders
        if not any(path.startswith(os.path.join(folder, "")) for path, _ in files)
        for item in stamps.items()
    }
    yield from (path for path, stamp in files | unseen if has_changed(path, stamp))
    if inodes := {stamp[0]: path for path, stamp in files if stamp}:
        # A write through a mapping need not change the file's times.
        for _, _, shared, writable, file, _ in _core.mapped_regions():
            stamp = stamp_of(os.fsdecode(file)) if shared and writable and file else None
            if stamp and stamp[0] in inodes:
                yield inodes[stamp[0]]
