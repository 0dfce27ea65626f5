"""The keywords that a loader, `patch()` and `ringloader run` have in common. It needs no torch."""

import json
import os
from typing import Any, NamedTuple


class Keyword(NamedTuple):
    default: bool | int
    summary: str  # The help of its flag.
    why_not_for_streams: str


_READS_ON = "gives batches that depend on all that a worker has read, so no other can load them"
KEYWORDS = {
    "seed_per_batch": Keyword(
        False, "make each batch's draws independent of the workers", _READS_ON
    ),
    "max_worker_restarts": Keyword(0, "replace up to N dead workers in each epoch", _READS_ON),
    "max_bad_samples": Keyword(
        0, "leave up to N failing samples of each epoch out", "cannot go on after it has raised"
    ),
    "prefetch_next_epoch": Keyword(
        False, "load the next epoch's first batches ahead", "cannot take back what was read from it"
    ),
}
DEFAULTS = {name: keyword.default for name, keyword in KEYWORDS.items()}
LARGEST_COUNT = 2**31 - 1
# By this variable the flags of `ringloader run` reach the Pythons that the script starts.
_FLAGS = "RINGLOADER_RUN_FLAGS"

of_patch: dict[str, Any] = {}  # What the patches that hold have set.


def check(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if isinstance(DEFAULTS[name], bool):
            if not isinstance(value, bool):
                raise ValueError(f"{name} should be a bool, not {value!r}")
        elif isinstance(value, bool) or not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} should be a non-negative int, not {value!r}")
        elif value > LARGEST_COUNT:
            raise ValueError(f"{name} should be between 0 and {LARGEST_COUNT}, not {value!r}")


def given(values: dict[str, Any]) -> dict[str, Any]:
    """The keywords among these values that are not None, checked."""
    settings = {name: values[name] for name in KEYWORDS if values[name] is not None}
    check(settings)
    return settings


def write_flags(settings: dict[str, Any], stats: bool) -> None:
    os.environ[_FLAGS] = json.dumps([settings, stats])


def read_flags() -> tuple[dict[str, Any], bool]:
    settings, stats = json.loads(os.environ.get(_FLAGS, "[{}, false]"))
    return settings, stats
