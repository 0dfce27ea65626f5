"""A loader's stream of index batches, at the position of the loop and not that of the prefetch."""

import collections
import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler

from .cursor import Cursor


def _plain(request: Any) -> Any:
    """NumPy's types would keep a state from loading with `weights_only=True`."""
    if type(request) in (list, tuple):
        return type(request)(map(_plain, request))
    return request.tolist() if isinstance(request, (np.generic, np.ndarray)) else request


def _signature(item: Any) -> int | None:
    """An index by which to tell whether a replay has come to the same place."""
    item = _plain(item)
    last = item[-1] if item and type(item) in (list, tuple) else item
    return last if type(last) is int else None


class _Place(NamedTuple):
    items: int
    last_item: Any


class Requests:
    """Stands in for a map-style loader's index sampler."""

    def __init__(self, index_sampler: Iterable[Any], generator: object) -> None:
        # Torch's BatchSampler hides its sampler's iterator, so the cursor goes inside it.
        is_stock = type(index_sampler) is BatchSampler
        source = index_sampler.sampler if is_stock else index_sampler  # type: ignore[attr-defined]
        owners = [SimpleNamespace(generator=generator), source, getattr(source, "sampler", None)]
        self._cursor = Cursor(source, owners)
        self._rank = getattr(source, "rank", None)
        self._sampler: Any = self._cursor
        if is_stock:
            self._sampler = copy.copy(index_sampler)
            self._sampler.sampler = self._cursor
        self._resume: dict[str, Any] | None = None
        self._first_number = 0
        self._ahead: collections.deque[Any] = collections.deque()
        self._rest: Iterator[Any] = iter(())
        # For each request that the loop may not have seen yet, where the cursor stood before it.
        self._recent: collections.deque[tuple[_Place, Any]] = collections.deque()

    def resume_from(self, state: dict[str, Any], number: int) -> None:
        if state["pending"] and state["rank"] != _signature(self._rank):
            raise ValueError(
                f"this state does not fit the loader: it holds indices that rank {state['rank']} "
                f"had drawn, and this is rank {self._rank}. Save a state for each rank, or use a "
                "sampler without state_dict(), such as torch's DistributedSampler"
            )
        self._resume, self._cursor.resume, self._first_number = state, state["cursor"], number

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self._recent.clear()
        self._ahead.clear()
        if self._resume is None:
            self._first_number = 0
        self._cursor.rewind()  # A BatchSampler starts it only with the first draw.
        self._rest = iter(self._sampler)
        return self._iterate()

    def _iterate(self) -> Iterator[Any]:
        while self._ahead or self._draw():
            yield self._ahead.popleft()

    def _draw(self) -> bool:
        resume, self._resume = self._resume, None
        before, pending = _Place(self._cursor.count, self._cursor.latest), []
        if resume is not None:
            before, pending = (
                _Place(resume["cursor"]["count"], resume.get("last")),
                resume["pending"],
            )
        # After a resume this also has the sampler take up its state, even if nothing is left.
        drawn = [*pending, *itertools.islice(self._rest, 1)]
        if resume is not None:
            self._check_replay(before.last_item)
        self._ahead.extend(drawn)
        self._recent.extend((before, request) for request in drawn)
        return bool(drawn)

    def _check_replay(self, expected: int | None) -> None:
        if expected is not None and _signature(self._cursor.last_skipped) != expected:
            warnings.warn(
                "The sampler did not repeat its order, so the rest of this epoch loses some "
                "samples and repeats others. Give it state_dict() and load_state_dict().",
                RuntimeWarning,
                stacklevel=2,
            )

    def advance(self, delivered: int) -> None:
        """The loop has had this many batches of the epoch."""
        while self._first_number < delivered and self._recent:
            self._recent.popleft()
            self._first_number += 1

    def state(self) -> dict[str, Any]:
        if self._resume is not None:
            return self._resume
        if self._cursor.count == 0 and not self._recent:
            self._draw()  # A shuffle is decided only by the first draw.
        cursor = self._cursor.state()
        state: dict[str, Any] = {"cursor": cursor, "pending": [], "rank": _signature(self._rank)}
        if cursor["saved"] is not None:  # It cannot go back, so what it has given is stored.
            state["pending"] = [_plain(request) for _, request in self._recent]
        elif self._recent:
            place = self._recent[0][0]
            cursor.update(count=place.items, ended=False)
            state["last"] = _signature(place.last_item)
        elif not cursor["ended"]:
            state["last"] = _signature(self._cursor.latest)
        return state
