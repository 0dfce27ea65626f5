"""Runs a function as SIGTERM comes, and then whatever the program has chosen for that signal.

The program must not see the handler that does this: Lightning, for one, would call it from its own,
and so end the process. The functions of `signal` therefore get and set the program's choice here.
They do their work through those of `_signal`, however a program has imported them.
"""

import _signal  # type: ignore[import-not-found]
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from .. import _core

_SIGTERM: int = _signal.SIGTERM
_set_handler, _get_handler = _signal.signal, _signal.getsignal


class _Handler:
    def __init__(self, first: Callable[[], None], chosen: Any) -> None:
        self.first, self.chosen = first, chosen

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.first()
        if callable(self.chosen):
            self.chosen(number, frame)
        else:
            _set_handler(number, _signal.SIG_DFL)
            _signal.raise_signal(number)


def _as_chosen(handler: Any) -> Any:
    return handler.chosen if type(handler) is _Handler else handler


def _step_aside() -> None:
    """A forked child has the signal to itself, until it has something to report."""
    _signal.signal, _signal.getsignal = _set_handler, _get_handler
    if type(handler := _get_handler(_SIGTERM)) is _Handler:
        _set_handler(_SIGTERM, handler.chosen)
        _core.enforce_termination(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_step_aside)


def before_sigterm(first: Callable[[], None]) -> None:
    """Only the main thread can set a handler, so on any other this does nothing."""

    def set_handler(number: int, chosen: Any, /) -> Any:
        if number != _SIGTERM:
            return _set_handler(number, chosen)
        is_default = type(chosen) is int and chosen == _signal.SIG_DFL
        is_handled = is_default or callable(chosen)
        before = _set_handler(number, _Handler(first, chosen) if is_handled else chosen)
        # Python runs no handler while the main thread is stuck in native code.
        _core.enforce_termination(first if is_default else None)
        return _as_chosen(before)

    if threading.current_thread() is threading.main_thread() and _signal.signal is _set_handler:
        _signal.signal = set_handler
        _signal.getsignal = lambda number: _as_chosen(_get_handler(number))
        if (chosen := _get_handler(_SIGTERM)) is not None:  # None is a handler in native code.
            set_handler(_SIGTERM, chosen)
