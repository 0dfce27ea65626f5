"""A test, quick enough for each sample, that some objects are still as they were."""

import functools
import gc
import itertools
from typing import Any

import numpy as np
import torch

from .. import _core
from .._core import GROUP, ITEMS, REFERENTS, RESULT, VARIABLE

Entry = tuple[int, Any, Any, Any]

_DEPTH = 1  # No known step has a setting that is nested deeper.
_SIMPLE = (int, float, str)
# Of all that a module has, only its forward hooks bear on a call that needs no gradient.
_IDLE_ATTRIBUTES = {
    name for name in vars(torch.nn.Module()) if not name.endswith("hooks") or "forward" not in name
}


def _keys_and_values(value: dict[Any, Any]) -> list[Any]:
    return [*itertools.chain.from_iterable(dict.items(value))] if value else []


class Guard:
    """The engine compares by identity, so it runs none of the program's code."""

    def __init__(self, other: "Guard | None" = None) -> None:
        """It begins by watching what the other one watches."""
        # The engine compares this group only after Python has told it that a dict was edited.
        self._dicts: list[Entry] = []
        self._edits_when_compared: list[int | None] = [None]
        self._entries: list[Entry] = [(GROUP, self._dicts, self._edits_when_compared, None)]
        self._entries += other._entries if other else []
        # It gives the place of an entry that no longer holds, or -1.
        self.first_edited = functools.partial(_core.first_edited, self._entries, 0, 0)

    def holds(self) -> bool:
        return self.first_edited() < 0

    def watch_name(self, owner: Any, name: str) -> None:
        """A dict or a class keeps what it has under that name, or keeps lacking it."""
        [namespace] = [owner] if isinstance(owner, dict) else gc.get_referents(vars(owner))
        saved = [namespace[name]] if name in namespace else []
        self._watch_dict((VARIABLE, namespace, saved, name))

    def _watch_dict(self, entry: Entry) -> None:
        self._dicts.append(entry)
        self._edits_when_compared[0] = None

    def watch_object(self, value: object) -> None:
        """It keeps its class and its attributes, with their contents."""
        self._entries.append((ITEMS, vars(value), _keys_and_values(vars(value)), None))
        for name, setting in vars(value).items():
            if name not in _IDLE_ATTRIBUTES:
                self.watch_contents(setting, _DEPTH)
        self._entries.append((REFERENTS, value, gc.get_referents(value), None))

    def watch_contents(self, value: Any, depth: int = 0) -> None:
        """A container keeps its items, and so do those within `depth` levels below it."""
        if isinstance(value, dict):
            items = _keys_and_values(value)
            self._watch_dict((ITEMS, value, items, None))
        elif type(value) is list:
            items = value[:]
            self._entries.append((ITEMS, value, items, None))
        elif type(value) is tuple:
            items = list(value)
        else:
            if type(value) is torch.Tensor or type(value) is np.ndarray:
                self._entries.append((RESULT, value.tolist, value.tolist(), None))
            return
        for item in items if depth else ():
            if type(item) not in _SIMPLE:
                self.watch_contents(item, depth - 1)
