"""Diverts the calls of torchvision's `Compose` to a plan, while a thread is loading a batch.

The method is replaced on the class, and only for that time. The program's objects stay as they are,
and other threads' calls go on to torchvision's own method.
"""

import functools
import os
import sys
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from .._cache import images as cached_images
from .._cache.wrapping import Wrapper
from .._inspect.objects import Snapshot
from .findings import Findings, is_switched_on

if TYPE_CHECKING:
    from .planner import Planner

Method = Callable[..., Any]

_loading: dict[int, "Seam"] = {}  # By thread.
_methods: dict[type, tuple[str, Method, Method]] = {}  # The name, torchvision's method, and ours.


def _divert_v1(stock: Method) -> Method:
    def call(self: Any, img: Any) -> Any:
        seam = _loading.get(get_ident())
        plan = seam and seam.planner().plan_for(self)
        return (plan.only_run or plan.apply)(img) if plan else stock(self, img)

    return call


def _divert_v2(stock: Method) -> Method:
    def forward(self: Any, *inputs: Any) -> Any:
        seam = _loading.get(get_ident())
        plan = seam and seam.planner().plan_for(self)
        if plan and len(inputs) == 1:
            return (plan.only_run or plan.apply)(*inputs)
        if plan:
            plan.note_all("it is called with several inputs, such as boxes or masks")
        return stock(self, *inputs)

    return forward


TRANSFORMS = "torchvision.transforms.transforms"
FOLDERS = "torchvision.datasets.folder"
_SEAMS = [
    (TRANSFORMS, "__call__", _divert_v1),
    ("torchvision.transforms.v2._container", "forward", _divert_v2),
]


def _install(findings: Findings) -> None:
    for module, name, divert in _SEAMS:
        kind = getattr(sys.modules.get(module), "Compose", None)
        if kind is None:
            continue
        method = vars(kind).get(name)
        if kind not in _methods and getattr(method, "__globals__", {}).get("__name__") == module:
            _methods[kind] = name, method, functools.wraps(method)(divert(method))
        if kind in _methods and method in _methods[kind]:
            setattr(kind, name, _methods[kind][2])
        else:
            findings.note("Compose", f"the program has replaced its {name}")


def _remove() -> None:
    for kind, (name, stock, ours) in list(_methods.items()):
        if vars(kind).get(name) is ours:
            setattr(kind, name, stock)


def _after_fork() -> None:
    """A new thread of the child can get the identifier of one that was loading in the parent."""
    _loading.clear()
    _remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_diverted(transform: Any) -> bool:
    """Whether its class is torchvision's `Compose` itself, and now has our method."""
    kind = type(transform)
    return kind in _methods and vars(kind).get(_methods[kind][0]) is _methods[kind][2]


def is_folder(dataset: Any) -> bool:
    """Subclasses count, such as torchvision's ImageNet, unless they load in a way of their own."""
    base, kind = getattr(sys.modules.get(FOLDERS), "DatasetFolder", None), type(dataset)
    if base is None or getattr(kind, "__getitem__", None) is not base.__getitem__:
        return False
    return not (hasattr(kind, "transform") or hasattr(kind, "loader"))  # A property might draw.


def _steps_on_pixels(transform: Any, dataset: Any) -> Callable[[Any], Any] | None:
    seam = _loading.get(get_ident()) if type(transform) in _methods else None
    return seam.planner().for_cache(transform, dataset) if seam else None


cached_images.steps_on_pixels = _steps_on_pixels


def preload(dataset: Any) -> None:
    """Imports once what each forked worker would import again, if the dataset seems to need it."""
    is_open = TRANSFORMS in sys.modules and f"{__package__}.planner" not in sys.modules
    if is_open and is_switched_on() and "torchvision" in Snapshot(dataset, quick=True).libraries:
        from . import planner  # noqa: F401


class Seam:
    """One for each maker of batches."""

    def __init__(self) -> None:
        self.findings = Findings()
        self.is_on = is_switched_on()
        self._planners: dict[int, Planner] = {}  # Threads that share an iterator load side by side.

    def call(self, load: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `load(*arguments)`, which loads one batch."""
        if TRANSFORMS not in sys.modules or not self.is_on:
            return load(*arguments)
        thread = get_ident()
        outer = _loading.get(thread)  # A dataset may have a loader of its own.
        try:
            _loading[thread] = self
            _install(self.findings)
            return load(*arguments)
        finally:
            if thread in self._planners:
                self._planners[thread].end_batch()
            if outer is None:
                _loading.pop(thread, None)
            else:
                _loading[thread] = outer
            if not _loading:
                _remove()

    def planner(self) -> "Planner":
        """This thread's. A job that uses no image steps never imports it."""
        if (planner := self._planners.get(get_ident())) is None:
            from .planner import Planner

            planner = self._planners[get_ident()] = Planner(self.findings)
        return planner

    def planner_for(self, dataset: Any) -> "Planner | None":
        """The planner, if this thread is in a `call` and the dataset may hand it its images."""
        if _loading.get(get_ident()) is not self:
            return None
        has_steps = issubclass(type(dataset), Wrapper) and is_diverted(
            vars(dataset).get("transform")
        )
        return self.planner() if has_steps or is_folder(dataset) else None
