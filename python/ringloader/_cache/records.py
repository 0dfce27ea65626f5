"""The records of one version of a dataset, in memory or on disk."""

import time

import xxhash

from .. import _core
from .._inspect import program
from .sample_cache import SampleCache
from .version import Version

# In memory, each record notes the first of the files that the dataset has read and kept.
_MOST_KEPT_SOURCES = 4


class InMemory:
    def __init__(self, store: _core.Store, version: Version) -> None:
        self._store, self._version = store, version
        self._digest, self._since = int.from_bytes(version.key[:8], "little"), version.since
        self._generation = self._refusals = 0

    def find(self, index: int) -> _core.Record | None:
        record = self._store.find(index, self._generation)
        if record is None and self._generation != self._store.generation:
            record = self._store.find(index, self.generation())
        return record

    def generation(self) -> int:
        """For `write`. Take it before the load, so that a `clear` meanwhile drops the sample. It is
        0 while the store belongs to a later version."""
        if self._generation != self._store.generation:
            self._refusals += 1
            if self._refusals > 4 * len(self._version.dataset) + 64:  # This one is still in use.
                self._refusals, self._since = 0, time.time_ns()
            self._generation = self._store.claim(self._digest, self._since)
        return self._generation

    def write(
        self, index: int, generation: int, sample: _core.EncodedSample, sources: bytes
    ) -> _core.Record | None:
        """The record has yet to be published."""
        sources += b"".join(self._version.kept_sources[:_MOST_KEPT_SOURCES])
        is_useful = generation and _core.sources_are_unchanged(sources)
        return self._store.write(index, generation, sample, sources) if is_useful else None

    def drop(self) -> None:
        self._store.drop_records()


class OnDisk:
    """`libraries` has the versions of those that the dataset uses."""

    def __init__(self, cache: SampleCache, version: Version, libraries: list[str]) -> None:
        assert cache.directory is not None
        self._store, self._version, self._kept_written = cache.store, version, 0
        digest = xxhash.xxh3_128_hexdigest(version.key + ascii(libraries).encode())
        title = program.class_name(type(version.dataset)).encode(errors="replace").decode()
        self.disk = _core.DiskStore(
            cache.directory, digest, title, cache.max_bytes, cache.notes.since
        )
        self.find = self.disk.find

    def generation(self) -> int:
        return int(self._store.generation)

    def write(
        self, index: int, generation: int, sample: _core.EncodedSample, sources: bytes
    ) -> None:
        if generation == self._store.generation:
            kept = self._version.kept_sources[self._kept_written :]
            self.disk.write(index, sample, sources, kept)
            self._kept_written += len(kept)

    def drop(self) -> None:
        self._store.drop_records()
        self.disk.clear()
