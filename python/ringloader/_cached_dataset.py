"""A dataset whose samples are loaded once, and then shared by all processes."""

import math
import numbers
import operator
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, SupportsIndex

from . import _core
from ._cache import images, sample_cache
from ._cache.lookup import MISSING, Lookup
from ._cache.sample_cache import CacheInfo
from ._cache.wrapping import (
    Failed,
    T_co,
    Wrapper,
    apply_to_field,
    attempt,
    check_dataset,
    check_field,
    check_transform,
    fails_singly,
)

Directory = str | os.PathLike[str] | None


def _checked_limit(max_bytes: Any) -> int | None:
    if max_bytes is None:
        return None
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, numbers.Real):
        raise TypeError(f"max_bytes must be a number of bytes or None, not {max_bytes!r}")
    if max_bytes < 0 or math.isnan(max_bytes):
        raise ValueError(f"max_bytes must not be negative, and is {max_bytes!r}")
    return int(min(max_bytes, sys.maxsize))  # type: ignore[call-overload,no-any-return]


def _prepared(directory: Directory) -> str | None:
    if directory is None:
        return None
    if not isinstance(directory, (str, bytes, os.PathLike)):
        raise TypeError(f"directory must be a path or None, not {directory!r}")
    if not os.fspath(directory):
        raise ValueError("directory must not be an empty path")
    path = os.path.abspath(os.path.expanduser(os.fsdecode(directory)))
    _core.prepare_cache_directory(path)
    return path


def _place(index: SupportsIndex, length: int) -> int:
    try:
        place = operator.index(index)
    except TypeError:
        message = f"CachedDataset's indices must be integers, not {type(index).__name__}"
        raise TypeError(message) from None
    if not -length <= place < length:
        raise IndexError(f"index {place} is out of range for a dataset of {length} samples")
    return place % length


class CachedDataset(Wrapper[T_co]):
    """Gives `transform(dataset[index])`, and keeps `dataset[index]` in shared memory or, for later
    runs too, in `directory`. With `field`, `transform` gets only that index or key of each sample.

    A record is served only while the dataset's state and code, and the files that its load used,
    are unchanged. Random steps belong in `transform`. With `check`, a load that draws is not
    stored, a dataset that is found to be random raises RuntimeError, and a few hits are loaded
    again and compared. A cache that has reached `max_bytes` keeps what it has.
    """

    _lookup: Lookup | None = None  # A copy that has been pickled makes it on first use.

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], T_co] | None = None,
        *,
        field: Any = None,
        directory: Directory = None,
        max_bytes: float | None = None,
        check: bool = True,
    ) -> None:
        check_dataset("CachedDataset", dataset, "__getitem__", "__len__")
        check_transform("CachedDataset", transform)
        check_field("CachedDataset", field)
        self._dataset = dataset
        self.transform = transform
        self.field = field
        self.check = check
        self._cache = sample_cache.create(
            len(dataset), _checked_limit(max_bytes), _prepared(directory)
        )
        self._own_lookup().trim()

    @classmethod
    def per_machine(
        cls,
        dataset: Any,
        transform: Callable[[Any], T_co] | None = None,
        *,
        field: Any = None,
        directory: Directory = None,
        max_bytes: float | None = None,
        check: bool = True,
    ) -> "CachedDataset[T_co]":
        """One cache for all the ranks of a machine. Every rank must call this with the same
        dataset, after `torch.distributed.init_process_group`."""
        cached = cls(
            dataset, transform, field=field, directory=directory, max_bytes=max_bytes, check=check
        )
        cached._cache = cached._cache.share_on_machine(cached._own_lookup().version.first_hashes)
        cached._lookup = Lookup(cached._cache, dataset)
        return cached

    @property
    def dataset(self) -> Any:
        """The wrapped dataset. Setting another one starts a new cache."""
        return self._dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        if dataset is not self._dataset:
            check_dataset("CachedDataset", dataset, "__getitem__", "__len__")
            cache = sample_cache.create(len(dataset), self._cache.max_bytes, self._cache.directory)
            self._lookup, self._cache, self._dataset = Lookup(cache, dataset), cache, dataset

    def cache_info(self) -> CacheInfo:
        """`hits`, `misses`, `samples`, `bytes` and `max_bytes`, over all processes."""
        return self._own_lookup().info()

    def clear(self) -> None:
        """Deletes this dataset's records for all processes. Samples that are held stay valid."""
        self._own_lookup().clear()

    def _walked(self) -> dict[str, object]:
        hidden = ("_dataset", "_cache", "_lookup", "_had_transform")
        shown = {name: value for name, value in vars(self).items() if name not in hidden}
        return {"dataset": self._dataset, **shown}

    def _own_lookup(self) -> Lookup:
        if self._lookup is None:
            self._lookup = Lookup(self._cache, self._dataset)
        return self._lookup

    def __len__(self) -> int:
        if self._lookup is not None:  # Most samplers ask as an epoch begins.
            self._lookup.version.notice_edits()
            self._lookup.version.suspect()
        return len(self._dataset)

    def __getitem__(self, index: SupportsIndex) -> T_co:
        transform, pixels_at = self._steps()
        place, sample = self._find(index, pixels_at)
        if sample is MISSING:
            sample = self._own_lookup().load([place], self.check)[place]
            if type(sample) is Failed:
                raise sample.error
        return apply_to_field(transform, sample, self.field)  # type: ignore[no-any-return]

    def _outcomes(self, keys: list[Any]) -> Iterator[Any]:
        """Only a wrapper's misses are loaded together. Any other `__getitems__` may give a sample
        that depends on its batch."""
        if not fails_singly(self._dataset):
            yield from (attempt(self._get, key) for key in keys)
            return
        transform, pixels_at = self._steps()
        found = [attempt(lambda key: self._find(key, pixels_at), key) for key in keys]
        misses = {one[0]: None for one in found if type(one) is not Failed and one[1] is MISSING}
        loaded = self._own_lookup().load(list(misses), self.check) if misses else {}
        finish = partial(apply_to_field, transform, field=self.field)
        for one in found:
            if type(one) is Failed:
                yield one
            elif one[1] is MISSING and one[0] not in loaded:  # An index has come twice.
                yield attempt(self._get, one[0])
            else:
                sample = loaded.pop(one[0]) if one[1] is MISSING else one[1]
                yield sample if type(sample) is Failed else attempt(finish, sample)

    def _loads_one_by_one(self) -> bool:
        return type(self) is CachedDataset and not fails_singly(self._dataset)

    _get = __getitem__  # A subclass's own is called by `outcomes`.

    def _steps(self) -> tuple[Callable[[Any], Any] | None, Any]:
        """The transform, or the same steps in a form that takes pixels, and where it takes them."""
        transform, on_pixels = self.transform, images.steps_on_pixels
        steps = None if transform is None or on_pixels is None else on_pixels(transform, self)
        return (transform, MISSING) if steps is None else (steps, self.field)

    def _find(self, index: SupportsIndex, pixels_at: Any) -> tuple[int, Any]:
        length, lookup = len(self._dataset), self._lookup or self._own_lookup()
        place = index if type(index) is int and 0 <= index < length else _place(index, length)
        return place, lookup.find(place, length, self.check, pixels_at)
