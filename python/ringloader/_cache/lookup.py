"""Serves the samples of one dataset from a cache, in one process."""

import contextlib
import math
import sys
import time
from typing import Any

from .. import _core
from .._signals import ordinary_errors
from . import samples
from .images import UnreadableImage
from .libraries import versions_of
from .loads import Loader
from .randomness import RandomnessCheck
from .records import InMemory, OnDisk, journal
from .sample_cache import CacheInfo, SampleCache, warn
from .version import workers_of_this_loader
from .wrapping import Failed, attempt

MISSING: Any = object()

# For what no walk can see, at most one hit in this many is loaded again and compared.
_HITS_PER_CHECK = 50


def _is_sample(outcome: Any) -> bool:
    """None is how datasets say that a load has failed, also in the place of each of its parts."""
    if type(outcome) in (tuple, dict) and len(outcome) > 1:
        parts = outcome.values() if type(outcome) is dict else outcome
        return any(part is not None for part in parts)
    return outcome is not None and type(outcome) is not Failed


class Lookup:
    def __init__(self, cache: SampleCache, dataset: Any) -> None:
        self._cache, self._store = cache, cache.store
        self.version = cache.version_of(dataset)
        self._loader = Loader(self.version)
        self._records: InMemory | OnDisk | None = None
        self._serial = self._generation = -1
        self._libraries: dict[frozenset[str], list[str]] = {}
        self._next_timely_check = 0.0
        self._pass = -1  # That of this process's last hit.
        self.version.notice_edits()
        self._follow_version()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Each process makes its own.

    def _follow_version(self) -> None:
        version, cache = self.version, self._cache
        if version.serial == self._serial:
            return
        serial = version.serial
        records: InMemory | OnDisk | None = None
        self._randomness = RandomnessCheck(self._loader)
        self._next_timely_check = time.monotonic() + 1  # Or each new worker would make one at once.
        if cache.directory is not None:
            if version.libraries not in self._libraries:
                self._libraries[version.libraries] = versions_of(version.libraries)
            try:
                records = OnDisk(cache, version, self._libraries[version.libraries])
            except OSError as error:
                cache.warn_once("cannot use its directory, and loads every sample", error)
        elif isinstance(self._store, _core.Store):
            records = InMemory(self._store, version)
        self._records, self._serial = records, serial

    def find(self, index: int, length: int, check: bool, pixels_at: Any = MISSING) -> Any:
        """A private copy of the sample, or MISSING. See `decode_in_place` for `pixels_at`."""
        version = self.version
        version.check(index)
        if version.serial != self._serial:
            self._follow_version()
        if self._records is None or (record := self._records.find(index)) is None:
            return MISSING
        number = self._store.count_hit()
        try:
            if pixels_at is MISSING:
                sample = samples.decode(record)
            else:
                sample = samples.decode_in_place(record, pixels_at)
        except ordinary_errors() as error:
            # Such as a class that only the writer can import.
            self._cache.warn_once(f"cannot read sample {index} back, and loads it again", error)
            return MISSING
        passes, place = divmod(number, length)
        may_be_due = place % _HITS_PER_CHECK == 0 or passes != self._pass or version.is_in_doubt
        if may_be_due and check and self._check_is_due(passes, place, length):
            holds = self._still_holds(index, record)
            self._cache.notes.checked_pass = passes
            return sample if holds else MISSING
        return sample

    def _check_is_due(self, passes: int, place: int, length: int) -> bool:
        """The first hit of a pass is checked, and later ones while that takes little time. So is
        the first, where the samples come from files, which are checked anyway."""
        version, is_own_first, self._pass = self.version, passes != self._pass, passes
        if version.is_in_doubt:
            version.is_in_doubt = False
            return True
        has_time = time.monotonic() >= self._next_timely_check
        # Where the budget allows, no worker serves a hit while another's first check is under way.
        firsts = max(1, workers_of_this_loader())
        firsts = firsts if firsts * _HITS_PER_CHECK <= length else 1
        is_waiting = is_own_first and firsts > 1 and self._cache.notes.checked_pass != passes
        if place > 0 and not is_waiting:
            is_turn = place % _HITS_PER_CHECK == 0 and place >= firsts * _HITS_PER_CHECK
            return is_turn and has_time and place + _HITS_PER_CHECK <= length
        if version.hidden.exists:
            return True
        period = math.ceil(_HITS_PER_CHECK / length)  # In passes.
        is_turn = period == 1 or (passes > 0 and passes % period == 0)
        return is_turn and (has_time or not self._loader.has_opened_files)

    def _still_holds(self, index: int, record: samples.Decodable) -> bool:
        start, load = time.monotonic(), self._loader.load_again(index)
        fresh = load.samples[index]
        if load.drawn:  # A run with check=False may have stored it. The miss will tell.
            return False
        holds = True  # A failure now proves nothing.
        if _is_sample(fresh) and load.is_current and not load.doubtful:
            holds = samples.is_stored_in(record, fresh)
        self._next_timely_check = start + 2 * _HITS_PER_CHECK * (time.monotonic() - start)
        if not holds and self._records is not None:
            with contextlib.suppress(OSError):
                self._records.drop()
            warn(
                "drops its records",
                f"sample {index} now differs from the stored one, although nothing in the dataset "
                "has changed. Samples that were served before may have been out of date.",
            )
        return holds

    def load(self, indices: list[int], check: bool) -> dict[int, Any]:
        """For each index, what a hit would give, or a `Failed`."""
        for _ in indices:
            self._store.count_miss()
        self.version.prepare_to_load()
        self._follow_version()
        records = self._records
        generation = records.generation() if records else 0
        if generation != self._generation:  # A finding stands until the cache is cleared.
            self._randomness.finding, self._generation = None, generation
        load = self._loader.load(indices)
        self._next_timely_check = time.monotonic() + 2 * _HITS_PER_CHECK * load.seconds
        self._follow_version()
        if self._records is not records:
            generation = self._records.generation() if self._records else 0
        may_store = load.is_current
        if check and any(type(outcome) is not Failed for outcome in load.samples.values()):
            may_store &= self._randomness.judge(load, _is_sample)
            if self._randomness.finding:
                raise RuntimeError(
                    f"The dataset in a CachedDataset {self._randomness.finding}, and caching it "
                    "would repeat one random result in every epoch. That step belongs in "
                    "`transform`, which runs each time: CachedDataset(dataset, transform). To "
                    "cache it anyway, pass check=False."
                )
            self._loader.find_kept_files()
        # The check's own loads may have walked into a change.
        records = self._records if may_store and self._serial == self.version.serial else None

        def keep(index: int) -> Any:
            sample = load.samples[index]
            is_sound = _is_sample(sample) and index not in load.doubtful
            return self._keep(
                records if is_sound else None, generation, index, sample, load.sources[index]
            )

        return {
            index: outcome if outcome is None or type(outcome) is Failed else attempt(keep, index)
            for index, outcome in load.samples.items()
        }

    def _keep(
        self,
        records: InMemory | OnDisk | None,
        generation: int,
        index: int,
        sample: Any,
        sources: bytes,
    ) -> Any:
        """Returns what a hit would, so that a transform never edits an object of the dataset's own,
        whether or not the sample is stored."""
        problem, copy = f"cannot store sample {index}, and will load it each time", MISSING
        try:
            encoded = _core.EncodedSample(sample)
            if not isinstance(records, InMemory):  # Nothing is stored that cannot be read back.
                copy = samples.decode(encoded)
                if records is not None and "monai" in sys.modules and samples.erase_step_ids(copy):
                    encoded = _core.EncodedSample(copy)
                    copy = samples.decode(encoded)
            try:
                record = records.write(index, generation, encoded, sources) if records else None
            except OSError as error:
                record = None
                self._cache.warn_once(problem, error)
            if copy is MISSING:
                copy = samples.decode(record or encoded)
            if record is not None:
                record.publish()
        except UnreadableImage as unreadable:
            raise unreadable.error from None
        except ordinary_errors() as error:
            self._cache.warn_once(problem, error)
            return sample
        return copy

    def on_disk(self) -> OnDisk | None:
        """The records of the dataset as it is now, if they are on disk."""
        if self._cache.directory is not None:
            self.version.notice_edits(must_walk=True)
            self._follow_version()
        return self._records if isinstance(self._records, OnDisk) else None

    def trim(self) -> None:
        if isinstance(self._records, OnDisk):
            with contextlib.suppress(OSError):  # The directory may be read-only.
                self._records.disk.trim()

    def info(self) -> CacheInfo:
        if (records := self.on_disk()) is None:
            info, store = CacheInfo(*self._store.info()), self._store
            entries = sum(1 for _ in journal(store, store.generation)) if info.samples else 0
            return info._replace(samples=max(0, info.samples - entries))
        hits, misses = self._store.counts()
        return CacheInfo(hits, misses, *records.disk.info())

    def clear(self) -> None:
        self._store.clear()
        self._cache.notes.checked_pass = -1
        self._randomness.finding = None
        if (records := self.on_disk()) is not None:
            records.disk.clear()
