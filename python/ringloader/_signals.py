"""Tells the exception of a signal handler from that of the code which it has interrupted.

A handler raises inside whatever is running. Code that takes any `Exception` for the failure of a
sample or of a shortcut would swallow it, or count a batch as done that never was.
"""

import contextlib
import itertools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any


def _was_given(argument: object, frame: FrameType) -> bool:
    """By name, or last in `*args`."""
    values = frame.f_locals.values()
    return any(argument is (one[-1] if type(one) is tuple and one else one) for one in values)


def is_from_handler(error: BaseException) -> bool:
    """A handler is known by its code. One that has since been replaced, or that is no plain
    function, is known by its argument: the frame that it was called from."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code in codes for frame in frames) or any(
        _was_given(outer, inner) for outer, inner in itertools.pairwise(frames)
    )


def ordinary_errors(is_in_worker: bool = False) -> tuple[type[Exception], ...]:
    """`except ordinary_errors():` is `except Exception:`, but lets a signal handler's pass. Where
    a worker runs the program's code, a handler is that code's own."""
    error = sys.exc_info()[1]
    return (Exception,) if is_in_worker or error is None or not is_from_handler(error) else ()


class IgnoringErrors:
    """As `contextlib.suppress(Exception)`, except for the exception of a signal handler."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        return isinstance(error, Exception) and not is_from_handler(error)


@contextlib.contextmanager
def raising_dropped_interrupts() -> Iterator[None]:
    """A signal that arrives during a fork has its handler run inside the next at-fork hook, whose
    exceptions Python only prints. This raises such an exception at the end of the block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    report, pid = sys.unraisablehook, os.getpid()
    dropped: list[BaseException] = []

    def keep(unraisable: Any) -> None:
        error = unraisable.exc_value
        is_ours = error is not None and os.getpid() == pid  # The child inherits this hook.
        if is_ours and (isinstance(error, KeyboardInterrupt) or is_from_handler(error)):
            dropped.append(error)
        else:
            report(unraisable)

    try:
        sys.unraisablehook = keep
        yield
    finally:
        sys.unraisablehook = report
    if dropped:
        raise dropped.pop()
