"""What the processes that use one cache share, and its way to other processes."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._inspect import launcher
from .._transport.handles import InheritedHandle, SharedAtStart
from .._transport.per_machine import share_on_machine
from . import notes
from .version import Hashes, History, Version

JOURNAL_SLOTS = 4096  # In a store, they come before the samples.


class CacheInfo(NamedTuple):
    """The state of a cache, over all processes, since it was made or last cleared."""

    hits: int
    misses: int
    samples: int
    bytes: int
    max_bytes: int


def warn(problem: str, cause: object) -> None:
    warnings.warn(f"CachedDataset {problem}: {cause}", RuntimeWarning, stacklevel=3)


def _call_in(process: int | None, clean_up: Callable[[], object]) -> None:
    if os.getpid() == process:
        with contextlib.suppress(OSError):
            clean_up()


class _NoStore:
    """It stands where the OS has refused a store, and only counts."""

    generation, segments = 1, ()

    def __init__(self) -> None:
        self._hits = self._misses = 0
        self._has_warned = False

    def notes(self) -> Any:
        return np.zeros(notes.WORDS, np.uint64)

    def count_hit(self) -> int:
        self._hits += 1
        return self._hits + self._misses - 1

    def count_miss(self) -> None:
        self._misses += 1

    def counts(self) -> tuple[int, int]:
        return self._hits, self._misses

    def info(self) -> tuple[int, ...]:
        return self._hits, self._misses, 0, 0, 0

    def claim_warning(self) -> bool:
        is_first, self._has_warned = not self._has_warned, True
        return is_first

    def drop_records(self) -> None:
        self.generation += 1

    def clear(self) -> None:
        self.drop_records()
        self._hits = self._misses = 0


class SampleCache(SharedAtStart):
    """With a `directory`, the store holds no records, and only counts."""

    def __init__(
        self, store: _core.Store | None, length: int, max_bytes: int | None, directory: str | None
    ) -> None:
        self.store: Any = store or _NoStore()
        self.notes = notes.Notes(self.store.notes(), self.store.counts)
        self._length, self.max_bytes, self.directory = length, max_bytes, directory
        self.maker: int | None = None  # Its process id, unless this is a spawned one's copy.
        self._budget: list[_core.Segment] = []
        self._history = History()
        self._version: weakref.ref[Version] | None = None
        if store is not None:  # Samples that are still held keep the store itself.
            weakref.finalize(self, store.release)

    def version_of(self, dataset: Any) -> Version:
        version, self._history = Version(dataset, self.notes, self._history), History()
        self._version = weakref.ref(version)
        return version

    def share_on_machine(self, hashes: Hashes) -> "SampleCache":
        """The cache for all the ranks whose dataset has these hashes, or else this one."""
        settings = self._length, self.max_bytes, self.directory

        def attach(segments: list[_core.Segment], details: tuple[int, Hashes]) -> SampleCache:
            first_length, first_hashes = details
            if first_length != self._length:
                raise ValueError(
                    "CachedDataset.per_machine() needs the same dataset on every rank, but this "
                    f"rank's has {self._length} samples and the first rank's has {first_length}"
                )
            if differing := sorted(
                (one for one, _ in hashes.items() ^ first_hashes.items()), key=len
            ):
                cause = f"{differing[0]} differs from the first rank's"
                warn("gives this rank a cache of its own", cause)
                return self
            return _attach(segments, *settings)

        return share_on_machine(
            "CachedDataset",
            lambda: create(*settings, copies=1),
            lambda cache: (cache.store.segments, (self._length, hashes)),
            attach,
        )

    def at_end(self, clean_up: Callable[[], object]) -> None:
        """Has the process that made the cache call this, when it drops the cache or exits."""
        weakref.finalize(self, _call_in, self.maker, clean_up)

    def warn_once(self, problem: str, error: Exception | str) -> None:
        if isinstance(error, Warning):  # The program has made errors of warnings.
            raise error
        if self.store.claim_warning():
            warn(problem, error)

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._length, self.max_bytes, self.directory
        if get_spawning_popen() is None:
            return create, settings
        # Caches share their budget's descriptor, and a process can be passed each number only once.
        segments = list(self.store.segments)
        self._budget = self._budget or [
            _core.Segment.open(os.getpid(), one.native, one.size) for one in segments[1:]
        ]
        handles = [(InheritedHandle(one.native), one.size) for one in segments[:1] + self._budget]
        version = self._version and self._version()
        return _inherit, (handles, version.history() if version else self._history, *settings)


def create(
    length: int, max_bytes: int | None, directory: str | None = None, copies: int | None = None
) -> SampleCache:
    """A cache with nothing in memory. Stored pickles name this function and this module."""
    # Under torchrun, each rank of the machine makes a cache like this one.
    copies = copies or launcher.ranks_on_this_machine()
    try:
        sizes = (JOURNAL_SLOTS + length, max_bytes, copies) if directory is None else (0, 0, 1)
        store = _core.Store(*sizes)
    except OSError as error:
        store = None
        if directory is None:
            warn("has no memory, and will load every sample each time", error)
    cache = SampleCache(store, length, max_bytes, directory)
    cache.maker = os.getpid()
    return cache


def _attach(segments: list[_core.Segment], *settings: Any) -> SampleCache:
    try:
        store = _core.Store.attach(segments) if segments else None
    except OSError as error:
        store = None
        warn("cannot reach its memory from this process", error)
    return SampleCache(store, *settings)


def _inherit(
    handles: list[tuple[InheritedHandle, int]], history: History, *settings: Any
) -> SampleCache:
    cache = _attach([_core.Segment.inherit(one.native, size) for one, size in handles], *settings)
    cache._history = history
    if isinstance(
        cache.store, _core.Store
    ):  # As with a fork, the records are the parent's to drop.
        cache.store.release()
    return cache
