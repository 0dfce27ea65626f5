"""Calls `state_dict()` and `load_state_dict()` of users' objects, in the order torchdata does."""

import pickle
from collections.abc import Sequence
from typing import Any

from .checksum import digest
from .state import Pickled, pickled


def offers_state(obj: object) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")


def states_of(*parts: Any) -> Pickled | None:
    if not any(map(offers_state, parts)):
        return None
    return pickled(*(part.state_dict() if offers_state(part) else None for part in parts))


def unpickled(states: Pickled | None) -> list[Any]:
    return [] if states is None else list(pickle.loads(states))


def load_states(parts: Sequence[Any], states: Sequence[Any]) -> None:
    for part, state in zip(parts, states, strict=False):
        if state is None:
            continue
        if not offers_state(part):
            raise ValueError(
                "this state does not fit the loader: it holds a state for its "
                f"{type(part).__name__}, which has no load_state_dict()"
            )
        part.load_state_dict(state)


def load_own_iterator(source: Any, state: Any, has_moved: bool) -> None:
    """A source that is its own iterator takes its state after `iter()`, which may rewind it. Some
    only put the state aside for the next `iter()`, and so get one more."""
    before = digest(source.state_dict()) if has_moved else None
    wanted = digest(state)
    source.load_state_dict(state)
    if has_moved and wanted != before == digest(source.state_dict()):
        iter(source)


def forget_loaded_state(dataset: object) -> None:
    """A Hugging Face stream would start every later pass from the state that it once loaded."""
    for part in (dataset, *getattr(dataset, "__dict__", {}).values()):
        modules = (kind.__module__ for kind in type(part).__mro__)
        if "datasets.iterable_dataset" in modules and offers_state(part):
            part.load_state_dict({})
