"""The records of one version of a dataset, in memory or on disk."""

import contextlib
import itertools
import time
from collections.abc import Iterator

import xxhash

from .. import _core
from .._inspect import program
from . import samples
from .sample_cache import JOURNAL_SLOTS, SampleCache
from .version import Version

# In memory, each record notes the first of the files that the dataset has read and kept.
_MOST_KEPT_SOURCES = 4
_TIME_PER_CHECK = 50  # Checks of the others take this much less time than the run.
_FREE_SECONDS = 0.01  # Of each check.
_THIS_RUN_ONLY = "keeps its records on disk for this run only"
_ADVICE = "For later runs to use them, have __getitem__ make that object on first use."


def journal(store: _core.Store, generation: int, first: int = 0) -> Iterator[_core.Record]:
    entries = (store.find(slot, generation) for slot in range(first, JOURNAL_SLOTS))
    return itertools.takewhile(bool, entries)  # type: ignore[arg-type]


class _Records:
    """The files that the dataset has read and kept are checked again after a walk."""

    def __init__(self, version: Version, walks: int) -> None:
        self._version, self._walks, self._next_check = version, walks, 0.0

    def _check_kept_sources(self) -> None:
        raise NotImplementedError

    def _check_if_due(self) -> None:
        if (start := time.monotonic()) >= self._next_check:
            self._walks = self._version.walks
            self._check_kept_sources()
            self._next_check = start + _TIME_PER_CHECK * (time.monotonic() - start - _FREE_SECONDS)


class InMemory(_Records):
    """The store's first slots are a journal of the other kept files."""

    def __init__(self, store: _core.Store, version: Version) -> None:
        super().__init__(version, walks=0)
        self._store = store
        self._digest, self._since = int.from_bytes(version.key[:8], "little"), version.since
        self._generation = self._refusals = 0
        self._noted = _MOST_KEPT_SOURCES  # How many of the version's kept sources are.
        self._entries: dict[bytes, None] = {}
        self._slots = 0  # Of the journal, that have been read.

    def find(self, index: int) -> _core.Record | None:
        if self._walks != self._version.walks:
            self._check_if_due()
        index += JOURNAL_SLOTS
        record = self._store.find(index, self._generation)
        if record is None and self._generation != self._store.generation:
            record = self._store.find(index, self.generation())
        return record

    def _read_journal(self, generation: int) -> None:
        for entry in journal(self._store, generation, self._slots):
            self._entries[samples.decode(entry)], self._slots = None, self._slots + 1

    def _check_kept_sources(self) -> None:
        self._read_journal(self.generation())
        if not all(map(_core.sources_are_unchanged, self._entries)):
            self.drop()

    def _note_kept_sources(self, generation: int) -> bool:
        """False if there is no room, or the dataset holds data of a file that has since changed."""
        for kept in self._version.kept_sources[self._noted :]:
            if not _core.sources_are_unchanged(kept):
                return False
            self._read_journal(generation)
            while kept not in self._entries:
                slot, entry = self._slots, _core.EncodedSample(kept)
                if slot < JOURNAL_SLOTS and (
                    new := self._store.write(slot, generation, entry, b"")
                ):
                    new.publish()
                self._read_journal(generation)  # Another process may have taken the slot.
                if self._slots == slot:
                    return False
            self._noted += 1
        return True

    def generation(self) -> int:
        """For `write`. Take it before the load, so that a `clear` meanwhile drops the sample. It is
        0 while the store belongs to a later version."""
        if self._generation != self._store.generation:
            self._refusals += 1
            if self._refusals > 4 * len(self._version.dataset) + 64:  # This one is still in use.
                self._refusals, self._since = 0, time.time_ns()
            self._generation = self._store.claim(self._digest, self._since)
            self._noted, self._entries, self._slots = _MOST_KEPT_SOURCES, {}, 0
        return self._generation

    def write(
        self, index: int, generation: int, sample: _core.EncodedSample, sources: bytes
    ) -> _core.Record | None:
        """The record has yet to be published."""
        # A load that has opened nothing may have used any file that is kept.
        if not (generation and (self._note_kept_sources(generation) or sources)):
            return None
        sources += b"".join(self._version.kept_sources[:_MOST_KEPT_SOURCES])
        if not _core.sources_are_unchanged(sources):
            return None
        return self._store.write(index + JOURNAL_SLOTS, generation, sample, sources)

    def drop(self) -> None:
        self._store.drop_records()


class OnDisk(_Records):
    """`libraries` has the versions of those that the dataset uses."""

    def __init__(self, cache: SampleCache, version: Version, libraries: list[str]) -> None:
        assert cache.directory is not None
        super().__init__(version, version.walks)  # The first hit checks them anyway.
        self._store, self._kept_written = cache.store, 0
        scope = [*libraries, cache.notes.run] if version.obstacle else libraries
        digest = xxhash.xxh3_128_hexdigest(version.key + ascii(scope).encode())
        title = program.class_name(type(version.dataset)).encode(errors="replace").decode()
        self.disk = _core.DiskStore(
            cache.directory, digest, title, cache.max_bytes, cache.notes.since
        )
        if version.obstacle:
            cache.at_end(self.disk.clear)
            cache.warn_once(_THIS_RUN_ONLY, f"{version.obstacle}. {_ADVICE}")

    def find(self, index: int) -> _core.DiskRecord | None:
        if self._walks != self._version.walks:
            self._check_if_due()
        return self.disk.find(index)

    def _check_kept_sources(self) -> None:
        with contextlib.suppress(OSError):  # The directory may be read-only.
            self.disk.check_kept_sources()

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
