"""The keywords that a loader, `patch()` and `ringloader run` have in common. It needs no torch."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Keyword(NamedTuple):
    """One that ringloader adds to torch's loader."""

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
# All that `patch()` takes: a default, which gives the type, and the help of the flag.
OF_PATCH = {
    "num_workers": (0, "give each loader N workers, unless its data would then be wrong"),
    "persistent_workers": (False, "keep each loader's workers from epoch to epoch"),
    "prefetch_factor": (0, "have each worker load up to N batches ahead"),
    **{name: keyword[:2] for name, keyword in KEYWORDS.items()},
}
LARGEST_COUNT = 2**31 - 1

of_patch: dict[str, Any] = {}  # What the patches that hold have set.
# Gives a loader those of them that are torch's arguments. It does nothing until a patch sets one.
tune: Callable[[Any], object] = id
is_under_run = False  # This process is part of a job of `ringloader run`.


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if isinstance(OF_PATCH[name][0], bool):
            if not isinstance(value, bool):
                raise ValueError(f"{name} should be a bool, not {value!r}")
        elif isinstance(value, bool) or not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} should be a non-negative int, not {value!r}")
        elif value > LARGEST_COUNT:
            raise ValueError(f"{name} should be between 0 and {LARGEST_COUNT}, not {value!r}")


def given(values: dict[str, Any]) -> dict[str, Any]:
    """The keywords among these values that are not None, checked."""
    settings = {name: values[name] for name in OF_PATCH if values[name] is not None}
    check(settings)
    if settings.get("prefetch_factor") == 0:
        raise ValueError("prefetch_factor should be positive, not 0")
    return settings
