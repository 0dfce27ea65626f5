"""The `ringloader` command."""

import argparse
import atexit
import importlib.util
import os
import runpy
import sys
from typing import Any

from . import __version__, _settings
from ._patch import patch_for_run


def _say_if_no_loader_ran(pid: int) -> None:
    report = sys.modules.get(f"{__package__}._diagnosis.report")
    if pid == os.getpid() and (report is None or report.is_empty()):
        print("ringloader: this process has iterated no DataLoader.", file=sys.stderr)


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:  # Its package is missing, or what that imports.
        if f"{name}.".startswith(f"{error.name}."):
            return False
        raise


def run(target: str, arguments: list[str], is_module: bool) -> None:
    patch_for_run()
    startup = os.path.join(os.path.dirname(__file__), "_startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.getenv("PYTHONPATH")]))
    sys.argv = [target, *arguments]
    if is_module:
        sys.path[0] = os.getcwd()
        if not _is_module(target):
            sys.exit(f"ringloader run: no module named {target}")
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        runpy.run_path(os.path.abspath(target), run_name="__main__")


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
    options = parser.parse_args()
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
