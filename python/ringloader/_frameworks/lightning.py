"""Recognises Lightning's fit loop as the caller; docs/resume.md gives the rule.

That loop never asks past an epoch's last batch, and takes whatever it resumes for the next epoch.
It calls `load_state_dict()` and `iter()` just as a script does that expects the empty rest of the
old epoch, so only the call stack tells the two apart.
"""

import traceback
from collections.abc import Sized
from typing import Any


def calling_trainer() -> Any:
    """The `Trainer` whose fit loop is on the stack, or None."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.endswith(".loops.fit_loop") and "lightning" in module:
            return getattr(frame.f_locals.get("self"), "trainer", None)
    return None


def batches_in_epoch(trainer: Any, loader: Sized) -> int | None:
    """None where the trainer does ask past the end, since it knows no length."""
    limit = trainer.limit_train_batches  # A count, or a share of the loader's length.
    try:
        return min(limit, len(loader)) if isinstance(limit, int) else int(limit * len(loader))
    except TypeError:
        return limit if isinstance(limit, int) else None
