"""The `ringloader` command."""

import argparse
import atexit
import builtins
import importlib.util
import io
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from . import __version__, _settings
from ._patch import patch_for_run


def _say_if_no_loader_ran(pid: int) -> None:
    report = sys.modules.get(f"{__package__}._diagnosis.report")
    if pid == os.getpid() and (report is None or report.is_empty()):
        print("ringloader: this process has iterated no DataLoader.", file=sys.stderr)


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


def run(target: str, arguments: list[str], is_module: bool) -> None:
    """The program is `__main__` until the process ends. Under runpy it would stop being that at its
    last line, and its threads and exit handlers could no longer pickle its classes."""
    patch_for_run()
    startup = os.path.join(os.path.dirname(__file__), "_startup")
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


def _add_arguments(runner: argparse.ArgumentParser) -> None:
    report = "at exit, print each loader's batches and verdict to stderr"
    runner.add_argument("--stats", action="store_true", help=report)
    for name, (default, summary, _) in _settings.KEYWORDS.items():
        kind: Any = {"action": "store_true"} if default is False else {"type": int, "metavar": "N"}
        runner.add_argument(f"--{name.replace('_', '-')}", default=None, help=summary, **kind)
    runner.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    runner.add_argument("script", help="the script's file or, after -m, the module's name")
    runner.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own arguments")


def main() -> None:
    parser = argparse.ArgumentParser(prog="ringloader", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    runner = commands.add_parser(
        "run", help="run a script with its DataLoaders on the ring", allow_abbrev=False
    )
    _add_arguments(runner)
    commands.add_parser("check", help="test ringloader on this machine, and describe the machine")
    cache = commands.add_parser("cache", help="show what a CachedDataset's directory holds")
    cache.add_argument("directory")
    cache.add_argument("--clear", action="store_true", help="delete its records")
    options = parser.parse_args()
    if options.command == "cache":
        from ._cache.command import show_or_clear

        show_or_clear(options.directory, options.clear)
        return
    if options.command == "check":
        from ._check.command import run_checks  # It imports torch.

        sys.exit(0 if run_checks() else 1)
    if not options.is_module and not os.path.exists(options.script):
        runner.error(f"no such file: {options.script}")
    try:
        _settings.write_flags(_settings.given(vars(options)), options.stats)
    except ValueError as error:
        runner.error(str(error))
    if options.stats:
        atexit.register(_say_if_no_loader_ran, os.getpid())
    run(options.script, options.arguments, options.is_module)


if __name__ == "__main__":
    main()
