"""A plan: the steps of one `Compose`, as runs with the other steps between them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image

from .. import _core
from .._cache.images import Pixels
from .._inspect.guard import Guard
from .._random import states
from . import thumbnails
from .allowance import Allowance
from .checks import DIFFERS, UNCHECKED, Checks
from .findings import Findings
from .pending import Undecodable, objection_to
from .rows import Rows
from .run import Run

_CALLS_BETWEEN_TRIES = 64  # For a run whose checks have had to wait.


def name_of(transform: Any) -> str:
    is_function = type(transform) in (type(name_of), type(len))
    return str(transform.__name__ if is_function else type(transform).__name__)


class CheckedRun:
    """Takes the native way once the checks allow it, and the plain way for any other input."""

    def __init__(self, run: Run, checks: Checks, findings: Findings, allowance: Allowance) -> None:
        self.run, self._checks, self._findings, self._allowance = run, checks, findings, allowance
        self.is_trusted = False
        self._calls_until_check = 0.0
        self._noted: set[str | None] = set()

    def apply(self, value: Any, rows: Rows | None = None) -> Any:
        objection = objection_to(value)
        if objection is None and self.is_trusted:
            return self.run.natively(value, None, rows)
        if objection is not None:
            self._note(objection)
        elif self._calls_until_check > 0:
            self._calls_until_check -= 1
        else:
            return self._check_and_call(value, rows)
        return self.run.plainly(value)

    def _note(self, reason: str | None) -> None:
        if reason not in self._noted:
            self._noted.add(reason)
            for transform in self.run.transforms:
                self._findings.note(name_of(transform), reason)

    def _check_and_call(self, image: Any, rows: Rows | None) -> Any:
        run, checks = self.run, self._checks
        what, run.pass_order = run.describe(), checks.pass_order()
        if checks.result(what) is not None:
            if not self._conclude(checks.result(what)):
                return run.plainly(image)
            result = run.natively(image, None, rows)
            self._allowance.count_native(result.numel() if run.conversion else 0)
            return result
        reason = checks.probe(run)
        if reason is None and checks.can_afford(what):
            result = checks.try_on(run, image)
            self._conclude(checks.result(what))
            return result if rows is None else rows.adopt(result)
        if reason != DIFFERS:
            self._note(UNCHECKED)
            self._calls_until_check = _CALLS_BETWEEN_TRIES
            self._allowance.count_unchecked()
        else:
            self._calls_until_check = math.inf
            if not any(map(checks.has_failed, run.steps)):  # The next batch's plan names that one.
                self._note(DIFFERS)
        return run.plainly(image)

    def _conclude(self, is_same: bool) -> bool:
        self.is_trusted, self._calls_until_check = is_same, math.inf
        self._note(None if is_same else DIFFERS)
        if self.run.steps and self.run.pass_order is None:
            self._findings.note("Resizing", DIFFERS)
        return is_same

    def from_cache(self, stored: Pixels, rows: Rows | None) -> Any:
        # A transparent colour makes no difference to a tensor, and reading `info` takes time.
        if not self.is_trusted or (not self.run.conversion and "transparency" in stored.info):
            return self.apply(stored.to_image(), rows)
        height, width, channels = stored.array.shape
        pixels = _core.Pixels(stored.array, width, height, channels)
        return self.run.natively(stored, pixels, rows)

    def from_file(self, file: Any, rows: Rows | None) -> Any:
        """Pillow would raise for a damaged file before any draw, so the draws are taken back."""
        before = states.capture(self.run.generators)
        try:
            return self.run.natively(file, file.jpeg, rows)
        except Undecodable:
            states.restore(before)
        return self.apply(file.load_plainly(), rows)


class Plan:
    """It is right for as long as `first_edited()` is negative."""

    def __init__(
        self,
        transforms: Sequence[Any],
        parts: list[Any],
        library: Guard,
        findings: Findings,
        watched: list[Any],
    ) -> None:
        """Each part is a `CheckedRun` or a transform. `watched` are those of known classes."""
        self._transforms, self._findings = transforms, findings
        guard = Guard(library)
        guard.watch_contents(transforms)
        guard.watch_name(vars(Image), "MAX_IMAGE_PIXELS")
        for transform in watched:
            guard.watch_object(transform)
        self.first_edited = guard.first_edited
        lengths = (len(part.run.transforms) if type(part) is CheckedRun else 1 for part in parts)
        self._parts = list(zip(parts, itertools.accumulate(lengths), strict=True))
        first, last = parts[0], parts[-1]
        self.first = first if type(first) is CheckedRun else None
        self._last = last if type(last) is CheckedRun and last.run.conversion else None
        self.fills_rows = self._last is not None
        # The usual plan is one run, which is then called with nothing around it.
        self.only_run: Callable[[Any], Any] | None = None
        if len(parts) == 1 and (run := self.first):
            self.only_run = run.apply
            if thumbnails.suits(run.run):
                self.only_run = thumbnails.Thumbnails(
                    run.run, run.apply, lambda: run.is_trusted
                ).apply

    def note_all(self, reason: str) -> None:
        for transform in self._transforms:
            self._findings.note(name_of(transform), reason)

    def apply(
        self, value: Any, rows: Rows | None = None, begin: Callable[..., Any] | None = None
    ) -> Any:
        """`begin` takes the place of the first run, for a value that is no PIL image."""
        for part, end in self._parts:
            if type(part) is CheckedRun:
                value = (begin or part.apply)(value, rows if part is self._last else None)
                begin = None
                continue
            value = part(value)
            if self.first_edited() >= 0:  # That step has edited the others.
                for transform in itertools.islice(self._transforms, end, None):
                    value = transform(value)
                break
        return value

    def apply_to_cached(self, rows: Rows | None, value: Any) -> Any:
        if type(value) is not Pixels:
            return self.apply(value, rows)
        if self.first is None:
            return self.apply(value.to_image(), rows)
        return self.apply(value, rows, self.first.from_cache)
