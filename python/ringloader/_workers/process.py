"""The worker processes of this process: starting them, and seeing that every one of them ends."""

import contextlib
import functools
import math
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

from .. import _core
from .._transport.handles import InheritedHandle
from . import main

# How long a dismissed worker may take over the sample that it is loading, and over its exit.
# It is what torch allows. close() and the end of the program cut it to `_core.HURRY_SECONDS`.
GRACE_SECONDS = 5.0


class Hand:
    """One worker: its process, and the engine's end of its rings."""

    def __init__(self, context: Any, job: main.Job | None, inherited: Sequence[Any] = ()) -> None:
        self.jobs = 0
        self._employer: Callable[[], object] = lambda: None
        self.worker = _core.Worker()
        arguments = (os.getpid(), InheritedHandle(self.worker.child_end), job, inherited)
        self.process: BaseProcess = context.Process(target=main.main, args=arguments, daemon=True)
        _start(self.process, context.get_start_method())
        try:
            self.worker.started(self.process.pid or 0)
        except BaseException:
            self.process.kill()
            self.process.join()
            raise

    @property
    def employer(self) -> object:
        """Stands for the loader that it serves, or served last. None once that is gone."""
        return self._employer()

    def employ(self, employer: object) -> None:
        self.jobs += 1
        self._employer = weakref.ref(employer)

    def exit_code(self) -> int:
        """Reaps the process, which the engine has found dead."""
        if self.process.exitcode is None:  # Where there is no pidfd, the engine saw only a hang-up.
            self.process.kill()
            self.process.join()
        code = self.process.exitcode or 0
        return code - 2**32 if code >= 2**31 else code  # Windows gives a crash's code unsigned.


def _start(process: BaseProcess, method: str) -> None:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        sys.exit(main.EXIT_UNGUARDED_MAIN)  # This is a worker, importing its parent's script.
    # The child inherits the hold, so that Ctrl-C prints no traceback while it starts. A fork
    # server would pass it on to all its children, the user's too.
    held = _core.hold_interrupts(True) if method != "forkserver" else True
    try:
        process.start()
    finally:
        if not held:
            _core.hold_interrupts(False)


class Closable(Protocol):
    def close(self) -> None: ...


class Staff:
    """Finalizers call it, at any point of any thread. So it takes no lock, and relies on single
    list operations being atomic."""

    def __init__(self) -> None:
        self.users: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.idle: list[Hand] = []
        # For each loader, the memory of its last snapshot.
        self.spares: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.exiting = False
        self._leaving: list[Hand] = []
        # This runs before multiprocessing joins its children with no deadline, and also in a
        # process that multiprocessing started, where atexit handlers may not run.
        multiprocessing.util.Finalize(None, self._exit, exitpriority=100)

    def claim_idle(self, hand: Hand) -> bool:
        try:
            self.idle.remove(hand)
        except ValueError:
            return False
        return True

    def dismiss(self, hands: Iterable[Hand]) -> None:
        """Asks the workers to exit, and does not wait."""
        for hand in hands:
            hand.worker.stop(GRACE_SECONDS)
            self._leaving.append(hand)

    def dismiss_idle(self, hands: Iterable[Hand]) -> None:
        self.dismiss(filter(self.claim_idle, list(hands)))

    def see_off(self, hurry: bool = False, employer: object = None) -> None:
        """Waits until the dismissed workers are gone: all of them, or those of one loader."""
        leaving = [hand for hand in self._leaving[:] if employer in (None, hand.employer)]
        for hand in leaving if hurry else ():
            hand.worker.stop(_core.HURRY_SECONDS if hand.worker.joined else 0)
        for hand in leaving:
            hand.worker.await_exit(math.inf)
            hand.exit_code()
            with contextlib.suppress(ValueError):
                self._leaving.remove(hand)

    def _exit(self) -> None:
        self.exiting = True
        for user in list(self.users):
            user.close()
        self.dismiss_idle(self.idle)
        self.see_off(hurry=True)


@functools.cache
def _staff_of(pid: int) -> Staff:
    return Staff()


def staff() -> Staff:
    """A forked child has its own, and leaves its parent's alone."""
    return _staff_of(os.getpid())
