"""Runs a function once the program has imported a module."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class _AfterImport(importlib.abc.MetaPathFinder):
    _searching = False

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            run_module = spec.loader.exec_module

            def run_and_act(module: Any) -> None:
                run_module(module)
                if module.__name__ == name:  # A loader may serve many modules.
                    self._action()

            spec.loader.exec_module = run_and_act  # type: ignore[method-assign]
        return spec


def after_import(name: str, action: Callable[[], object]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))
