"""Looks for shared state in more records than can be walked, or watched one by one."""

import gc
import itertools
import types
from collections.abc import Collection, Iterable
from typing import Any

from .._inspect import program
from .._random import states
from .holders import has
from .loading_code import LoadingCode

SCALARS = {type(None), bool, int, float, str, bytes}
NOT_SHARED = ("_thread._local", "socketserver.BaseServer")
_HANDLES = ("close", "seek", "grab")
_CONTAINERS = (list, tuple, dict, set, frozenset, types.SimpleNamespace)
_SAMPLED_RECORDS = 256


def _by_class(items: list[Any]) -> Iterable[list[Any]]:
    kinds = set(map(type, items))
    for kind in kinds - SCALARS:
        yield items if len(kinds) == 1 else [item for item in items if type(item) is kind]


def _may_be_filled(record: Any, code: LoadingCode) -> bool:
    """Whether loads may store something in records like this one."""
    if isinstance(record, list):
        return type(None) in map(type, record)
    if isinstance(record, dict):
        return any(
            dict.get(record, name, None if name in code.lazy else 0) is None
            for name in code.stored_keys
        )
    kind = type(record)
    names = set(program.attributes(record))
    for member in vars(kind).values() if program.is_own_class(kind) else ():
        method = member.fget if type(member) is property else member
        names.update(method.__code__.co_names if type(method) is types.FunctionType else ())
    return has(record, code.stored_attributes) or not names.isdisjoint(code.stored_attributes)


class Records:
    def __init__(self) -> None:
        self.count = 0
        self._groups: list[list[Any]] = []
        self._watched: list[Any] = []
        self._classes: set[type] = set()

    def search(self, table: Any, known: Collection[int]) -> tuple[Any, ...]:
        """What has to be walked: all the handles, generators and datasets at any depth, and some
        objects of each other class. The rest is looked through level by level, which is quick."""
        found: list[Any] = []
        seen, level, is_top = set(known), gc.get_referents(table), True
        self.count += len(level)
        while level:
            below = []
            for alike in _by_class(level):
                first, kind = alike[0], type(alike[0])
                if not is_top:
                    alike = [
                        one for at, one in {id(one): one for one in alike}.items() if at not in seen
                    ]
                    seen.update(map(id, alike))
                is_own, is_container = program.is_own_class(kind), issubclass(kind, _CONTAINERS)
                is_dataset = is_own and has(first, ["__getitem__"]) and not is_container
                if is_dataset or callable(first) or has(first, _HANDLES) or states.can_read(first):
                    found += alike
                    continue
                found += alike[:: len(alike) // _SAMPLED_RECORDS + 1]
                if (is_own or is_container) and not has(first, NOT_SHARED):
                    below += gc.get_referents(*alike)
                    self.add(alike)
            level, is_top = below, False
        return tuple(found)

    def add(self, alike: list[Any]) -> None:
        if alike and not isinstance(alike[0], tuple):
            self._groups.append(alike)

    def watch(self, code: LoadingCode) -> None:
        """Comes before a batch."""
        groups = [one for one in self._groups if _may_be_filled(one[0], code)]
        self._groups = []
        for record in itertools.chain.from_iterable(groups):
            self._watched += record, program.attributes(record)
        if groups:
            self._classes = self._held_classes()

    def _held_classes(self) -> set[type]:
        return set(map(type, gc.get_referents(*self._watched))) - SCALARS

    def have_changed(self) -> bool:
        """Whether an object of a new class has been stored in one of them."""
        return not self._held_classes() <= self._classes

    def remove(self, values: list[Any], names: Iterable[str]) -> None:
        """Takes these out of the records that hold them, which are then like the others."""
        unwanted = set(map(id, values))
        records = [one for one in self._watched if isinstance(one, dict)]
        for name in names:
            starts_as_none = any(dict.get(one, name, 0) is None for one in records)
            for record in records:
                if id(dict.get(record, name)) in unwanted:
                    record.update({name: None}) if starts_as_none else record.pop(name)
