"""The `ringloader` command."""

import argparse
import sys

from . import __version__
from ._run import command as run_command


def main() -> None:
    parser = argparse.ArgumentParser(prog="ringloader", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    runner = commands.add_parser(
        "run", help="run a script with its DataLoaders on the ring", allow_abbrev=False
    )
    run_command.add_arguments(runner)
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
    run_command.run(runner, options)


if __name__ == "__main__":
    main()
