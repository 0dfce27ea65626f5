"""Finds the state by which a dataset's loads would disturb each other on threads.

That is the position in a file, a private generator, a cursor or connection, and a variable that
loads both change and make samples from. Counters, logs and memos do no harm.

A walk takes too long for each batch. So this watches the places in which such state could appear,
and walks only what is new there. The whole walk is repeated as often as time allows.
"""

import collections
import itertools
import operator
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

from .._inspect import program
from .._inspect.objects import Kind, Part, Snapshot, walk
from .._random import states
from .._signals import IgnoringErrors, ordinary_errors
from .holders import MOST_ITEMS, Holder, has
from .items import BUFFERS, OPENED_IMAGE, finishes_itself
from .loading_code import LoadingCode
from .settings import CONFIGURABLE, Settings
from .shared_files import SharedFiles
from .tables import NOT_SHARED, SCALARS, Records
from .variables import Variable, Variables, is_data

_MOST_HOLDERS = 256
_MOST_FIRST_HOLDERS = 8192  # For the first batch.
_MOST_RECORDS, _MOST_RECORDS_SEARCHED_TWICE = 4096, 65536
_MOST_BUFFER_BYTES, _MOST_REUSED_BYTES = 1 << 24, 1 << 28
_MOST_PROBED_KEYS = 8
_MOST_BATCHES_REDONE = 2  # In a row, for one variable.
_MOST_PROBES = 3  # Of one variable.
_LOADING_PER_WALK = 100  # Repeated walks take this much less time than loading.
_CURSORS = ("fetchone", "grab", "read_row_group")  # Of databases, OpenCV's videos and Parquet.
_CONNECTIONS = ("recv", "getresponse", "retrbinary", "rollback")
_TABLES = (list, tuple, dict)
_MEMOIZED = ("functools._lru_cache_wrapper",)
_NO_BUFFERS = (
    *(f"builtins.{name}" for name in ("dict", "list", "set", "module", "type")),
    "collections.deque",
    "logging.Logger",
    "tqdm.std.tqdm",
    *NOT_SHARED,
)

Place = tuple[Holder, str]


def _position(file: Any) -> object:
    """None for a file from which no load can read at a position."""
    try:
        if not all(getattr(file, name, lambda: True)() for name in ("readable", "seekable")):
            return None
        return file.tell()
    except OSError:  # A text file that is being iterated does not tell.
        return object()
    except ordinary_errors():  # It has been closed.
        return None


def _is_cursor(part: Part) -> bool:
    """Whether it has a position that it does not tell. A library's pool lends each connection to
    one thread at a time, so only those in the program's own variables count."""
    value, owner = part.value, part.parent and part.parent.value
    if has(value, _CONNECTIONS):
        is_function = type(owner) is types.FunctionType
        return part.is_global or is_function or program.is_own_class(type(owner))
    return has(value, ["seek"]) or (has(value, _CURSORS) and not program.is_own_class(type(value)))


def _is_per_thread(part: Part) -> bool:
    """Whether it is kept under the id of a thread."""
    path = part.path
    return any(f"[{thread.ident}]" in path for thread in threading.enumerate())


def _getitems(kind: type) -> list[types.CodeType]:
    methods = (vars(base).get("__getitem__") for base in program.of_class(kind, "__mro__"))
    return [method.__code__ for method in methods if type(method) is types.FunctionType]


def _called_as(part: Part) -> str | None:
    """The name by which code calls a function, or None if it may be any."""
    if part.parent is not None and part.pattern.endswith((".fget", ".fset", ".__func__")):
        part = part.parent
    return part.pattern.rpartition(".")[2] if part.is_global else None


def _digests(variables: list[Place]) -> list[bytes]:
    values = (holder.read().get(name) for holder, name in variables)
    return [Snapshot(value, most_bytes=_MOST_REUSED_BYTES).digest for value in values]


class SharedState:
    """Watches a dataset from batch to batch. A copy of it is None."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.hazard: str | None = None  # What the dataset does that threads cannot share.
        self.changed: list[Variable] = []  # The live variables that the last loads have changed.
        self._streaks: dict[tuple[int, str], int] = {}  # In how many batches in a row.
        self._is_first = True
        self._settings = Settings()
        self._probes = collections.Counter[str]()
        self.counters: set[str] = set()  # Live ones on which samples have proved not to depend.
        self.folders: set[str] = set()  # So for those that loads both list and fill.
        self._writable: dict[int, Holder] = {}  # These are watched however many there are.
        self._walk_all(_MOST_FIRST_HOLDERS)
        self._buffers += self._reused()
        is_quick = self._records.count <= _MOST_RECORDS_SEARCHED_TWICE
        if is_quick and (self._is_partial or len(self._holders) > _MOST_HOLDERS):
            # What appears on first use is then seen also where no code says that it may.
            self._next_walk = 0.0
        # Native handles that are opened on first use can crash if several threads reach them.
        self.awaits_first_use = "hasattr" in self._code.names or bool(self._settings.watched)
        self.awaits_first_use |= any(
            value is None and not name.startswith("__")
            for holder in self._holders.values()
            if holder.is_own and not callable(holder.value)
            for name, value in holder.held.items()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def _walk_all(self, most_holders: int) -> None:
        self._most_holders = most_holders
        start = time.perf_counter()
        self._holders: dict[int, Holder] = {}
        self._generators: dict[str, Any] = {}
        self._files: dict[str, Any] = {}
        self._cursors: dict[str, Any] = {}
        self._buffers: list[Place] = []
        self._images: list[Any] = []  # Those that Pillow has opened, and may not have decoded.
        self._functions: dict[types.CodeType, str | None] = {}
        self._code = LoadingCode({})
        self._records = Records()
        self._is_partial = False
        self._walk(self.dataset)
        self._next_walk = (time.perf_counter() - start) * _LOADING_PER_WALK

    def _walk(self, root: object) -> None:
        samples, functions = [], len(self._functions)

        def is_left_out(part: Part) -> bool:
            value = part.value
            if id(value) in self._holders or has(value, NOT_SHARED):
                return True
            is_table = type(value) in _TABLES and len(value) > _MOST_RECORDS
            if is_table and part.parent is not None:
                self._is_partial = True
                self._watch(part)
                samples.append(Part(part, "", "[*]", self._records.search(value, self._holders)))
                return True
            return False

        for part in walk(root, ignore=is_left_out):
            if type(value := part.value) in SCALARS:
                continue
            if has(value, OPENED_IMAGE) and not self._is_per_sample(part):
                self._images.append(value)
            if part.kind is Kind.GENERATOR and states.can_read(value):
                self._generators[str(id(value))] = value
            elif has(value, ["seek"]) and has(value, ["tell"]):
                if not (part.parent and has(part.parent.value, BUFFERS)):  # An array's mapping.
                    self._files[str(id(value))] = value
            elif has(value, CONFIGURABLE):
                self._settings.watch(value)
            elif _is_cursor(part):
                self._cursors[str(id(value))] = value
            elif type(value) is types.FunctionType and program.is_own_namespace(value.__globals__):
                self._functions[value.__code__] = _called_as(part)
            elif has(value, ["torch.utils.data.dataset.Dataset"]):  # It may be a library's.
                self._functions |= dict.fromkeys(_getitems(type(value)))
            self._watch(part)
        for sample in samples:
            known = set(self._holders)
            self._walk(sample.value)
            is_per_sample = self._is_per_sample(sample)
            for key in self._holders.keys() - known:
                self._holders[key].is_one_of_many = True
                self._holders[key].is_per_sample = is_per_sample
        if len(self._functions) > functions:
            self._code = LoadingCode(self._functions)

    def _watch(self, part: Part) -> None:
        is_code = part.kind is Kind.CODE and "[*]" not in part.pattern
        if len(self._holders) >= self._most_holders and not is_code:
            self._is_partial = True
            self._records.add([part.value])
        elif (holder := Holder.of(part)) is not None:
            if len(holder.held) == MOST_ITEMS:
                self._records.add([part.value])
            holder.is_one_of_many = "[*]" in part.pattern
            holder.is_per_sample = self._is_per_sample(part)
            self._holders[id(holder.value)] = holder
            self._is_partial |= "[*]" in part.pattern or len(holder.held) == MOST_ITEMS
            if holder.is_own and "[*]" not in part.pattern:
                names = [name for name, one in holder.held.items() if self._is_buffer(one)]
                self._buffers += [(holder, name) for name in names]

    def _is_per_sample(self, part: Part) -> bool:
        """Whether it lies in a table that has a row for each sample of its dataset."""
        while (table := part.parent) is not None and table.parent is not None:
            if type(table.value) in _TABLES and len(table.value) > 1:
                owner = table.parent.value
                is_dataset = has(owner, ["__getitem__"]) and type(owner) not in _TABLES
                with IgnoringErrors():
                    if len(table.value) == len(owner if is_dataset else self.dataset):
                        return True
            part = table
        return False

    def _is_buffer(self, value: Any) -> bool:
        """Whether loads might fill it in place. A table with a row for each sample is a memo."""
        with IgnoringErrors():
            if has(value, BUFFERS) and getattr(value, "nbytes", 0) <= _MOST_BUFFER_BYTES:
                return len(value) not in (0, 1, operator.length_hint(self.dataset))
        return False

    def _reused(self) -> Iterator[Place]:
        """Libraries' objects that loads may fill and then read, as they would a buffer."""
        flow = self._code.flow
        for holder in self._holders.values():
            if holder.is_own and not holder.is_one_of_many:
                for name in flow.live & holder.held.keys():
                    value = holder.held[name]
                    if has(value, BUFFERS) and getattr(value, "shape", ())[:1] == (1,):
                        is_reused = value.ndim > 1  # It has one channel, and is no counter.
                    else:
                        is_other = program.is_own_class(type(value)) or has(value, _NO_BUFFERS)
                        is_reused = name in flow.reused and not is_other
                    if is_reused:
                        yield holder, name

    def _walk_what_is_new(self) -> list[Place]:
        """Returns the program's variables that have been given other data, and the fields of shared
        dicts that code has set through a local variable."""
        stored, new = [], []
        for holder in list(self._holders.values()):
            for key, value in holder.changes().items():
                if holder.is_own and is_data(value):
                    stored.append((holder, key))
                    self._buffers += [(holder, key)] * self._is_buffer(value)
                elif self._is_set_unseen(holder, key):
                    stored.append((holder, key))
                if holder.is_own and has(value, _CONNECTIONS):
                    self._cursors[str(id(value))] = value
                if type(value) not in SCALARS:
                    new.append(value)
        if new:
            self._walk(tuple(new))
        return stored

    def _is_set_unseen(self, holder: Holder, key: Any) -> bool:
        is_shared = type(holder.value) is dict and not (
            holder.is_per_sample or holder.is_one_of_many
        )
        return is_shared and key in self._code.flow.set_in_locals

    def begin_batch(self) -> bool:
        """False if the hazard is plain without loading."""
        self._begin_loads()
        self._at_start, self._memo_counts = self._variables, self._counts_by_function()
        self.awaits_first_use |= self._is_first and any(
            one.name in self._code.flow.tested for one in self._variables.written
        )
        self._is_first = False
        return self.hazard is None

    def _counts_by_function(self) -> dict[Any, Any]:
        values = (holder.value for holder in self._holders.values() if not holder.is_own)
        return {one: one.cache_info() for one in values if has(one, _MEMOIZED)}

    def _begin_loads(self) -> None:
        self._walk_what_is_new()
        while self._images:  # Threads that decode one image would ruin it.
            with IgnoringErrors():
                self._images.pop().load()
        self._positions = {key: (file, _position(file)) for key, file in self._files.items()}
        self._drawn = states.capture(self._generators)
        self._contents = dict(zip(self._buffers, _digests(self._buffers), strict=True))
        self._buffers = []  # One that every load fills shows itself in one batch.
        self._find_readers()
        self.hazard = self.hazard or self._code.hazard
        self._records.watch(self._code)
        holders = self._writable | self._holders
        self._variables = Variables(holders.values(), self._code.flow)
        self._writable = {
            id(one.holder.value): one.holder
            for one in self._variables.written
            if one.holder.is_own and one.name in one.holder.held
        }
        for one in self._variables.all:
            if change := one.lasting_change():
                self.blame(one.holder, one.name, change)
        self.files, self._settings.has_been_set = SharedFiles(), False
        self._start = time.perf_counter()

    def _holders_of(self, name: str) -> list[Holder]:
        """If there are none yet, the objects that may get such an attribute."""
        holders = self._holders.values()
        found = [holder for holder in holders if name in holder.held]
        if name in self._code.stored_in_self and all(callable(one.value) for one in found):
            found += [one for one in holders if one.is_own and not callable(one.value)]
        return found

    @property
    def awaits_cursor(self) -> bool:
        """Whether a load may yet open a native cursor, which several threads could crash."""
        return self._code.uses_cursors and any(
            {id(holder.held.get(name)) for holder in self._holders_of(name)} == {id(None)}
            for name in self._code.lazy
        )

    def load(self, key: Any) -> Any:
        variables = self._variables
        variables.look()
        try:
            with self.files.watching(), self._settings.watching():
                return self.dataset[key]
        finally:
            variables.look()

    @property
    def may_miss_items(self) -> bool:
        """Whether a load may have failed only because another was editing a memo or a setting."""
        return self._code.flow.may_miss_items or self._settings.has_been_set

    def has_changed_again(self) -> bool:
        """Whether one of the variables has been changed in batch after batch."""
        return max(self._streaks.values()) > _MOST_BATCHES_REDONE

    def _find_changed(self, keys: list[Any], count: int) -> None:
        changed = self._variables.disturbing(keys, count)
        self.changed = [one for one in changed if one.name not in self.counters]
        places = [(id(one.holder.value), one.name) for one in self.changed]
        self._streaks = {place: self._streaks.get(place, 0) + 1 for place in places}

    def undo(self) -> None:
        """Puts the variables back to where the batch found them."""
        self._at_start.undo()
        self.files.undo()
        for function, counts in self._memo_counts.items():
            if function.cache_info().misses != counts.misses:
                function.cache_clear()

    def check_first_use(self) -> bool:
        """Comes after the first load. False if the others must not follow."""
        buffers = list(self._contents)
        self.end_batch([], 1)
        self._buffers += buffers
        if self.hazard is None:
            self._begin_loads()
        return self.hazard is None

    def end_batch(self, keys: list[Any], count: int) -> None:
        """If it finds a hazard, it puts files and generators back. It may load `keys` again,
        which are the good ones of `count`."""
        self.awaits_first_use = False
        known = {*self._positions, *self._drawn}
        self._next_walk -= time.perf_counter() - self._start
        suspects = [one for one, old in self._contents.items() if _digests([one]) != [old]]
        holders, records = self._holders.copy(), self._records
        self._find_changed(keys, count)
        self.hazard = self.hazard or self.files.hazard
        live = self._code.flow.live
        suspects += [
            (holder, name)
            for holder, name in self._walk_what_is_new()
            if name not in live or not holder.is_own or (holder, name) in self._buffers
        ]
        self._find_unfinished_results(holders, count)
        self._blame(self._settings.changing(), "changes the settings of {}")
        if (self._next_walk < 0 and keys) or self._records.have_changed():
            self._walk_all(_MOST_HOLDERS)
            self._buffers = []
        new = [one for key, one in self._generators.items() if key not in self._drawn]
        drawn = [self._drawn[key][0] for key in states.changed(self._drawn)]
        handles = [one for key, one in (self._files | self._cursors).items() if key not in known]
        self._find_readers()
        self._blame(drawn + new, "draws from the random generator {}")
        self._find_scratch(suspects, keys)
        if self.hazard is not None:
            self._go_back(new + handles, holders)
            records.remove(new + handles, self._code.lazy)

    def _find_unfinished_results(self, known: dict[int, Holder], count: int) -> None:
        """A function that remembers an opened image gives it to several loads to decode."""
        counts = ((one, old, one.cache_info()) for one, old in self._memo_counts.items())
        shared = [
            one for one, old, new in counts if new.hits > old.hits and new.misses > old.misses
        ]
        if count < 2 or not shared:
            return
        made = [*self._images, *(one.value for at, one in self._holders.items() if at not in known)]
        if any(finishes_itself(one, self._code.flow) for one in made):
            self._blame(shared, "shares objects that their first use changes, through {}")

    def _go_back(self, new: list[Any], holders: dict[int, Holder]) -> None:
        """What the batch has opened or made is removed, so that the dataset makes it again."""
        states.restore(self._drawn)
        for part in list(self._parts_of(new)):
            while part.parent is not None and id(part.value) not in holders:
                part = part.parent
            if holder := holders.pop(id(part.value), None):
                holder.undo()
        for file, position in self._positions.values():
            if type(position) is int and _position(file) not in (position, None):
                file.seek(position)

    def _find_readers(self) -> None:
        """A file that has not moved counts too if the program's code seeks, as it may seek back."""
        self._blame(list(self._cursors.values()), "reads all its samples through {}")
        seeks = "seek" in self._code.names
        moved = [
            file
            for key, file in self._files.items()
            if (position := _position(file)) is not None
            and (seeks or position != self._positions.get(key, (file, 0))[1])
        ]
        self._blame(moved, "moves the position of {}")

    def _find_scratch(self, suspects: list[Place], keys: list[Any]) -> None:
        """Scratch data follows the latest key: it comes back to what it was when that key does."""
        suspects = [one for one in dict.fromkeys(suspects) if self._probes[one[1]] < _MOST_PROBES]
        if self.hazard is not None or not suspects or len(keys) < 2:
            return
        self._probes.update(name for _, name in suspects)
        read = self._code.read | self._code.flow.set_in_locals
        if not (suspects := [one for one in suspects if one[1] in read]):
            return

        def after(key: Any) -> list[bytes]:
            self.dataset[key]
            return _digests(suspects)

        with states.preserved(), IgnoringErrors():
            first = after(keys[0])
            others = map(after, keys[: 0 : -(len(keys) // _MOST_PROBED_KEYS + 1)])
            if other := next((one for one in others if one != first), None):
                for (holder, name), *seen in zip(
                    suspects, first, other, after(keys[0]), strict=True
                ):
                    if seen[0] == seen[2] != seen[1]:
                        self.blame(holder, name)

    def blame(
        self, holder: Holder, name: str, text: str = "keeps a part of each sample in"
    ) -> None:
        place = f"{{}}[{name!r}]" if isinstance(holder.value, dict) else f"{{}}.{name}"
        self._blame([holder.value], f"{text} {name if holder.is_function else place}")

    def _parts_of(self, values: list[Any]) -> Iterator[Part]:
        wanted = set(map(id, values))
        found = (part for part in walk(self.dataset) if id(part.value) in wanted)
        return itertools.islice(found, len(wanted))

    def _blame(self, values: list[Any], text: str) -> None:
        """What the dataset no longer leads to, or keeps for one thread, is watched no more."""
        if self.hazard is None:
            part = next((one for one in self._parts_of(values) if not _is_per_thread(one)), None)
            self.hazard = None if part is None else text.format(part.path)
            for key in map(str, map(id, values)):
                for watched in (self._files, self._cursors, self._generators):
                    watched.pop(key, None)
