"""Runs a script or a module as Python would, under the patch."""

import argparse
import builtins
import importlib.util
import io
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from . import patch_for_run
from .flags import add_flags, publish_flags


def _find_module(name: str) -> ModuleSpec | None:
    """The module that `python -m` would run."""
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:  # Its package is missing, or what that imports.
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise
    is_package = spec is not None and spec.submodule_search_locations is not None
    return _find_module(f"{name}.__main__") if is_package else spec


def _module_code(main: ModuleType, spec: Any) -> Any:
    main.__spec__, main.__loader__, main.__package__ = spec, spec.loader, spec.parent
    vars(main).update(__file__=spec.origin, __cached__=spec.cached)
    return spec.loader.get_code(spec.name)


def _script_code(main: ModuleType, path: str) -> Any:
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        data = file.read()
    return pkgutil.read_code(io.BytesIO(data)) or compile(data, path, "exec", dont_inherit=True)


def _run_as_main(target: str, arguments: list[str], is_module: bool) -> None:
    """The program is `__main__` until the process ends. Under runpy it would stop being that at its
    last line, and its threads and exit handlers could no longer pickle its classes."""
    patch_for_run()
    startup = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.getenv("PYTHONPATH")]))
    sys.argv = [target, *arguments]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    path = os.path.abspath(target)
    if is_module:
        sys.path[0] = os.getcwd()
        spec = _find_module(target) or sys.exit(f"ringloader run: no module named {target}")
        sys.argv[0] = spec.origin or target
        code = _module_code(main, spec)
    elif (finder := pkgutil.get_importer(path)) is not None:  # A directory, or a zip file.
        sys.path[0] = path
        spec = finder.find_spec("__main__") or sys.exit(f"ringloader run: no __main__ in {target}")
        code = _module_code(main, spec)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        code = _script_code(main, path)
    exec(code, vars(main))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    parser.add_argument("script", help="the script's file or, after -m, the module's name")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own arguments")


def run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not options.is_module and not os.path.exists(options.script):
        parser.error(f"no such file: {options.script}")
    try:
        flags = publish_flags(options)
    except ValueError as error:
        parser.error(str(error))
    if flags.reports:  # This process reports even if it never gets to a loader.
        from .report import Report

        Report.of_this_process().watch_for_sigterm()
    _run_as_main(options.script, options.arguments, options.is_module)
