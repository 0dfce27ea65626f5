"""What a worker reads as it loads ahead. It logs that, and the parent judges it at `iter()`."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

from .. import _core
from .._random import states
from .._workers import read_files
from .._workers.log import WorkerLog
from .._workers.read_files import Stamp, has_changed, stamp_of
from .inputs import Inputs
from .shared_memory import SharedEdits, flags_among, marks_of

LOG_BYTES = 1 << 20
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

    def __init__(self, log_id: int) -> None:
        self._log_id = log_id
        self._inputs: Inputs | None = None
        self._generators: states.States = {}
        self._flags: dict[str, Any] = {}

    def start(self, loop: _core.WorkerLoop) -> None:
        self._log = WorkerLog(loop.take_segment(self._log_id))

    def begin(self, job: object) -> None:
        try:
            self._log_inputs(job)
        except Exception as error:
            self._log.append(("inputs", f"a worker cannot look at its dataset: {error!r}", []))
        read_files.watch(self._note_file)

    def _log_inputs(self, job: object) -> None:
        inputs = self._inputs = Inputs(job, self._inputs)
        self._generators = states.capture(inputs.generators)
        self._flags = flags_among(inputs.shared)
        self._log.append(("inputs", inputs.obstacle, list(inputs.shared)))
        for path in set(inputs.paths):
            if os.path.isdir(path):
                self._log.append(("folder", path, _stamps_in(path)))
            else:
                self._note_file(path)

    def _note_file(self, path: str) -> None:
        self._log.append(("file", path, stamp_of(path)))

    def note_flags(self) -> None:
        """A flag may be set for a validation pass, and be back by the next epoch."""
        if self._flags:
            self._log.append(("flags", None, marks_of(self._flags)))

    def end(self, rewinds: bool) -> None:
        read_files.watch(None)
        self._log.clear()
        self._flags = {}
        if rewinds:
            states.restore(self._generators)
        self._generators = {}


class WorkerReports:
    """The parent's side."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        self._logs: dict[int, WorkerLog] = {}

    def watch_for(self, index: int, worker: _core.Worker) -> WorkerWatch:
        segment = _core.Segment(LOG_BYTES)
        self._logs[index] = WorkerLog(segment)
        return WorkerWatch(worker.share(segment))

    def faults(self, edits: SharedEdits) -> Iterator[str]:
        """The reasons to drop the batches. What a worker has not logged yet, it reads later."""
        files: set[tuple[str, Stamp]] = set()
        folders: list[tuple[str, dict[str, Stamp]]] = []
        for records in (log.read() for log in self._logs.values()):
            if records is None:
                yield "the workers have opened more files than the loader can keep track of"
            for kind, subject, details in records or ():
                if kind == "file":
                    files.add((subject, details))
                elif kind == "folder":
                    folders.append((subject, details))
                elif kind == "flags":
                    changed = (name for name in details if details[name] != edits.marks.get(name))
                    yield from (f"{name} has changed" for name in changed)
                elif obstacle := subject or _unknown_memory(details, edits):
                    self.obstacle = obstacle
                    yield obstacle
        yield from (f"{path} has been written" for path in _written(files, folders))


def _unknown_memory(names: list[str], edits: SharedEdits) -> str | None:
    unknown = (name for name in names if name not in edits.pieces)
    return next((f"{name} is shared memory that only the workers hold" for name in unknown), None)


def _written(
    files: set[tuple[str, Stamp]], folders: list[tuple[str, dict[str, Stamp]]]
) -> Iterator[str]:
    """A folder that the dataset names counts as a whole if Python has opened nothing in it, since
    native code may have."""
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
