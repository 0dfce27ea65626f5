"""What a loader keeps from one iterator to the next."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from .. import _core
from .._images.findings import Facts
from .._prefetch.record import PrefetchRecord
from .._random.seeds import KeyedSeeds
from .._workers.idle import spare_segments
from .._workers.reaper import reaper
from .._workers.restarts import Restarts, ReuseKey


class LoaderState:
    """A copy of a loader, and a loader in a forked child, start with a new one."""

    def __init__(self) -> None:
        self.history = _core.LoaderHistory()
        self.seeds = _core.SeedPlan()
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.wants_refresh = False
        self.warned_stale = False
        self.prefetch = PrefetchRecord()
        self.bad_samples: list[tuple[Any, str]] = []
        self.image_facts: Facts = {}
        self.tuning: Any = None  # How the patch has changed the loader's workers.
        self.refusal: str | None = None  # Why it has not.
        self.why_no_workers: Any = ...  # Once it is known, a reason or None.
        self.keyed_seeds = KeyedSeeds()
        self.prepared: Callable[[], Any] = type(None)  # A weak reference to Accelerate's wrapper.
        self._reuse_key: ReuseKey | None = None
        self._pid = os.getpid()

    @classmethod
    def of(cls, loader: object) -> "LoaderState":
        state: LoaderState | None = vars(loader).get("_ringloader")
        if state is None or state._pid != os.getpid():
            state = vars(loader)["_ringloader"] = cls()
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def reuse_key(self, *parts: object) -> ReuseKey:
        if self._reuse_key is None or not self._reuse_key.matches(parts):
            self._reuse_key = ReuseKey(*parts)
        return self._reuse_key

    def close(self) -> None:
        """Ends every worker that serves the loader or waits for it, and frees its memory."""
        for iterator in list(self.iterators):
            iterator.close()
        reaper().stop(one for one in reaper().processes[:] if one.owner() is self.history)
        spare_segments().pop(self.history, None)
        Restarts.of(self.history).last.clear()
        self.history.rest()
