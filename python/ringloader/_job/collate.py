"""Decides when the engine may stand in for torch's `default_collate`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset
from torch.utils.data._utils import collate as stock

from .. import _core

_STOCK_MAP = [
    (torch.Tensor, stock.collate_tensor_fn),
    (np.ndarray, stock.collate_numpy_array_fn),
    ((np.bool_, np.number, np.object_), stock.collate_numpy_scalar_fn),
    (float, stock.collate_float_fn),
    (int, stock.collate_int_fn),
    (str, stock.collate_str_fn),
    (bytes, stock.collate_str_fn),
]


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


class Collator:
    def __init__(self, loop: _core.WorkerLoop, collate_fn: Callable[[Any], Any]) -> None:
        self._loop = loop
        self._collate_fn = collate_fn
        self.is_default = collate_fn is stock.default_collate and all(
            _is_torchs(function, stock.__name__)
            for function in (collate_fn, stock.collate, *(entry[1] for entry in _STOCK_MAP))
        )

    def _engine_may_collate(self) -> bool:
        return self.is_default and list(stock.default_collate_fn_map.items()) == _STOCK_MAP

    def collate(self, samples: Any) -> Any:
        self._loop.fetched()
        if type(samples) is list and self._engine_may_collate():
            return self._loop.collate(samples, self._collate_fn)
        return self._collate_fn(samples)

    def gather(self, dataset: Any, indices: Any) -> Any:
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
