"""Holds an epoch to its `max_bad_samples`."""

import sys
import warnings
from typing import Any

from .._transport.errors import Failure, describe_samples
from .._workers.runner import Delivery


class BadSampleBudget:
    """Counts in the order of delivery, so the outcome is the same for any number of workers."""

    def __init__(self, most: int, left_out: list[tuple[Any, str]]) -> None:
        """`left_out` gets the index and the error of each sample that is left out."""
        self._most = most
        self._left_out = left_out
        self._count = 0
        self._admitted: int | None = None

    def admit(self, delivery: Delivery) -> Exception | None:
        """Warns of the batch's bad samples. Returns what to raise in its place, if anything."""
        if delivery.number == self._admitted:  # An interrupt has kept it from the loop.
            return None
        for key, summary, failure in delivery.bad_samples or ():
            if self._count >= self._most:
                error = failure.exception() if isinstance(failure, Failure) else failure
                note = f"This epoch has already left out max_bad_samples={self._most} samples."
                vars(error).setdefault("__notes__", []).append(note)
                return error
            self._count += 1
            self._left_out.append((key, summary))
            try:
                self._warn(key, summary)
            except Warning as raised:  # The program has made errors of warnings.
                return raised
        self._admitted = delivery.number
        return None

    def _warn(self, key: Any, summary: str) -> None:
        """`warnings.warn` would keep silent about the same sample in a later epoch."""
        caller = sys._getframe(3)  # The iterator's `__next__`.
        loop = caller.f_back or caller
        warnings.warn_explicit(
            f"The sample at index {describe_samples(key)} is left out of its batch (bad sample "
            f"{self._count} of at most {self._most} in this epoch). It raised {summary}",
            RuntimeWarning,
            loop.f_code.co_filename,
            loop.f_lineno,
            loop.f_globals.get("__name__", "<unknown>"),
        )
