"""The keywords that a loader, `patch()` and `ringloader run` have in common. It needs no torch."""

import json
import os
from typing import Any

DEFAULTS: dict[str, Any] = {
    "seed_per_batch": False,
    "max_worker_restarts": 0,
    "max_bad_samples": 0,
    "prefetch_next_epoch": False,
}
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


def write_flags(settings: dict[str, Any], stats: bool) -> None:
    os.environ[_FLAGS] = json.dumps([settings, stats])


def read_flags() -> tuple[dict[str, Any], bool]:
    settings, stats = json.loads(os.environ.get(_FLAGS, "[{}, false]"))
    return settings, stats
