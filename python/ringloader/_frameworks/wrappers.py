"""Finds the DataLoader in what a framework has wrapped around it, and acts on that."""

from typing import Any

from torch.utils.data import DataLoader

from .. import _loader
from .._inspect.objects import Part, walk
from .._stats import Stats


def _is_beside_the_way(part: Part) -> bool:
    """A wrapper can be iterated, and has the loader in an attribute, or in a pipeline's list."""
    kind = type(part.value)
    is_list = kind in (list, tuple) and part.parent is not None
    return part.is_global or not (is_list or (hasattr(kind, "__iter__") and kind.__dictoffset__))


def unwrap(wrapper: object, caller: str) -> Any:
    """The nearest DataLoader. Accelerate's wrapper deceives `isinstance`, but not `type`."""
    if issubclass(type(wrapper), DataLoader):
        return wrapper
    loaders: list[Part] = []
    for part in walk(wrapper, "loader", _is_beside_the_way):
        if loaders and part.depth > loaders[0].depth:
            break
        loaders += [part] if issubclass(type(part.value), DataLoader) else []
    if len(loaders) != 1:
        raise TypeError(
            f"{caller}() needs a torch DataLoader or a wrapper of one, and this "
            f"{type(wrapper).__name__} holds {len(loaders)}"
        )
    return loaders[0].value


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
