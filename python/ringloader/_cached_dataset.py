"""A dataset whose samples are loaded once, and then shared by all processes."""

import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

from ._cache import sample_cache
from ._cache.sample_cache import MISSING, CacheInfo, SampleCache
from ._cache.samples import values_of
from ._cache.wrapping import (
    Dataset,
    T_co,
    apply_to_field,
    check_dataset,
    check_field,
    check_transform,
    loads_in_batches,
)
from ._random.draws import Watch


def _length_of(dataset: Any) -> int:
    check_dataset("CachedDataset", dataset, "__getitem__", "__len__")
    return len(dataset)


def _checked_limit(max_bytes: Any) -> int | None:
    if max_bytes is None:
        return None
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, numbers.Real):
        raise TypeError(f"max_bytes must be a number of bytes or None, not {max_bytes!r}")
    if max_bytes < 0 or math.isnan(max_bytes):
        raise ValueError(f"max_bytes must not be negative, and is {max_bytes!r}")
    return int(min(max_bytes, sys.maxsize))  # type: ignore[call-overload,no-any-return]


class CachedDataset(Dataset[T_co]):
    """Gives `transform(dataset[index])`, and keeps `dataset[index]` in shared memory.

    `dataset` must give the same sample each time, so random steps belong in `transform`. With
    `check`, a dataset that is found to be random raises RuntimeError. A cache that has reached
    `max_bytes` keeps what it has. By default, caches share half the memory that is available.
    """

    field: Any = None  # For pickles from before there was one.
    _loads_together = True

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], T_co] | None = None,
        *,
        field: Any = None,
        max_bytes: float | None = None,
        check: bool = True,
    ) -> None:
        check_transform("CachedDataset", transform)
        check_field("CachedDataset", field)
        self._cache = sample_cache.create(_length_of(dataset), _checked_limit(max_bytes))
        self._dataset = dataset
        self.transform = transform
        self.field = field
        self.check = check

    @classmethod
    def per_machine(
        cls,
        dataset: Any,
        transform: Callable[[Any], T_co] | None = None,
        *,
        field: Any = None,
        max_bytes: float | None = None,
        check: bool = True,
    ) -> "CachedDataset[T_co]":
        """One cache for all the ranks of a machine. Every rank must call this with the same
        dataset, after `torch.distributed.init_process_group`."""
        cached = cls(dataset, transform, field=field, max_bytes=max_bytes, check=check)
        cached._cache = SampleCache.per_machine(len(dataset), cached._cache.max_bytes)
        return cached

    @property
    def dataset(self) -> Any:
        """The wrapped dataset. Setting another one starts a new, empty cache."""
        return self._dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        if dataset is not self._dataset:
            self._cache = sample_cache.create(_length_of(dataset), self._cache.max_bytes)
            self._dataset = dataset

    def cache_info(self) -> CacheInfo:
        """`hits`, `misses`, `samples`, `bytes` and `max_bytes`, over all processes."""
        return self._cache.info()

    def clear(self) -> None:
        """Empties the cache for all processes. Samples that have been handed out stay valid."""
        self._cache.clear()

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: SupportsIndex) -> T_co:
        sample = self._sample(self._place(index))
        return apply_to_field(self.transform, sample, self.field)  # type: ignore[no-any-return]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[T_co]:
        """Loads the misses together, if the dataset has a `__getitems__`."""
        is_overridden = type(self).__getitem__ is not CachedDataset.__getitem__
        if is_overridden or not loads_in_batches(self._dataset):
            return [self[index] for index in indices]
        places = [self._place(index) for index in indices]
        samples = [self._cache.find(place) for place in places]
        missing = (place for place, found in zip(places, samples, strict=True) if found is MISSING)
        loaded = self._load(list(dict.fromkeys(missing)))
        for at, place in enumerate(places):
            if samples[at] is MISSING:  # An index that comes twice gets a copy of its own.
                samples[at] = loaded.pop(place) if place in loaded else self._sample(place)
            samples[at] = apply_to_field(self.transform, samples[at], self.field)
        return samples

    def _place(self, index: SupportsIndex) -> int:
        try:
            place = operator.index(index)
        except TypeError:
            message = f"CachedDataset's indices must be integers, not {type(index).__name__}"
            raise TypeError(message) from None
        length = len(self._dataset)
        if not -length <= place < length:
            raise IndexError(f"index {place} is out of range for a dataset of {length} samples")
        return place % length

    def _sample(self, place: int) -> Any:
        sample = self._cache.find(place)
        return self._load([place])[place] if sample is MISSING else sample

    def _load(self, places: list[int]) -> dict[int, Any]:
        if not places:
            return {}
        generation = min(self._cache.count_miss() for _ in places)
        check = self._cache.check_for(generation) if self.check else None
        watch = check and Watch()
        samples = dict(zip(places, self._fetch(places), strict=True))
        trusted = not (check and watch) or check.judge(watch.stop(), samples, self._dataset)
        if check and check.finding and self._depends_on_batch(samples, check.differing):
            self._loads_together = False
            self._cache.restart_check()
            return {place: self._load([place])[place] for place in places}
        if check and check.finding:
            raise RuntimeError(
                f"The dataset in a CachedDataset {check.finding}, and caching it would repeat one "
                "random result in every epoch. That step belongs in `transform`, which runs each "
                "time: CachedDataset(dataset, transform). To cache it anyway, pass check=False."
            )
        return {
            place: self._cache.keep(place, generation if trusted else None, sample)
            for place, sample in samples.items()
        }

    def _depends_on_batch(self, samples: dict[int, Any], place: int | None) -> bool:
        """Whether a sample differs only by coming from `__getitems__`, as where that pads."""
        places = list(samples)
        if place not in samples or len(places) == 1 or not self._loads_together:
            return False
        alone, alone_again = (values_of(self._dataset[place]) for _ in range(2))
        together_again = values_of(self._fetch(places)[places.index(place)])
        return alone == alone_again != together_again == values_of(samples[place])

    def _fetch(self, places: list[int]) -> list[Any]:
        if len(places) > 1 and self._loads_together:
            samples = self._dataset.__getitems__(places)
            # Some datasets give a collated batch there, which cannot be taken apart.
            if type(samples) is list and len(samples) == len(places):
                return samples
        return [self._dataset[place] for place in places]
