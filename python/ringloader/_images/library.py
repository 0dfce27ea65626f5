"""Makes sure that a transform would run its library's own code, and none of the program's."""

import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image

from .. import _torch
from .._inspect.guard import Guard

# A name in a class, or in the globals of a module.
Place = tuple[Any, str]

_IMAGE_LIBRARIES = ("torchvision", "timm", "PIL")
_LIBRARIES = {*_IMAGE_LIBRARIES, "torch", "numpy", "builtins", "typing", "abc", "math"}
_SEAM = f"{__package__}.seam"
# Code may name the attributes of these packages' modules.
_SEARCHED = {*_IMAGE_LIBRARIES, "torch"}
# What the functions of these modules name is looked at in turn.
_FOLLOWED = (
    *("torchvision.transforms.transforms", "torchvision.transforms.functional"),
    *("torchvision.transforms._functional_pil", "torchvision.transforms.v2"),
    *("torchvision.datasets.folder", "timm.data.transforms", "PIL.ImageEnhance", "PIL.ImageOps"),
)
_NOT_CALLED = {"__init__", "__init_subclass__", "__repr__", "extra_repr", "__prepare_scriptable__"}
_NOT_CALLED |= {"_extract_params_for_v1_transform", "_v1_transform_cls", "_check_input"}
_ALIASES = {"hflip": "horizontal_flip", "vflip": "vertical_flip", "torch_pad": "pad"}
_ALIASES |= {"to_grayscale": "rgb_to_grayscale"}
_CALLED_BY_PILLOW = ("load", "copy", "_new", "_crop", "tobytes")
_ABSENT = object()


def _home_of(value: Any) -> str:
    """The module that defines it. A wrapper can copy `__module__`, but not `__globals__`."""
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, type) else type(value)).__module__)


def _namespace(owner: Any) -> Any:
    return owner if isinstance(owner, dict) else vars(owner)


def _is_foreign(value: Any, name: str = "_") -> bool:
    """A library's function counts too, if it stands under another's public name."""
    home, own_name = _home_of(value), getattr(value, "__name__", name)
    is_misplaced = not name.startswith("_") and own_name not in (name, _ALIASES.get(name))
    return is_misplaced or not (home.partition(".")[0] in _LIBRARIES or home == _SEAM)


def _is_worth_watching(value: Any) -> bool:
    """Functions, the absence of a method, and the image libraries' modules and classes are. Each
    name that is watched costs every sample some time."""
    if type(value) is types.ModuleType:
        return value.__name__.startswith(_IMAGE_LIBRARIES)
    if isinstance(value, type):
        return _is_foreign(value) or _home_of(value).startswith(_IMAGE_LIBRARIES)
    return callable(value) or value is _ABSENT


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _places_named_by(function: types.FunctionType) -> Iterator[Place]:
    """Each of its names counts in each namespace that it can reach, which errs on the safe side."""
    names = set(_names_in(function.__code__))
    owners: list[Any] = [function.__globals__, Image.Image]
    for owner in owners:  # It grows on the way.
        namespace = _namespace(owner)
        for name in filter(namespace.__contains__, names):
            yield owner, name
            module = namespace[name]
            if type(module) is types.ModuleType and module.__name__.partition(".")[0] in _SEARCHED:
                owners += [vars(module)] * all(vars(module) is not known for known in owners)


def methods_of(kind: type) -> list[Place]:
    """What a call of one of its instances can run."""
    places: list[Place] = [(Image.Image, name) for name in _CALLED_BY_PILLOW]
    places.append((torch.Tensor, "uniform_"))
    names = {"__call__", "forward"}  # A class may come to override what it inherits.
    for base in reversed(kind.__mro__[:-1]):
        if base is torch.nn.Module:
            places += [(base, name) for name in _torch.CALL_METHODS]
            continue
        places += [(base, name) for name in names.union(vars(base)) - _NOT_CALLED]
        names |= {name for name, value in vars(base).items() if callable(value)}
    return places


def _kernels_of(function: object) -> dict[type, Any]:
    """What one of v2's functions dispatches to, by the class of its input."""
    utils = sys.modules.get("torchvision.transforms.v2.functional._utils")
    kernels: dict[type, Any] = getattr(utils, "_KERNEL_REGISTRY", {}).get(function, {})
    return kernels


class LibraryCode:
    """Its answers hold for as long as its guard does."""

    def __init__(self) -> None:
        self.guard = Guard()
        self._watched: set[tuple[int, str]] = set()
        self._objections: dict[type, str | None] = {}
        hooks = _torch.hooks_of_all_modules()
        self.guard.watch_contents(hooks, 1)
        self._has_global_hooks = any(hooks)
        if tensors := sys.modules.get("torchvision.tv_tensors._torch_function_helpers"):
            self.guard.watch_name(vars(tensors), "_TORCHFUNCTION_SUBCLASS")  # `set_return_type`

    def objection_to(self, transform: Any) -> str | None:
        """Why a call of it may do more than its class was written to do, if it may."""
        kind = type(transform)
        if kind not in self._objections:
            self._objections[kind] = self.find_replaced(methods_of(kind))
        if self._has_global_hooks and isinstance(transform, torch.nn.Module):
            return "the program has set a hook for all modules"
        for name, value in vars(transform).items():
            if callable(value):
                return f"the program has set its {name}"
            if name.endswith("hooks") and value:
                return "it has a hook"
        return self._objections[kind]

    def find_replaced(self, places: list[Place]) -> str | None:
        """Names a function that these lead to, and that is not its library's."""
        followed = set()
        for owner, name in places:  # It grows on the way.
            value = self._read(owner, name)
            if not callable(value):
                continue
            if _is_foreign(value, name):
                label = owner["__name__"] if isinstance(owner, dict) else owner.__name__
                return f"the program has replaced {label}.{name}"
            if id(value) in followed or not _home_of(value).startswith(_FOLLOWED):
                continue
            followed.add(id(value))
            if isinstance(value, types.FunctionType):
                places += _places_named_by(value)
                if kernels := _kernels_of(value):
                    self._watch_kernels(kernels)
                    builtin = [one for kind, one in kernels.items() if not _is_foreign(kind)]
                    if any(map(_is_foreign, builtin)):
                        return f"the program has replaced a kernel of {name}"
                    if Image.Image in kernels:
                        places += _places_named_by(kernels[Image.Image])
            elif _home_of(value) == "PIL.ImageEnhance":
                places += [(value, "__init__"), *methods_of(value)]
        return None

    def _read(self, owner: Any, name: str) -> Any:
        value = _namespace(owner).get(name, _ABSENT)
        if isinstance(value, (staticmethod, classmethod)):
            value = value.__func__
        if _is_worth_watching(value) and (id(owner), name) not in self._watched:
            self._watched.add((id(owner), name))
            self.guard.watch_name(owner, name)
        return value

    def _watch_kernels(self, kernels: dict[type, Any]) -> None:
        if (id(kernels), "") not in self._watched:
            self._watched.add((id(kernels), ""))
            self.guard.watch_contents(kernels)
