"""What a spawned worker's modules were like when it had imported them.

Torch's workers import them anew for each epoch. A kept worker is the same only while its modules
are in that state, and while the files that they read as they were imported are unchanged.
"""

import contextlib
import functools
import importlib
import linecache
import os
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from .._inspect.objects import Snapshot
from .._inspect.program import attributes, is_own_module
from .._transport.module_globals import MAIN_NAMES
from . import read_files

MEMOIZED = type(functools.cache(len))


def _own_among(names: Iterable[str]) -> list[str]:
    """Extensions make modules that have no file, and those are nobody's."""
    found = ((name, sys.modules.get(name)) for name in sorted(names))
    return [
        name
        for name, module in found
        if is_own_module(module) and (name in MAIN_NAMES or attributes(module).get("__file__"))
    ]


def _variables(namespace: Mapping[str, Any], module: str | None = None) -> types.SimpleNamespace:
    """Those of an installed module and of its classes, which the walk would not enter."""
    found: dict[str, object] = {}
    for name, value in namespace.items():
        if type(value) is MEMOIZED:
            found[name] = value.cache_info().currsize
        elif issubclass(type(value), type) and value.__module__ == module:
            found[name] = _variables(vars(value))
        elif not name.startswith("__"):
            found[name] = value
    return types.SimpleNamespace(**found)


class ImportedState:
    def __init__(self) -> None:
        self._names: set[str] = set()  # Of all the modules that have been looked at.
        self._own: list[str] = []
        self._installed: list[str] = []
        self._snapshots: list[Snapshot] = []
        self._environment: dict[str, str] = {}
        self._directory: str | None = None
        self._path: list[str] = []

    def prepare(self, modules: Mapping[str, bool]) -> None:
        """Imports a job's modules before any of the job's code can change them. `modules` says of
        each whether it defines a dataset, in which case it is watched even if it is installed."""
        if self._directory is not None:
            os.chdir(self._directory)
        if self._snapshots and modules.keys() <= self._names:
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
        self._installed = [name for name in modules if modules[name] and name not in self._own]
        self._environment, self._directory, self._path = dict(os.environ), os.getcwd(), sys.path[:]
        self._snapshots = self._take_snapshots()

    def _take_snapshots(self) -> list[Snapshot]:
        own = Snapshot([sys.modules.get(name) for name in self._own], "modules")
        installed = ((name, attributes(sys.modules.get(name))) for name in self._installed)
        return [own, *(Snapshot(_variables(found, name), name) for name, found in installed)]

    def restore(self) -> str | None:
        """Undoes what can be undone of a job. Returns what else is no longer as it was."""
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment.items() - os.environ.items())
        sys.path[:] = self._path
        linecache.clearcache()  # Datasets of text read their lines through it.
        for name in _own_among(sys.modules.keys() - self._names):
            return f"the module {name} was imported during the epoch"
        self._names.update(sys.modules)
        own, *installed = map(Snapshot.compare, self._snapshots, self._take_snapshots())
        for comparison in (own, *(one for one in installed if one.changed)):
            if not comparison.unchanged:
                return str(comparison)
        os.chdir(os.sep)  # Windows cannot remove a folder that an idle worker is in.
        return None

    @staticmethod
    def written_file() -> str | None:
        stamps = read_files.at_import.items()
        return next((path for path, stamp in stamps if read_files.has_changed(path, stamp)), None)
