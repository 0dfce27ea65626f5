"""How an exception crosses from a worker, and how errors name samples."""

import reprlib
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import _core
from .._signals import IgnoringErrors, ordinary_errors

_LOST: Any = object()


def _pack(value: object) -> bytes:
    """Each part of an exception is packed alone, so that one that cannot travel costs no other."""
    try:
        return _core.flatten(value)
    except Exception:
        return b""


def _unpack(packed: bytes) -> Any:
    try:
        return _core.unflatten(packed)
    except ordinary_errors():
        return _LOST


def _descendants(kind: type) -> Iterator[type]:
    for child in type.__subclasses__(kind):
        yield child
        yield from _descendants(child)


class _Verbatim(str):
    """KeyError prints the repr of its argument, which would put a traceback on one line."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class SampleNote(str):
    """A note on an exception that says which sample has raised it."""

    __slots__ = ()


class Failure(NamedTuple):
    """An exception on its way from a worker. The message holds the worker's traceback."""

    message: str
    classes: list[tuple[bytes, int, str]]  # Its class and that one's bases: packed, id, and name.
    arguments: bytes
    attributes: dict[str, bytes]

    @classmethod
    def of(cls, error: Exception, where: str) -> "Failure":
        # The sample is named between torch's first line and its last, which programs may read.
        notes = vars(error).get("__notes__", [])
        about_sample = [str(note) for note in notes if type(note) is SampleNote]
        if about_sample:
            vars(error)["__notes__"] = [note for note in notes if type(note) is not SampleNote]
        trace = "".join(traceback.format_exception(error))
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)]
        attributes = dict(vars(error))
        attributes.pop("__notes__", None)  # The traceback shows them.
        if about_sample:  # And once more at the very end, where a reader looks first.
            attributes["__notes__"] = about_sample
        if isinstance(error, OSError):
            attributes["errno"] = error.errno
        return cls(
            "\n".join(
                [f"Caught {type(error).__name__} {where}.", *about_sample, f"Original {trace}"]
            ),
            [(_pack(kind), id(kind), kind.__qualname__) for kind in kinds],
            _pack(error.args),
            {name: _pack(value) for name, value in attributes.items()},
        )

    def exception(self) -> Exception:
        """It is of the worker's class and, where torch gives a RuntimeError, of that class too."""
        kind = next(self._classes())
        for build in (self._from_message, self._as_runtime_error):
            with IgnoringErrors():
                return self._with_attributes(build(kind))
        return RuntimeError(self.message)

    def _classes(self) -> Iterator[type[Exception]]:
        """Those of the classes that this process has. One that was defined in a function cannot be
        pickled, but a forked worker has it at the same address as its parent."""
        for packed, address, name in self.classes:
            kind = _unpack(packed)
            if kind is _LOST:
                known = (one for one in _descendants(Exception) if id(one) == address)
                kind = next((one for one in known if one.__qualname__ == name), _LOST)
            if kind is not _LOST:
                yield kind

    def _from_message(self, kind: Any) -> Exception:
        if getattr(kind, "message", None):
            error: Exception = kind(message=self.message)
        else:
            error = kind(_Verbatim(self.message) if issubclass(kind, KeyError) else self.message)
        return error

    def _as_runtime_error(self, kind: type[Exception]) -> Exception:
        """For a class whose constructor wants more than a message. That constructor is not run."""
        bases = (kind,) if issubclass(kind, RuntimeError) else (kind, RuntimeError)
        members = {
            "__module__": kind.__module__,
            "__qualname__": kind.__qualname__,
            "__str__": lambda _: self.message,
            "__getattr__": object.__getattribute__,  # Its own may count on that constructor.
            "__reduce__": lambda _: (Failure.exception, (self,)),
        }
        both = type(kind.__name__, bases, members)
        builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        arguments = _unpack(self.arguments)
        if arguments is _LOST:
            arguments = (self.message,)
        error: Exception = builtin.__new__(both, *arguments)
        builtin.__init__(error, *arguments)
        return error

    def _with_attributes(self, error: Exception) -> Exception:
        """Restores each attribute, unless that would take the traceback out of the message."""
        for name, packed in self.attributes.items():
            with IgnoringErrors():
                text, before, value = str(error), getattr(error, name, None), _unpack(packed)
                if value is _LOST or value is before:
                    continue
                try:
                    object.__setattr__(error, name, value)
                    is_intact = str(error) == text
                except Exception:
                    is_intact = False
                if not is_intact:
                    object.__setattr__(error, name, before)
        return error


def describe_samples(request: object, most: int = 1024) -> str:
    """The keys of a request. Empty for an iterable dataset, whose requests name none."""
    if request is None or (isinstance(request, list) and all(key is None for key in request)):
        return ""
    short = reprlib.Repr()
    short.maxlist = short.maxtuple = most
    short.maxstring = short.maxother = 200
    return short.repr(request)
