"""Tells whether a spawned worker suits a job, and keeps the reasons for which one did not."""

import collections
import os
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .. import _core
from .log import WorkerLog

_LOG_BYTES = 4096


class ReuseKey:
    """The objects whose code has run in a worker. A worker serves only the same ones again, since
    a file that one dataset has cached in a global could be read by the next."""

    def __init__(self, dataset: object, collate_fn: object, worker_init_fn: object) -> None:
        self.parts = (dataset, collate_fn, worker_init_fn)

    def references(self, callback: Callable[[Any], None] | None) -> list[Callable[[], object]]:
        """A weak reference to each part. A part that allows none, such as a list, counts as
        alive for as long as this key is."""
        return [self._reference(place, callback) for place in range(len(self.parts))]

    def _reference(self, place: int, callback: Any) -> Callable[[], object]:
        if (part := self.parts[place]) is None:
            return lambda: None
        try:
            return weakref.ref(part, callback)
        except TypeError:
            key = weakref.ref(self, callback)
            return lambda: (alive := key()) and alive.parts[place]

    def matches(self, parts: Sequence[object]) -> bool:
        return all(map(_is_same, self.parts, parts))


def _is_same(one: Any, other: Any) -> bool:
    """Each look at `module.collate` makes a new bound method."""
    return one is other or (type(one) is type(other) is types.MethodType and one == other)


def _surroundings(context: Any) -> dict[str, object]:
    """What a new process takes from its parent, and what a module may read as it is imported."""
    return {
        **{f"the environment variable {name}": value for name, value in os.environ.items()},
        "the working directory": os.getcwd(),
        "sys.path": sys.path[:],
        "sys.argv": sys.argv[:],
        "the start method": context.Process,
    }


class Needs:
    """What one iterator asks of its workers."""

    def __init__(self, context: Any, key: ReuseKey, inherited: Sequence[Any]) -> None:
        self.context, self.key, self.inherited = context, key, inherited
        self.surroundings = _surroundings(context)


class WorkerRecord:
    """What a worker was started with. This outlives the worker, and keeps none of that alive."""

    def __init__(self, needs: Needs) -> None:
        self.unsent_log: _core.Segment | None = _core.Segment(_LOG_BYTES)
        self.key = needs.key.references(None)
        self.places = {id(item): place for place, item in enumerate(needs.inherited)}
        self._inherited = list(map(weakref.ref, needs.inherited))
        self._surroundings = needs.surroundings
        self._log = WorkerLog(self.unsent_log)

    def reason_to_leave(self) -> str | None:
        """The one that the worker has given, if it has left."""
        return next(iter(self._log.read() or ()), None)

    def mismatch(self, needs: Needs) -> str | None:
        if not needs.key.matches([part() for part in self.key]):
            return "the loader has another dataset, collate_fn or worker_init_fn"
        known = {id(one()) for one in self._inherited}
        for item in (item for item in needs.inherited if id(item) not in known):
            return f"the dataset has a new {type(item).__name__}, which only a new process can get"
        old, new = self._surroundings, needs.surroundings
        changed = (name for name in old | new if old.get(name) != new.get(name))
        return None if old == new else f"{next(changed)} has changed"


class Restarts:
    """Those of one loader."""

    _of_loaders: weakref.WeakKeyDictionary[object, "Restarts"] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self.reasons = collections.Counter[str]()
        self.last: dict[int, WorkerRecord] = {}  # By the worker's index.

    @classmethod
    def of(cls, owner: object) -> "Restarts":
        return cls._of_loaders.setdefault(owner, cls())
