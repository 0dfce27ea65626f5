"""Tells the program's own code from that of libraries, and reads both without running any."""

import contextlib
import dis
import functools
import gc
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .. import _core

_MAIN = {"__mp_main__": "__main__"}
_OF_TYPE = dict(vars(type))
_IMMUTABLE = 1 << 8
_GLOBAL_ACCESS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")

_pause = types.SimpleNamespace(is_ours=False)  # That of the garbage collector.


def _end_pause() -> None:
    if _pause.is_ours:
        gc.enable()
        _pause.is_ours = False


if hasattr(os, "register_at_fork"):  # The child lacks the thread that would end it.
    os.register_at_fork(after_in_child=_end_pause)


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """For work that makes objects by the thousand and no garbage. Looking for garbage among them
    would take as long as the work itself."""
    if not gc.isenabled():  # Another thread may be in such a block, and about to leave it.
        yield
        return
    try:
        _pause.is_ours = True
        gc.disable()
        yield
    finally:
        _pause.is_ours = False
        gc.enable()


@functools.cache
def import_torch() -> Any:
    """Our module of torch's private names, for the layers that must also work without torch."""
    from .. import _torch

    return _torch


def of_class(cls: type, name: str) -> Any:
    """One of the attributes that every class has. A metaclass has no say in it."""
    return _OF_TYPE[name].__get__(cls)


def module_name(name: object) -> str:
    """The same in a spawned worker as in its parent."""
    return _MAIN.get(name, name) if type(name) is str else ""


def class_name(cls: type) -> str:
    return f"{module_name(of_class(cls, '__module__'))}.{of_class(cls, '__qualname__')}"


def attributes(value: object) -> dict[Any, Any]:
    return _core.instance_dict(value) if of_class(type(value), "__dictoffset__") else {}


@functools.cache
def _standard_folders() -> tuple[str, ...]:
    """On Windows, the standard library's extension modules have a folder of their own."""
    folders = sysconfig.get_path("stdlib"), os.path.join(sys.base_exec_prefix, "DLLs")
    return tuple(os.path.normcase(one) + os.sep for one in folders)


@functools.lru_cache(4096)
def is_installed(path: str) -> bool:
    path = os.path.normcase(path)
    is_package = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return is_package or path.startswith(_standard_folders())


def _is_library(namespace: Mapping[str, Any]) -> bool:
    file, spec = namespace.get("__file__"), namespace.get("__spec__")
    if type(file) is str:
        return is_installed(file)
    folders = list(getattr(spec, "submodule_search_locations", None) or ())
    return spec is not None and all(map(is_installed, folders))


def is_own_namespace(namespace: Mapping[str, Any]) -> bool:
    """Whether these globals are not those of Python, an installed package or ringloader."""
    package = module_name(namespace.get("__name__")).partition(".")[0]
    if package == "ringloader" or _is_library(namespace):
        return False
    return package == "__main__" or not _is_library(attributes(sys.modules.get(package)))


def is_own_module(module: object) -> bool:
    return issubclass(type(module), types.ModuleType) and is_own_namespace(attributes(module))


def is_own_class(cls: type) -> bool:
    name = module_name(of_class(cls, "__module__"))
    if not name or of_class(cls, "__flags__") & _IMMUTABLE:  # It is written in C.
        return False
    return is_own_namespace(attributes(sys.modules.get(name)) or {"__name__": name})


def is_library_global(value: object, module: object, name: object) -> bool:
    found = sys.modules.get(module_name(module))
    return type(name) is str and attributes(found).get(name) is value and not is_own_module(found)


def gives_annotations(function: types.FunctionType) -> bool:
    """Python 3.14 makes such a function for a class. It holds the whole namespace of the class,
    with the notes that Python keeps there, and has no bearing on what the class does."""
    return function.__code__.co_name == "__annotate__"


def closed_over(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """The variables of its closure that have been set."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents


class Code(NamedTuple):
    """A code object and those inside it, apart from their place in a file."""

    text: str
    names: tuple[str, ...]  # The globals that it reads or sets.
    imports: tuple[str, ...]  # Relative ones keep their dots.
    variables: tuple[str, ...]  # Its strings, if it may look them up in the environment.


def _spelled(constant: object) -> str:
    if type(constant) is types.CodeType:
        return read_code(constant).text
    if type(constant) is frozenset:
        return repr(sorted(map(_spelled, constant)))
    return hex(constant) if type(constant) is int else repr(constant)


@functools.lru_cache(4096)
def read_code(code: types.CodeType) -> Code:
    names, imports, constants = [], [], [0, 0]
    for step in dis.get_instructions(code):
        if step.opname in _GLOBAL_ACCESS:
            names.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.append("." * constants[-2] + step.argval)
        elif step.opname.startswith("LOAD_"):
            constants.append(step.argval)
    variables = []
    if {"environ", "getenv"} & set(code.co_names):
        variables = [text for text in code.co_consts if type(text) is str and text.isidentifier()]
    for inner in (read_code(one) for one in code.co_consts if type(one) is types.CodeType):
        names += inner.names
        imports += inner.imports
        variables += inner.variables
    shape = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    words = code.co_names, code.co_varnames, code.co_freevars, [*map(_spelled, code.co_consts)]
    text = repr((code.co_code, getattr(code, "co_exceptiontable", b""), shape, words))
    return Code(text, *(tuple(dict.fromkeys(found)) for found in (names, imports, variables)))


def imported_names(function: types.FunctionType) -> list[str]:
    """The full names of the modules that the function's body imports."""
    package = function.__globals__.get("__package__")
    names = read_code(function.__code__).imports
    return [importlib.util.resolve_name(one, package) for one in names if package or one[0] != "."]
