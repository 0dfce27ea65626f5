"""Puts stock DataLoaders on the ring.

Every loader makes one of torch's two iterators in the end: through `_get_iterator`, or directly, as
fastai's does. So the hooks are the `__init__` of those classes. `torch.utils.data.DataLoader` keeps
its identity, by which Accelerate decides what to shard.

This module imports torch late, because `ringloader run` loads it before the script has had the
chance to set OMP_NUM_THREADS and the like.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import wrapt

from . import _settings

_active: list["Patch"] = []
_suspensions = 0


@functools.cache
def _stock_inits() -> dict[Any, Callable[[Any, Any], None]]:
    from . import _torch

    kinds = (_torch.WorkersIterator, _torch.LocalIterator, _torch.BaseIterator)
    return {kind: kind.__init__ for kind in kinds}


def _init_with_workers(self: Any, loader: Any) -> None:
    from . import _torch
    from ._iteration.iterators import RingIterator
    from ._iteration.options import Options
    from ._iteration.sources import starts_processes

    if type(self) is _torch.WorkersIterator and starts_processes(loader):
        self.__class__ = RingIterator
        RingIterator.__init__(cast(RingIterator, self), loader, Options.of_stock)
    else:
        _stock_inits()[_torch.WorkersIterator](self, loader)


def _init_without_workers(self: Any, loader: Any) -> None:
    from . import _torch
    from ._iteration.iterators import LocalIterator
    from ._iteration.options import Options

    if type(self) is _torch.LocalIterator and loader.num_workers == 0:
        self.__class__ = LocalIterator
        LocalIterator.__init__(cast(LocalIterator, self), loader, Options.of_stock)
    else:
        _stock_inits()[_torch.LocalIterator](self, loader)


def _init_and_report(self: Any, loader: Any) -> None:
    from . import _torch
    from ._diagnosis import report

    _stock_inits()[_torch.BaseIterator](self, loader)
    report.note(self, loader)


def _update() -> None:
    """Brings torch's classes and the settings into line with the patches that hold."""
    holding = [] if _suspensions else _active
    _settings.of_patch = {name: value for one in holding for name, value in one._settings.items()}
    hooks = (
        holding and _init_with_workers,
        holding and _init_without_workers,
        any(one._reports for one in holding) and _init_and_report,
    )
    for (kind, stock_init), hook in zip(_stock_inits().items(), hooks, strict=True):
        kind.__init__ = hook or stock_init


@functools.cache
def _hook_accelerate() -> None:
    def install(module: Any) -> None:
        from ._frameworks.accelerate import keep_keywords

        keep_keywords(module, lambda: bool(_active))

    wrapt.register_post_import_hook(install, "accelerate.data_loader")


class Patch:
    """What `patch()` returns. The patch holds until every one of these has been undone."""

    _settings: dict[str, Any]
    _reports = False

    def undo(self) -> None:
        """Iterators made from now on are torch's again. Those on the ring stay there."""
        if self in _active:
            _active.remove(self)
        _update()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def _apply(settings: dict[str, Any], reports: bool = False) -> Patch:
    applied = Patch()
    applied._settings, applied._reports = settings, reports
    _active.append(applied)
    _update()
    _hook_accelerate()
    return applied


def patch(
    *,
    seed_per_batch: bool | None = None,
    max_worker_restarts: int | None = None,
    max_bad_samples: int | None = None,
    prefetch_next_epoch: bool | None = None,
) -> Patch:
    """Runs every DataLoader that has worker processes on the ring, whoever builds it.

    The keywords are those of `ringloader.DataLoader`. Each is set for every loader that it fits and
    that has not set it itself. Where patches differ on a keyword, the latest holds.
    """
    return _apply(_settings.given(locals()))


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    global _suspensions
    _suspensions += 1
    _update()
    try:
        yield
    finally:
        _suspensions -= 1
        _update()


@functools.cache
def patch_for_run() -> None:
    """Has the patch applied once torch is imported, with the flags of `ringloader run`."""
    wrapt.register_post_import_hook(lambda _: _apply(*_settings.read_flags()), "torch")
