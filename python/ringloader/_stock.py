"""Recognises torch's own datasets and functions, as long as no program has replaced them."""

import sys
from typing import Any


def is_torchs(function: object, module: str) -> bool:
    """False for a function that a program has put in the place of torch's."""
    return getattr(function, "__globals__", {}).get("__name__") == module


def is_stock(dataset: object, kind: type | None) -> bool:
    if type(dataset) is not kind or "__getitems__" in vars(dataset):
        return False
    one, several = getattr(kind, "__getitem__", None), getattr(kind, "__getitems__", None)
    module = kind.__module__
    return is_torchs(one, module) and (not several or is_torchs(several, module))


def is_subset(dataset: object) -> bool:
    return is_stock(dataset, getattr(sys.modules.get("torch.utils.data"), "Subset", None))


def under_subsets(dataset: Any) -> Any:
    while is_subset(dataset):
        dataset = dataset.dataset
    return dataset
