"""Copies of a user's loader, on which to measure without disturbing it."""

import copy
import io
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from .. import _torch
from .._inspect.samplers import SamplerChain
from .._signals import ordinary_errors
from .isolation import with_own_positions


def _copy_of_sampler(loader: Any) -> Any:
    """A sampler may count its epochs or hold a generator. The data that it refers to is shared, and
    so is any attribute that cannot be copied, such as a lock."""
    chain = SamplerChain(_torch.index_sampler(loader))
    samplers, attributes = {id(one) for one in chain}, chain.attributes()
    shared = {id(one): one for one in attributes if isinstance(one, Dataset)}
    shared[id(loader.dataset)] = loader.dataset
    try:
        return copy.deepcopy(chain.samplers[0], dict(shared))
    except ordinary_errors():
        pass
    for one in [*(one for one in attributes if id(one) not in samplers), *reversed(list(chain))]:
        try:
            copy.deepcopy(one, dict(shared))
        except ordinary_errors() as error:
            if isinstance(one, Iterator) and not (isinstance(one, io.IOBase) and one.seekable()):
                raise ValueError(
                    "the loader's sampler is or holds an iterator that cannot be copied, so "
                    "measuring would use it up"
                ) from error
            shared[id(one)] = one
    return copy.deepcopy(chain.samplers[0], shared)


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
    options = {option: getattr(loader, option) for option in kept} | keywords
    if workers:
        context, init = options["multiprocessing_context"], options["worker_init_fn"]
        options["worker_init_fn"] = with_own_positions(context, init)
    dataset = options.pop("dataset", loader.dataset)
    return kind(dataset, num_workers=workers, persistent_workers=persistent, **batching, **options)
