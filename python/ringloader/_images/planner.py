"""Makes the plans of one loading thread, and makes them again when the program edits its steps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _core, _torch
from .._cached_dataset import CachedDataset
from . import conversion, folders
from .allowance import Allowance
from .checks import DIFFERS, UNCHECKED, Checks
from .conversion import Conversion
from .draws import Draws
from .findings import Findings
from .library import LibraryCode
from .plan import CheckedRun, Plan, name_of
from .recognise import Unknown, is_known, recognise
from .rows import Rows
from .run import Run
from .seam import is_diverted, is_folder
from .steps import Step

_MOST_PLANS = 32  # A program may make a new Compose for each sample.
_COST_OF_LIBRARY = 8  # Looking through the libraries' code again takes as long as this many plans.


def _has_kernel(transform: Any) -> bool:
    return (
        is_known(transform)
        or conversion.makes_a_tensor(transform)
        or conversion.maps_values(transform)
    )


def _why_no_kernel(transform: Any) -> str:
    bases = type(transform).__mro__[1:]
    is_subclass = any(
        base.__module__.startswith(("torchvision.", "timm."))
        and base.__name__ != "Transform"
        and not base.__name__.startswith("_")
        for base in bases
    )
    is_own = not type(transform).__module__.startswith(("torchvision.", "timm."))
    return "it is a subclass" if is_subclass and is_own else "it has no kernel"


def _within(transform: Any) -> list[Any]:
    """A transform of a known class, and those that it holds."""
    inner = vars(transform).get("transforms")
    known = filter(_has_kernel, inner if type(inner) in (list, tuple) else ())
    return [transform, *(one for item in known for one in _within(item))]


class Planner:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.checks = Checks(findings)
        self.library = LibraryCode()
        self.rows: Rows | None = None  # Those of the batch that is being loaded.
        self._rows_for: Any = None  # The dataset whose samples go there.
        self._draws, self._allowance = Draws(), Allowance()
        self._plans: dict[int, Plan] = {}  # By the identity of the list of steps.
        self._tables: conversion.Tables = {}
        self._folders = folders.Folders(findings, self.checks)

    def end_batch(self) -> None:
        self.rows = self._rows_for = None
        if self.checks.has_new_failure:
            self.checks.has_new_failure = False
            self._plans.clear()

    def plan_for(self, compose: Any) -> Plan | None:
        transforms = compose.__dict__.get("transforms")  # A property might draw.
        if torch.get_default_dtype() is not torch.float32 or _torch.has_modes():
            self.findings.note("Compose", "torch has a mode, or another default dtype or device")
            return None
        plan = self._plans.get(id(transforms))
        if plan is not None and plan.first_edited() < 0:
            self._allowance.count_reuse()
            return plan
        if type(transforms) not in (list, tuple) or not transforms:
            self.findings.note("Compose", "it has no plain list of steps")
            return None
        if not (self._renew_library() and self._allowance.take(1)):
            self.findings.note("Compose", UNCHECKED)
            return None
        if is_diverted(compose):  # The plan may stand in for it, and so has to watch its methods.
            self.library.objection_to(compose)
        if len(self._plans) >= _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        plan = self._plans[id(transforms)] = self._make_plan(transforms)
        return plan

    def _renew_library(self) -> bool:
        if not self.library.guard.holds():
            if not self._allowance.take(_COST_OF_LIBRARY):
                return False
            self.library, self._tables = LibraryCode(), {}
        return True

    def _make_plan(self, transforms: Sequence[Any]) -> Plan:
        parts: list[Any] = []
        steps: list[Step] = []
        converting: list[Any] = []

        def end_run() -> None:
            if steps or converting:
                last = Conversion(converting[:], self._tables) if converting else None
                run = Run(steps[:], last, self._draws)
                parts.append(CheckedRun(run, self.checks, self.findings, self._allowance))
                del steps[:], converting[:]

        for transform in transforms:
            try:
                self._require_stock(transform)
                if conversion.maps_values(transform) != bool(converting):
                    raise Unknown("it works on tensors")
                if converting or conversion.makes_a_tensor(transform):
                    conversion.describe(transform)
                    converting.append(transform)
                else:
                    steps.append(self._recognise(transform))
            except Unknown as unknown:
                end_run()
                parts.append(transform)
                if not is_diverted(transform):  # That has a plan of its own.
                    self.findings.note(name_of(transform), str(unknown))
        end_run()
        watched = [
            one for transform in filter(_has_kernel, transforms) for one in _within(transform)
        ]
        return Plan(transforms, parts, self.library.guard, self.findings, watched)

    def _require_stock(self, transform: Any) -> None:
        if not _has_kernel(transform):
            raise Unknown(_why_no_kernel(transform))
        for one in _within(transform):
            if objection := self.library.objection_to(one):
                raise Unknown(objection)

    def _recognise(self, transform: Any) -> Step:
        step = recognise(transform)
        if self.checks.has_failed(step):
            raise Unknown(DIFFERS)
        return step

    def plan_in_place_of(self, transform: Any) -> Plan | None:
        """The plan of a `Compose` whose call would do nothing but follow it."""
        plan = self.plan_for(transform) if is_diverted(transform) else None
        return plan if plan and not self.library.objection_to(transform) else None

    def for_cache(self, transform: Any, dataset: Any) -> Callable[[Any], Any] | None:
        """What a CachedDataset calls in the place of its transform."""
        plan = self.plan_in_place_of(transform)
        rows = self.rows if dataset is self._rows_for else None
        return functools.partial(plan.apply_to_cached, rows) if plan else None

    def offer_rows(
        self, dataset: Any, collator: _core.Collator, count: int, in_worker: bool
    ) -> Rows | None:
        """The rows of the batch, if the dataset's images will go straight into them."""
        if type(dataset) is CachedDataset or self._is_stock_folder(dataset):
            plan = self.plan_in_place_of(dataset.transform)
            if plan is not None and plan.fills_rows:
                self.rows, self._rows_for = Rows(collator, count, in_worker), dataset
        return self.rows

    def _is_stock_folder(self, dataset: Any) -> bool:
        return (
            is_folder(dataset)
            and self._renew_library()
            and self._folders.is_stock(dataset, self.library)
        )

    def fetcher_for(self, dataset: Any) -> Any:
        """What to index in the dataset's place."""
        if not self._is_stock_folder(dataset):
            return dataset
        return folders.FolderView(dataset, self._folders, self.plan_in_place_of, self.rows)
