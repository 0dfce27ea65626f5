"""Finds the files whose contents a load has kept in a place that shows no edit.

Later samples depend on such a file without opening it. It gives itself away when the same sample is
loaded again, and the file is not opened a second time.
"""

import linecache
import math
import os
import sys
from collections.abc import Iterable

from .. import _core
from .._inspect import program

Files = dict[bytes, bytes]  # Sources, by name.

_MOST_IN_VAIN = 3  # Repeats that find nothing. Samples may just differ in their number of files.
_ENOUGH_FINDS = 4  # After these, a suspect's files count as kept, with no repeat.
# Libraries read their settings once. A container has other copies of them in each run.
_SYSTEM_FOLDERS = tuple(
    os.fsencode(os.path.join(folder, ""))
    for folder in ("/etc", "/usr/lib", "/usr/share", os.path.join(sys.prefix, "ssl"))
)


def _data_files(sources: bytes) -> Files:
    return {
        name: source
        for name, source in _core.files_among(sources).items()
        if not (name.startswith(_SYSTEM_FOLDERS) or program.is_installed(os.fsdecode(name)))
    }


def without_files(sources: bytes, names: Iterable[bytes]) -> bytes:
    files = _core.files_among(sources) if sources else {}
    for name in files.keys() & names:
        sources = sources.replace(files[name], b"")
    return sources


def sources_of(paths: Iterable[str]) -> bytes:
    watch = _core.SourceWatch()
    for path in filter(os.path.isfile, paths):
        open(path, "rb").close()
    watch.stop()
    return watch.sources(-1)


def own_modules_from(first: int) -> list[str]:
    """The walk could not read a module that a load imports, and later loads do not open it."""
    modules = filter(program.is_own_module, list(sys.modules.values())[first:])
    return [program.attributes(module).get("__file__") or "" for module in modules]


class KeptFiles:
    """A suspect is the first load, or one that opens more files than another has."""

    def __init__(self) -> None:
        self.suspects: dict[int, Files] = {}
        self._fewest = math.inf
        self._finds = self._in_vain = 0
        self._lines_of: set[str] = set()

    def judge(self, index: int, sources: bytes) -> bytes:
        """Takes in the sources of a load, and returns those that have turned out to be kept."""
        files, kept = _data_files(sources) if sources else {}, {}
        if (before := self.suspects.pop(index, None)) is not None:
            kept = {name: source for name, source in before.items() if name not in files}
            self._finds, self._in_vain = self._finds + bool(kept), self._in_vain + (not kept)
        elif files and (self._fewest == math.inf or len(files) > self._fewest):
            if self._finds >= _ENOUGH_FINDS:
                kept = files
            elif self._in_vain + len(self.suspects) <= _MOST_IN_VAIN + self._finds:
                self.suspects[index] = files
        self._fewest = min(self._fewest, len(files))
        return b"".join(kept.values())

    def new_in_linecache(self) -> list[str]:
        """It keeps each file that it has read, also from before the dataset was wrapped."""
        new = {name for name in list(linecache.cache) if not name.endswith(".py")} - self._lines_of
        self._lines_of |= new
        return sorted(new)
