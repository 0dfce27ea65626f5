"""Notices a load that goes on after a connection or a disk has failed it.

What it gives then may be a stand-in, such as the next sample or a black picture, which the plain
dataset would not give again. Python tells of a handled exception from 3.12 on.
"""

import contextlib
import errno
import functools
import sys
import types
from collections.abc import Callable, Iterator

from .._inspect import program
from .threads import place_in_batch

_TOOL = 4  # No kind of tool has a claim on this number.
# Libraries have classes of their own for these, with no common base.
_WORDS = (
    *("Connect", "Timeout", "URLError", "HTTPError", "HTTPException", "MemoryError"),
    "OperationalError",  # That of any database, as when it is locked.
)
_ERRNOS = (
    errno.EIO,
    errno.ESTALE,
    errno.EMFILE,
    errno.ENOMEM,
    errno.ENETUNREACH,
    errno.EHOSTUNREACH,
)

_watches: dict[int, set[int | None]] = {}


def _is_outage(error: BaseException) -> bool:
    names = " ".join(program.of_class(kind, "__name__") for kind in type(error).__mro__)
    return any(word in names for word in _WORDS) or (
        isinstance(error, OSError) and error.errno in _ERRNOS
    )


def _on_handled(code: types.CodeType, _offset: int, error: BaseException) -> None:
    if not _is_outage(error):
        return
    namespace = sys._getframe(1).f_globals  # Other libraries handle it by trying again.
    is_ours = program.module_name(namespace.get("__name__")).startswith("ringloader.")
    if program.is_own_namespace(namespace) or (code.co_name == "__getitem__" and not is_ours):
        for places in list(_watches.values()):
            places.add(place_in_batch.get(None))


@functools.cache
def _callback_setter() -> Callable[[Callable[..., None] | None], object]:
    """The event stays on, since each switch has Python look through all code again."""
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(_TOOL) is None:
        event = sys.monitoring.events.EXCEPTION_HANDLED
        sys.monitoring.use_tool_id(_TOOL, "ringloader")
        sys.monitoring.set_events(_TOOL, event)
        return functools.partial(sys.monitoring.register_callback, _TOOL, event)
    return bool


@contextlib.contextmanager
def watch() -> Iterator[set[int | None]]:
    """Collects each such load's place in a batch on threads, or None for a load that has none."""
    places: set[int | None] = set()
    set_callback = _callback_setter()
    try:
        _watches[id(places)] = places
        set_callback(_on_handled)
        yield places
    finally:
        _watches.pop(id(places), None)
        if not _watches:
            set_callback(None)
            if _watches:  # Another thread has just begun one.
                set_callback(_on_handled)
