"""What a loader keeps from one iterator to the next."""

import os
import weakref
from typing import Any

from .. import _core
from .._workers.process import staff


class LoaderState:
    """A copy of a loader, and a loader in a forked child, start with a new one."""

    def __init__(self) -> None:
        self.history = _core.LoaderHistory()
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.wants_refresh = False
        self.warned_stale = False
        self.run_seed: int | None = None
        self.epochs = 0
        self._pid = os.getpid()

    @classmethod
    def of(cls, loader: object) -> "LoaderState":
        kept: LoaderState | None = vars(loader).get("_ringloader")
        if kept is None or kept._pid != os.getpid():
            kept = vars(loader)["_ringloader"] = cls()
        return kept

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def next_epoch_seed(self, base_seed: int) -> int:
        """The run's seed is the base seed of the loader's first epoch."""
        if self.run_seed is None:
            self.run_seed = base_seed
        self.epochs += 1
        return _core.derive_seed(self.run_seed, self.epochs - 1)

    def close(self) -> None:
        """Ends every worker that serves the loader or waits for it, and frees its memory."""
        for iterator in list(self.iterators):
            iterator.close()
        everyone = staff()
        everyone.dismiss_idle(hand for hand in everyone.idle[:] if hand.employer is self.history)
        everyone.spares.pop(self.history, None)
        everyone.see_off(hurry=True, employer=self.history)
        self.history.rest()
