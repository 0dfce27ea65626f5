"""A dataset whose samples are loaded side by side."""

import operator
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from ._cache.threads import ThreadPool
from ._cache.wrapping import (
    Dataset,
    T_co,
    apply_to_field,
    check_dataset,
    check_field,
    check_transform,
)
from ._random import draws


class ThreadedDataset(Dataset[T_co]):
    """Loads the samples of a batch on up to `threads` threads, for storage that is slow to answer.

    `dataset[key]` must be safe to call from several threads. `transform` then runs on the samples
    in order, on the calling thread, so random steps belong there. With `field`, it gets only that
    index or key of each sample.
    """

    field: Any = None  # For pickles from before there was one.

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], T_co] | None = None,
        *,
        field: Any = None,
        threads: int = 16,
    ) -> None:
        check_dataset("ThreadedDataset", dataset, "__getitem__")
        check_transform("ThreadedDataset", transform)
        check_field("ThreadedDataset", field)
        if isinstance(threads, bool) or not hasattr(threads, "__index__"):
            raise TypeError(f"threads must be an integer, not {threads!r}")
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self.dataset = dataset
        self.transform = transform
        self.field = field
        self.threads = operator.index(threads)
        self._pool = ThreadPool()
        self._watching = True

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> T_co:
        return self._transformed(self.dataset[index])

    def __getitems__(self, indices: Iterable[Any]) -> list[T_co]:
        if type(self).__getitem__ is not ThreadedDataset.__getitem__:
            return [self[index] for index in indices]  # A subclass's own steps must not be skipped.
        if self._pool.pid != os.getpid():
            self._pool = ThreadPool()
        watch = draws.Watch() if self._watching else None
        loads = self._pool.map(self.dataset.__getitem__, list(indices), self.threads)
        if watch is not None and watch.stop().drawn:
            self._warn_of_draws(watch)
        return [self._transformed(load.result()) for load in loads]

    def _transformed(self, sample: Any) -> T_co:
        return apply_to_field(self.transform, sample, self.field)  # type: ignore[no-any-return]

    def _warn_of_draws(self, watch: draws.Watch) -> None:
        self._watching = False
        generators = watch.drawn - watch.drawn_by_others() if watch.had_company else watch.drawn
        if generators:
            warnings.warn(
                f"The dataset in a ThreadedDataset {draws.describe(generators)}. Threads draw in "
                "no fixed order, so the run cannot be repeated. That step belongs in `transform`.",
                RuntimeWarning,
                stacklevel=3,
            )
