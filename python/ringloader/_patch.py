"""Puts stock DataLoaders on the ring.

Every multi-process loader makes torch's iterator in the end: through `_get_iterator`, or directly,
as fastai's does. So the one hook is that class's `__init__`. `torch.utils.data.DataLoader` keeps
its identity, by which Accelerate decides what to shard.

This module imports torch late, because `ringloader run` loads it before the script has had the
chance to set OMP_NUM_THREADS and the like.
"""

import contextlib
import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

_active: set["Patch"] = set()


@functools.cache
def _stock() -> tuple[Any, Any]:
    """Torch's iterator class, and its own `__init__`."""
    from ._torch import WorkersIterator

    return WorkersIterator, WorkersIterator.__init__


def _init(self: Any, loader: Any) -> None:
    from ._iteration.facade import RingIterator
    from ._iteration.options import Options
    from ._iteration.sources import starts_processes

    kind, stock_init = _stock()
    if type(self) is kind and starts_processes(loader):
        self.__class__ = RingIterator
        self.__init__(loader, lambda _: Options())
    else:
        stock_init(self, loader)


@functools.cache
def _stock_local() -> tuple[Any, Any]:
    """The same for loaders with no workers."""
    from ._torch import LocalIterator

    return LocalIterator, LocalIterator.__init__


def _init_local(self: Any, loader: Any) -> None:
    """The engine has nothing to add to another collate function than torch's."""
    from torch.utils.data import default_collate

    from ._iteration.facade import LocalIterator
    from ._iteration.options import Options

    kind, stock_init = _stock_local()
    if type(self) is kind and loader.collate_fn is default_collate and loader.num_workers == 0:
        self.__class__ = LocalIterator
        self.__init__(loader, lambda _: Options())
    else:
        stock_init(self, loader)


def _switch(on: bool) -> None:
    kind, stock_init = _stock_local()
    kind.__init__ = _init_local if on else stock_init
    kind, stock_init = _stock()
    kind.__init__ = _init if on else stock_init


class Patch:
    """What `patch()` returns. The patch holds until every one of these has been undone."""

    def undo(self) -> None:
        """Iterators made from now on are torch's again. Those on the ring stay there."""
        _active.discard(self)
        _switch(bool(_active))

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Runs every DataLoader that has worker processes on the ring, whoever builds it. One
    that has none gets the engine's collating."""
    applied = Patch()
    _active.add(applied)
    _switch(True)
    return applied


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    _switch(False)
    try:
        yield
    finally:
        _switch(bool(_active))


class _AfterTorch(importlib.abc.MetaPathFinder):
    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            run_torch = spec.loader.exec_module

            def run_and_patch(module: Any) -> None:
                run_torch(module)
                patch()

            spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
        return spec


def patch_when_torch_is_imported() -> None:
    if "torch" in sys.modules:
        patch()
    else:
        sys.meta_path.insert(0, _AfterTorch())
