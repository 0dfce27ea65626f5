"""Finds out whether what is about to be cached is random."""

import gc
import math
import random
import threading
import types
from collections.abc import Callable
from typing import Any

from .._random import draws
from .._signals import ordinary_errors
from .samples import values_of

_MOST_RELOADS = 16
# The first samples are loaded twice, and then ever fewer, as long as that takes a small share of
# the time, or the dataset holds a generator of its own.
# The remaining reloads serve to tell a dataset's draws from another thread's.
_LEAST_COMPARISONS = 2
_EARLY_COMPARISONS = 9
_MOST_COMPARISONS = 13
_FREE_SECONDS = 0.05
_SHARE_OF_TIME = 0.02
_STRIKES = 4
_MOST_ITEMS, _MOST_PARTS = 64, 4096


def _holds_a_generator(dataset: object) -> bool:
    """Looks among the dataset's nearest parts, such as the steps of its transform."""
    found = [dataset]
    for part in found:  # It grows on the way, breadth first.
        kind = type(part)
        if issubclass(kind, random.Random) or kind.__name__ in ("Generator", "RandomState"):
            return True
        if kind is types.FunctionType:
            found += getattr(part, "__closure__", None) or ()
        elif kind in (list, tuple):
            found += part[:_MOST_ITEMS]  # type: ignore[index]
        elif not issubclass(kind, (type, types.ModuleType)):
            found += gc.get_referents(part)[:_MOST_ITEMS]
        del found[_MOST_PARTS:]
    return False


class RandomnessCheck:
    """The check of one cache in one process. `finding` is set once the dataset has failed it."""

    def __init__(self) -> None:
        self.finding: str | None = None
        self.differing: int | None = None  # The sample that gave two results, if one did.
        self._loaded = self._comparisons = self._reloads = self._strikes = 0
        self._seconds_left = _FREE_SECONDS
        self._contested: set[str] = set()  # The generators from which other threads draw.
        self._inquiry = threading.Lock()

    def judge(self, watch: draws.Watch, samples: dict[int, Any], dataset: Any) -> bool:
        """Whether these samples, which were loaded under `watch`, may be stored."""
        self._seconds_left += _SHARE_OF_TIME * watch.seconds
        if self._loaded == 0 and _holds_a_generator(dataset):
            self._seconds_left = math.inf
        first, reload = next(iter(samples)), dataset.__getitem__
        trusted = self._judge_draws(watch, lambda: self._compare(first, samples[first], reload))
        for index, sample in samples.items():
            self._loaded += 1
            if self.finding is None and self._comparison_is_due():
                self._comparisons += 1
                self._compare(index, sample, reload)
        return trusted and self.finding is None

    def _comparison_is_due(self) -> bool:
        late = self._comparisons - _EARLY_COMPARISONS
        if self._comparisons < _LEAST_COMPARISONS:
            return True
        has_time = self._seconds_left > 0 and (late < 0 or self._loaded >= 32 * 4**late)
        return has_time and self._comparisons < _MOST_COMPARISONS

    def _compare(self, index: int, sample: Any, reload: Callable[[int], Any]) -> set[str]:
        """Loads the sample again. Returns the generators that changed meanwhile."""
        if self._reloads >= _MOST_RELOADS:
            return set()
        self._reloads += 1
        before = values_of(sample)
        watch = draws.Watch()
        try:
            again = reload(index)
        except ordinary_errors():
            # The sample has loaded, and a failure of storage now proves nothing.
            return set()
        self._seconds_left -= watch.stop().seconds
        if before is not None and values_of(again) != before:
            self.finding, self.differing = f"gave two different results for sample {index}", index
        elif watch.drawn and not watch.had_company:
            self.finding = draws.describe(watch.drawn)
        return watch.drawn

    def _judge_draws(self, watch: draws.Watch, reload: Callable[[], set[str]]) -> bool:
        if watch.drawn and not watch.had_company:
            self.finding = draws.describe(watch.drawn)
            return False
        if not watch.drawn - self._contested:
            self._strikes = 0
            return True
        if not self._inquiry.acquire(blocking=False):  # Several threads use this dataset.
            self._contested |= watch.drawn
            return True
        try:
            return self._inquire(watch, reload)
        finally:
            self._inquiry.release()

    def _inquire(self, watch: draws.Watch, reload: Callable[[], set[str]]) -> bool:
        """A draw is the dataset's if it comes with load after load, and never between them."""
        while self.finding is None:
            self._contested |= watch.drawn_by_others()
            suspects = watch.drawn - self._contested
            if not suspects:
                self._strikes = 0
                return True
            self._strikes += 1
            if self._strikes >= _STRIKES:
                self.finding = draws.describe(suspects)
            elif not reload() & suspects:
                break  # In doubt, the sample is not stored, and its next load is watched again.
        return False
