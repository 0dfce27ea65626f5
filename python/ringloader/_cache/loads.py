"""Loads samples for the cache, and watches what else each load does."""

import os
import sys
from typing import Any, NamedTuple

from .. import _core
from .._inspect import program
from .._random import draws, states
from .._signals import is_from_handler
from .sample_cache import warn
from .version import Hashes, Version
from .wrapping import Failed, attempt, fails_singly, outcomes, wrappers_above_threads

_MOST_INQUIRIES = 16  # Into whether another thread draws.
_MOST_STUDIES = 4  # Of whether loading is what changes some shared memory.


class Load(NamedTuple):
    samples: dict[int, Any]  # A sample, or a `Failed`, for each index.
    sources: dict[int, bytes]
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

    def _is_current(self, hashes: Hashes) -> bool:
        return (
            hashes is self.version.first_hashes or self.version.key_of(hashes) == self.version.key
        )

    def _load(self, indices: list[int]) -> Load:
        version, dataset = self.version, self.version.dataset
        _core.SourceWatch.observe_libraries()
        version.prepare_to_load()
        files = _core.SourceWatch()
        try:
            version.begin_load(files)
            hashes, generators, modules = version.first_hashes, version.generators, len(sys.modules)
            watch = draws.Watch(generators)
            if len(indices) > 1 and fails_singly(dataset):
                samples = list(outcomes(dataset, indices))
            else:
                samples = [attempt(dataset.__getitem__, index) for index in indices]
            watch.stop()
            files.stop()
            with version.lock:
                has_kept, shared = version.end_load(files, indices)
                if has_kept and (kept := files.sources(-1)):
                    version.kept_sources.append(kept)
                common = version.sources_of_other_loads()
        finally:  # After an interrupt, what the load has changed counts as an edit.
            with version.lock:
                version.loading.pop(files, None)
            files.stop()
        if len(sys.modules) > modules and (kept := _sources_of_own_modules(modules)):
            version.kept_sources.append(kept)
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
        self.has_opened_files = self.has_opened_files or bool(files.sources(-1))
        is_batch = len(indices) > 1 and wrappers_above_threads(dataset) == 0
        common += b"".join(held.values())
        return Load(
            dict(zip(indices, samples, strict=True)),
            {one: files.sources(at if is_batch else -1) + common for at, one in enumerate(indices)},
            watch.drawn - self._contested,
            any(one is not generators.get(path) for path, one in version.generators.items()),
            shared,
            hashes,
            self._is_current(hashes),
            watch.seconds,
        )


def _sources_of_own_modules(first: int) -> bytes:
    """The walk could not read a module that a load imports, and later loads do not open it."""
    watch = _core.SourceWatch()
    for module in filter(program.is_own_module, list(sys.modules.values())[first:]):
        if os.path.isfile(file := program.attributes(module).get("__file__") or ""):
            open(file, "rb").close()
    watch.stop()
    return watch.sources(-1)
