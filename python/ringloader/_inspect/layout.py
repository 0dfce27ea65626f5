"""Chooses how to read the instances of a class, and finds their attributes."""

import contextlib
import types

from .. import _core
from . import program
from .contents import NOTHING, READERS, Contents, Reader, Step, hidden, reduced
from .databases import DATABASE_READERS
from .memory import Memory
from .program import class_name, of_class

_POINTER = tuple.__itemsize__
_ATTRIBUTES_ONLY = Contents()
_READERS = READERS | DATABASE_READERS
# Attributes that differ from run to run, and follow from the others.
_LEFT_OUT = {
    "fsspec.spec.AbstractFileSystem": ("_fs_token_", "_pid"),
    "albumentations.core.transforms_interface.BasicTransform": ("_key2func",),
}
_of_libraries: dict[int, "Layout"] = {}


class Layout:
    """How the walk reads the instances of one class.

    A class of ringloader's may define `_walked`, which returns the only attributes that count.
    """

    def __init__(self, cls: type) -> None:
        bases = of_class(cls, "__mro__")
        names, are_own = list(map(class_name, bases)), list(map(program.is_own_class, bases))
        self.cls, self.name, self.is_own = cls, names[0], are_own[0]
        self.packages = {
            name.partition(".")[0]
            for name, is_own in zip(names, are_own, strict=True)
            if not is_own
        }
        namespaces = [of_class(base, "__dict__") for base in bases]
        self.slots = [
            (f".{name}", slot)
            for namespace in namespaces
            if "__slots__" in namespace
            for name, slot in namespace.items()
            if type(slot) is types.MemberDescriptorType
        ]
        self._left_out = [one for name in names for one in _LEFT_OUT.get(name, ())]
        self._has_dict = bool(of_class(cls, "__dictoffset__"))
        own = (
            found.get("_walked")
            for found, name in zip(namespaces, names, strict=True)
            if name.startswith("ringloader.")
        )
        self._walked = next(filter(None, own), None)
        self.read = self._reader(names)

    def _reader(self, names: list[str]) -> Reader:
        known = next((_READERS[name] for name in names if name in _READERS), None)
        if self._walked is not None:
            return lambda _: _ATTRIBUTES_ONLY
        if known is not None:
            return known
        package = self.name.partition(".")[0]
        if not self.is_own and package.startswith("pathlib"):
            return lambda path: Contents(str(path), has_attributes=False)
        if not self.is_own and package in ("typing", "typing_extensions", "__future__"):
            return lambda _: NOTHING
        if not (self._has_native_state() or (package == "pandas" and not self.is_own)):
            return lambda _: _ATTRIBUTES_ONLY
        return hidden if self.is_own or package == "itertools" else reduced

    def _has_native_state(self) -> bool:
        """Whether an instance is larger than its attributes explain."""
        pointers = sum(of_class(self.cls, f"__{of}offset__") > 0 for of in ("dict", "weakref"))
        explained = object.__basicsize__ + _POINTER * (pointers + len(self.slots))
        return bool(of_class(self.cls, "__basicsize__") > explained) or bool(
            of_class(self.cls, "__itemsize__")
        )

    def attributes(self, value: object) -> list[Step]:
        if self._walked:
            return [(f".{name}", one) for name, one in self._walked(value).items()]
        found = _core.instance_dict(value) if self._has_dict else {}
        steps: list[Step] = []
        for name, one in dict.copy(found).items():
            if name not in self._left_out:
                steps.append((f".{name}", one))
        for name, slot in self.slots:
            with contextlib.suppress(AttributeError):  # It has not been set.
                steps.append((name, slot.__get__(value)))
        return steps


def memory_of(value: object) -> Memory | None:
    """Where an array, a tensor or a buffer has its elements now."""
    return layout_of(type(value)).read(value).memory


def layout_of(cls: type) -> Layout:
    """Only a library's classes are remembered, so that the program's own can die."""
    layout = _of_libraries.get(id(cls)) or Layout(cls)
    if not layout.is_own and "<locals>" not in layout.name:
        _of_libraries[id(cls)] = layout
    return layout
