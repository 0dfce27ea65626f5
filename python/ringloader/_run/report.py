"""When a process of `ringloader run` reports, and where to. It needs no torch until a loader runs.

A report may be made in a signal handler, so it raises nothing and passes through no buffer.
"""

import contextlib
import json
import multiprocessing.util
import os
import platform
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from .. import _core
from .._inspect import launcher
from .._signals import ordinary_errors
from .flags import read_flags
from .termination import before_sigterm

if TYPE_CHECKING:
    from .entries import Group

_reports: dict[int, "Report"] = {}  # By process, since a forked child reports only its own loaders.


def _print(text: str) -> None:
    """One write, so that the reports of several ranks do not mix."""
    with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
        sys.stderr.flush()
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def _plain(value: Any) -> Any:
    """A sampler's keys may be of any type."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)


class Report:
    def __init__(self) -> None:
        self._flags = read_flags()
        self._groups: dict[tuple[str, int], Group] = {}
        self._rank = launcher.rank()
        self._lock = threading.RLock()
        self._has_ended = threading.Event()
        self._last_on_sigterm: list[int] | None = None
        if self._flags.reports:  # Unlike atexit, this also runs in multiprocessing's children.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)

    @classmethod
    def of_this_process(cls) -> "Report":
        if os.getpid() not in _reports:
            _reports[os.getpid()] = cls()
        return _reports[os.getpid()]

    def watch_for_sigterm(self) -> None:
        if self._flags.reports:
            before_sigterm(lambda: self._make("sigterm"))

    def note(self, iterator: object, loader: Any) -> None:
        """Call it for each new iterator, whoever's it is, before that starts the sampler."""
        from torch.utils.data import get_worker_info

        from .._diagnosis.measure import title_of
        from .._diagnosis.probe import Probe
        from .entries import Group

        if isinstance(loader, Probe):
            return
        is_in_worker = get_worker_info() is not None  # The engine handles a worker's signals.
        if not is_in_worker:
            self.watch_for_sigterm()
        self._rank = launcher.rank()  # By the end, the process group may be gone.
        if not self._groups and self._flags.stats_every is not None:
            threading.Thread(target=self._repeat, name="ringloader-report", daemon=True).start()
        if (key := (title_of(loader), id(loader.dataset))) not in self._groups:
            self._groups[key] = Group(key[0])
            if self._flags.profile and not is_in_worker:
                _print(self._prefix() + self._groups[key].profile(loader))
        if self._flags.reports:
            self._groups[key].add(iterator, loader)

    def _repeat(self) -> None:
        while not self._has_ended.wait(min(self._flags.stats_every or 0, threading.TIMEOUT_MAX)):
            self._make("periodic")

    def _at_exit(self) -> None:
        self._has_ended.set()
        self._make("exit")

    def _prefix(self) -> str:
        rank = launcher.number("LOCAL_RANK") if self._rank is None else self._rank
        return "ringloader: " if rank is None else f"ringloader, rank {rank}: "

    def _make(self, occasion: str) -> None:
        with self._lock:
            try:
                if occasion != "periodic" or not self._has_ended.is_set():
                    self._write(occasion)
            except ordinary_errors() as error:
                _print(f"{self._prefix()}the report has failed with {error!r}\n")

    def _write(self, occasion: str) -> None:
        summaries = [one for group in list(self._groups.values()) if (one := group.summary())]
        progress = [summary["batches"] for summary in summaries]
        if occasion != "periodic" and progress == self._last_on_sigterm:
            return  # The script's handler has gone on to end the process.
        if occasion == "sigterm":
            self._last_on_sigterm = progress
        if self._flags.prints and summaries:
            from .entries import as_text

            _print("".join(self._prefix() + as_text(summary) for summary in summaries))
        elif self._flags.prints and occasion != "periodic":
            _print("ringloader: this process has iterated no DataLoader.\n")
        if (path := self._flags.stats_json) is not None and summaries:
            origin = {"host": platform.node(), "pid": os.getpid(), "rank": self._rank}
            record = {"time": time.time(), "occasion": occasion, **origin, "loaders": summaries}
            line = f"{json.dumps(record, default=_plain, skipkeys=True)}\n".encode()
            if os.path.isfile(path):
                _core.append_to_file(path, line)
            else:  # A pipe or a terminal has no end to find.
                with open(path, "ab", buffering=0) as file:
                    file.write(line)
