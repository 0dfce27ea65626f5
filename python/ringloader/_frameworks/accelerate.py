"""Carries a ringloader.DataLoader through `Accelerator.prepare`.

Accelerate builds a wrapper around a new stock loader, from torch's attributes of the old one. Under
the patch, the wrapper gets one of ours in the stock loader's place.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from .. import _settings
from .._iteration.loader_state import LoaderState
from .._loader import DataLoader, T_co
from .._stateful import StatefulDataLoader

_EPOCH = "accelerate_iteration"


class PreparedStatefulLoader(StatefulDataLoader[T_co]):
    """Its state also holds the wrapper's epoch, which the wrapper passes on to the sampler."""

    @property
    def dl_state_dict(self) -> dict[str, Any]:
        """The wrapper has its own from the first batch on, and until then asks for this one."""
        return self.state_dict()

    @property
    def has_loaded_state(self) -> bool:
        return self._loaded is not None

    def state_dict(self) -> dict[str, Any]:
        wrapper = LoaderState.of(self).prepared()
        return {**super().state_dict(), _EPOCH: getattr(wrapper, "iteration", 0)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        added = (_EPOCH, "_iterator_finished")
        super().load_state_dict({key: state_dict[key] for key in state_dict if key not in added})
        if (wrapper := LoaderState.of(self).prepared()) is not None:
            vars(wrapper).pop("dl_state_dict", None)
            if _EPOCH in state_dict:
                wrapper.iteration = state_dict[_EPOCH] + state_dict.get("_iterator_finished", False)


def _loader_being_rebuilt() -> Any:
    """Programs import Accelerate's functions by name, so a hook on those would miss some calls.
    They are found on the stack instead."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__") == "accelerate.data_loader":
        if frame.f_code.co_name in ("prepare_data_loader", "skip_first_batches"):
            loader = frame.f_locals.get("dataloader")
            loader = getattr(loader, "base_dataloader", loader)
            if isinstance(loader, PreparedStatefulLoader) and loader.has_loaded_state:
                loader.load_state_dict({})  # The new one takes over the rest of that epoch.
            return loader
        frame = frame.f_back
    return None


def _is_plain(loader: DataLoader[Any]) -> bool:
    """Such a loader loses nothing as torchdata's, whose checkpoints the program may have."""
    settings = {"device": None, **_settings.DEFAULTS}
    has_defaults = all(getattr(loader, name) == value for name, value in settings.items())
    return has_defaults and not isinstance(loader, StatefulDataLoader)


def _keep_states_uncorrected(adapter: Any) -> None:
    """With several ranks, the wrapper subtracts from torchdata's counts, which our state lacks."""
    stock_adjust = adapter.adjust_state_dict_for_prefetch

    @functools.wraps(stock_adjust)
    def adjust(self: Any) -> None:
        if not isinstance(self.base_dataloader, StatefulDataLoader):
            stock_adjust(self)

    adapter.adjust_state_dict_for_prefetch = adjust


def _save_before_each_round(dispatcher: Any) -> None:
    """The dispatcher fetches one batch for each rank, and takes the state before every fetch. The
    right state is the first one."""
    stock_fetch = dispatcher._fetch_batches

    @functools.wraps(stock_fetch)
    def fetch(self: Any, iterator: Any) -> Any:
        if not isinstance(self.base_dataloader, PreparedStatefulLoader):
            return stock_fetch(self, iterator)
        self._update_state_dict()
        self._update_state_dict = lambda: None
        try:
            return stock_fetch(self, iterator)
        finally:
            del self._update_state_dict

    dispatcher._fetch_batches = fetch


def keep_keywords(module: Any, is_patched: Callable[[], bool]) -> None:
    adapter = getattr(module, "DataLoaderAdapter", None)
    if adapter is None:  # Before version 0.34, Accelerate's wrappers were themselves the loaders.
        return
    stock_init = adapter.__init__

    @functools.wraps(stock_init)
    def init(self: Any, dataset: Any, use_stateful_dataloader: bool = False, **kwargs: Any) -> None:
        old = _loader_being_rebuilt() if is_patched() else None
        if isinstance(old, DataLoader) and not (use_stateful_dataloader and _is_plain(old)):
            stock_init(self, dataset, False, **kwargs)
            kwargs |= {name: getattr(old, name) for name in ("device", *_settings.DEFAULTS)}
            if isinstance(old, StatefulDataLoader):
                kwargs["snapshot_every_n_steps"] = old.snapshot_every_n_steps
            # `Accelerator.save_state` goes by this attribute.
            self.use_stateful_dataloader = use_stateful_dataloader or hasattr(old, "state_dict")
            kind = PreparedStatefulLoader if self.use_stateful_dataloader else DataLoader
            self.base_dataloader = kind(dataset, **kwargs)
        else:
            stock_init(self, dataset, use_stateful_dataloader, **kwargs)
        if is_patched():
            LoaderState.of(self.base_dataloader).prepared = weakref.ref(self)

    adapter.__init__ = init
    _keep_states_uncorrected(adapter)
    _save_before_each_round(module.DataLoaderDispatcher)
