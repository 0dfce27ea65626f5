"""Finds the DataLoader in what a framework has wrapped around it, and acts on that."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from .. import _loader
from .._stats import Stats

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


def _iterated_by(wrapper: object, caller: str) -> Any:
    """What torch's iterators are given. For fastai that is a stand-in, and no DataLoader."""
    stand_in = getattr(wrapper, "__dict__", {}).get("fake_l")
    return unwrap(wrapper, caller) if stand_in is None else stand_in


def stats(loader: object) -> Stats:
    """The statistics of a loader: one of ours, a stock one under `patch()`, or a wrapper of one."""
    return _loader.DataLoader.stats(_iterated_by(loader, "stats"))


def refresh(loader: object) -> None:
    """`DataLoader.refresh()`, also for a stock loader under `patch()` or a wrapper of one."""
    _loader.DataLoader.refresh(_iterated_by(loader, "refresh"))


def close(loader: object) -> None:
    """`DataLoader.close()`, also for a stock loader under `patch()` or a wrapper of one."""
    inner = _iterated_by(loader, "close")
    (type(inner) if isinstance(inner, _loader.DataLoader) else _loader.DataLoader).close(inner)
