"""Asks the cache itself whether it would take a dataset."""

import warnings
from typing import Any

from .._cached_dataset import CachedDataset

_SAMPLES_TRIED = 2


def why_uncacheable(dataset: Any, keys: list[Any], has_random_steps: bool) -> str | None:
    """Call it in a worker, since it loads samples. Random steps that are known can be moved to the
    cache's `transform`, and so are no reason."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "CachedDataset cannot")
        try:
            cached = CachedDataset[Any](dataset, check=not has_random_steps)
            for key in keys[:_SAMPLES_TRIED]:
                try:
                    dataset[key]
                except Exception:  # A bad sample says nothing about the others.
                    continue
                cached[key]
        except Exception as error:
            first_clause = str(error).partition(", and caching it")[0].rstrip(".")
            of_cache = first_clause.replace("The dataset in a CachedDataset", "it")
            return of_cache.replace("CachedDataset", "the cache")
    return None
