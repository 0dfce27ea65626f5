"""Puts stock DataLoaders on the ring.

Every loader makes one of torch's two iterators in the end: through `_get_iterator`, or directly, as
fastai's does. So the hooks are the `__init__` of those classes. `torch.utils.data.DataLoader` keeps
its identity, by which Accelerate decides what to shard. Only a patch that sets a loader's workers
hooks its `__iter__` too.

This module imports torch late, because `ringloader run` loads it before the script has had the
chance to set OMP_NUM_THREADS and the like.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from . import _settings

Observer = Callable[[object, Any], None]  # It is given each new iterator, and its loader.

_active: list["Patch"] = []
_suspensions = 0


@functools.cache
def _stock_inits() -> dict[Any, Callable[[Any, Any], None]]:
    from . import _torch

    kinds = (_torch.WorkersIterator, _torch.LocalIterator, _torch.BaseIterator)
    return {kind: kind.__init__ for kind in kinds}


def _init_as_ours(self: Any, loader: Any, stock: type) -> None:
    from . import _torch
    from ._iteration import iterators, options, sources

    is_local = stock is _torch.LocalIterator
    fits = loader.num_workers == 0 if is_local else sources.starts_processes(loader)
    if type(self) is stock and fits:
        ours: Any = iterators.LocalIterator if is_local else iterators.RingIterator
        self.__class__ = ours
        ours.__init__(self, loader, options.Options.of_stock)
    else:
        _stock_inits()[stock](self, loader)


def _init_observed(self: Any, loader: Any, stock: type) -> None:
    for observer in [one._observer for one in _active if one._observer is not None]:
        observer(self, loader)
    _stock_inits()[stock](self, loader)


def _torchs_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _settings.KEYWORDS}


def _tune(loader: Any) -> None:
    from . import _tuning

    _tuning.tune(loader, _torchs_arguments(_settings.of_patch))


@functools.cache
def _iter_methods() -> tuple[Any, Any]:
    """Torch's `DataLoader.__iter__`, and the one that first sets the loader's workers."""
    from torch.utils.data import DataLoader

    stock = DataLoader.__iter__

    @functools.wraps(stock)
    def tuned(self: Any) -> Any:
        from ._tuning import renew_stale_workers

        _tune(self)
        renew_stale_workers(self)
        return stock(self)

    return stock, tuned


def _update_tuning() -> None:
    tunes = bool(_torchs_arguments(_settings.of_patch))
    if not tunes and _settings.tune is not _tune:
        return
    from torch.utils.data import DataLoader

    _settings.tune = _tune if tunes else id
    DataLoader.__iter__ = _iter_methods()[tunes]  # type: ignore[method-assign]
    # This may run as a module of ringloader's is importing torch, when no other can be imported.
    if not _suspensions and (tuning := sys.modules.get(f"{__package__}._tuning")):
        tuning.restore_all(_torchs_arguments(_settings.of_patch))


def _update() -> None:
    """Brings torch's classes and the settings into line with the patches that hold."""
    holding = [] if _suspensions else _active
    _settings.of_patch = {name: value for one in holding for name, value in one._settings.items()}
    observed = any(one._observer for one in holding)
    hooks = (holding and _init_as_ours, holding and _init_as_ours, observed and _init_observed)
    for (kind, stock_init), hook in zip(_stock_inits().items(), hooks, strict=True):
        kind.__init__ = functools.partialmethod(hook, stock=kind) if hook else stock_init
    _update_tuning()


@functools.cache
def _hook_accelerate() -> None:
    def install(module: Any) -> None:
        from ._frameworks.accelerate import keep_keywords

        keep_keywords(module, lambda: bool(_active))

    wrapt.register_post_import_hook(install, "accelerate.data_loader")


class Patch:
    """What `patch()` returns. The patch holds until every one of these has been undone."""

    _settings: dict[str, Any]
    _observer: Observer | None

    def undo(self) -> None:
        """Iterators made from now on are torch's again. Those on the ring stay there."""
        if self in _active:
            _active.remove(self)
        _update()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def apply(settings: dict[str, Any], observer: Observer | None = None) -> Patch:
    applied = Patch()
    applied._settings, applied._observer = settings, observer
    _active.append(applied)
    _update()
    _hook_accelerate()
    return applied


def patch(
    *,
    num_workers: int | None = None,
    persistent_workers: bool | None = None,
    prefetch_factor: int | None = None,
    seed_per_batch: bool | None = None,
    max_worker_restarts: int | None = None,
    max_bad_samples: int | None = None,
    prefetch_next_epoch: bool | None = None,
) -> Patch:
    """Runs every DataLoader that has worker processes on the ring, whoever builds it.

    The keywords are those of `ringloader.DataLoader`. Each is set for every loader that it fits and
    that has not set it itself. The first three replace the loader's own values, except where its
    data would then be wrong. Where patches differ on a keyword, the latest holds.
    """
    return apply(_settings.given(locals()))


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
