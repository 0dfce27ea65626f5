"""Fetches and collates batches, in the engine where no program can tell that from torch's way."""

import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import Subset, TensorDataset, default_collate

from .. import _core, _torch
from .._workers.main import Cancelled


def _is_torchs(function: object, module: str) -> bool:
    """False for a function that a program has put in the place of torch's."""
    return getattr(function, "__globals__", {}).get("__name__") == module


def _is_stock(dataset: object, kind: type) -> bool:
    methods = [vars(kind).get(name) for name in ("__getitem__", "__getitems__")]
    return (
        type(dataset) is kind
        and "__getitems__" not in vars(dataset)
        and all(_is_torchs(method, kind.__module__) for method in filter(None, methods))
    )


class BatchLoader:
    """Makes a worker's batches. While it is open, torch's collate functions write into the slot."""

    def __init__(self, loop: _core.WorkerLoop, collate_fn: Callable[[Any], Any]) -> None:
        self._loop = loop
        self._collate_fn = collate_fn
        functions = [collate_fn, _torch.collate, *dict(_torch.STOCK_COLLATE_FN_MAP).values()]
        self._is_default = collate_fn is default_collate and all(
            _is_torchs(function, _torch.COLLATE_MODULE) for function in functions
        )
        thread = threading.get_ident()
        _torch.divert_shared_storage(
            lambda size: loop.claim_storage(size) if threading.get_ident() == thread else None
        )

    def close(self) -> None:
        _torch.divert_shared_storage(None)

    def _engine_may_collate(self) -> bool:
        functions = _torch.collate_fn_map or {}
        return self._is_default and list(functions.items()) == _torch.STOCK_COLLATE_FN_MAP

    def load(self, dataset: Any, request: Any, batched: bool) -> Any:
        """The batch of a map-style dataset. If `batched`, the request holds several keys."""
        if not batched:
            return self.collate(dataset[request])
        if (batch := self._gather(dataset, request)) is not None:
            return batch
        if getattr(dataset, "__getitems__", None):
            return self.collate(dataset.__getitems__(request))
        if (samples := self._loop.fetch(dataset, request, self._is_default)) is None:
            raise Cancelled
        return self.collate(samples)

    def collate(self, samples: Any) -> Any:
        self._loop.fetched()
        if type(samples) is list and self._engine_may_collate():
            return self._loop.collate(samples, self._collate_fn)
        return self._collate_fn(samples)

    def _gather(self, dataset: Any, indices: Any) -> Any:
        """A whole batch of a TensorDataset, or of a Subset of one. None for any other dataset."""
        if type(dataset) not in (Subset, TensorDataset) or type(indices) is not list:
            return None
        subsets = []
        while _is_stock(dataset, Subset):
            subsets.append(dataset.indices)
            dataset = dataset.dataset
        if not (_is_stock(dataset, TensorDataset) and self._engine_may_collate()):
            return None
        for subset in subsets:
            if type(subset) not in (list, range, tuple):
                return None
            indices = [subset[index] for index in indices]
        return self._loop.gather(tuple(dataset.tensors), indices)
