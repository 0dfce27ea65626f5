"""What the cache makes of the parts of a dataset that the walk cannot read."""

import _thread
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .._inspect import databases, program
from .._inspect.objects import Kind, Part
from .edits import is_under

# These only carry or convert what comes from elsewhere.
_PLUMBING = {
    *("_ssl._SSLContext", "_ssl._SSLSocket", "select.epoll", "select.poll", "_queue.SimpleQueue"),
    *("_json.Scanner", "_contextvars.ContextVar", "random.SystemRandom", "zlib.Decompress"),
    *("zlib._ZlibDecompressor", "_bz2.BZ2Decompressor", "_lzma.LZMADecompressor"),
}


def _is_accounted_for(part: Part) -> bool:
    """Whether another run would get the same from it, or from the files or server behind it."""
    names = set(map(program.class_name, program.of_class(type(part.value), "__mro__")))
    if part.kind is Kind.PROXY:  # A manager's list lasts no longer than the run.
        return "multiprocessing.managers.BaseProxy" not in names
    return bool(names & _PLUMBING) or databases.is_stored_in_a_file(part.value)


class HiddenState(NamedTuple):
    exists: bool = False
    # A part in which two datasets could differ and still have one digest, and why.
    obstacle: str | None = None
    databases: Sequence[str] = ()  # SQLite's files, whose pages a connection keeps.
    is_per_thread: bool = False  # The walk sees only its own thread's share of that.

    @classmethod
    def of(
        cls, unread: Mapping[str, str], parts: Sequence[Part], made_by_loads: Iterable[str]
    ) -> "HiddenState":
        unread_parts = [one for one in parts if one.kind in (Kind.UNREADABLE, Kind.PROXY)]
        obstacles = set(unread) - {one.pattern for one in unread_parts}
        obstacles |= {one.pattern for one in unread_parts if not _is_accounted_for(one)}
        found = (one for one in unread if one in obstacles and not is_under(one, made_by_loads))
        return cls(
            bool(unread),
            next(
                (f"{pattern} cannot be compared, since {unread[pattern]}" for pattern in found),
                None,
            ),
            [file for one in unread_parts for file in databases.sqlite_files(one.value)],
            any(issubclass(type(one.value), _thread._local) for one in parts),
        )
