"""Notices what a batch's loads share outside Python: a file that they write, the working directory
and the environment. An audit hook sees each use."""

import collections
import contextlib
import functools
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_MOST_SECONDS_TO_WAIT = 5  # The load that has the file may need a lock that the waiting one holds.
_EVENTS = {
    "open",
    "os.rename",
    "os.remove",
    "os.listdir",
    "os.scandir",
    "os.chdir",
    "os.putenv",
    "os.system",
    "subprocess.Popen",
}
_DOWNLOADS = (".part", ".partial", ".tmp", ".incomplete", ".download")
_PATHS = (str, bytes, os.PathLike)
_WORD = re.compile(r"""[^\s=<>|;&()"']+""")

_this_thread = threading.local()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (files := getattr(_this_thread, "files", None)) is not None:
        with contextlib.suppress(OSError, ValueError, TypeError):  # The call itself will say so.
            files.note(event, arguments)


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_audit)


def _words(command: Any) -> Iterator[str]:
    """An argument may be a path, an option with one, or a command for a shell."""
    for argument in map(os.fsdecode, [command] if isinstance(command, _PATHS) else command):
        yield from {argument, *_WORD.findall(argument)}


def _may_be_file(path: str) -> bool:
    """Unlike a device, or the folder that `tempfile` opens."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return True


class SharedFiles:
    """Watches the loads of one batch."""

    def __init__(self) -> None:
        _add_hook()
        self._start = time.time_ns()
        self._users: dict[str, set[int]] = collections.defaultdict(set)
        self._written: set[str] = set()
        self._listers: dict[str, set[int]] = collections.defaultdict(set)
        self._creators: dict[str, set[int]] = collections.defaultdict(set)  # In each folder.
        self._writers: dict[str, threading.Event] = {}  # Each is set when its load has ended.
        self._is_waiting = True
        self._claiming = threading.Lock()
        self._settings: dict[Any, Any] = {}
        self._directory: str | None = None  # The working directory, if a load has left it.
        self.hazard: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around a load."""
        _this_thread.files, _this_thread.claim = self, None
        try:
            yield
        finally:
            _this_thread.files = None
            if _this_thread.claim is not None:
                _this_thread.claim.set()

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._note_open(*arguments)
        elif event == "os.rename":
            self._note_creation(self._use(arguments[1]))
        elif event in ("os.listdir", "os.scandir"):
            # An import lists folders that may hold temporary files.
            if "importlib" not in sys._getframe(2).f_globals.get("__name__", ""):
                folder = os.path.abspath(os.fsdecode(arguments[0] or os.curdir))
                self._listers[folder].add(threading.get_ident())
        elif event == "os.remove" and arguments[1] in (None, -1):
            self._written.add(os.path.abspath(os.fsdecode(arguments[0])))
        elif event == "os.chdir":
            self._directory = self._directory or os.getcwd()
            self.hazard = "changes the working directory"
        elif event == "os.putenv":
            if self._settings.setdefault(*arguments) != arguments[1]:
                self.hazard = f"sets the environment variable {os.fsdecode(arguments[0])}"
        elif event != "os.remove":
            command, folder = (arguments[0], None) if event == "os.system" else arguments[1:3]
            for word in _words(command):
                self._use(os.path.join(os.fsdecode(folder or ""), word))

    def _note_open(self, path: Any, mode: str | None, flags: int) -> None:
        """A log is opened to append, and a lock file through `os.open`, which gives no mode."""
        if isinstance(path, int) or (mode is None and flags & os.O_CREAT):
            return
        if flags & os.O_APPEND and not os.fsdecode(path).endswith(_DOWNLOADS):
            return
        path = self._use(path)
        if flags & (os.O_TRUNC | os.O_APPEND) and _may_be_file(path):
            self._written.add(path)
            self._note_creation(path)
            self._claim(path)

    def _note_creation(self, path: str) -> None:
        self._creators[os.path.dirname(path)].add(threading.get_ident())

    def _use(self, path: Any) -> str:
        full: str = os.path.abspath(os.fsdecode(path))
        self._users[full].add(threading.get_ident())
        return full

    def _claim(self, path: str) -> None:
        """Waits for a load that has written the file, which may go on to keep it under a name of
        its own. Loading again would not mend that."""
        own = _this_thread.claim = _this_thread.claim or threading.Event()
        while self._is_waiting:
            with self._claiming:
                if (other := self._writers.get(path, own)) is own or other.is_set():
                    self._writers[path] = own
                    return
            if not other.wait(_MOST_SECONDS_TO_WAIT):
                self._is_waiting = False

    def written_by_several(self, harmless_folders: set[str]) -> str | None:
        """A file that several threads have used, and that anybody has written meanwhile, or a
        folder that one has listed and another has filled."""
        for folder, listers in self._listers.copy().items():
            creators = self._creators.get(folder)
            if creators and len(listers | creators) > 1 and folder not in harmless_folders:
                return folder
        shared = [path for path, users in self._users.copy().items() if len(users) > 1]
        return next((one for one in shared if one in self._written or self._is_new(one)), None)

    def _is_new(self, path: str) -> bool:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return False
        is_stored = stat.S_ISREG(status.st_mode) and status.st_size > 0  # Unlike those of /proc.
        times = status.st_mtime_ns, status.st_ctime_ns
        return is_stored and any(self._start <= one <= time.time_ns() for one in times)

    def undo(self) -> None:
        if self._directory is not None:
            os.chdir(self._directory)
