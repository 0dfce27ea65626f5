"""A drop-in DataLoader for PyTorch, on a shared-memory ring."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._cached_dataset import CachedDataset
    from ._compare import Comparison, compare
    from ._frameworks.wrappers import close, refresh, stats
    from ._loader import DataLoader
    from ._patch import Patch, patch
    from ._profile import Profile, profile
    from ._shared_list import SharedList
    from ._stateful import StatefulDataLoader
    from ._stats import Stats
    from ._threaded_dataset import ThreadedDataset

__version__ = "0.3.1"
__all__ = [
    "CachedDataset",
    "Comparison",
    "DataLoader",
    "Patch",
    "Profile",
    "SharedList",
    "StatefulDataLoader",
    "Stats",
    "ThreadedDataset",
    "close",
    "compare",
    "patch",
    "profile",
    "refresh",
    "stats",
]

# Names are imported on first use, so that a process which needs no torch does not load it.
_MODULES = {
    "CachedDataset": "_cached_dataset",
    "Comparison": "_compare",
    "DataLoader": "_loader",
    "Patch": "_patch",
    "Profile": "_profile",
    "SharedList": "_shared_list",
    "StatefulDataLoader": "_stateful",
    "Stats": "_stats",
    "ThreadedDataset": "_threaded_dataset",
    "close": "_frameworks.wrappers",
    "compare": "_compare",
    "patch": "_patch",
    "profile": "_profile",
    "refresh": "_frameworks.wrappers",
    "stats": "_frameworks.wrappers",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
