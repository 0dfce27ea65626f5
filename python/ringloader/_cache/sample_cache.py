"""The engine's store as a cache of Python objects, and its way to other processes."""

import os
import warnings
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

from .. import _core
from .._signals import ordinary_errors
from .._transport.handles import InheritedHandle, SharedAtStart
from .._transport.ranks import share_on_machine
from .images import UnreadableImage
from .randomness import RandomnessCheck
from .samples import decode

MISSING: Any = object()


class CacheInfo(NamedTuple):
    """The state of a cache, over all processes, since it was made or last cleared."""

    hits: int
    misses: int
    samples: int
    bytes: int
    max_bytes: int


def _warn(problem: str, error: Exception) -> None:
    message = f"CachedDataset {problem}: {error}"
    warnings.warn(message, RuntimeWarning, stacklevel=3)


class SampleCache(SharedAtStart):
    """`store` is None where the OS has refused one. Every sample is then a miss."""

    def __init__(self, store: _core.Store | None, length: int, max_bytes: int | None) -> None:
        self._store, self._length, self.max_bytes = store, length, max_bytes
        self._check, self._checked_generation = RandomnessCheck(), 0
        self._misses_without_store = 0
        self._budget: list[_core.Segment] = []

    @classmethod
    def per_machine(cls, length: int, max_bytes: int | None) -> "SampleCache":
        def attach(segments: list[_core.Segment], first_length: int) -> SampleCache:
            if first_length != length:
                raise ValueError(
                    "CachedDataset.per_machine() needs the same dataset on every rank, but this "
                    f"rank's has {length} samples and the first rank's has {first_length}"
                )
            return _attach(segments, length, max_bytes)

        return share_on_machine(
            "CachedDataset",
            lambda: create(length, max_bytes, copies=1),
            lambda cache: (cache._segments(), length),
            attach,
        )

    def find(self, index: int) -> Any:
        """A private copy of the sample, or MISSING."""
        record = self._store.find(index) if self._store else None
        if record is None:
            return MISSING
        try:
            return decode(record)
        except ordinary_errors() as error:
            # Such as a class that only the writer can import.
            self._warn_once(f"cannot read sample {index} back, and loads it again", error)
            return MISSING

    def count_miss(self) -> int:
        """Returns the generation for `keep`. Call it before loading the sample."""
        if self._store is None:
            self._misses_without_store += 1
            return 0
        return self._store.count_miss()

    def check_for(self, generation: int) -> RandomnessCheck:
        """A finding stands until the cache is cleared."""
        if generation != self._checked_generation:
            self._check.finding, self._checked_generation = None, generation
        return self._check

    def keep(self, index: int, generation: int | None, sample: Any) -> Any:
        """Stores the sample if there is room and a generation. Returns what a hit would, so that a
        transform never edits an object of the dataset's own, whether or not the cache is full."""
        try:
            encoded = _core.EncodedSample(sample)
            record = None if generation is None else self._write(index, generation, encoded)
            copy = decode(record or encoded)
            if record is not None:
                record.publish()
        except UnreadableImage as unreadable:
            raise unreadable.error from None
        except ordinary_errors() as error:
            self._warn_once(f"cannot store sample {index}, and will load it each time", error)
            return sample
        return copy

    def _write(
        self, index: int, generation: int, encoded: _core.EncodedSample
    ) -> _core.Record | None:
        try:
            return self._store.write(index, generation, encoded) if self._store else None
        except OSError as error:
            self._warn_once(f"cannot store sample {index}, and will load it each time", error)
            return None

    def _warn_once(self, problem: str, error: Exception) -> None:
        if isinstance(error, Warning):  # The program has made errors of warnings.
            raise error
        if self._store is not None and self._store.claim_warning():
            _warn(problem, error)

    def info(self) -> CacheInfo:
        if self._store is None:
            return CacheInfo(0, self._misses_without_store, 0, 0, 0)
        return CacheInfo(*self._store.info())

    def restart_check(self) -> None:
        self._check = RandomnessCheck()

    def clear(self) -> None:
        self._misses_without_store = 0
        self._check.finding = None
        if self._store is not None:
            self._store.clear()

    def _segments(self) -> list[_core.Segment]:
        return [] if self._store is None else self._store.segments

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return create, (self._length, self.max_bytes)
        # Caches share their budget's descriptor, and a process can be passed each number only once.
        segments = self._segments()
        self._budget = self._budget or [
            _core.Segment.open(os.getpid(), one.native, one.size) for one in segments[1:]
        ]
        handles = [(InheritedHandle(one.native), one.size) for one in segments[:1] + self._budget]
        return _inherit, (handles, self._length, self.max_bytes)


def create(length: int, max_bytes: int | None, copies: int | None = None) -> SampleCache:
    """An empty cache. Stored pickles name this function and this module: keep both."""
    if copies is None:  # Under torchrun, each rank of the machine makes a cache like this one.
        copies = max(1, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    try:
        return SampleCache(_core.Store(length, max_bytes, copies), length, max_bytes)
    except OSError as error:
        _warn("has no memory, and will load every sample each time", error)
        return SampleCache(None, length, max_bytes)


def _attach(segments: list[_core.Segment], length: int, max_bytes: int | None) -> SampleCache:
    try:
        return SampleCache(_core.Store.attach(segments) if segments else None, length, max_bytes)
    except OSError as error:
        _warn("cannot reach its memory from this process, which will load every sample", error)
        return SampleCache(None, length, max_bytes)


def _inherit(
    handles: list[tuple[InheritedHandle, int]], length: int, max_bytes: int | None
) -> SampleCache:
    segments = [_core.Segment.inherit(handle.native, size) for handle, size in handles]
    return _attach(segments, length, max_bytes)
