"""Notices that loads give a fast tokenizer different settings. Transformers stores each call's
truncation and padding in the native object, from which the calls of other threads then take it."""

import collections
import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

CONFIGURABLE = ("tokenizers.Tokenizer",)
_SETTINGS = {
    f"{verb}_{setting}": setting
    for verb in ("enable", "no")
    for setting in ("truncation", "padding")
}


class Settings:
    def __init__(self) -> None:
        self.watched: dict[int, Any] = {}
        self.has_been_set = False
        self._values: dict[tuple[int, str], set[str]] = collections.defaultdict(set)

    def watch(self, tokenizer: Any) -> None:
        self.watched[id(tokenizer)] = tokenizer

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around a load."""
        if not self.watched:
            yield
            return
        profiler = sys.getprofile()
        sys.setprofile(self._note_call)
        try:
            yield
        finally:
            sys.setprofile(profiler)

    def _note_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event not in ("c_return", "c_exception"):
            return
        setting = _SETTINGS.get(function.__name__)
        if setting and id(tokenizer := function.__self__) in self.watched:
            self.has_been_set = True
            if event == "c_return":  # It raises while another thread is using the tokenizer.
                self._values[id(tokenizer), setting].add(repr(getattr(tokenizer, setting)))

    def changing(self) -> list[Any]:
        """The tokenizers in which one setting has been given several values."""
        return [self.watched[at] for (at, _), seen in self._values.copy().items() if len(seen) > 1]
