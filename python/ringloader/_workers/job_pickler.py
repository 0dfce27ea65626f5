"""Pickles a job for spawned workers.

Four kinds of object get special care. Tensors are shared, and arrays become leaves, as in a batch.
Functions and classes that a worker could not import go by value, through cloudpickle. And
*inherited* objects, such as locks, can only be handed to a process as it starts, so they are set
aside.
"""

import ast
import collections
import functools
import io
import linecache
import multiprocessing.connection
import multiprocessing.heap
import multiprocessing.managers
import multiprocessing.process
import multiprocessing.queues
import multiprocessing.sharedctypes
import multiprocessing.synchronize
import os
import pickle
import pkgutil
import random
import socket
import sys
import types
import warnings
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy as np

from .._inspect.installed import MEMOIZED
from .._inspect.objects import Snapshot, walk
from .._signals import ordinary_errors
from .._transport import module_globals, pickling
from .._transport.handles import SharedAtStart
from .shared_tensors import SharedTensors

_MANY_SHARED_TENSORS = 1000

_INHERITED_TYPES = (
    multiprocessing.connection._ConnectionBase,
    multiprocessing.heap.Arena,
    multiprocessing.managers.BaseProxy,  # Only a starting process is told its manager's key.
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
    multiprocessing.sharedctypes.SynchronizedBase,
    multiprocessing.synchronize.Barrier,
    multiprocessing.synchronize.Condition,
    multiprocessing.synchronize.Event,
    multiprocessing.synchronize.SemLock,
    socket.socket,
    SharedAtStart,
)


def _is_shared_storage(obj: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and type(obj) is torch.UntypedStorage and type(obj).is_shared(obj))


def _must_be_inherited(obj: object) -> bool:
    if isinstance(obj, _INHERITED_TYPES) or _is_shared_storage(obj):
        return True
    if type(obj) not in ForkingPickler._extra_reducers:  # type: ignore[attr-defined]
        return False
    is_raw_value = isinstance(getattr(obj, "_wrapper", None), multiprocessing.heap.BufferWrapper)
    return is_raw_value or getattr(obj, "is_cuda", False) is True


@functools.cache
def _names_under_guard(script: str) -> frozenset[str]:
    """What the script defines under `if __name__ == ...`, and so not in a worker."""
    try:
        statements = ast.parse("".join(linecache.getlines(script))).body
    except SyntaxError:
        return frozenset()
    guarded = [
        node
        for guard in statements
        if isinstance(guard, ast.If) and "__name__" in ast.unparse(guard.test)
        for statement in guard.body
        for node in ast.walk(statement)
    ]
    names = {node.name for node in guarded if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    stored = (node for node in guarded if isinstance(node, ast.Name))
    return frozenset(names | {node.id for node in stored if isinstance(node.ctx, ast.Store)})


def _script_that_workers_run() -> str | None:
    """The main script, if multiprocessing imports it in a worker."""
    main: Any = sys.modules["__main__"]
    script: str | None = getattr(main, "__file__", None)
    module = getattr(main.__spec__, "name", "") if hasattr(main, "__spec__") else ""
    if script is None or module.rpartition(".")[2] == "__main__":
        return None
    return None if os.path.splitext(os.path.basename(script))[0] == "ipython" else script


def _worker_finds_in_main(obj: Any) -> bool:
    """Whether importing the main script gives a worker this object."""
    if (script := _script_that_workers_run()) is None:
        return False
    path, main = obj.__qualname__.split("."), sys.modules["__main__"]
    found: Any = functools.reduce(lambda owner, name: getattr(owner, name, None), path, main)  # type: ignore[arg-type,return-value]
    return found is obj and path[0] not in _names_under_guard(script)


def _module_in_worker(function: types.FunctionType) -> str | None:
    """The module whose globals the function uses, if a worker can have that module too."""
    name: str = function.__globals__.get("__name__", "")
    if name in module_globals.MAIN_NAMES:
        script = _script_that_workers_run()
        return name if script and function.__globals__.get("__file__") == script else None
    module = sys.modules.get(name)
    by_value = cloudpickle.list_registry_pickle_by_value()
    if any(f"{name}.".startswith(f"{package}.") for package in by_value):
        return None
    return name if getattr(module, "__dict__", None) is function.__globals__ else None


def _module_of_global_generator(function: Any) -> str | None:
    """`random.randint` is a method of a hidden generator. Code that goes by value has to find
    the worker's own, as it would by an import. Anything else gets a copy, as from torch."""
    if not isinstance(function, (types.MethodType, types.BuiltinMethodType)):
        return None
    owners = {id(random.random.__self__): "random", id(np.random.mtrand._rand): "numpy.random"}  # type: ignore[attr-defined]
    module = owners.get(id(function.__self__))
    return module if module and hasattr(sys.modules[module], function.__name__) else None


def _is_foreign_dataset(obj: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    is_dataset = data is not None and isinstance(obj, type) and data.Dataset in obj.__mro__
    return is_dataset and obj.__module__.partition(".")[0] not in ("torch", "ringloader")


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = collections.ChainMap(
        ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
        cloudpickle.Pickler.dispatch_table,
    )

    def __init__(self, also_inherited: set[type]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickling.PROTOCOL)
        self.leaves = pickling.Leaves(keep_shared=True)
        self.inherited: list[Any] = []
        self.by_value: dict[int, type] = {}
        self.tensors = SharedTensors() if "torch" in sys.modules else None
        # The modules that unpickling will import, and whether each defines a dataset.
        self.modules: dict[str, bool] = {}
        self._code: list[object] = []
        self.latest: object = None
        self._has_sent_code = False
        self._also_inherited = also_inherited

    def _note_module(self, name: str, defines_dataset: bool = False) -> None:
        if name in sys.modules and name not in module_globals.MAIN_NAMES:
            self.modules[name] = defines_dataset or self.modules.get(name, False)

    def packages(self) -> set[str]:
        """The installed ones that the job's classes and functions are from, or that they name."""
        named = Snapshot([*self._code], most_bytes=32 * len(self._code) + 4096).libraries
        return named | {name.partition(".")[0] for name in self.modules}

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        if self.tensors and (reduction := self.tensors.reduce(obj)) is not NotImplemented:
            return reduction
        if isinstance(obj, (type, types.FunctionType)):
            self._code.append(obj)
            if obj.__module__ == "__main__" and _worker_finds_in_main(obj):
                return NotImplemented
            reduction = super().reducer_override(obj)
            if reduction is NotImplemented:
                self._note_module(obj.__module__, _is_foreign_dataset(obj))
                return reduction
            self._has_sent_code = True
            if isinstance(obj, type):
                self.by_value[id(obj)] = obj
            elif module := _module_in_worker(obj):
                self._note_module(module)
                return module_globals.bind(reduction, module)
            return reduction
        if type(obj) is MEMOIZED:
            self._code.append(obj)
            self._note_module(obj.__module__)
        elif isinstance(obj, types.ModuleType):
            self._note_module(obj.__name__)
        if type(obj) is multiprocessing.process.AuthenticationString:  # type: ignore[attr-defined]
            return type(obj), (bytes(obj),)  # It stays in memory that only the workers get.
        if self._has_sent_code and (module := _module_of_global_generator(obj)):
            return pkgutil.resolve_name, (f"{module}:{obj.__name__}",)
        reduction = self.leaves.reduce(obj)
        if reduction is NotImplemented and (
            type(obj) in self._also_inherited or _must_be_inherited(obj)
        ):
            self.inherited.append(obj)
            return pickling.from_worker, ("inherited", len(self.inherited) - 1)
        return reduction


def _path_to(culprit: object, job: object) -> str:
    paths = (part.path for part in walk(job, "job") if part.value is culprit and part.parent)
    return next(paths, "the dataset, collate_fn or worker_init_fn").removeprefix("job.")


def _dump(job: object, also_inherited: set[type]) -> JobPickler:
    pickler = JobPickler(also_inherited)
    try:
        pickler.dump(job)
        pickler.dump(dict(pickler.by_value))
    except ordinary_errors() as error:
        culprit = type(pickler.latest)
        # Other packages' locks and queues say so through multiprocessing's assert_spawning().
        if "through inheritance" in str(error) and culprit not in also_inherited:
            return _dump(job, also_inherited | {culprit})
        kind = pickle.PicklingError if isinstance(error, pickle.PicklingError) else TypeError
        raise kind(
            f"ringloader cannot send {_path_to(pickler.latest, job)} to spawned workers: {error}. "
            "Create it in the worker instead, on first use or in worker_init_fn."
        ) from error
    return pickler


def dump_job(job: object) -> JobPickler:
    """Returns the pickler, which holds what `pickling.load_job` needs."""
    pickler = _dump(job, set())
    pickling.sent_by_value.update(pickler.by_value)

    shared = sum(map(_is_shared_storage, pickler.inherited))
    if shared >= _MANY_SHARED_TENSORS:
        warnings.warn(
            f"The dataset holds {shared} tensors in shared memory, and each takes a descriptor in "
            "every process. ringloader.SharedList holds any number of them with one.",
            stacklevel=2,
        )
    return pickler
