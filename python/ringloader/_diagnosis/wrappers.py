"""Finds the DataLoader in what a framework has wrapped around it."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

_DEEPEST = 8
_LONGEST_LIST = 64


def _parts(wrapper: object) -> Iterator[Any]:
    """A wrapper can be iterated, and has the loader in an attribute, or in a pipeline's list."""
    if hasattr(type(wrapper), "__iter__"):
        for value in getattr(wrapper, "__dict__", {}).values():
            yield from value[:_LONGEST_LIST] if type(value) in (list, tuple) else [value]


def unwrap(wrapper: object, caller: str) -> Any:
    """The nearest DataLoader. Accelerate's wrapper deceives `isinstance`, but not `type`."""
    level = [wrapper]
    for _ in range(_DEEPEST):
        loaders = [one for one in level if issubclass(type(one), DataLoader)]
        if len(loaders) == 1:
            return loaders[0]
        if loaders:
            raise TypeError(
                f"{caller}() needs one DataLoader, and this {type(wrapper).__name__} holds "
                f"{len(loaders)}: pass one of them"
            )
        level = list({id(part): part for one in level for part in _parts(one)}.values())
    raise TypeError(
        f"{caller}() needs a torch DataLoader or a wrapper of one, not a {type(wrapper).__name__}"
    )


def iterated_by(wrapper: object, caller: str) -> Any:
    """What torch's iterators are given. For fastai that is a stand-in, and no DataLoader."""
    stand_in = getattr(wrapper, "__dict__", {}).get("fake_l")
    return unwrap(wrapper, caller) if stand_in is None else stand_in
