"""Keeps the warnings that torch gives within reach of the filters that were written for it."""

import types
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader


def _call(method: Callable[..., None], *arguments: Any) -> None:
    method(*arguments)


# Torch's methods warn in their caller's name, and programs filter those warnings by torch's module.
call_as_torch = types.FunctionType(_call.__code__, vars(dataloader))


def length_warning(dataset: object, length: int, count: int, workers: int) -> str:
    """These are torch's words, since programs filter the warning by them."""
    text = (
        f"Length of IterableDataset {dataset} was reported to be {length}(when accessing "
        f"len(dataloader)), but {count} samples have been fetched. "
    )
    if workers:
        text += (
            "For multiprocessing data-loading, this could be caused by not properly configuring "
            "the IterableDataset replica at each worker. Please see https://pytorch.org/docs/"
            "stable/data.html#torch.utils.data.IterableDataset for examples."
        )
    return text
