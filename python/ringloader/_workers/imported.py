"""What a spawned worker's modules were like when it had imported them.

Torch's workers import them anew for each epoch. A kept worker is the same only while its modules
are in that state, and while the files that they read as they were imported are unchanged.
"""

import contextlib
import importlib
import linecache
import os
import sys
from collections.abc import Iterable, Mapping

from .._inspect.installed import UNWATCHED, InstalledState
from .._inspect.objects import Snapshot
from .._inspect.program import attributes, is_own_module
from .._transport.module_globals import MAIN_NAMES
from . import read_files


def _own_among(names: Iterable[str]) -> list[str]:
    """Extensions make modules that have no file, and those are nobody's."""
    found = ((name, sys.modules.get(name)) for name in sorted(names))
    return [
        name
        for name, module in found
        if is_own_module(module) and (name in MAIN_NAMES or attributes(module).get("__file__"))
    ]


class ImportedState:
    def __init__(self) -> None:
        self._names: set[str] = set()  # Of all the modules that have been looked at.
        self._own: list[str] = []
        self._installed = InstalledState(set())
        self._snapshot = self._snapshot_of_own()
        self._environment: dict[str, str] = {}
        self._directory: str | None = None
        self._path: list[str] = []

    def prepare(self, modules: Mapping[str, bool], packages: set[str]) -> None:
        """Imports a job's modules before any of the job's code can change them. `modules` says of
        each whether it defines a dataset, in which case it is watched whatever its package. The
        installed `packages` are watched too, and those that they use."""
        if self._directory is not None:
            os.chdir(self._directory)
        is_watched = packages - UNWATCHED <= self._installed.packages
        if self._names and modules.keys() <= self._names and is_watched:
            return
        read_files.watch_imports()
        try:
            for name in modules:
                with contextlib.suppress(ImportError):  # Unpickling raises it, if it matters.
                    importlib.import_module(name)
        finally:
            read_files.watch(None)
        self._names = {*sys.modules, *modules}
        self._own = _own_among(self._names)
        self._environment, self._directory, self._path = dict(os.environ), os.getcwd(), sys.path[:]
        self._installed = InstalledState(packages, filter(modules.get, modules))
        self._snapshot = self._snapshot_of_own()

    def _snapshot_of_own(self) -> Snapshot:
        return Snapshot([sys.modules.get(name) for name in self._own], "modules")

    def restore(self) -> str | None:
        """Undoes what can be undone of a job. Returns what else is no longer as it was."""
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment.items() - os.environ.items())
        sys.path[:] = self._path
        linecache.clearcache()  # Datasets of text read their lines through it.
        new = sorted(sys.modules.keys() - self._names)
        for name in (*_own_among(new), *filter(self._installed.covers, new)):
            return f"the module {name} was imported during the epoch"
        self._names.update(sys.modules)
        if not (comparison := self._snapshot.compare(self._snapshot_of_own())).unchanged:
            return str(comparison)
        if change := self._installed.change():
            return change
        os.chdir(os.sep)  # Windows cannot remove a folder that an idle worker is in.
        return None

    @staticmethod
    def written_file() -> str | None:
        stamps = read_files.at_import.items()
        return next((path for path, stamp in stamps if read_files.has_changed(path, stamp)), None)
