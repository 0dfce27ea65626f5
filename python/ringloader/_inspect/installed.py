"""The state of installed packages, which the walk does not enter by itself."""

import functools
import sys
import types
from collections.abc import Container, Iterable, Mapping
from typing import Any

from .objects import Snapshot
from .program import attributes, closed_over, gives_annotations, is_own_module, of_class

MEMOIZED = type(functools.cache(len))
# These are large, and fill caches of their own all the time. Any other package may be the user's.
_LARGE = """ringloader torch torchvision torchaudio torchdata torch_geometric numpy scipy sklearn
    pandas pyarrow PIL cv2 matplotlib numba sympy pydantic datasets transformers tokenizers
    huggingface_hub fsspec accelerate lightning pytorch_lightning timm monai tqdm cloudpickle
    typing_extensions pytest _pytest"""
UNWATCHED = sys.stdlib_module_names | frozenset(_LARGE.split())


def _variables(namespace: Mapping[str, Any], module: str | None = None) -> types.SimpleNamespace:
    """The variables of an installed module and of its classes, in a form that the walk enters."""
    found: dict[str, object] = {}
    for name, value in namespace.items():
        if type(value) is MEMOIZED:
            found[name] = value.cache_info().currsize
        elif issubclass(type(value), type) and of_class(value, "__module__") == module:
            found[name] = _variables(vars(value))
        elif type(value) is types.FunctionType and value.__module__ == module:
            if not gives_annotations(value):
                state = value.__defaults__, value.__kwdefaults__, vars(value)
                found[name] = value, *filter(None, state), *(one for _, one in closed_over(value))
        elif not name.startswith("__"):
            found[name] = value
    return types.SimpleNamespace(**found)


class InstalledState:
    """The variables of these packages and of those that they use, and of some more `modules`."""

    def __init__(self, packages: set[str], modules: Iterable[str] = ()) -> None:
        self.packages: set[str] = set()
        names = set(modules)
        while True:
            self.packages |= packages - UNWATCHED
            names.update(filter(self.covers, sys.modules.copy()))
            self._names = sorted(one for one in names if not is_own_module(sys.modules.get(one)))
            self.snapshot = self._take_snapshot()
            if not (packages := self.snapshot.libraries - UNWATCHED - self.packages):
                return

    def covers(self, module: str) -> bool:
        return module.partition(".")[0] in self.packages

    def _take_snapshot(self) -> Snapshot:
        modules = ((name, attributes(sys.modules.get(name)).copy()) for name in self._names)
        found = {name: _variables(namespace, name) for name, namespace in modules}
        return Snapshot(types.SimpleNamespace(**found), "installed")

    @property
    def shared_memory(self) -> dict[str, Any]:
        parts = self.snapshot.shared_memory
        return {part.path.removeprefix("installed."): part.value for part in parts}

    def change(self, but_for: Container[str] = ()) -> str | None:
        """Most packages hold something that cannot be read, so that does not count."""
        patterns = self.snapshot.compare(self._take_snapshot()).changed
        first = next((one for one in patterns if one not in but_for), None)
        return first and f"{first.removeprefix('installed.')} has changed"
