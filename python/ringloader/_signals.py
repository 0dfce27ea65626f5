"""Tells the exception of a signal handler from that of the code which it has interrupted.

A handler raises inside whatever is running. Code that takes any `Exception` for the failure of a
sample or of a shortcut would swallow it, or count a batch as done that never was.
"""

import contextlib
import functools
import inspect
import itertools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any

# The signals by which code limits its own time, and their timers. Windows has none.
_TIMERS = {
    getattr(signal, name): getattr(signal, timer)
    for name, timer in [
        ("SIGALRM", "ITIMER_REAL"),
        ("SIGVTALRM", "ITIMER_VIRTUAL"),
        ("SIGPROF", "ITIMER_PROF"),
    ]
    if hasattr(signal, timer)
}
_WAYS_TO_A_FRAME = frozenset({"currentframe", "_getframe", "f_back", "tb_frame"})


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _signal_given(inner: FrameType, outer: FrameType) -> int | None:
    """A handler gets a signal's number and the frame that it has interrupted. Code that names the
    function, or that gets at frames, has passed its own frame in an ordinary call."""
    code, values = inner.f_code, inner.f_locals
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    if (_WAYS_TO_A_FRAME | {code.co_name}).isdisjoint(outer.f_code.co_names):
        for number, frame in itertools.pairwise(arguments):
            if frame is outer and type(number) is int and number in signal.valid_signals():
                return number
    return None


def _handler_of(error: BaseException) -> tuple[int, CodeType] | None:
    """The signal and the code of the handler that has raised `error`, if one has. A handler that
    is no longer installed is known by its arguments."""
    installed = {_code_of(signal.getsignal(number)): number for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for outer, inner in itertools.pairwise([None, *frames]):
        assert inner is not None
        number = outer and _signal_given(inner, outer)
        if number := number or installed.get(inner.f_code):
            return number, inner.f_code
    return None


def is_from_handler(error: BaseException) -> bool:
    return _handler_of(error) is not None


class Interrupts:
    """The exceptions of signal handlers from now on. With `watch_timers`, an alarm that is set from
    now on is none of them: it is the time limit that a dataset gives its own sample."""

    def __init__(self, watch_timers: bool) -> None:
        self._running = None
        if watch_timers:
            self._running = {
                (number, _code_of(signal.getsignal(number)))
                for number, timer in _TIMERS.items()
                if signal.getitimer(timer)[0]
            }

    def __contains__(self, error: BaseException) -> bool:
        if (handler := _handler_of(error)) is None:
            return False
        return self._running is None or handler[0] not in _TIMERS or handler in self._running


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
