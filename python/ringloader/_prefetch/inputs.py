"""Finds the ways by which a change can reach persistent workers: shared memory, and files."""

import itertools
import mmap
import os
import pathlib
from typing import Any

from .._cached_dataset import CachedDataset
from .._inspect.objects import Kind, Part, walk
from .._inspect.program import of_class
from .._shared_list import Packed

_MOST_PARTS = 50_000  # Looking through more would take longer than loading ahead can save.
_LARGE = 1024  # Items of a container.
_LONGEST_PATH = 4096


def name_of(part: Part) -> str:
    return part.path.removeprefix("job.")


def _mapped_file(part: Part) -> str | None:
    region = part.region
    return os.fsdecode(region.file) if region and os.path.isfile(region.file) else None


def _obstacle_in(part: Part) -> str | None:
    """Why a change to this part could not be noticed, or not be taken back."""
    kind, region = part.kind, part.region
    if kind is Kind.PROXY:
        return "has its state in another process"
    if kind is Kind.UNREADABLE:
        return "does not show its state"
    if kind is Kind.GENERATOR and str(getattr(part.value, "device", "cpu")) != "cpu":
        return "is on a device"
    if kind is not Kind.DATA:
        return None
    if region and region.writable and _mapped_file(part):  # Either side may have written to it.
        return "is a copy-on-write mapping of a file"
    is_native = not part.has_attributes
    if is_native and "__next__" in of_class(type(part.value), "__dict__"):
        return "is an iterator, which cannot go back"
    return None


def _may_be_a_path(value: Any) -> bool:
    if type(value) is not str:
        return issubclass(type(value), pathlib.Path)
    return len(value) < _LONGEST_PATH and ("." in value or os.sep in value)


def is_large(value: Any) -> bool:
    return type(value) in (list, tuple, dict, set) and len(value) > _LARGE


def is_outside_state(part: Part) -> bool:
    """Whether it is no part of what a worker's copy of the dataset keeps for itself."""
    if part.kind is Kind.SHARED_MEMORY or type(part.value) is Packed:
        return True
    if (region := part.region) is not None and region.file and not region.writable:
        return type(part.value) is not mmap.mmap  # That has a position.
    return part.pattern.endswith(".truncation_and_padding")  # Each call of a tokenizer sets them.


class Inputs:
    """What the dataset, `collate_fn` and `worker_init_fn` lead to, each by its name."""

    def __init__(self, job: object, earlier: "Inputs | None" = None) -> None:
        """Large containers in which an `earlier` look found only plain data are passed over, if
        they have kept their length."""
        self.obstacle: str | None = None  # Why nothing may be loaded ahead.
        self.shared: dict[str, Any] = {}
        self.caches: dict[str, Any] = {}
        self.generators: dict[str, Any] = {}
        self.libraries: set[str] = set(earlier.libraries if earlier else ())
        self.paths: list[str] = []
        known = earlier._plain if earlier else {}
        self._plain: dict[int, tuple[object, int]] = dict(known)

        def is_known(part: Part) -> bool:
            if type(part.value) is Packed:  # A SharedList never changes.
                return True
            return id(part.value) in known and known[id(part.value)][1] == len(part.value)

        parts = walk(job, "job", is_known, self.libraries)
        for part in itertools.islice(parts, _MOST_PARTS):
            self._add(part)
        if next(parts, None) is not None:
            self.obstacle = f"the dataset leads to more than {_MOST_PARTS:,} objects"

    def _add(self, part: Part) -> None:
        value, kind = part.value, part.kind
        if obstacle := _obstacle_in(part):
            self.obstacle = self.obstacle or f"{name_of(part)} {obstacle}"
        elif kind is Kind.SHARED_MEMORY:
            self.shared[name_of(part)] = value
        elif kind is Kind.GENERATOR:
            self.generators[name_of(part)] = value
        elif kind is Kind.FILE:
            self._add_paths([getattr(value, "name", None)] if value.readable() else [])
        elif file := _mapped_file(part):
            self.paths.append(file)
        elif issubclass(type(value), CachedDataset):
            self.caches[name_of(part)] = value
        else:
            if is_large(value):
                self._plain[id(value)] = value, len(value)
            elif type(value) in (list, tuple, dict):
                self._add_paths(value.values() if type(value) is dict else value)
            else:
                self._add_paths([value])
            return
        while part.parent is not None:  # The containers around it hold more than plain data.
            part = part.parent
            self._plain.pop(id(part.value), None)

    def _add_paths(self, values: Any) -> None:
        self.paths += [os.path.abspath(value) for value in values if _may_be_a_path(value)]
