"""Knows which version of a dataset a record belongs to.

A version is the dataset's state and code, as the walk sees them, apart from what loading itself
changes. Before each sample, the quick check of `Edits` runs. The walk runs when that finds an edit,
in a new process, when a new pass over the dataset begins, and in between for a hundredth of the
time.
"""

import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from .. import _core
from .._inspect.objects import Kind, Part, Snapshot
from .._signals import ordinary_errors
from .._stock import under_subsets
from .edits import Edits, is_under
from .environment import modules_imported_by_name, with_environment
from .hidden_state import HiddenState
from .notes import Notes
from .rows import Rows

Hashes = Mapping[str, bytes]

_WALKS_BY_THE_CLOCK = 0.01  # Shares of the time.
_WALKS_ON_SUSPICION = 0.02
_MOST_SAVED_WALKS = 16
_MOST_STUDIED_LOADS, _STUDY_SECONDS = 256, 1.0
_MOST_TRACKED_INDICES = 1 << 24

_versions: "weakref.WeakSet[Version]" = weakref.WeakSet()


def expect_changes() -> None:
    """Has each version walk its dataset before the next sample."""
    for version in list(_versions):
        version.walk_soon()


def _after_fork() -> None:
    for version in list(_versions):
        version.lock, version.loading = threading.RLock(), {}
        version.serial += 1
    expect_changes()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def workers_of_this_loader() -> int:
    """It is 0 outside a worker."""
    data = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    return int(worker.num_workers) if worker else 0


class History(NamedTuple):
    """What a process that is being started needs, to reach its parent's version."""

    hashes: Hashes | None = None
    first_hashes: Hashes | None = None
    loads_changed: frozenset[str] = frozenset()
    kept_sources: tuple[bytes, ...] = ()
    libraries: frozenset[str] = frozenset()
    obstacle: str | None = None


class Version:
    """The version of one dataset in one process. `key` stands for it."""

    def __init__(self, dataset: Any, notes: Notes, history: History) -> None:
        self.dataset, self._notes = dataset, notes
        self.key, self.since = b"", 0
        self.serial = 0  # It rises whenever the version's records have to be opened anew.
        self.walks = 0
        self.first_hashes = history.first_hashes or {}  # As they were when this version began.
        self.kept_sources = list(history.kept_sources)  # Of the loads that left data behind.
        self._held_sources: dict[bytes, bytes] = {}
        self.generators: dict[str, Any] = {}
        self.libraries = self._libraries_of_walk = history.libraries
        self.module_files: set[str] = set()  # Of code that loads may run, and no walk reaches.
        self.hidden = HiddenState()
        self.obstacle = history.obstacle  # To using the records in another run.
        self.is_in_doubt = False  # An edit that was put down to a load may be another thread's.
        self.lock = threading.RLock()
        # The loads that are under way, and for each whether it may have left data behind.
        self.loading: dict[_core.SourceWatch, bool] = {}

        self._hashes = history.hashes or {}  # Of the last walk.
        self._edits = Edits([], 0)
        self._rows = Rows()
        self._ever_changed_by_loads: set[str] = set()
        self._shared: set[str] = set()
        self._changed_by_loads = set(history.loads_changed)  # Since the last walk.
        self._counters: dict[str, bool] = {}  # Whether loads have done nothing to it but count.
        self._scratch: set[str] = set()  # Loads change it, unseen by `_edits`.
        self._unexplained: set[str] = set()  # What ended the last version, unseen by `_edits`.
        self._loads_to_study = 1
        self._last_indices: Sequence[int] = ()
        self._objects: dict[str, Any] = {}  # By pattern.
        self._others = weakref.WeakKeyDictionary[Version, int]()  # Their serials at the last walk.
        self._is_asking = False

        self._length, self._is_fresh, self._follows_passes = 0, False, True
        self._asked, self._pass, self._asked_in_pass = bytearray(1), 1, 0
        self._next_walk = self._last_walk = self._walk_seconds = 0.0
        self._saved_walks: float = _MOST_SAVED_WALKS
        _versions.add(self)

    def history(self) -> History:
        self.notice_edits()
        changed = frozenset(self._changed_by_loads | self._scratch)
        kept = tuple(self.kept_sources)
        return History(
            self._hashes, self.first_hashes, changed, kept, self.libraries, self.obstacle
        )

    def check(self, index: int) -> None:
        """Brings `key` up to date, before the sample is looked up."""
        self._is_fresh = False
        place = index % len(self._asked)
        if self._asked[place] == self._pass:
            self._begin_pass()
        self._asked[place] = self._pass
        self._asked_in_pass += 1
        is_due = time.monotonic() >= self._next_walk
        if is_due or _core.first_edited(self._edits.entries, index, 0) >= 0:
            self.notice_edits(index, is_due)

    def _begin_pass(self) -> None:
        """An index has come again. By chance, that happens after about a root of the length."""
        is_whole = self._asked_in_pass >= max(
            64, min(self._length / 2, 8 * math.sqrt(self._length))
        )
        self._asked_in_pass, self._pass = 0, self._pass % 255 + 1
        if self._pass == 1:
            self._asked = bytearray(len(self._asked))
        if self._follows_passes and is_whole:
            self.walk_soon()
        elif self._follows_passes:
            self.suspect()

    def walk_soon(self) -> None:
        self._next_walk = 0.0

    def suspect(self) -> None:
        """Walks before the next sample or, if too many walks have been for nothing, later."""
        if self._saved_walks >= 1:
            self.walk_soon()
        else:
            earliest = self._last_walk + self._walk_seconds / _WALKS_ON_SUSPICION
            self._next_walk = min(self._next_walk, earliest)

    def notice_edits(self, index: int = 0, must_walk: bool = False) -> None:
        with self.lock:
            edited = self._edits.take([index])
            edited = {
                one: edited[one]
                for one in edited
                if one in self._shared or not self._notes.is_scratch(one)
            }
            if self.loading and self.key:  # Another thread is loading, or this is part of a load.
                self.is_in_doubt |= self._put_down_to_loads(edited)
            elif edited or must_walk or not self.key:
                self._walk_and_compare(edited)

    def prepare_to_load(self) -> None:
        if self._loads_to_study and not self._is_fresh:
            self.notice_edits(must_walk=True)

    def begin_load(self, files: _core.SourceWatch) -> None:
        with self.lock:
            self.loading[files] = False

    def end_load(
        self, files: _core.SourceWatch, indices: Sequence[int], named: set[bytes]
    ) -> tuple[bool, set[str]]:
        """Whether the load has left data in the dataset, and which shared memory has changed. The
        files of which it has left only the names are added to `named`."""
        with self.lock:
            self._is_fresh = False
            edited = self._edits.take(indices, named if len(self.loading) == 1 else None)
            is_new = self._put_down_to_loads(edited)
            has_kept = self.loading.pop(files, True)
            # When an index comes again, a memo stays, and a counter goes on.
            if indices[0] in self._last_indices and not named:
                counting = (one for one in edited.keys() - self._shared if edited[one])
                self._notes.add_scratch(one for one in counting if not one.endswith("$"))
            self._last_indices = indices
            if self.loading:
                return has_kept, set()
            if len(self.dataset) != self._length:  # It has dropped a damaged sample, or the like.
                return has_kept, self._walk_and_compare(edited) & self._shared
            if self._loads_to_study:
                changed, is_unseen = self._study_load()
                return has_kept or is_unseen, changed & self._shared
            self.is_in_doubt |= is_new and threading.active_count() > 1
            if edited.keys() & self._shared or (has_kept and (is_new or self._saved_walks >= 1)):
                return has_kept, self._walk_and_compare({}) & self._shared  # For the new parts.
            return has_kept, set()

    def sources_of_other_loads(self) -> bytes:
        """Those of the loads under way that have left data behind, which any load may use."""
        watches = [files for files, has_kept in self.loading.items() if has_kept]
        return b"".join(one.sources(-1) + b"".join(one.held_sources().values()) for one in watches)

    def hold_sources(self, sources: dict[bytes, bytes]) -> str | None:
        """Keeps the files that a native library reads and holds open, each as it was at its last
        read. Returns the name of one that has been written since the read before."""
        written = None
        with self.lock:
            for name, source in sources.items():
                if (old := self._held_sources.get(name)) == source:
                    continue
                self._held_sources[name] = source
                self.kept_sources.append(source)
                if old is not None:
                    self.kept_sources = [one for one in self.kept_sources if one != old]
                    written, self.serial = os.fsdecode(name), self.serial + 1
        return written

    def _put_down_to_loads(self, edited: dict[str, bool]) -> bool:
        is_new = bool(edited.keys() - self._counters.keys())
        for pattern, is_counting in edited.items():
            if pattern in self._shared:  # Any process may have written it.
                self.walk_soon()
            else:
                self._changed_by_loads.add(pattern)
                self._counters[pattern] = is_counting and self._counters.get(pattern, True)
                if not is_counting:  # It may be the work of any of them.
                    self.loading = dict.fromkeys(self.loading, True)
        return is_new

    def _study_load(self) -> tuple[set[str], bool]:
        """The first loads lie between two walks, to learn what they change that `_edits` misses.
        Returns what has changed, and whether any of it was of that kind."""
        known, tables = self._changed_by_loads | self._scratch, len(self._rows)
        changed = self._walk()
        unseen = {one for one in changed - self._shared if not is_under(one, known)}
        self._scratch |= unseen
        if unseen:
            self._walk()  # It copies the rows of such a part.
        self._loads_to_study = 0 if unseen else self._loads_to_study - 1
        if len(self._rows) > tables:  # The next load shows which of its columns they overwrite.
            self._loads_to_study = 1
        self._take_in_shared(changed)
        return changed, bool(unseen)

    def _walk_and_compare(self, edited: dict[str, bool]) -> set[str]:
        excused = self._changed_by_loads | self._scratch
        reset = [pattern for pattern, is_counter in self._counters.items() if is_counter]
        others, length, changed = self._others, self._length, self._walk()
        real = [
            pattern
            for pattern in sorted(changed - self._shared, key=len)
            if is_under(pattern, edited) or not is_under(pattern, excused)
            if not (self.first_hashes and self._notes.is_scratch(pattern))
            if not is_under(pattern, reset)
            or self._hashes.get(pattern) != self.first_hashes.get(pattern)
        ]
        self._last_indices = () if edited or real else self._last_indices
        sharers = [other for other in list(others) if real and self._catch_up(other, real)]
        for other in sharers:
            if other.serial == others[other]:
                real = self._without_loads_of(other, real)
        if not real and length not in (0, self._length):
            real = ["the dataset's length"]
        if not real:
            self._take_in_shared(changed)
            return changed
        was_named = bool(self.first_hashes)
        self.first_hashes, self.libraries = self._hashes, self._libraries_of_walk
        self.obstacle = self.hidden.obstacle
        # If a change keeps coming that `_edits` misses, a rare kind of load may be its cause.
        unseen = {pattern for pattern in real if not is_under(pattern, edited)}
        affordable = min(_MOST_STUDIED_LOADS, 1 + int(_STUDY_SECONDS / (self._walk_seconds + 1e-6)))
        self._loads_to_study = affordable if unseen & self._unexplained else 1
        self._unexplained = unseen if was_named else set()
        # What the dataset has kept of a file is now a part of the hashes.
        self.kept_sources = list(filter(_core.sources_are_unchanged, self.kept_sources))
        self._saved_walks, self.serial = self._saved_walks + 1, self.serial + 1
        self._set_key(real[0] if was_named else None)
        for other in sharers:  # They have just seen the state from which this version starts.
            other._others[self] = self.serial
        return changed

    def _catch_up(self, other: "Version", changed: list[str]) -> bool:
        """Brings another version up to date, if its loads may have made some of these changes."""
        if other._is_asking or not other.lock.acquire(blocking=False):
            return False
        try:
            self._is_asking = True
            if other.loading or not other._holds(self._objects, changed):
                return False
            other.notice_edits(must_walk=True)
            return True
        except ordinary_errors():  # Its dataset may have been closed.
            return False
        finally:
            self._is_asking = False
            other.lock.release()

    def _without_loads_of(self, other: "Version", changed: list[str]) -> list[str]:
        """The splits of a dataset may share a memo, which the loads of each change. `other` has
        followed it since this version's last walk, and has seen no edit."""
        vouched = other._holds(self._objects, changed)
        if under_subsets(other.dataset) is not under_subsets(self.dataset):
            # What only another dataset's loads change may be an input of this one's.
            vouched = {one for one in vouched if is_under(one, self._ever_changed_by_loads)}
        known = set(self.kept_sources)
        self.kept_sources += (one for one in other.kept_sources if vouched and one not in known)
        return [one for one in changed if one not in vouched]

    def _holds(self, objects: Mapping[str, Any], patterns: list[str]) -> set[str]:
        """The patterns that lie in one of these objects, and that its own loads change."""
        same = [one for one, value in self._objects.items() if objects.get(one, self) is value]
        by_loads = self._ever_changed_by_loads | self._changed_by_loads
        followed = (one for one in patterns if not self._notes.is_scratch(one))
        return {one for one in followed if is_under(one, by_loads) and is_under(one, same)}

    def _take_in_shared(self, changed: set[str]) -> None:
        moved = sorted(one for one in changed & self._shared if not self._notes.is_scratch(one))
        if moved:
            self.first_hashes = {**self.first_hashes, **{one: self._hashes[one] for one in moved}}
        self._set_key(moved[0] if moved else None)

    def take_for_scratch(self, shared: Iterable[str]) -> None:
        """Has all processes leave out shared memory that load after load changes."""
        with self.lock:
            self._notes.add_scratch(shared)
            self._walk_and_compare({})

    def key_of(self, hashes: Hashes) -> bytes:
        hasher = xxhash.xxh3_128()
        for pattern, digest in sorted(hashes.items()):
            if not (pattern in self._shared and self._notes.is_scratch(pattern)):
                hasher.update(pattern.encode(errors="surrogatepass") + digest)
        return hasher.digest()

    def _set_key(self, changed: str | None) -> None:
        if (key := self.key_of(self.first_hashes)) != self.key:
            self.key, self.since, self.serial = key, time.time_ns(), self.serial + 1
            self._notes.note_version(key, changed)

    def _walk(self) -> set[str]:
        """Returns the patterns that have changed since the last time."""
        start = time.monotonic()
        parts: list[Part] = []
        generators = {}

        def ignore(part: Part) -> bool:
            # No stored sample has drawn from a generator, or depends on where a file stood.
            if part.kind is Kind.GENERATOR:
                generators[part.path] = part.value
            elif not part.pattern.endswith(".tell()"):
                parts.append(part)
                return False
            return True

        self._next_walk = 0.0  # In case the walk is interrupted.
        snapshot, length = Snapshot(self.dataset, ignore=ignore), len(self.dataset)
        shared = {part.pattern for part in snapshot.shared_memory}
        scratch = set(filter(self._notes.is_scratch, shared))
        before, hashes, edits = self._hashes, with_environment(snapshot.hashes, parts), self._edits
        changed = {one for one, _ in before.items() ^ hashes.items()}
        if changed or not edits.is_as_made:
            edits = Edits([part for part in parts if part.pattern not in scratch], length)
        self._ever_changed_by_loads |= self._changed_by_loads | self._scratch
        rows = Rows(part for part in parts if part.pattern in self._ever_changed_by_loads)
        changed |= rows.edited_since(self._rows)

        self._rows, self.walks = rows, self.walks + 1
        self._hashes, self._edits, self._shared = hashes, edits, shared
        self._changed_by_loads = set()
        single = (part for part in parts if "[*]" not in part.pattern)
        self._objects = {
            part.pattern: part.value for part in single if part.is_global or not part.is_scalar
        }
        others = (one for one in list(_versions) if one is not self)
        self._others = weakref.WeakKeyDictionary({one: one.serial for one in others})
        self.module_files |= modules_imported_by_name(parts)
        self.generators, self._libraries_of_walk = generators, frozenset(snapshot.libraries)
        self.hidden = HiddenState.of(snapshot.unread, parts, self._ever_changed_by_loads)
        # In a worker, only other processes change a dataset between passes.
        self._follows_passes = bool(shared or snapshot.files) or not workers_of_this_loader()
        if length != self._length:
            self._length = length
            self._asked = bytearray(max(1, min(length, _MOST_TRACKED_INDICES)))
        now = time.monotonic()
        earned = (start - self._last_walk) * _WALKS_ON_SUSPICION / max(now - start, 1e-6)
        self._saved_walks = max(0, min(_MOST_SAVED_WALKS, self._saved_walks + earned) - 1)
        self._last_walk, self._walk_seconds = now, now - start
        self._next_walk = now + self._walk_seconds / _WALKS_BY_THE_CLOCK
        self._is_fresh = True
        return changed - scratch
