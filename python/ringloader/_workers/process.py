"""One worker process."""

import functools
import multiprocessing
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from .. import _core
from .._signals import raising_dropped_interrupts
from .._transport.handles import InheritedHandle
from . import main
from .read_files import WatchingName
from .reaper import reaper

# A worker that has not joined yet can send no message, so it says this by its exit code.
_EXIT_UNGUARDED_MAIN = 87


def _pipes_of(workers: Sequence[Any]) -> list[int]:
    """The descriptors by which multiprocessing watches these processes."""
    popens = (getattr(one.process, "_popen", None) for one in workers)
    finalizers = (getattr(popen, "finalizer", None) for popen in popens)
    return [fd for one in finalizers for fd in getattr(one, "_args", None) or () if type(fd) is int]


def _main_without(pipes: list[int], *arguments: Any) -> None:
    """Or each forked worker would hold two descriptors for every one before it."""
    for fd in pipes:
        os.close(fd)
    main.main(*arguments)


class WorkerProcess:
    """A process of multiprocessing's, and the engine's end of its rings."""

    def __init__(
        self, context: Any, owner: object, job: main.Job | None, inherited: Sequence[Any] = ()
    ) -> None:
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            sys.exit(_EXIT_UNGUARDED_MAIN)  # This is a worker, importing its parent's script.
        self.owner = weakref.ref(owner)  # It stands for the loader that is served, or was last.
        self.worker = _core.Worker()
        arguments = (os.getpid(), InheritedHandle(self.worker.child_end), job, inherited)
        siblings = reaper().processes[:]  # Held, so that their pipes stay open until the fork.
        target: Callable[..., None] = main.main
        if context.get_start_method() == "fork":
            target = functools.partial(_main_without, _pipes_of(siblings))
        self.process: BaseProcess = context.Process(target=target, args=arguments, daemon=True)
        if job is None:
            self.process.name = WatchingName(self.process.name)
        try:
            # The child inherits the hold, so that a signal to the job cannot end it as it starts.
            # A fork server would pass that on to all its children, the user's too.
            if context.get_start_method() == "forkserver":
                self.process.start()
            else:
                if context.get_start_method() == "spawn" and os.name == "posix":
                    resource_tracker.ensure_running()  # Starting that would lift the hold.
                with raising_dropped_interrupts():
                    _core.with_signals_held(self.process.start)
            self.worker.started(self.process.pid or 0)
            self.process.terminate = self.worker.terminate
            reaper().processes.append(self)
        except BaseException:
            if self.process.pid is not None:
                self.process.kill()
                self.process.join()
            raise

    def exit_code(self) -> int:
        """Reaps the process, which the engine has found dead."""
        if self.process.exitcode is None:  # Where there is no pidfd, the engine saw only a hang-up.
            self.process.kill()
            self.process.join()
        code = self.process.exitcode or 0
        return code - 2**32 if code >= 2**31 else code  # Windows gives a crash's code unsigned.

    def explain_death(self) -> str:
        """Why it exited before it had joined, if it did."""
        if self.worker.joined or self.exit_code() < 0:
            return ""
        if self.exit_code() != _EXIT_UNGUARDED_MAIN:
            return " A spawned worker imports the main script first; its traceback is on stderr."
        return (
            " A spawned worker imports the main script, and this one starts a DataLoader on "
            'import. Put that code under `if __name__ == "__main__":`.'
        )

    def describe_stack(self) -> str:
        if not self.worker.joined:
            return ""
        if stack := self.worker.read_stack().decode(errors="replace"):
            return f" Its Python stack (most recent call last):\n{stack}"
        return (
            " Its Python stack cannot be read: it is stopped, or in native code that holds the GIL."
        )
