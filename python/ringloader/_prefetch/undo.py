"""Takes back what loading has done to a worker's copy of the dataset, such as a count or a memo.

A checkpoint has a shallow copy of each small object. Large objects are only hashed, so a change to
one of them is noticed but cannot be taken back.
"""

import collections
import contextlib
import functools
import io
import mmap
import operator
import os
import sys
import types
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _torch
from .._inspect import program
from .._inspect.installed import InstalledState
from .._inspect.layout import layout_of
from .._inspect.objects import Comparison, Kind, Part, Snapshot, walk
from .._random import states
from .._random.draws import has_company
from .inputs import is_large, is_outside_state, name_of

_MOST_COPIED_BYTES = 1 << 16
_SEQUENCES = (list, collections.deque)
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_tell = operator.methodcaller("tell")
_EMPTY = object()  # The reading of a slot or a cell that has not been set.
_CLOSED = "a file has been closed"


class _Place(NamedTuple):
    """Where something can change, and how to read it, compare two readings and put one back."""

    owner: Any
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    is_same: Callable[[Any, Any], bool] = operator.eq


_FileIds = set[tuple[int, int]]
_Readings = list[tuple[_Place, Any]]


def _are_identical(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _pairs(mapping: Mapping[Any, Any], base: Any = dict) -> list[Any]:
    """All the keys and then all the values, in one list that is quick to compare."""
    return [*base.keys(mapping), *base.values(mapping)]


def _as_items(pairs: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(pairs, pairs[len(pairs) // 2 :], strict=False)


def _mapping(mapping: Any, base: Any = dict) -> _Place:
    def write(mapping: Any, pairs: list[Any]) -> None:
        keys, held = pairs[: len(pairs) // 2], _pairs(mapping, base)
        # A module's globals must not be missing for a moment, so only new keys are removed.
        in_order = len(pairs) <= len(held) and _are_identical(keys, held[: len(keys)])
        for key in held[len(keys) * in_order : len(held) // 2]:
            base.__delitem__(mapping, key)
        for key, value in _as_items(pairs):
            base.__setitem__(mapping, key, value)

    return _Place(mapping, functools.partial(_pairs, base=base), write, _are_identical)


def _sequence(items: Any, base: Any) -> _Place:
    def write(items: Any, saved: list[Any]) -> None:
        base.clear(items)
        base.extend(items, saved)

    return _Place(items, lambda items: [*base.__iter__(items)], write, _are_identical)


def _write_class(cls: type, pairs: list[Any]) -> None:
    saved, now = dict(_as_items(pairs)), dict(vars(cls))
    for name in now.keys() - saved.keys():
        type.__delattr__(cls, name)
    for name in (name for name in saved if now.get(name, _EMPTY) is not saved[name]):
        type.__setattr__(cls, name, saved[name])


def _slot(owner: object, slot: Any) -> _Place:
    def read(owner: object) -> object:
        with contextlib.suppress(AttributeError, ValueError):
            return slot.__get__(owner)
        return _EMPTY

    def write(owner: object, value: object) -> None:
        slot.__delete__(owner) if value is _EMPTY else slot.__set__(owner, value)

    return _Place(owner, read, write, operator.is_)


def _numbers_of(value: Any) -> np.ndarray[Any, Any] | None:
    """The memory of an array or a tensor, if it can be written."""
    if issubclass(type(value), np.ndarray):
        return np.asarray(value) if value.flags.writeable and not value.dtype.hasobject else None
    if type(value) in _TENSORS and value.is_cpu and _torch.is_plain_memory(value):
        return torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
    return np.frombuffer(value, np.uint8) if type(value) is bytearray else None


def _write_numbers(value: Any, saved: bytes) -> None:
    if type(value) is bytearray:
        value[:] = saved
    elif (array := _numbers_of(value)) is not None and array.nbytes == len(saved):
        array[...] = np.frombuffer(saved, array.dtype).reshape(array.shape)


def _is_bulk(part: Part) -> bool:
    """Whether it is an array that is too large to copy, or one of too many."""
    numbers = _numbers_of(part.value)
    return numbers is not None and (numbers.nbytes > _MOST_COPIED_BYTES or "[*]" in part.pattern)


def _is_on_disk(part: Part) -> bool:
    """A write to such a file is a change of the inputs, which the parent judges."""
    kind = type(part.value)
    return kind is mmap.mmap or (part.kind is Kind.FILE and kind not in (io.BytesIO, io.StringIO))


def _has_own_position(file: Any, inherited: _FileIds) -> bool:
    if type(file) in (mmap.mmap, io.BytesIO, io.StringIO):
        return True
    with contextlib.suppress(OSError):
        status = os.fstat(file.fileno())
        return (
            bool(file.readable() and file.seekable())
            and (status.st_dev, status.st_ino) not in inherited
        )
    return False


def _places_in(part: Part, inherited: _FileIds) -> Iterator[_Place]:
    value, kind = part.value, type(part.value)
    if part.kind is Kind.GENERATOR and states.can_read(value):
        yield _Place(value, states.state_of, states.set_state)
    elif part.kind is Kind.FILE or kind is mmap.mmap:
        if _has_own_position(value, inherited):
            yield _Place(value, _tell, kind.seek)
    elif _numbers_of(value) is not None:
        if not _is_bulk(part):
            yield _Place(value, lambda one: np.asarray(_numbers_of(one)).tobytes(), _write_numbers)
    elif issubclass(kind, type):
        if program.is_own_class(value):
            yield _Place(value, lambda cls: _pairs(dict(vars(cls))), _write_class, _are_identical)
    elif kind is types.FunctionType:
        if program.is_own_namespace(value.__globals__):
            yield from map(_mapping, (value.__globals__, vars(value)))
            contents = vars(types.CellType)["cell_contents"]
            yield from (_slot(cell, contents) for cell in value.__closure__ or ())
    else:
        for base in (collections.OrderedDict, dict):
            if issubclass(kind, base):
                yield _mapping(value, base)
                break
        # A set is not among them, since its order could not be put back.
        yield from (_sequence(value, one) for one in _SEQUENCES if issubclass(kind, one))
        if program.is_own_module(value):
            yield _mapping(program.attributes(value))
        elif part.has_attributes:
            yield from _attributes_of(value)


def _attributes_of(value: object) -> Iterator[_Place]:
    layout = layout_of(type(value))
    if not layout.name.startswith("ringloader."):  # Its caches and pools are meant to last.
        yield _mapping(program.attributes(value))
        yield from (_slot(value, slot) for _, slot in layout.slots)


def _put_back(readings: _Readings) -> None:
    for place, saved in readings:
        place.write(place.owner, saved)


def _difference(before: Snapshot, after: Snapshot, but_for: Container[str] = ()) -> str | None:
    changed, unread = before.compare(after)
    comparison = Comparison([pattern for pattern in changed if pattern not in but_for], unread)
    return None if comparison.unchanged else str(comparison).removeprefix("job.")


class Undo:
    """Holds a checkpoint of a job. Its methods return what they cannot take back, if anything."""

    def __init__(self, job: Any, libraries: set[str], inherited: _FileIds) -> None:
        """Other processes share the positions of the `inherited` files."""
        self._job = types.SimpleNamespace(**job._walked())
        self._watch_packages(libraries)
        self._inherited = inherited
        self._fixed: set[int] = set()
        self._hashes: list[tuple[object, Snapshot]] = []
        self._fix(lambda part: is_large(part.value) or _is_bulk(part))
        self._take_checkpoint()

    def _watch_packages(self, libraries: set[str]) -> None:
        """Checkpoints hold their generators. All else in them has to stay as it is now."""
        self.installed = InstalledState(libraries)
        self._imports = len(sys.modules), libraries
        generators = self.installed.snapshot.generators
        found = {part.path: part.value for part in generators if states.can_read(part.value)}
        self._first_states = states.capture(found)
        vars(self._job).update(found)

    def _change_in_packages(self) -> str | None:
        shared = self.installed.snapshot.shared_memory  # The parent judges that.
        drawn = {name: self._first_states[name] for name in states.changed(self._first_states)}
        with states.preserved({name: generator for name, (generator, _) in drawn.items()}):
            states.restore(drawn)
            return self.installed.change({part.pattern for part in shared})

    def _is_ignored(self, part: Part) -> bool:
        return id(part.value) in self._fixed or is_outside_state(part)

    def _fix(self, is_too_large: Callable[[Part], bool]) -> None:
        """Hashes these parts now, and leaves them out of all checkpoints."""
        found = types.SimpleNamespace()

        def ignore(part: Part) -> bool:
            if not self._is_ignored(part) and is_too_large(part):
                self._fixed.add(id(part.value))
                setattr(found, name_of(part), part.value)
            return self._is_ignored(part)

        collections.deque(walk(self._job, "job", ignore), 0)
        self._hashes.append((found, Snapshot(found, "job", is_outside_state)))

    def _take_checkpoint(self) -> None:
        self._before = Snapshot(self._job, "job", self._is_ignored)
        parts = list(walk(self._job, "job", self._is_ignored))
        self._on_disk = {part.pattern for part in parts if _is_on_disk(part)}
        places = (place for part in parts for place in _places_in(part, self._inherited))
        # Many functions have the same globals.
        unique = {id(one.owner if type(one.owner) is dict else one): one for one in places}
        self._saved = [(place, place.read(place.owner)) for place in unique.values()]

    def _changes(self) -> _Readings | None:
        """The saved readings that no longer hold. None if a file has been closed."""
        if any(place.read is _tell and place.owner.closed for place, _ in self._saved):
            return None
        return [(one, old) for one, old in self._saved if not one.is_same(one.read(one.owner), old)]

    def _go_back(self, changes: _Readings, reads_large: bool) -> str | None:
        _put_back(changes)
        now = Snapshot(self._job, "job", self._is_ignored)
        difference = _difference(self._before, now, self._on_disk)
        for large, before in self._hashes if reads_large else ():
            difference = difference or _difference(before, Snapshot(large, "job", is_outside_state))
        return difference or self._change_in_packages()

    def rewind(self) -> str | None:
        """Goes back to the checkpoint."""
        changes = self._changes()
        return _CLOSED if changes is None else self._go_back(changes, reads_large=True)

    def rehearse(self, libraries: set[str], reads_large: bool) -> str | None:
        """Goes back to the checkpoint, sees whether all is as it was, returns to the present, and
        takes a new checkpoint."""
        if (changes := self._changes()) is None:
            return _CLOSED
        if changes and has_company():
            return "the dataset has changed, and another thread may be using it"
        present = [(place, place.read(place.owner)) for place, _ in changes]
        try:
            difference = self._go_back(changes, reads_large)
        finally:
            _put_back(present)
        if has_imported := self._imports != (len(sys.modules), libraries):
            self._watch_packages(libraries)
        if len(self._hashes) == 1:  # Arrays that the first batch has loaded are meant to stay.
            self._fix(_is_bulk)
        elif not (changes or has_imported):
            return difference
        self._take_checkpoint()
        return difference
