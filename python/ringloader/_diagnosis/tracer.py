"""Divides the loading of a batch among its steps: the user's functions, and transform objects.

cProfile cannot do this part. It tells calls apart by their code, which many transforms share, and
it sees neither what a step returns nor whether it draws random numbers.
"""

import enum
import functools
import inspect
import os
import site
import sys
import sysconfig
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from .._job.batch_loader import BatchLoader
from .generators import StepGenerators

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages())
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<module>")
# Looking at the generators costs more than a small function does, so one that is called this often
# for a sample is from then on only timed.
_MOST_CHECKS = 32
_LEAST_DATA = 64  # Bytes. A smaller value is an index or a parameter, and not the sample.
LOADER = "(the loader itself)"


class _CodeKind(enum.Enum):
    NONE = enum.auto()
    USERS = enum.auto()
    LIBRARYS = enum.auto()  # A step only if a library's dataset calls it, as it does its `loader`.
    METHOD = enum.auto()  # A step only if it is a dataset's.
    TRANSFORM = enum.auto()
    GENERATOR = enum.auto()
    COLLATE = enum.auto()
    DRAW = enum.auto()  # Of any generator of the `random` module, or of a fresh seed.


@functools.cache
def _kind_of(code: CodeType, file: str) -> _CodeKind:
    """`file` is part of the key, since code objects of different files can be equal."""
    name = code.co_name
    if code is BatchLoader.collate.__code__:
        return _CodeKind.COLLATE
    if name in _COMPREHENSIONS:
        return _CodeKind.NONE
    if name in ("__getitem__", "__getitems__") and file.startswith((_OWN_FOLDER, *_LIBRARIES)):
        return _CodeKind.METHOD
    if file.startswith(_LIBRARIES) and not file.startswith(_OWN_FOLDER):
        if name in ("__call__", "forward"):
            return _CodeKind.TRANSFORM
        if code.co_flags & inspect.CO_GENERATOR:
            return _CodeKind.GENERATOR
        return _CodeKind.NONE if name.startswith("_") else _CodeKind.LIBRARYS
    if file.startswith((_OWN_FOLDER, *_STANDARD)):
        draws = os.path.basename(file) == "random.py" and not name.endswith("etstate")
        return _CodeKind.DRAW if draws else _CodeKind.NONE
    return _CodeKind.USERS


def size_of(value: Any, depth: int = 0) -> int:
    """About what a cache would take for it."""
    if isinstance(value, (bytes, bytearray, str)):
        return len(value)
    if isinstance(value, (int, float)):
        return 8
    if hasattr(type(value), "getbands"):  # A PIL image.
        return int(value.width * value.height * len(value.getbands()))
    if hasattr(type(value), "nbytes"):
        try:
            return int(value.nbytes)
        except Exception:  # A sparse tensor has no such figure, and a user's class may have any.
            return 0
    parts = list(value.values()) if isinstance(value, Mapping) else value
    if depth > 4 or not isinstance(parts, (list, tuple)) or not parts:
        return 0
    some = parts[:64]
    return sum(size_of(part, depth + 1) for part in some) * len(parts) // len(some)


def _arguments(frame: FrameType) -> list[Any]:
    code, values = frame.f_code, frame.f_locals
    has_rest = code.co_flags & inspect.CO_VARARGS and not code.co_kwonlyargcount
    count = code.co_argcount + bool(has_rest)
    return [values.get(name) for name in code.co_varnames[:count] if name != "self"]


@dataclass
class StepTotals:
    seconds: float = 0  # Without the steps that it calls.
    calls: int = 0
    draws: bool = False
    cacheable_seconds: float = 0  # The part that came before a sample's first draw.


@dataclass
class Trace:
    steps: dict[str, StepTotals] = field(default_factory=dict)
    cacheable_bytes: int = 0
    has_random_samples: bool = False  # Not only `collate_fn` has drawn.


class _Call(NamedTuple):
    step: StepTotals
    frame: FrameType | None
    checks: bool  # Whether the generators are looked at as it begins and ends.


class Tracer:
    """Traces one batch."""

    def __init__(self, generators: StepGenerators, is_stream: bool) -> None:
        self.trace = Trace({LOADER: StepTotals()})
        self._generators, self._is_stream = generators, is_stream
        self._running = [_Call(self.trace.steps[LOADER], None, True)]  # The innermost is last.
        self._checks: dict[str, int] = {}  # How often each step has been called for this sample.
        self._unchecked: list[tuple[StepTotals, float]] = []  # Times since the last check.
        self._sample_frame: FrameType | None = None
        self._is_repeatable = True  # The sample has met no random step yet.
        self._sample_bytes = 0

    def run(self, load: Callable[[], object]) -> Trace:
        before = sys.gettrace()
        self._generators.begin_batch()
        self._since = time.perf_counter()
        sys.settrace(self._on_call)
        try:
            load()
        finally:
            sys.settrace(before)
        self._book(time.perf_counter(), True)
        return self.trace

    def _name(self, frame: FrameType, kind: _CodeKind) -> str | None:
        """None if the call is only a part of the step that is running."""
        code = frame.f_code
        name: str = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        if kind is _CodeKind.GENERATOR:
            return name if self._is_stream else None
        if kind is _CodeKind.LIBRARYS:
            caller = self._running[-1].frame
            if caller is None or caller is not frame.f_back:
                return None
            in_method = _kind_of(caller.f_code, caller.f_code.co_filename) is _CodeKind.METHOD
            return name if in_method else None
        if kind is _CodeKind.COLLATE:
            return "collate_fn"
        if code.co_varnames[:1] != ("self",):
            if kind is not _CodeKind.USERS:
                return None
            file = os.path.basename(code.co_filename)
            return f"lambda ({file}:{code.co_firstlineno})" if name.endswith("<lambda>") else name
        owner = type(frame.f_locals.get("self"))
        if code.co_name in ("__call__", "forward"):
            return None if owner.__module__.startswith(("torch._", "numpy")) else owner.__name__
        if kind is _CodeKind.METHOD and not issubclass(owner, Dataset):
            return None
        return f"{owner.__name__}.{code.co_name}"

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        kind = _kind_of(frame.f_code, frame.f_code.co_filename)
        if kind is _CodeKind.NONE:
            return None
        if kind is _CodeKind.DRAW:
            self._note_draw()
            return None
        now = time.perf_counter()
        if (name := self._name(frame, kind)) is None:
            return None
        begins_sample = frame.f_code.co_name == "__getitem__" and self._sample_frame is None
        self._checks[name] = self._checks.get(name, 0) + 1
        checks = begins_sample or self._checks[name] <= _MOST_CHECKS
        self._book(now, checks)
        if kind is _CodeKind.COLLATE or (begins_sample and "collate_fn" not in self._checks):
            self._end_sample()
            if begins_sample:
                self._sample_frame, self._is_repeatable = frame, True
                self._checks.clear()
        elif checks and self._is_repeatable:
            self._note_value(_arguments(frame))
        if checks:
            self._generators.watch_those_of(frame)
        step = self.trace.steps.setdefault(name, StepTotals())
        step.calls += 1
        self._running.append(_Call(step, frame, checks))
        frame.f_trace_lines = False
        self._since = time.perf_counter()
        return self._on_return

    def _on_return(self, frame: FrameType, event: str, value: Any) -> Any:
        if event == "return" and frame is self._running[-1].frame:
            checks = self._running[-1].checks
            self._book(time.perf_counter(), checks)
            self._running.pop()
            if frame is self._sample_frame:
                self._sample_bytes = size_of(value) if self._is_repeatable else self._sample_bytes
                self._sample_frame = None
                self._end_sample()
            elif checks and self._is_repeatable:
                self._note_value(value)
            self._since = time.perf_counter()
        return self._on_return

    def _book(self, now: float, checks: bool) -> None:
        """Gives the time since the last event to the step that is running."""
        step = self._running[-1].step
        step.seconds += now - self._since
        self._unchecked.append((step, now - self._since))
        if not checks:
            return
        if self._generators.have_changed():
            self._note_draw()
        for earlier, seconds in self._unchecked if self._is_repeatable else ():
            earlier.cacheable_seconds += seconds
        self._unchecked.clear()

    def _note_draw(self) -> None:
        self._running[-1].step.draws = True
        self.trace.has_random_samples |= "collate_fn" not in self._checks
        self._is_repeatable = False

    def _note_value(self, value: Any) -> None:
        if (size := size_of(value)) >= _LEAST_DATA:
            self._sample_bytes = size

    def _end_sample(self) -> None:
        self.trace.cacheable_bytes += self._sample_bytes
        self._sample_bytes, self._is_repeatable = 0, False
