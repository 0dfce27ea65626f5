"""A test, quick enough for each sample, that some objects are still as they were."""

import functools
import gc
import itertools
from typing import Any

import numpy as np
import torch

from .. import _core
from .._core import ITEMS, REFERENTS, RESULT, VARIABLE

_DEPTH = 1  # No known step has a setting that is nested deeper.
# Of all that a module has, only its forward hooks bear on a call that needs no gradient.
_IDLE_ATTRIBUTES = {
    name for name in vars(torch.nn.Module()) if not name.endswith("hooks") or "forward" not in name
}


class Guard:
    """The engine compares by identity, so it runs none of the program's code."""

    def __init__(self, other: "Guard | None" = None) -> None:
        """It begins by watching what the other one watches by now."""
        self._entries: list[tuple[int, Any, Any, Any]] = other._entries[:] if other else []
        # It gives the place of an entry that no longer holds, or -1.
        self.first_edited = functools.partial(_core.first_edited, self._entries, 0, 0)

    def holds(self) -> bool:
        return self.first_edited() < 0

    def watch_name(self, owner: Any, name: str) -> None:
        """A dict or a class keeps what it has under that name, or keeps lacking it."""
        [namespace] = [owner] if isinstance(owner, dict) else gc.get_referents(vars(owner))
        saved = [namespace[name]] if name in namespace else []
        self._entries.append((VARIABLE, namespace, saved, name))

    def watch_object(self, value: object) -> None:
        """It keeps its class and its attributes, with their contents."""
        self.watch_contents(vars(value))
        for name, setting in vars(value).items():
            if name not in _IDLE_ATTRIBUTES:
                self.watch_contents(setting, _DEPTH)
        self._entries.append((REFERENTS, value, gc.get_referents(value), None))

    def watch_contents(self, value: Any, depth: int = 0) -> None:
        """A container keeps its items, and so do those within `depth` levels below it."""
        if isinstance(value, dict):
            items = [*itertools.chain.from_iterable(dict.items(value))] if value else []
        elif type(value) is list or type(value) is tuple:
            items = list(value)
        else:
            if type(value) is torch.Tensor or type(value) is np.ndarray:
                self._entries.append((RESULT, value.tolist, value.tolist(), None))
            return
        if type(value) is not tuple:
            self._entries.append((ITEMS, value, items, None))
        for item in items if depth else ():
            if type(item) is not str:
                self.watch_contents(item, depth - 1)
