"""Copies of a user's loader, on which to measure without disturbing it."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from .. import _torch
from .._inspect.samplers import SamplerChain
from .._random import states
from .._signals import ordinary_errors


def _copy_of_sampler(loader: Any) -> Any:
    """A sampler may count its epochs or hold a generator. The data that it refers to is shared."""
    sampler = _torch.index_sampler(loader)
    try:
        return SamplerChain(sampler).copy_with(None, loader.dataset)[0]
    except ordinary_errors() as error:
        if any(isinstance(one, Iterator) for one in SamplerChain(sampler)):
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
        for one in [loader.generator, *SamplerChain(_torch.index_sampler(loader)).attributes()]:
            if isinstance(one, torch.Generator):
                stack.callback(one.set_state, one.get_state())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "This DataLoader will create")
        yield
