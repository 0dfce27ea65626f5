"""Gives a function that reaches a worker by value the globals of its module there.

cloudpickle would give it a private copy of those that it names. It would then miss what
`worker_init_fn` or the dataset does to them, and they would miss what it does. So the parent's
values go into the worker's own module instead, for as long as the job lives.
"""

import contextlib
import functools
import importlib
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .._signals import IgnoringErrors

MAIN_NAMES = ("__main__", "__mp_main__")
_ABSENT = object()
_IMMUTABLE = (bool, int, float, str, bytes, type(None))

# Each global that the job being loaded has replaced, with the worker's own value.
_replaced: list[tuple[dict[str, Any], str, Any]] = []
_undo: list[Callable[[], object]] = []
# The pickles of the worker's own values, from before any job could change them.
_first_pickles: dict[tuple[str, str], bytes] = {}


class _Namespace:
    def __init__(self, module: str, private: dict[str, Any]) -> None:
        self._arguments = module, private

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace_of, self._arguments


def bind(reduction: tuple[Any, ...], module: str) -> tuple[Any, ...]:
    """Changes cloudpickle's reduction of a function, so that it lives in `module`."""
    make, (code, private, *arguments), state, _, _, set_state = reduction
    arguments = [code, _Namespace(module, private), *arguments]
    return make, tuple(arguments), (set_state, state), None, None, _set_function_state


@functools.cache
def _namespace_of_script() -> dict[str, Any]:
    """multiprocessing leaves only a copy of it in `__main__`. The script's functions have it."""
    main = vars(sys.modules["__main__"])
    found = list(main.values())
    found += [part for value in found if isinstance(value, type) for part in vars(value).values()]
    for value in found:  # It grows by what decorators wrap.
        if (
            isinstance(value, types.FunctionType)
            and value.__globals__.get("__name__") in MAIN_NAMES
        ):
            return value.__globals__
        if isinstance(value, (staticmethod, classmethod)):
            found.append(value.__func__)
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            found.append(value.__wrapped__)
    return main


def _namespace_of(module: str, private: dict[str, Any]) -> dict[str, Any]:
    if module in MAIN_NAMES:
        return _namespace_of_script()
    try:
        return vars(importlib.import_module(module))
    except ImportError:  # The parent loaded it from a path, or made it.
        return private


def _set_function_state(function: Any, state: tuple[Any, Any]) -> None:
    set_state, (attributes, slots) = state
    namespace = function.__globals__
    for name, value in slots["__globals__"].items():
        if (own := namespace.get(name, _ABSENT)) is not value:
            _replaced.append((namespace, name, own))
    set_state(function, (attributes, slots))


def _restore(replaced: list[tuple[dict[str, Any], str, Any]]) -> None:
    for namespace, name, own in reversed(replaced):
        if own is _ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = own


def _keep_imported_objects() -> None:
    """An object that other modules hold too stays in its place, unless the parent has changed it.
    A copy would miss what is done to it through those modules."""
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    for namespace, name, own in _replaced:
        if own is _ABSENT or isinstance(own, _IMMUTABLE):
            continue
        others = (other for other in modules if other.get("__name__") != namespace.get("__name__"))
        if any(value is own for other in others for value in list(other.values())):
            key = namespace["__name__"], name
            with IgnoringErrors():  # What cannot be compared is the parent's.
                if key not in _first_pickles:
                    _first_pickles[key] = pickle.dumps(own)
                if pickle.dumps(namespace[name]) == _first_pickles[key]:
                    namespace[name] = own


@contextlib.contextmanager
def loading() -> Iterator[list[object]]:
    """Surrounds the loading of a job, which is to be appended to the list that this yields."""
    while _undo:
        _undo.pop()()
    job: list[object] = []
    try:
        yield job
        _keep_imported_objects()
    finally:
        if replaced := _replaced[:]:
            _replaced.clear()
            restore = functools.partial(_restore, replaced)
            _undo.append(weakref.finalize(job[0], restore) if job else restore)
