"""What the processes of one cache tell each other about its dataset, in a few shared words."""

import os
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import xxhash

_KEY, _HITS, _MISSES, _UNUSED_VERSIONS, _SINCE, _HAS_WARNED, _RUN, _CHECKED, _SCRATCH = range(9)
WORDS = 80


def _word(text: bytes) -> int:
    return xxhash.xxh3_64_intdigest(text) | 1


class Notes:
    """No word is changed atomically. What two processes lose by writing at once is found again."""

    def __init__(self, words: Any, counts: Callable[[], tuple[int, int]]) -> None:
        self._words, self._counts = words, counts
        self._words[_SINCE] = self._words[_SINCE] or time.time_ns()
        self._words[_RUN] = self._words[_RUN] or _word(os.urandom(8))

    @property
    def since(self) -> int:
        """When the cache was made, or last left a version that it had used."""
        return int(self._words[_SINCE])

    @property
    def run(self) -> int:
        """A number that no other cache has."""
        return int(self._words[_RUN])

    @property
    def checked_pass(self) -> int:
        """The number of the last pass in which a spot check has ended."""
        return int(self._words[_CHECKED]) - 1

    @checked_pass.setter
    def checked_pass(self, number: int) -> None:
        self._words[_CHECKED] = number + 1

    def is_scratch(self, pattern: str) -> bool:
        """Whether every load changes this part, as it would a counter."""
        return _word(pattern.encode(errors="replace")) in self._words[_SCRATCH:].tolist()

    def add_scratch(self, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            words = self._words[_SCRATCH:].tolist()
            if 0 in words and not self.is_scratch(pattern):
                self._words[_SCRATCH + words.index(0)] = _word(pattern.encode(errors="replace"))

    def note_version(self, key: bytes, changed: str | None) -> None:
        """Warns once if the change at this pattern ends one more version that has served no hit."""
        words, (hits, misses) = self._words, self._counts()
        if int(words[_KEY]) == _word(key):
            return
        if (hits, misses) != (words[_HITS], words[_MISSES]):
            words[_SINCE] = time.time_ns()
            is_unused = hits in (0, words[_HITS]) and abs(misses - int(words[_MISSES])) > 1
            words[_UNUSED_VERSIONS] = words[_UNUSED_VERSIONS] + 1 if is_unused and changed else 0
        words[_KEY], words[_HITS], words[_MISSES] = _word(key), hits, misses
        if changed and words[_UNUSED_VERSIONS] >= 2 and not words[_HAS_WARNED]:
            words[_HAS_WARNED] = 1
            warnings.warn(
                f"CachedDataset can reuse nothing, because {changed} changes before any sample is "
                "asked for again. What depends on it belongs in `transform`.",
                RuntimeWarning,
                stacklevel=2,
            )
