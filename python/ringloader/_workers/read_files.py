"""Notes the files that a worker reads, so that a later write to one of them can be noticed.

It imports only Python's own modules, because it starts before the program's script is imported.
"""

import contextlib
import functools
import importlib.util
import operator
import os
import sys
import time
from collections.abc import Callable
from typing import Any

# What changes when a file is written. None stands for a missing file, and () for "cannot tell".
Stamp = tuple[int, ...] | None

_SECOND = 10**9
_TICK = _SECOND // 50  # Files get their times from a coarse clock.
_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_DEVICES = [f"/dev/{name}" for name in ("null", "zero", "random", "urandom", "std", "fd/", "tty")]
_NOT_THE_PROGRAMS = ("/proc/", "/sys/", *_DEVICES, os.path.dirname(os.__file__) + os.sep)

_report: Callable[[str], object] | None = None
_report_log: Callable[[str], object] | None = None
at_import: dict[str, Stamp] = {}  # What a spawned worker has read while it imported modules.


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    tick = _TICK if status.st_mtime_ns % _SECOND else 2 * _SECOND
    if abs(time.time_ns() - status.st_mtime_ns) < tick:
        return ()  # Another write could leave it with the same time.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def has_changed(path: str, stamp: Stamp) -> bool:
    return stamp == () or stamp_of(path) != stamp


def is_the_programs(path: str) -> bool:
    is_installed = "site-packages" in path or "dist-packages" in path
    return not (is_installed or path.startswith(_NOT_THE_PROGRAMS))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if (report := _report) is None or event not in _EVENTS or isinstance(arguments[0], int):
        return
    if event == "open" and arguments[2] & os.O_WRONLY:
        report = _report_log if arguments[2] & os.O_APPEND else None
    if report is None:
        return
    if event != "open" and "importlib" in sys._getframe(1).f_code.co_filename:
        return  # Python looks for modules in the script's folder, where checkpoints come and go.
    with contextlib.suppress(TypeError, ValueError, OSError):
        path = os.path.abspath(os.fsdecode(arguments[0] or "."))
        if "__pycache__" in path:  # An import opens this in place of the source.
            path = importlib.util.source_from_cache(path)
        if is_the_programs(path):
            report(path)


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)


def watch(
    report: Callable[[str], object] | None, report_log: Callable[[str], object] | None = None
) -> None:
    """Has `report` called before Python reads a file or lists a folder, and `report_log` before it
    appends to a file. None ends that."""
    global _report, _report_log
    _report, _report_log = report, report_log
    if report is not None:
        _install()


def watch_imports() -> None:
    watch(lambda path: at_import.setdefault(path, stamp_of(path)))


class _WatchImports:
    def __reduce__(self) -> tuple[Any, ...]:
        source = f"import sys; sys.path[:] = path; import {__name__} as this; this.watch_imports()"
        return exec, (source, {"path": sys.path})


class WatchingName(str):
    """A process name that starts `watch_imports` in the process as it is unpickled.

    The name is the only object of ours that a spawned process unpickles before it imports the main
    script. multiprocessing sends it a second time after that import, and it is then a plain str.
    """

    _was_sent = False

    def __reduce__(self) -> tuple[Any, ...]:
        first, self._was_sent = None if self._was_sent else _WatchImports(), True
        return operator.getitem, ((first, str(self)), 1)
