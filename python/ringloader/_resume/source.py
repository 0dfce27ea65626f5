"""Calls `state_dict()` and `load_state_dict()` of users' objects, in the order torchdata does."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from .._inspect.objects import Part, private_generators, walk
from .checksum import digest
from .state import Pickled, misfit, pickled

_FEW_ITEMS = 256


def offers_state(obj: object) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")


def states_of(*parts: Any) -> Pickled | None:
    if not any(map(offers_state, parts)):
        return None
    return pickled(*(part.state_dict() if offers_state(part) else None for part in parts))


def load_states(parts: Sequence[Any], states: Sequence[Any]) -> None:
    for part, state in zip(parts, states, strict=False):
        if state is None:
            continue
        if not offers_state(part):
            kind = type(part).__name__
            raise misfit(f"it holds a state for its {kind}, which has no load_state_dict()")
        part.load_state_dict(state)


def load_own_iterator(source: Any, state: Any, has_moved: bool) -> None:
    """A source that is its own iterator takes its state after `iter()`, which may rewind it. Some
    only put the state aside for the next `iter()`, and so get one more."""
    before = digest(source.state_dict()) if has_moved else None
    wanted = digest(state)
    source.load_state_dict(state)
    if has_moved and wanted != before == digest(source.state_dict()):
        iter(source)


def is_plain_data(value: Any) -> bool:
    """Whether it is a long container of samples or paths, in which no dataset need be sought."""
    if type(value) not in (list, tuple, dict) or len(value) <= _FEW_ITEMS:
        return False
    first = type(next(iter(value.values() if type(value) is dict else value)))
    return not (issubclass(first, Dataset) or first.__module__ == "datasets.arrow_dataset")


def _is_beside_the_source(part: Part) -> bool:
    return part.is_global or is_plain_data(part.value)


def generators_in(source: object, iterator: Any = None) -> dict[str, Any]:
    """The random generators that the source holds, and its iterator's local variables."""
    holders = [source]
    while inspect.isgenerator(iterator):
        holders.append(inspect.getgeneratorlocals(iterator))
        iterator = iterator.gi_yieldfrom
    return private_generators([*holders, iterator], ignore=_is_beside_the_source)


def _hugging_face_parts(source: object, kind: str) -> list[Any]:
    """The objects in `source` that are of this class of the package `datasets`."""
    cls = getattr(sys.modules.get("datasets.iterable_dataset"), kind, None)
    if cls is None or not isinstance(source, IterableDataset):
        return []
    parts = walk(source, ignore=_is_beside_the_source)
    return [part.value for part in parts if cls in type(part.value).__mro__]


def hugging_face_streams(source: object) -> list[Any]:
    return _hugging_face_parts(source, "IterableDataset")


def forget_loaded_state(source: object) -> None:
    """A Hugging Face stream would start every later pass from the state that it once loaded."""
    for stream in filter(offers_state, hugging_face_streams(source)):
        stream.load_state_dict({})


def has_unsaved_buffer(source: object) -> bool:
    """A Hugging Face stream leaves its shuffle buffer out of its state, and nothing else."""
    return bool(_hugging_face_parts(source, "BufferShuffledExamplesIterable"))


def is_hugging_face_stream(source: object) -> bool:
    return type(source).__module__ == "datasets.iterable_dataset"
