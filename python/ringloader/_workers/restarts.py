"""Says why a loader's spawned workers had to be started anew."""

import collections
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from .log import WorkerLog


class Surroundings(NamedTuple):
    """What a new process takes from its parent, and what a module may read as it is imported."""

    environment: dict[str, str]
    others: dict[str, object]

    @classmethod
    def now(cls) -> "Surroundings":
        others = {"sys.path": sys.path[:], "sys.argv": sys.argv[:]}
        return cls(dict(os.environ), {"the working directory": os.getcwd(), **others})

    def difference(self, later: "Surroundings") -> str | None:
        for name, _ in sorted(self.environment.items() ^ later.environment.items()):
            return f"the environment variable {name} has changed"
        changed = (name for name, value in self.others.items() if later.others[name] != value)
        return next((f"{name} has changed" for name in changed), None)


class Served(NamedTuple):
    """A worker, and what it was given. It keeps none of that alive."""

    log: WorkerLog
    surroundings: Surroundings
    key: weakref.ref[object]
    inherited: list[weakref.ref[object]]

    def reason_given(self) -> str | None:
        return next(iter(self.log.read() or ()), None)

    def unfit_for(self, surroundings: Surroundings, key: object, inherited: Sequence[Any]) -> str:
        if self.key() is not key:
            return "the loader has another dataset, collate_fn or worker_init_fn"
        known = {id(one()) for one in self.inherited}
        for item in (item for item in inherited if id(item) not in known):
            return f"the dataset has a new {type(item).__name__}, which only a new process can get"
        return self.surroundings.difference(surroundings) or (
            "the last worker has ended, is busy, or had to give way to another loader's"
        )


class Restarts:
    """Those of one loader."""

    _of_loaders: weakref.WeakKeyDictionary[object, "Restarts"] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self.reasons = collections.Counter[str]()
        self.last: dict[int, Served] = {}  # By the worker's index.

    @classmethod
    def of(cls, owner: object) -> "Restarts":
        return cls._of_loaders.setdefault(owner, cls())
