"""Copies of a user's loader, on which to measure without disturbing it."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from .. import _torch
from .._random import states
from .._random.seeds import samplers_in
from .._signals import ordinary_errors


def _values_in(index_sampler: Any) -> list[Any]:
    samplers = samplers_in(index_sampler)
    return [value for one in samplers for value in getattr(one, "__dict__", {}).values()]


def _copy_of_sampler(loader: Any) -> Any:
    """A sampler may count its epochs or hold a generator. The data that it refers to is shared."""
    sampler = _torch.index_sampler(loader)
    data = [loader.dataset, *(one for one in _values_in(sampler) if isinstance(one, Dataset))]
    try:
        return copy.deepcopy(sampler, {id(one): one for one in data})
    except ordinary_errors() as error:
        if any(isinstance(one, Iterator) for one in samplers_in(sampler)):
            raise ValueError(
                "the loader's sampler is an iterator that cannot be copied, so measuring would "
                "use it up"
            ) from error
        return sampler


def rebuild(loader: Any, kind: type, workers: int, persistent: bool, **keywords: Any) -> Any:
    """A loader of class `kind` with the same job."""
    batching: dict[str, Any]
    if isinstance(loader.dataset, IterableDataset):
        batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif _torch.is_batched(loader):
        batching = {"batch_sampler": _copy_of_sampler(loader)}
    else:
        batching = {"batch_size": None, "sampler": _copy_of_sampler(loader)}
    kept = ["collate_fn", "pin_memory", "worker_init_fn", "generator", "in_order"]
    kept += ["multiprocessing_context", "prefetch_factor", "timeout"] if workers else []
    return kind(
        loader.dataset,
        num_workers=workers,
        persistent_workers=persistent,
        **batching,
        **{**{option: getattr(loader, option) for option in kept}, **keywords},
    )


@contextlib.contextmanager
def undisturbed(loader: Any) -> Iterator[None]:
    """Leaves the global generators, the loader's and its samplers' as they were."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(states.preserved())
        for one in [loader.generator, *_values_in(_torch.index_sampler(loader))]:
            if isinstance(one, torch.Generator):
                stack.callback(one.set_state, one.get_state())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "This DataLoader will create")
        yield
