"""The one walk over a program's objects.

It follows attributes, containers, closures, partials and bound methods, the program's own classes
and modules, and the globals that its own functions name. Of a library's code it takes only the
name. It runs none of the program's code, and it has no silent limit: what it does not read, it
reports.

    before = Snapshot(dataset)
    dataset.transforms[2].size = 128
    str(before.compare(Snapshot(dataset)))  # 'dataset.transforms[2].size has changed'
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import xxhash

from .. import _core
from .._random import states
from .._signals import ordinary_errors
from .contents import VALUE_TYPES, Contents, Kind, unreadable
from .layout import Layout, layout_of
from .memory import Memory, MemoryReader, Region
from .program import no_collections

__all__ = ["Comparison", "Kind", "Part", "Snapshot", "private_generators", "walk"]

Ignore = Callable[["Part"], bool]
Write = Callable[[bytes], object]

_MOST_NAMED_ITEMS = 64  # The items of a larger container share one pattern.
_MOST_NAMED_STEPS = 48  # So do the parts below this depth.
_INLINE_DEPTH = 2
_ITEM_BYTES = 32  # What an item of a container counts for, against `most_bytes`.
_QUICK_BYTES, _QUICK_PARTS, _SAMPLED_ITEMS = 1 << 11, 200, 16
_DATA = Kind.DATA  # An enum's members are slow to look up.
_SCALARS = {id(kind) for kind in (type(None), bool, int, float, str, bytes)}
_CONTAINERS: dict[int, Any] = {id(kind): kind for kind in (list, dict, tuple, set, frozenset)}


def _key_text(key: object) -> str:
    is_short = id(type(key)) in _SCALARS and not (type(key) is int and key.bit_length() > 64)
    return f"[{key!r}]" if is_short else "[...]"


class Part:
    """An object, and the way by which the walk reached it.

    Its `pattern` is its `path`, with `[*]` for any item of a large container.
    """

    depth = 0  # The number of steps from the root, or from a global.
    has_attributes = False  # Whether the walk enters them.
    _kind = Kind.DATA
    _mapped: tuple[Memory, MemoryReader] | None = None
    _serial = 0  # Its number among the parts that have its pattern.

    def __init__(self, parent: "Part | None", step: Any, name: str, value: Any) -> None:
        """`step` is `name`, or else the keys that lead to an item."""
        self.parent, self._step, self.value, self.pattern = parent, step, value, name
        if parent is not None and name[0] in ".[":
            self.depth = depth = parent.depth + 1
            if depth >= _MOST_NAMED_STEPS:
                name = "..." if depth == _MOST_NAMED_STEPS else ""
            self.pattern = parent.pattern + name

    @property
    def path(self) -> str:
        steps, part = [], self
        while True:
            step = part._step
            steps.append(step if type(step) is str else "".join(map(_key_text, step)))
            if not part.depth or part.parent is None:
                return "".join(reversed(steps))
            part = part.parent

    @property
    def is_global(self) -> bool:
        """Whether it is a class, a module or one of their variables, and no object's own."""
        return self.parent is not None and not self.depth

    @property
    def is_scalar(self) -> bool:
        return id(type(self.value)) in _SCALARS

    @property
    def kind(self) -> Kind:
        if self._mapped is not None and self._mapped[1].is_shared(self._mapped[0]):
            return Kind.SHARED_MEMORY
        return self._kind

    @property
    def region(self) -> Region | None:
        """The mapping that its memory lies in, unless NumPy or torch has allocated that."""
        return None if self._mapped is None else self._mapped[1].region_of(self._mapped[0])

    def __repr__(self) -> str:
        return f"<{self.path}>"


class _Walk:
    """Visits each object once, breadth first. The caller enters the items of containers."""

    def __init__(self, root: object, name: str, ignore: Ignore | None, libraries: set[str]) -> None:
        self.queue = collections.deque([Part(None, name, name, root)])
        self.memory = MemoryReader()
        self._libraries = libraries
        self._ignore = ignore
        self._seen: dict[int, Part] = {}
        self._layouts: dict[int, Layout] = {}
        self._entered: set[Layout] = set()
        self._namesakes: dict[str, int] = {}

    def __iter__(self) -> Iterator[tuple[Part, Layout, Contents | Part]]:
        """Yields each part with its contents, or with an earlier part that is the same object."""
        queue, seen, layouts, ignore = self.queue, self._seen, self._layouts, self._ignore
        while queue:
            part = queue.popleft()
            value = part.value
            kind = id(type(value))
            layout = layouts.get(kind) or self._layout(type(value))
            if (first := seen.get(id(value))) is not None:
                part._kind, part._mapped = first._kind, first._mapped
                if ignore is None or not ignore(part):
                    yield part, layout, first
                continue
            try:
                contents = layout.read(value)
            except ordinary_errors() as error:
                contents = unreadable(f"reading a {layout.name} raises {type(error).__name__}")
            part._kind, part.has_attributes = contents.kind, contents.has_attributes
            if contents.memory is not None and contents.memory.may_be_mapped:
                part._mapped = contents.memory, self.memory
            if ignore is None or not ignore(part):
                if kind not in _SCALARS:
                    self._enter(part, layout, contents)
                yield part, layout, contents

    def _layout(self, cls: type) -> Layout:
        layout = self._layouts[id(cls)] = layout_of(cls)
        if layout.is_own:  # Classes that one function made have one name, and may differ.
            self._namesakes[layout.name] = count = self._namesakes.get(layout.name, -1) + 1
            layout.name += f"#{count}" if count else ""
        return layout

    def _enter(self, part: Part, layout: Layout, contents: Contents) -> None:
        value, steps = part.value, contents.parts
        if contents.has_attributes and (attributes := layout.attributes(value)):
            steps = [*steps, *attributes]
        # Whether two equal numbers, paths or constants are one object is an accident.
        if contents.items is not None:
            is_value = type(value) is tuple and _is_constant(value)
        else:
            is_value = not (steps or contents.memory) and contents.kind in (Kind.DATA, Kind.CODE)
        if not is_value:
            self._seen[id(value)] = part
        if layout not in self._entered:
            self._entered.add(layout)
            self._libraries |= layout.packages
            if layout.is_own:
                steps = [*steps, (layout.name, layout.cls)]
        for name in contents.libraries:
            self._libraries.add(name.partition(".")[0])
        for step, inner in steps:
            self.queue.append(Part(part, step, step, inner))

    def enter_items(self, part: Part, items: Any, length: int, write: Write | None) -> None:
        """Writes the plain data in a container, and goes on to the rest."""
        is_large = length > _MOST_NAMED_ITEMS
        if not is_large and issubclass(type(items), dict):
            pairs = list(dict.items(items))
            if all(id(type(key)) in _SCALARS for key, _ in pairs):
                self.queue.extend(Part(part, (key,), _key_text(key), one) for key, one in pairs)
                items = [key for key, _ in pairs]
        others = _core.read_container(items, write, is_large * _INLINE_DEPTH, VALUE_TYPES)
        for keys, value in others:
            self.queue.append(Part(part, keys, "[*]" if is_large else _key_text(keys[0]), value))


def _length(items: Any) -> int:
    """It does not call a subclass's `__len__`."""
    if id(type(items)) in _CONTAINERS:
        return len(items)
    return int(
        next(one for one in _CONTAINERS.values() if issubclass(type(items), one)).__len__(items)
    )


def _is_constant(items: tuple[object, ...]) -> bool:
    return len(items) <= _MOST_NAMED_ITEMS and _SCALARS.issuperset(map(id, map(type, items)))


def walk(
    root: object,
    name: str = "dataset",
    ignore: Ignore | None = None,
    libraries: set[str] | None = None,
) -> Iterator[Part]:
    """Each object that `root` leads to, but for the plain data in containers.

    A part for which `ignore` is true is left out, with all that only it leads to. The packages
    that the walk meets are added to `libraries`.
    """
    visits = _Walk(root, name, ignore, set() if libraries is None else libraries)
    for part, _, contents in visits:
        if not isinstance(contents, Part):
            if contents.items is not None and (length := _length(contents.items)):
                visits.enter_items(part, contents.items, length, None)
            yield part


def private_generators(
    root: object, name: str = "dataset", ignore: Ignore | None = None
) -> dict[str, Any]:
    """Those that `root` leads to, by path, and that this process can read."""
    found = (part for part in walk(root, name, ignore) if part.kind is Kind.GENERATOR)
    return {part.path: part.value for part in found if states.can_read(part.value)}


class Comparison(NamedTuple):
    """The patterns that have changed, and those that could not be read, each with the reason."""

    changed: list[str]  # The nearest comes first.
    unread: dict[str, str]

    @property
    def unchanged(self) -> bool:
        return not (self.changed or self.unread)

    def __str__(self) -> str:
        if self.changed:
            return f"{self.changed[0]} has changed"
        for pattern, why in self.unread.items():
            return f"{pattern} may have changed, since {why}"
        return "nothing has changed"


class Snapshot:
    """The state and code of an object and of all that it leads to.

    `hashes` has one for each pattern, which is the same in every process that holds the same
    state. `unread` says where a hash does not cover everything, and why. That includes any part of
    more than `most_bytes`. A `quick` snapshot reads only what is near and small.
    """

    @no_collections()
    def __init__(
        self,
        root: object,
        name: str = "dataset",
        ignore: Ignore | None = None,
        most_bytes: float | None = None,
        *,
        quick: bool = False,
    ) -> None:
        self.unread: dict[str, str] = {}
        self.libraries: set[str] = set()
        self._special: list[Part] = []
        self._quick = quick
        self._most_bytes = _QUICK_BYTES if quick else math.inf if most_bytes is None else most_bytes
        hashers: dict[str, xxhash.xxh3_128] = collections.defaultdict(xxhash.xxh3_128)
        counts: dict[str, int] = {}
        visits = _Walk(root, name, ignore, self.libraries)
        for part, layout, contents in itertools.islice(visits, _QUICK_PARTS if quick else None):
            pattern, depth = part.pattern, part.depth
            write = hashers[pattern].update
            part._serial = counts[pattern] = counts.get(pattern, -1) + 1
            # Among the parts that share a pattern, this says whose it is.
            owner = part.parent._serial if part.parent and depth else 0
            step = part._step if depth >= _MOST_NAMED_STEPS and type(part._step) is str else ""
            header = f"\0{owner} {depth} {step} {layout.name} "
            if isinstance(contents, Part):
                write(_encoded(f"{header}is {contents.pattern} {contents._serial}"))
                continue
            try:
                why = self._write(part, header, contents, visits, write) or contents.unread
            except ordinary_errors() as error:
                why = f"reading it raises {type(error).__name__}"
            if why:
                self.unread.setdefault(pattern, why)
            if part._kind is not _DATA or part._mapped is not None:
                self._special.append(part)
        for part in visits.queue:
            self.unread[part.pattern] = "it is too far away"
            hashers.pop(part.pattern, None)
        self.hashes = {pattern: hasher.digest() for pattern, hasher in hashers.items()}
        self.libraries.discard("builtins")

    def _write(
        self, part: Part, header: str, contents: Contents, visits: _Walk, write: Write
    ) -> str | None:
        """Returns the reason if it leaves something out."""
        state, items = contents.state, contents.items
        if type(state) is str and state.isascii():
            write(f"{header}{len(state)} {state}".encode("utf-8", "surrogatepass"))
        else:
            write(_encoded(header))
            if callable(state):
                if self._quick:
                    return "reading it takes time"
                state = state()
            state = _encoded(state) if isinstance(state, str) else state
            write(b"%d %b" % (len(state), state))
        if items is not None:
            return self._write_items(part, items, visits, write)
        return contents.memory and self._write_memory(contents.memory, visits.memory, write)

    def _write_items(self, part: Part, items: Any, visits: _Walk, write: Write) -> str | None:
        if not (length := _length(items)):
            write(b")")  # This is what `read_container` would write.
        elif length * _ITEM_BYTES > self._most_bytes:
            is_sequence = type(items) is list or type(items) is tuple
            sample = items[:: length // _SAMPLED_ITEMS + 1] if is_sequence else ()
            _core.read_container([length, *sample], write, _INLINE_DEPTH, VALUE_TYPES)
            return f"it has {length:,} items"
        elif self._quick and type(items) is list and length <= _SAMPLED_ITEMS:
            write(b"%d" % length)  # Each number in it gets a path, for a warning to name.
            visits.queue += [Part(part, (at,), f"[{at}]", one) for at, one in enumerate(items)]
        else:
            visits.enter_items(part, items, length, write)
        return None

    def _write_memory(self, memory: Memory, reader: MemoryReader, write: Write) -> str | None:
        size = memory.size
        is_large = size > self._most_bytes
        if is_large and self._quick:
            write(b"%b%a" % (memory.sample(_SAMPLED_ITEMS), memory.edits))
        elif not self._quick and (identity := reader.identity(memory)):
            write(identity.encode())
            return None
        elif not (is_large or reader.exceeds_memory(memory)):
            write(reader.hash(memory))
            return None
        return f"it has {size:,} bytes"

    @functools.cached_property
    def digest(self) -> bytes:
        """One hash for the whole snapshot."""
        hashes = sorted(self.hashes.items())
        return xxhash.xxh3_128_digest(b"".join(_encoded(name) + digest for name, digest in hashes))

    def _of_kind(self, kind: Kind) -> list[Part]:
        return [part for part in self._special if part.kind is kind]

    @property
    def generators(self) -> list[Part]:
        return self._of_kind(Kind.GENERATOR)

    @property
    def files(self) -> list[Part]:
        return self._of_kind(Kind.FILE)

    @property
    def shared_memory(self) -> list[Part]:
        return self._of_kind(Kind.SHARED_MEMORY)

    @property
    def proxies(self) -> list[Part]:
        return self._of_kind(Kind.PROXY)

    def compare(self, later: "Snapshot") -> Comparison:
        before, after = self.hashes, later.hashes
        changed = [name for name in after | before if before.get(name) != after.get(name)]
        return Comparison(changed, self.unread | later.unread)


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
