"""How an exception crosses from a worker, and how errors name samples."""

import reprlib
import traceback
from typing import NamedTuple

from .. import _core


class _Verbatim(str):
    """KeyError prints the repr of its argument, which would put a traceback on one line."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class Failure(NamedTuple):
    """An exception, as its class and a message that holds the worker's traceback."""

    kind: type[Exception]
    message: str

    @classmethod
    def of(cls, error: Exception, where: str) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        message = f"Caught {type(error).__name__} {where}.\nOriginal {trace}"
        return cls(next(filter(_can_be_sent, type(error).__mro__)), message)

    def exception(self) -> Exception:
        try:
            if getattr(self.kind, "message", None):
                return self.kind(message=self.message)  # type: ignore[call-arg]
            return self.kind(_Verbatim(self.message) if self.kind is KeyError else self.message)
        except Exception:  # Its constructor wants more than a message.
            return RuntimeError(self.message)


def _can_be_sent(kind: type) -> bool:
    try:
        _core.flatten(kind)
    except Exception:
        return False
    return issubclass(kind, Exception)


def describe_samples(request: object, most: int = 1024) -> str:
    """The keys of a request. Empty for an iterable dataset, whose requests name none."""
    if request is None or (isinstance(request, list) and all(key is None for key in request)):
        return ""
    short = reprlib.Repr()
    short.maxlist = short.maxtuple = most
    short.maxstring = short.maxother = 200
    return short.repr(request)
