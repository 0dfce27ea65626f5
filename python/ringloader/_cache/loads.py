"""Loads samples for the cache, and watches what else each load does."""

import os
import sys
from typing import Any, NamedTuple

from .. import _core
from .._random import draws, states
from .._signals import is_from_handler
from . import outages
from .kept_files import KeptFiles, own_modules_from, sources_of, without_files
from .sample_cache import warn
from .threads import place_in_batch
from .version import Hashes, Version
from .wrapping import Failed, attempt, fails_singly, outcomes, wrappers_above_threads

_MOST_INQUIRIES = 16  # Into whether another thread draws.
_MOST_STUDIES = 4  # Of whether loading is what changes some shared memory.


class Load(NamedTuple):
    samples: dict[int, Any]  # A sample, or a `Failed`, for each index.
    sources: dict[int, bytes]
    doubtful: set[int]  # The indices whose load has gone on after an outage.
    drawn: set[str]  # The generators that the load has drawn from.
    has_new_generators: bool
    shared_changes: set[str]
    hashes: Hashes  # Those of the version at the start.
    is_current: bool  # Whether that is still the version.
    seconds: float


class Loader:
    def __init__(self, version: Version) -> None:
        self.version = version
        self._contested: set[str] = set()  # The generators from which other threads draw.
        self._inquiries = self._studies = 0
        self._kept_files = KeptFiles()
        self._module_files: set[str] = set()  # Those that have been noted.
        self.has_opened_files = False

    def load(self, indices: list[int]) -> Load:
        load = self._load(indices)
        # A library that the load has brought in may have opened files before it was watched.
        while _core.SourceWatch.observe_libraries():
            again = self.load_again(*indices).sources
            load = load._replace(sources={at: load.sources[at] + again[at] for at in again})
        if (shared := load.shared_changes) and self._studies < _MOST_STUDIES:
            self._studies += 1
            for step in (1, 2):
                other = (indices[-1] + step) % len(self.version.dataset)
                shared = shared and shared & self.load_again(other).shared_changes
            if shared:  # It counts loads, or the like.
                self.version.take_for_scratch(shared)
        return load._replace(is_current=self._is_current(load.hashes))

    def load_again(self, *indices: int) -> Load:
        """A load that the program has not asked for. It leaves the generators as they were."""
        shared = states.global_generators() | states.device_generators()
        before = states.capture(shared | states.readable(self.version.generators))
        load = self._load(list(indices))
        for failed in load.samples.values():
            if type(failed) is Failed and is_from_handler(failed.error):
                raise failed.error
        states.restore({name: before[name] for name in load.drawn & before.keys()})
        return load

    def find_kept_files(self) -> None:
        """Call it before storing a sample, which may depend on what an earlier load has kept."""
        for index in list(self._kept_files.suspects):
            self.load_again(index)

    def _is_current(self, hashes: Hashes) -> bool:
        return (
            hashes is self.version.first_hashes or self.version.key_of(hashes) == self.version.key
        )

    def _load(self, indices: list[int]) -> Load:
        version, dataset = self.version, self.version.dataset
        _core.SourceWatch.observe_libraries()
        version.prepare_to_load()
        above_threads = wrappers_above_threads(dataset) if len(indices) > 1 else None
        is_on_threads = above_threads is not None or place_in_batch.get(None) is not None
        files = _core.SourceWatch()
        try:
            version.begin_load(files)
            hashes, generators, modules = version.first_hashes, version.generators, len(sys.modules)
            watch = draws.Watch(generators)
            for name in version.hidden.databases:
                files.note_held(os.fsencode(name))
            with outages.watch() as failed_places:
                if len(indices) > 1 and fails_singly(dataset):
                    samples = list(outcomes(dataset, indices))
                else:
                    samples = [attempt(dataset.__getitem__, index) for index in indices]
            watch.stop()
            files.stop()
            with version.lock:
                named: set[bytes] = set()
                has_kept, shared = version.end_load(files, indices, named)
                has_kept |= version.hidden.is_per_thread and is_on_threads
                kept = files.sources(-1) if has_kept or named else b""
                # A name holds nothing of its file, but the other sources may have chosen it.
                if kept := kept if has_kept else without_files(kept, named):
                    version.kept_sources.append(kept)
                common = version.sources_of_other_loads()
        finally:  # After an interrupt, what the load has changed counts as an edit.
            with version.lock:
                version.loading.pop(files, None)
            files.stop()
        is_batch = above_threads == 0
        sources = {one: files.sources(at if is_batch else -1) for at, one in enumerate(indices)}
        self._note_kept_files(sources, has_kept, modules)
        held = files.held_sources()
        if written := version.hold_sources(held):
            warn("drops its records", f"sample {indices[0]} reads {written}, which has changed")
        if (
            watch.drawn - self._contested
            and watch.had_company
            and self._inquiries < _MOST_INQUIRIES
        ):
            self._inquiries += 1
            self._contested |= watch.drawn_by_others()
        self.has_opened_files = self.has_opened_files or any(sources.values())
        doubtful = set(indices if failed_places else ())
        if is_batch and None not in failed_places:
            doubtful = {one for at, one in enumerate(indices) if at in failed_places}
        common += b"".join(held.values())
        return Load(
            dict(zip(indices, samples, strict=True)),
            {index: own + common for index, own in sources.items()},
            doubtful,
            watch.drawn - self._contested,
            any(one is not generators.get(path) for path, one in version.generators.items()),
            shared,
            hashes,
            self._is_current(hashes),
            watch.seconds,
        )

    def _note_kept_files(self, sources: dict[int, bytes], has_kept: bool, modules: int) -> None:
        """With `has_kept`, all of `sources` have been noted. The load began with `modules`."""
        version, files = self.version, self._kept_files
        paths = own_modules_from(modules) if len(sys.modules) > modules else []
        with version.lock:
            paths += sorted(version.module_files - self._module_files)
            self._module_files |= version.module_files
            paths += files.new_in_linecache() if "linecache" in version.libraries else []
            kept = [sources_of(paths)] if paths else []
            kept += (
                files.judge(*one)
                for one in sources.items()
                if not has_kept or one[0] in files.suspects
            )
            version.kept_sources += filter(None, kept)
