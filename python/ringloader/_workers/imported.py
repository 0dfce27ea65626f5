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
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._inspect.objects import Snapshot
from .._inspect.program import attributes, is_own_module, of_class
from .._transport.module_globals import MAIN_NAMES
from . import read_files

MEMOIZED = type(functools.cache(len))
# These are large, and fill caches of their own all the time. Any other package may be the user's.
_LARGE = """ringloader torch torchvision torchaudio torchdata torch_geometric numpy scipy sklearn
    pandas pyarrow PIL cv2 matplotlib numba sympy pydantic datasets transformers tokenizers
    huggingface_hub fsspec accelerate lightning pytorch_lightning timm monai tqdm cloudpickle
    typing_extensions pytest _pytest"""
_UNWATCHED = sys.stdlib_module_names | frozenset(_LARGE.split())


def _own_among(names: Iterable[str]) -> list[str]:
    """Extensions make modules that have no file, and those are nobody's."""
    found = ((name, sys.modules.get(name)) for name in sorted(names))
    return [
        name
        for name, module in found
        if is_own_module(module) and (name in MAIN_NAMES or attributes(module).get("__file__"))
    ]


def _closed_over(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents


def _package_of(name: str) -> str:
    return name.partition(".")[0]


def _snapshot_of_installed(names: Iterable[str]) -> Snapshot:
    found = {name: _variables(attributes(sys.modules.get(name)).copy(), name) for name in names}
    return Snapshot(types.SimpleNamespace(**found), "installed")


def _variables(namespace: Mapping[str, Any], module: str | None = None) -> types.SimpleNamespace:
    """Those of an installed module and of its classes, which the walk would not enter."""
    found: dict[str, object] = {}
    for name, value in namespace.items():
        if type(value) is MEMOIZED:
            found[name] = value.cache_info().currsize
        elif issubclass(type(value), type) and of_class(value, "__module__") == module:
            found[name] = _variables(vars(value))
        elif type(value) is types.FunctionType and value.__module__ == module:
            state = value.__defaults__, value.__kwdefaults__, vars(value)
            found[name] = value, *filter(None, state), *_closed_over(value)
        elif not name.startswith("__"):
            found[name] = value
    return types.SimpleNamespace(**found)


class ImportedState:
    def __init__(self) -> None:
        self._names: set[str] = set()  # Of all the modules that have been looked at.
        self._own: list[str] = []
        self._installed: list[str] = []
        self._packages: set[str] = set()  # The installed ones that are watched as a whole.
        self._snapshots: list[Snapshot] = []
        self._environment: dict[str, str] = {}
        self._directory: str | None = None
        self._path: list[str] = []

    def prepare(self, modules: Mapping[str, bool], packages: set[str]) -> None:
        """Imports a job's modules before any of the job's code can change them. `modules` says of
        each whether it defines a dataset, in which case it is watched whatever its package. The
        installed `packages` are watched too, and those that they use."""
        if self._directory is not None:
            os.chdir(self._directory)
        if (
            self._snapshots
            and modules.keys() <= self._names
            and packages - _UNWATCHED <= self._packages
        ):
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
        self._packages = set()
        self._snapshots = [self._snapshot_of_own(), self._watch_installed(packages)]

    def _snapshot_of_own(self) -> Snapshot:
        return Snapshot([sys.modules.get(name) for name in self._own], "modules")

    def _watch_installed(self, packages: set[str]) -> Snapshot:
        while True:
            self._packages |= packages - _UNWATCHED
            watched = {name for name in self._names if _package_of(name) in self._packages}
            self._installed = sorted(watched.union(self._installed).difference(self._own))
            snapshot = _snapshot_of_installed(self._installed)
            if not (packages := snapshot.libraries - _UNWATCHED - self._packages):
                return snapshot

    def restore(self) -> str | None:
        """Undoes what can be undone of a job. Returns what else is no longer as it was."""
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment.items() - os.environ.items())
        sys.path[:] = self._path
        linecache.clearcache()  # Datasets of text read their lines through it.
        new = sorted(sys.modules.keys() - self._names)
        for name in _own_among(new) + [one for one in new if _package_of(one) in self._packages]:
            return f"the module {name} was imported during the epoch"
        self._names.update(sys.modules)
        own, installed = self._snapshots
        if not (comparison := own.compare(self._snapshot_of_own())).unchanged:
            return str(comparison)
        if (comparison := installed.compare(_snapshot_of_installed(self._installed))).changed:
            return str(comparison).removeprefix("installed.")
        os.chdir(os.sep)  # Windows cannot remove a folder that an idle worker is in.
        return None

    @staticmethod
    def written_file() -> str | None:
        stamps = read_files.at_import.items()
        return next((path for path, stamp in stamps if read_files.has_changed(path, stamp)), None)
