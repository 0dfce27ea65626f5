"""Notices that loads have changed a variable on which samples depend, and takes that back."""

import collections
import contextlib
import itertools
import operator
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from .._inspect.objects import Snapshot
from .._random.draws import has_company
from .._signals import IgnoringErrors
from .flow import Flow
from .holders import ABSENT, MOST_ITEMS, Holder, has
from .items import (
    BUFFERS,
    OPENED_IMAGE,
    finishes_itself,
    is_rewritten,
    may_be_unfinished,
    numbers_its_keys,
)
from .tables import SCALARS
from .values import ALL, ITEM

_CONTAINERS = (dict, list, set, collections.deque)
_SETTERS = ("setattr", "vars", "__dict__")
_MOST_DEPTH = 3
_MOST_FOLLOWED = 256  # The variables that each load looks at.


def is_data(value: Any) -> bool:
    return has(value, ("__getitem__", "PIL.Image.Image"))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)


def _is_container(value: Any) -> bool:
    return issubclass(type(value), _CONTAINERS)


def _digest(value: Any) -> bytes:
    return Snapshot(value, quick=True).digest


def _thread_keys() -> set[Any]:
    return {key for one in threading.enumerate() for key in (one, one.ident, one.name)}


class _Copy:
    """What a container held, and with `is_deep` what the containers in it held."""

    def __init__(self, container: Any, is_deep: bool = False) -> None:
        self.container = container
        self._held = self._read()
        items = self.keyed(self._held).items() if is_deep else ()
        self._inner = {key: _Copy(one) for key, one in items if _is_container(one)}

    def _read(self) -> Any:
        container = self.container
        return dict(dict.items(container)) if isinstance(container, dict) else list(container)

    def keyed(self, held: Any = None) -> dict[Any, Any]:
        held = self._held if held is None else held
        if isinstance(self.container, set):
            return dict.fromkeys(held)
        return held if type(held) is dict else dict(enumerate(held))

    def now(self) -> dict[Any, Any]:
        return self.keyed(self._read())

    def _is_as_it_was(self) -> bool:
        old, new = self._held, self._read()
        pairs = [(old, new), *([(old.values(), new.values())] if type(old) is dict else [])]
        return len(old) == len(new) and all(all(map(operator.is_, *pair)) for pair in pairs)

    def changed_keys(self) -> set[Any]:
        changed = {key for key, one in self._inner.items() if one.changed_keys()}
        if self._is_as_it_was():
            return changed
        old, new = self.keyed(), self.now()
        same = {key for key in old.keys() & new.keys() if _is_same(old[key], new[key])}
        return changed | ((old.keys() | new.keys()) - same)

    def restore(self) -> None:
        for one in self._inner.values():
            one.restore()
        if not self._is_as_it_was():
            container = self.container
            container.clear()
            if isinstance(container, dict):
                for key, item in self._held.items():
                    container[key] = item
            else:
                (container.update if isinstance(container, set) else container.extend)(self._held)


class Variable:
    """One variable, with its value and that value's items as they were before some loads."""

    def __init__(self, holder: Holder, name: str, flow: Flow) -> None:
        self.holder, self.name, self._flow = holder, name, flow
        self.is_live = name in flow.live or (not holder.is_own and name in flow.assigned_live)
        self._is_edited, self._is_memo = name in flow.edited, name in flow.memos
        self.is_written = name in flow.assigned or (self._is_edited and not self._is_memo)
        self._value = value = holder.get(name)
        self._copy: _Copy | None = None
        self._length: int | None = None
        # Loads may edit a part of a library's object, such as a session's headers.
        is_librarys = not (holder.is_own or isinstance(holder.value, dict))
        is_filled = name in flow.filled and not (self._is_memo or type(value) is list)
        self._digest = _digest(value) if is_librarys and is_filled else None
        self._was_assigned = self._has_shrunk = self._holds_a_number = False
        if _is_container(value) and (flow.reads_contents(name) or name in flow.pruned):
            self._length = self._longest = len(value)
            is_small = self._length <= MOST_ITEMS
            only_grows = self._is_memo and isinstance(value, (dict, set))
            if is_small or (self._is_edited and not only_grows):
                self._copy = _Copy(value, is_small and self._is_edited and not self._is_memo)

    def lasting_change(self) -> str | None:
        """What loads would do to it that cannot be undone, in the words of a warning."""
        name, flow = self.name, self._flow
        if self._has_iterator():
            return "takes a part of each sample from the iterator"
        if self.is_live and name in flow.accumulated and has(self._value, BUFFERS):
            return "adds each sample to"
        if any(is_rewritten(self._value, one) for one in flow.rewrites if one.container == name):
            return "changes in place the items of"
        return "closes and replaces" if name in flow.swapped else None

    def _has_iterator(self) -> bool:
        """A file has a position that can be read, and is watched by that."""
        value = self.holder.get(self.name)
        if type(value) is collections.defaultdict and hasattr(value.default_factory, "__self__"):
            value = value.default_factory.__self__  # type: ignore[union-attr]
        elif isinstance(value, dict):
            value = next(reversed(dict.values(value)), None)
        elif type(value) in (list, tuple) and value:
            value = value[-1]
        return self.is_live and has(value, ["__next__"]) and not has(value, ["tell"])

    def look(self) -> None:
        """On a thread, it sees what the loads that are under way have stored, and may put back."""
        if not _is_same(self._value, value := self.holder.get(self.name)):
            self._was_assigned, self._holds_a_number = True, type(value) in (int, float)
        if self._length is not None:
            self._longest = max(longest := self._longest, length := len(self._value))
            self._has_shrunk |= length < longest

    @property
    def is_counter(self) -> bool:
        return self._holds_a_number and self._flow.is_counter(self.name)

    def add(self, step: int) -> None:
        """Moves a count. A time is left alone, since a load may wait for it."""
        if (value := self.holder.get(self.name)) is ABSENT:
            value = getattr(type(self.holder.value), self.name, None)
        if type(value) is int:
            self.holder.put(self.name, value + step)

    def may_have_disturbed(self, keys: list[Any], count: int) -> bool:
        """Whether `count` loads, of which those of `keys` have succeeded, have changed it in a way
        that others may have seen."""
        self.look()
        if self._digest is not None and self._digest != _digest(self._value):
            return True
        if not self.is_live:
            return False
        if self._was_assigned:
            return not self._is_made_whole()
        if self._length is None or not self._flow.reads_contents(self.name):
            return False
        if len(self._value) > self._length and numbers_its_keys(self._value):
            return True
        if self._is_memo:
            return self._has_shared_an_unfinished_item(keys, count)
        if self._copy is None:
            return False
        changed, live = self._copy.changed_keys(), self._flow.live
        if live.isdisjoint((self.name + ALL, self.name + ITEM)):  # It is read by constant keys.
            return bool((changed & live) - self._flow.assigned)
        if not (changed or self._has_shrunk):
            return False
        return not self._is_harmless(self._copy, changed, keys)

    def _is_made_whole(self) -> bool:
        """Whether it has been made on first use and in one step, as a client is."""
        value = self.holder.get(self.name)
        return (
            (self._value is None or self._value is ABSENT)
            and self.name in self._flow.made_once
            and not (value is None or value is ABSENT)
            and not (self._has_iterator() or has(value, OPENED_IMAGE))
            and not finishes_itself(value, self._flow)
            and not (self._is_edited and not self._is_memo and _is_container(value))
        )

    def _has_shared_an_unfinished_item(self, keys: list[Any], count: int) -> bool:
        if self._copy is not None:
            if not (new := self._copy.changed_keys()):
                return False
            items = self._copy.now()
        elif isinstance(items := self._value, dict):
            new = set(itertools.islice(reversed(items), max(0, len(items) - (self._length or 0))))
        else:
            return False
        new = {key for key in new if may_be_unfinished(dict.get(items, key), self.name, self._flow)}
        return 0 < len(new) < count and not self._are_private(new, items, keys)

    def _is_harmless(self, copy: _Copy, changed: set[Any], keys: list[Any]) -> bool:
        old, new, flow = copy.keyed(), copy.now(), self._flow
        if isinstance(self._value, (dict, set)):
            if not (self._is_edited or self.name + ALL in flow.tested):
                # It may be another function's memo, whose keys are no constants.
                return changed.isdisjoint((old.keys() & new.keys()) | flow.assigned)
        elif self.name in flow.taken and (items := [*old.values(), *new.values()]):
            # A pool lends each of its objects to one thread at a time.
            return not any(type(one) in SCALARS or is_data(one) for one in items)
        is_read_whole = self.name + ALL in flow.live
        if (
            not (is_read_whole or self.name in flow.indexed | flow.taken)
            and type(self._value) is list
        ):
            # It is only asked whether it has an item, as a list of samples to skip is.
            added = [new.get(place, ABSENT) for place in changed]
            return all(type(one) in SCALARS and one in keys for one in added)
        return not is_read_whole and bool(changed) and self._are_private(changed, new, keys)

    def _are_private(self, changed: set[Any], items: dict[Any, Any], keys: list[Any]) -> bool:
        """Whether each load has had an item of its own, under its key or its thread."""
        with contextlib.suppress(TypeError):  # A key may be a list.
            is_by_key = len(keys) > 1 and changed <= set(keys) <= items.keys()
            return is_by_key or changed <= _thread_keys()
        return False

    def undo(self) -> None:
        """A memo is put back too, since it may have been given wrong items."""
        is_edited = self._is_edited or numbers_its_keys(self._value)
        if not (self.is_written or is_edited) and has_company():
            return  # The change may be that of the program's own thread.
        value = self._value
        if self.holder.get(self.name) is not value:
            self.holder.put(self.name, value)
        if self._copy is not None:
            self._copy.restore()
        elif is_edited and self._length is not None and isinstance(value, dict):
            for key in [*itertools.islice(value, self._length, None)]:
                del value[key]


def _names_in(holder: Holder, flow: Flow) -> set[str]:
    """A library changes its own objects as it likes, so only what the program sets there counts."""
    if holder.is_per_sample or (holder.is_one_of_many and not holder.is_own):
        return set()
    if not (holder.is_own or isinstance(holder.value, dict)):
        return (flow.assigned_live | flow.filled) & holder.held.keys()
    names = (flow.assigned | flow.edited | flow.filled) & holder.held.keys()
    if holder.is_own and not holder.is_one_of_many:
        names |= flow.live & holder.held.keys()
    if has(holder.value, ["__getitem__"]) or not (holder.is_one_of_many or holder.is_function):
        sets_any = holder.is_own and not (holder.is_one_of_many or flow.live.isdisjoint(_SETTERS))
        new = flow.live if sets_any else flow.assigned_live
        names |= {name for name in new if name.isidentifier()}  # It may get them.
    return names


def _variables_in(holder: Holder, flow: Flow, depth: int = 0) -> Iterator[Variable]:
    """The constant keys of a dict that loads fill are variables too."""
    for name in sorted(_names_in(holder, flow)):
        yield Variable(holder, name, flow)
        is_filled = name in flow.filled and name not in flow.memos and depth < _MOST_DEPTH
        if is_filled and isinstance(value := holder.get(name), dict):
            yield from _variables_in(Holder.of_dict(value), flow, depth + 1)


class Variables:
    """Those of these holders that loads may read or change."""

    def __init__(self, holders: Iterable[Holder], flow: Flow) -> None:
        objects = (holder for holder in holders if not _is_container(holder.value))
        self.all = [one for holder in objects for one in _variables_in(holder, flow)]
        self.written = [one for one in self.all if one.is_written and one.is_live]
        self.written.sort(key=lambda one: one.name not in one.holder.held)

    def look(self) -> None:
        for variable in self.written[:_MOST_FOLLOWED]:
            variable.look()

    def disturbing(self, keys: list[Any], count: int) -> list[Variable]:
        found = [one for one in self.all if one.may_have_disturbed(keys, count)]
        tables = (one.holder.get(one.name) for one in self.all if found)
        threads = _thread_keys() if found else ()
        private = {id(one.get(key)) for one in tables if type(one) is dict for key in threads}
        return [one for one in found if id(one.holder.value) not in private]

    def undo(self) -> None:
        for variable in self.all:
            with IgnoringErrors():
                variable.undo()
