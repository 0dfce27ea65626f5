"""The flags of `ringloader run`. A variable takes them to the Pythons that the script starts."""

import argparse
import json
import math
import os
from typing import Any, NamedTuple

from .. import _settings

_VARIABLE = "RINGLOADER_RUN_FLAGS"


class Flags(NamedTuple):
    settings: dict[str, Any]  # The keywords of `patch()`.
    stats: bool = False
    stats_every: float | None = None
    stats_json: str | None = None
    profile: bool = False

    @property
    def prints(self) -> bool:
        return self.stats or self.stats_every is not None

    @property
    def reports(self) -> bool:
        return self.prints or self.stats_json is not None


def read_flags() -> Flags:
    return Flags(*json.loads(os.environ.get(_VARIABLE, "[{}]")))


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    report = "each loader's batches and verdict"
    add("--stats", action="store_true", help=f"print {report} to stderr, at exit and on SIGTERM")
    add("--stats-every", type=float, metavar="SECONDS", help="print that during the run too")
    add("--stats-json", metavar="PATH", help="append each report to this file, as a line of JSON")
    add("--profile", action="store_true", help="print each loader's slowest steps as it starts")
    for name, (default, summary) in _settings.OF_PATCH.items():
        kind: Any = {"action": "store_true"} if default is False else {"type": int, "metavar": "N"}
        add(_settings.flag_of(name), default=None, help=summary, **kind)


def publish_flags(options: argparse.Namespace) -> Flags:
    """Raises ValueError for a flag that would fail only later, when the report is due."""
    settings, every, path = _settings.given(vars(options)), options.stats_every, options.stats_json
    if every is not None and not 0 < every < math.inf:
        raise ValueError(f"--stats-every needs a positive number of seconds, not {every}")
    if path is not None:
        try:
            with open(path, "ab"):  # The script may change its directory.
                path = os.path.realpath(path) if os.path.isfile(path) else path
        except OSError as error:
            raise ValueError(f"--stats-json cannot write to {path!r}: {error.strerror}") from None
    flags = Flags(settings, options.stats, every, path, options.profile)
    os.environ[_VARIABLE] = json.dumps(flags)
    return flags
