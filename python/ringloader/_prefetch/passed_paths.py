"""Notes the paths that a batch's code tests for, or passes to a library such as OpenCV.

Python tells nobody of those, as it does of the files that it opens itself. But from 3.12 it can
show the first argument of each call.
"""

import contextlib
import functools
import os
import pathlib
import re
import sys
import types
from collections.abc import Callable
from typing import Any

from .._workers.read_files import is_the_programs

Report = Callable[[str, bool], object]  # It gets a path, and whether that is only tested for.

_monitoring: Any = getattr(sys, "monitoring", None)
_TOOL = 4  # This tool id of sys.monitoring is not reserved for debuggers or profilers.
_TEXT = (str, bytes, pathlib.PurePath)
_PATH = re.compile(r"[^\0\n]*([/\\][^\0\n]*|\.\w{1,10})")
_LONGEST_PATH, _LONGEST_NAME = 4096, 255
# On Windows, the functions of os.path are native, and do not call os.stat.
_TESTS = {id(one) for one in (os.stat, os.lstat, os.access, os.readlink)}
_TESTS |= {id(getattr(os.path, name)) for name in ("exists", "lexists", "isfile", "isdir")}
_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)


def _is_pythons(function: Any) -> bool:
    """Python's own functions open files where that is seen."""
    function = function.__func__ if type(function) is types.MethodType else function
    owner = function.__objclass__ if type(function) in _METHODS else function
    if type(owner) is types.BuiltinFunctionType and owner.__module__ is None:
        if owner.__self__ is None:
            return False
        owner = owner.__self__ if isinstance(owner.__self__, type) else type(owner.__self__)
    if not issubclass(type(owner), (type, types.FunctionType, types.BuiltinFunctionType)):
        return False
    return str(owner.__module__).partition(".")[0] in sys.stdlib_module_names


def _on_call(report: Report, code: object, offset: int, function: object, first: Any) -> None:
    if not issubclass(type(first), _TEXT):
        return
    if not (is_test := id(function) in _TESTS) and _is_pythons(function):
        return
    with contextlib.suppress(TypeError, ValueError, OSError):
        if len(first := os.fspath(first)) > _LONGEST_PATH:
            return
        name = os.fsdecode(first)
        is_path = is_test or (
            _PATH.fullmatch(name) and len(os.path.basename(name)) <= _LONGEST_NAME
        )
        if is_path and is_the_programs(path := os.path.abspath(name)):
            report(path, is_test)


def prepare() -> None:
    """Raises ValueError if another tool has taken the place."""
    if _monitoring is not None and _monitoring.get_tool(_TOOL) != "ringloader":
        _monitoring.use_tool_id(_TOOL, "ringloader")


def watch(report: Report | None) -> None:
    """Has `report` called before each such call. None ends that."""
    if _monitoring is not None and _monitoring.get_tool(_TOOL) == "ringloader":
        event = _monitoring.events.CALL
        _monitoring.register_callback(_TOOL, event, report and functools.partial(_on_call, report))
        _monitoring.set_events(_TOOL, event if report else 0)
