"""Holds an epoch to its `max_bad_samples`."""

import sys
import warnings
from typing import Any

from .._job.failures import origin_of
from .._random.seeds import text_of
from .._transport.errors import Failure, describe_samples
from .._workers.runner import Delivery


class BadSampleBudget:
    """Counts in the order of delivery, so the outcome is the same for any number of workers. A
    sample counts once, however often the epoch asks for it."""

    def __init__(self, most: int, left_out: list[tuple[Any, str]], dataset: Any) -> None:
        """`left_out` gets the index and the error of each sample that is left out."""
        self._most = most
        self._left_out = left_out
        self._dataset = dataset
        self._counted: set[tuple[int, str]] = set()

    def admit(self, delivery: Delivery) -> Exception | None:
        """Warns of the batch's bad samples. Returns what to raise in its place, if anything."""
        for key, summary, failure in delivery.bad_samples or ():
            dataset, inner_key = origin_of(self._dataset, key)
            if (sample := (id(dataset), text_of(inner_key))) in self._counted:
                continue
            if len(self._counted) >= self._most:
                error = failure.exception() if isinstance(failure, Failure) else failure
                note = f"This epoch has already left out max_bad_samples={self._most} samples."
                vars(error).setdefault("__notes__", []).append(note)
                return error
            self._counted.add(sample)
            self._left_out.append((key, summary))
            try:
                self._warn(key, summary)
            except Warning as raised:  # The program has made errors of warnings.
                return raised
        return None

    def _warn(self, key: Any, summary: str) -> None:
        """`warnings.warn` would keep silent about the same sample in a later epoch."""
        caller = sys._getframe(3)  # The iterator's `__next__`.
        loop = caller.f_back or caller
        warnings.warn_explicit(
            f"The sample at index {describe_samples(key)} is left out of its batch (bad sample "
            f"{len(self._counted)} of at most {self._most} in this epoch). It raised {summary}",
            RuntimeWarning,
            loop.f_code.co_filename,
            loop.f_lineno,
            loop.f_globals.get("__name__", "<unknown>"),
        )
