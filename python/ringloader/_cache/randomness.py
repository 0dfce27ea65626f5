"""Finds out whether what is about to be cached is random."""

import math
from collections.abc import Callable
from typing import Any

from .._random import draws
from .loads import Load, Loader
from .samples import are_equal
from .version import workers_of_this_loader

# The first samples are loaded twice, and then ever fewer, as long as that takes a small share of
# the time, or the dataset has state that the walk cannot read. The counts are for all the workers
# of a loader together.
_LEAST_COMPARISONS = 2
_EARLY_COMPARISONS = 9
_MOST_COMPARISONS = 13
_FREE_SECONDS = 0.05
_SHARE_OF_TIME = 0.02
# After a draw, up to this many other samples are loaded. A random dataset draws for nearly all.
_PROBES = 16
_DRAWS_IN_A_ROW = 8


class RandomnessCheck:
    """The check of one version in one process. `finding` is set once the dataset has failed it."""

    def __init__(self, loader: Loader) -> None:
        self.finding: str | None = None
        self._loader = loader
        self._workers = max(1, workers_of_this_loader())
        self._loaded = self._comparisons = self._draws_in_a_row = 0
        self._draws_before_probing = 1
        self._seconds_left = math.inf if loader.version.hidden.exists else _FREE_SECONDS

    def judge(self, load: Load, is_sample: Callable[[Any], bool]) -> bool:
        """Whether the samples of this load may be stored."""
        first, drawn = next(iter(load.samples)), load.drawn
        if not drawn and load.has_new_generators:  # They could not be watched before.
            drawn = self._loader.load_again(first).drawn
        if drawn:
            self._judge_draws(first, drawn)
            return False
        self._draws_in_a_row = 0
        self._draws_before_probing = max(self._draws_before_probing, _DRAWS_IN_A_ROW)
        self._seconds_left += _SHARE_OF_TIME * load.seconds
        for index, sample in load.samples.items():
            self._loaded += self._workers
            is_sound = is_sample(sample) and index not in load.doubtful
            if self.finding is None and is_sound and self._comparison_is_due():
                self._comparisons += self._workers
                again = self._loader.load_again(index)
                self._seconds_left -= again.seconds
                # The sample has loaded, so a failure or a retry now proves nothing.
                is_telling = is_sample(again.samples[index]) and again.is_current
                is_telling &= not (again.drawn or again.doubtful)
                if is_telling and not are_equal(sample, again.samples[index]):
                    self.finding = f"gave two different results for sample {index}"
        return self.finding is None

    def _comparison_is_due(self) -> bool:
        late = self._comparisons - _EARLY_COMPARISONS
        if self._comparisons < _LEAST_COMPARISONS:
            return True
        has_time = self._seconds_left > 0 and (late < 0 or self._loaded >= 32 * 4**late)
        return has_time and self._comparisons < _MOST_COMPARISONS

    def _judge_draws(self, index: int, drawn: set[str]) -> None:
        self._draws_in_a_row += 1
        if self._draws_in_a_row < self._draws_before_probing:
            return
        self._draws_before_probing *= 4
        length = len(self._loader.version.dataset)
        count = max(1, min(_PROBES, length - 1))
        spared = count // 8
        for step in range(count):
            other = (index + 1 + step * (length - 1) // count) % length
            spared -= not self._loader.load_again(other).drawn
            if spared < 0:
                return
        self.finding = draws.describe(drawn)
