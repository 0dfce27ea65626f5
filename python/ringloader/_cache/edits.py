"""A check for edits of a dataset that is quick enough for every hit.

It saves what the objects of a walk hold, and the engine compares that by identity. An edit is
only a reason to walk again. Of a large list or array, it covers the length and the row that is
asked for.
"""

import collections
import contextlib
import ctypes
import functools
import gc
import itertools
import numbers
import os
import pathlib
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._core import ITEMS, MEMORY, REFERENTS, RESULT, ROW, VARIABLE
from .._inspect import program
from .._inspect.objects import Kind, Part

# Costs are in nanoseconds for each check.
_FOR_OBJECTS, _FOR_BULK_DATA = 20_000, 4_000
_ENTRY, _CALL, _DICT_ITEM, _LIST_ITEM, _BYTE = 15, 200, 5, 0.4, 0.03
_MOST_SMALL_ITEMS, _MOST_SMALL_BYTES = 64, 512
_MOST_NAMES = 8
_MOST_ROW_BYTES, _MOST_SAVED_BYTES = 64, 32 << 20

_SHOWN_BY_REFERENTS = (types.FunctionType, functools.partial, type(functools.cache(int)))
_SEQUENCES = (set, collections.deque)
_ABSENT = object()


class _Entry(NamedTuple):
    kind: int
    target: Any
    saved: Any
    detail: Any
    pattern: str
    names_keys: bool = False  # The target is a dict of attributes.


def is_under(pattern: str, patterns: Iterable[str]) -> bool:
    """A pattern that ends in "$" stands for a part without what is in it."""
    inside = pattern + "$"
    return any(
        inside.startswith((f"{one}$", f"{one}.", f"{one}[")) or inside == one for one in patterns
    )


def _saved(kind: int, target: Any, detail: Any) -> Any:
    if kind == REFERENTS:
        return gc.get_referents(target)
    if kind == VARIABLE:
        return [target[detail]] if detail in target else []
    if kind == MEMORY:
        return target.tobytes() if type(target) is np.ndarray else bytes(memoryview(target))
    if kind == RESULT:
        return target()
    if isinstance(target, dict):
        return [*itertools.chain.from_iterable(dict.items(target))]
    return list.copy(target)


def _is_number(value: object) -> bool:
    return issubclass(type(value), numbers.Number)


def _files_named_by(value: Any) -> list[bytes]:
    names = value if type(value) in (tuple, list) and len(value) <= _MOST_NAMES else [value]
    are_texts = all(issubclass(type(one), (str, pathlib.PurePath)) for one in names)
    return list(map(os.fsencode, names)) if are_texts and all(map(os.path.isfile, names)) else []


def _differences(entry: _Entry, now: Any, named: set[bytes] | None) -> dict[str, bool]:
    """The patterns that have been edited, and for each whether that looks like counting. With
    `named`, so does noting the names of files, which are added to it."""
    kind, target, before, _, pattern, names_keys = entry
    if kind == MEMORY:
        return {pattern: 0 < entry.detail <= 8 or len(now) <= _MOST_ROW_BYTES}
    if kind == RESULT:
        return {pattern: target.func is _tensor_state and 0 < len(now[-1]) <= _MOST_ROW_BYTES}
    if (
        kind == ITEMS
        and isinstance(target, dict)
        and (names_keys or len(now) <= 2 * _MOST_SMALL_ITEMS)
    ):
        old, new = (dict(zip(flat[::2], flat[1::2], strict=True)) for flat in (before, now))
        found: dict[str, bool] = {}
        for key in old.keys() | new.keys():
            was, value = old.get(key, _ABSENT), new.get(key, _ABSENT)
            if was is not value:
                name = f"{pattern}.{key}" if names_keys else f"{pattern}[{key!r}]"
                is_number = _is_number(was) or (was is _ABSENT and not names_keys)
                found[name] = is_number and _is_number(value) and bool(was != value)
                if names_keys and named is not None and (files := _files_named_by(value)):
                    named.update(files)
                    found[name] = True
        is_plain = all(type(key) in (int, str) for key in new)
        if not names_keys and (old.keys() != new.keys() or not is_plain):
            found[pattern + "$" * is_plain] = all(found.values())
        return found
    known = set(map(id, before))
    added = [value for value in now if id(value) not in known]
    is_log = type(target) is list and len(added) == 1 and isinstance(added[0], (str, os.PathLike))
    is_counting = is_log or all(map(_is_number, added))
    if kind == VARIABLE or type(target) is types.CellType:
        is_counting = is_counting and all(map(_is_number, before)) and before != now
    return {pattern: is_counting}


def _identity_in_slot(slot: Any, owner: object) -> int | None:
    with contextlib.suppress(AttributeError):
        return id(slot.__get__(owner))
    return None


def _tensor_state(_torch: Any, tensor: Any, is_read: bool) -> tuple[Any, ...]:
    """It is given the module, since an import would take longer than the rest."""
    with _torch.without_overrides():
        address, size = tensor.data_ptr(), tensor.nbytes * (is_read and tensor.is_contiguous())
        return address, _torch.edit_count(tensor), ctypes.string_at(address, size) if size else b""


class Edits:
    """`length` is the dataset's. The nearest parts come first, for as long as the costs allow."""

    def __init__(self, parts: Sequence[Part], length: int) -> None:
        self.entries: list[_Entry] = []
        self.is_as_made = bool(parts)  # No edit has been found.
        self._length = length
        self._left: list[float] = [_FOR_OBJECTS, _FOR_BULK_DATA]
        self._seen: set[int] = set()
        self._held: list[object] = []
        self._owners = {id(part.parent.value) for part in parts if part.parent is not None}
        for part in parts:
            is_bulk = "[*]" in part.pattern
            if self._left[is_bulk] > 0 and part.kind not in (Kind.PROXY, Kind.FILE):
                self._add_part(part, is_bulk)

    def take(self, indices: Iterable[int], named: set[bytes] | None = None) -> dict[str, bool]:
        """What has been edited since the last call, as `_differences` gives it."""
        edited: dict[str, bool] = {}
        for index in indices:
            at = -1
            while (at := _core.first_edited(self.entries, index, at + 1)) >= 0:
                self.is_as_made = False
                for pattern, is_counting in self._renew(at, named).items():
                    edited[pattern] = is_counting and edited.get(pattern, True)
        return edited

    def _renew(self, at: int, named: set[bytes] | None) -> dict[str, bool]:
        kind, target, _, detail, pattern, names_keys = entry = self.entries[at]
        if kind == RESULT and detail is not None:
            self.entries[at] = entry._replace(saved=target())
            return {pattern: detail}
        now = _saved(kind, target, detail)
        found = _differences(entry, now, named)
        self.entries[at] = entry._replace(saved=now)
        # To save a large object anew after each load would take too long. A walk brings it back.
        if kind == MEMORY and len(now) > 8 * _MOST_SMALL_BYTES:
            self.entries[at] = _Entry(RESULT, bool, False, None, pattern)
        elif kind in (ITEMS, ROW) and not names_keys and len(now) > 4 * _MOST_SMALL_ITEMS:
            length = functools.partial((dict if isinstance(target, dict) else list).__len__, target)
            self.entries[at] = _Entry(RESULT, length, length(), all(found.values()), pattern)
        return found

    def _add(
        self,
        cost: float,
        is_bulk: bool,
        kind: int,
        target: Any,
        pattern: str,
        detail: Any = None,
        names_keys: bool = False,
    ) -> bool:
        if cost > self._left[is_bulk]:
            return False
        self._left[is_bulk] -= _ENTRY + cost
        self.entries.append(
            _Entry(kind, target, _saved(kind, target, detail), detail, pattern, names_keys)
        )
        return True

    def _add_call(
        self, is_bulk: bool, pattern: str, function: Callable[..., Any], *arguments: Any
    ) -> None:
        self._add(_CALL, is_bulk, RESULT, functools.partial(function, *arguments), pattern)

    def _add_part(self, part: Part, is_bulk: bool) -> None:
        value, pattern, kind = part.value, part.pattern, type(part.value)
        self._add_place(part, is_bulk)
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        self._held.append(value)
        torch = sys.modules.get("torch")
        if issubclass(kind, (list, dict, tuple)):
            self._add_container(value, pattern, is_bulk)
        elif torch and issubclass(kind, torch.Tensor):
            if (
                part.kind is not Kind.UNREADABLE
                and value.layout is torch.strided
                and not value.is_nested
            ):
                is_read = value.is_cpu and value.nbytes <= 8 * _MOST_SMALL_BYTES
                from .. import _torch

                self._add_call(is_bulk, pattern, _tensor_state, _torch, value, is_read)
        elif issubclass(kind, _SEQUENCES) and len(gc.get_referents(value)) > _MOST_SMALL_ITEMS:
            self._add_call(is_bulk, pattern, len, value)
        elif issubclass(kind, _SEQUENCES) or (
            kind in _SHOWN_BY_REFERENTS and id(value) in self._owners
        ):
            self._add(_CALL / 4, is_bulk, REFERENTS, value, pattern)
        elif kind is not bytes:
            self._add_memory(value, pattern, is_bulk)
        if kind is types.FunctionType:
            self._add_function(value, pattern, is_bulk)
        self._add_attributes(part, is_bulk)

    def _add_place(self, part: Part, is_bulk: bool) -> None:
        """For a part that is held by a slot, or by an object that shows only some attributes."""
        owner = part.parent.value if part.parent and not part.is_global else None
        name = part.pattern.rpartition(".")[2]
        for cls in program.of_class(type(owner), "__mro__"):
            namespace = program.of_class(cls, "__dict__")
            if "_walked" in namespace and name in program.attributes(owner):
                self._add(_ENTRY, is_bulk, VARIABLE, program.attributes(owner), part.pattern, name)
            elif (
                "__slots__" in namespace and type(namespace.get(name)) is types.MemberDescriptorType
            ):
                self._held.append(part.value)
                self._add_call(is_bulk, part.pattern, _identity_in_slot, namespace[name], owner)

    def _add_attributes(self, part: Part, is_bulk: bool) -> None:
        value, pattern, kind = part.value, part.pattern, type(part.value)
        if issubclass(kind, type):
            if not program.is_own_class(value):
                return
            [namespace] = gc.get_referents(program.of_class(value, "__dict__"))
            pattern = program.class_name(value)
        elif issubclass(kind, types.ModuleType):
            if not program.is_own_module(value):
                return
            namespace = program.attributes(value)
            pattern = program.module_name(namespace.get("__name__"))
        elif program.of_class(kind, "__dictoffset__") and not hasattr(kind, "_walked"):
            if not (id(value) in self._owners or program.is_own_class(kind)):
                return
            namespace = program.attributes(value)
        else:
            return
        self._add(_DICT_ITEM * len(namespace), is_bulk, ITEMS, namespace, pattern, names_keys=True)

    def _add_function(self, function: types.FunctionType, pattern: str, is_bulk: bool) -> None:
        code, namespace = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add(_ENTRY, is_bulk, REFERENTS, cell, f"{pattern}.{name}")
        if program.is_own_namespace(namespace):
            if id(function) not in self._owners:
                self._add(_CALL / 4, is_bulk, REFERENTS, function, pattern)
            module, read = program.module_name(namespace.get("__name__")), program.read_code(code)
            for name in read.names:
                self._add(_ENTRY, is_bulk, VARIABLE, namespace, f"{module}.{name}", name)
            for name in read.variables:
                self._add_call(is_bulk, f"os.environ[{name!r}]", os.environ.get, name)

    def _add_container(self, items: Any, pattern: str, is_bulk: bool, depth: int = 0) -> None:
        base: Any = next(base for base in (list, dict, tuple) if isinstance(items, base))
        length = base.__len__(items)
        is_large = length > _MOST_SMALL_ITEMS
        is_bulk |= is_large
        cost = length * (_DICT_ITEM if base is dict else _LIST_ITEM)
        if cost > self._left[is_bulk]:
            if base is list and length == self._length:
                self._add(0, False, ROW, items, pattern)
            elif base is not tuple and not depth:
                self._add_call(False, pattern, base.__len__, items)
            return
        if base is not tuple:
            self._add(cost, is_bulk, ITEMS, items, pattern)
        # The walk makes no parts of the small containers inside a large one.
        if (is_large or depth) and depth < 2:
            inside = list(dict.values(items) if base is dict else base.__iter__(items))
            rows = itertools.chain.from_iterable(one for one in inside if type(one) is tuple)
            for one in itertools.chain(inside, rows):
                if type(one) in (list, dict) and self._left[True] > 0:
                    self._add_container(one, pattern, True, depth + 1)

    def _add_memory(self, value: Any, pattern: str, is_bulk: bool) -> None:
        if issubclass(type(value), np.ndarray):
            value = np.asarray(value)
            while not value.flags.forc and isinstance(value.base, np.ndarray):
                value = np.asarray(value.base)
            value = value if value.flags.c_contiguous else value.T
            if not value.flags.c_contiguous or not (value.flags.writeable or value.size < 4096):
                return
            size, rows = value.nbytes, len(value) if value.ndim else 0
        elif program.is_own_class(type(value)) and not isinstance(value, ctypes.Structure):
            return
        else:
            try:
                with memoryview(value) as view:
                    size, rows = view.nbytes, len(view) if view.ndim else 0
                    if view.readonly or not view.c_contiguous:
                        return
            except (TypeError, ValueError, NotImplementedError):
                return
        cost, is_bulk = _CALL / 2 + size * _BYTE, is_bulk or size > _MOST_SMALL_BYTES
        has_rows = rows == self._length and 0 < size <= min(
            _MOST_SAVED_BYTES, rows * _MOST_ROW_BYTES
        )
        if not self._add(cost, is_bulk, MEMORY, value, pattern, 0) and has_rows:
            self._add(_CALL / 2, False, MEMORY, value, pattern, size // rows)
