"""A position in a sampler or an iterable dataset, which can be saved and found again."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import _seeds


def _offers_state(obj: object) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")


class Cursor:
    """Iterates `source`, and counts its items and exceptions.

    Where the source or its iterator offers `state_dict()`, the position is that state. Otherwise it
    is found by replay: the generators are set as they were when the pass began, and items are
    dropped up to the count.
    """

    def __init__(
        self, source: Any, samplers: Iterable[Any] = (), own_process: bool = False
    ) -> None:
        """The `generator` and `epoch` of each of `samplers` decide the source's order too. Unless
        the source has its `own_process`, a replay leaves the global generators as it found them."""
        self.resume: dict[str, Any] | None = None
        # A replay calls this with each group of that many items, so that it draws what it drew.
        self.replay: tuple[int, Callable[[list[Any]], object]] = (1, len)
        self._source = source
        generators = (getattr(sampler, "generator", None) for sampler in samplers)
        self._generators = [item for item in generators if isinstance(item, torch.Generator)]
        self._epochal = [
            sampler
            for sampler in samplers
            if hasattr(sampler, "set_epoch") and type(getattr(sampler, "epoch", None)) is int
        ]
        self._own_process = own_process
        self._iterator: Any = iter(())
        self._starts: list[dict[str, Any]] = []  # Before iter(), and before the first next().
        self.rewind()

    def rewind(self) -> None:
        self.count, self.ended = 0, False
        self.latest: Any = None
        self.last_skipped: Any = None
        self._saved: dict[str, Any] | None = None
        self._peeked: list[tuple[Any, Exception | None]] = []

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        self.rewind()
        if self.resume is None:
            self._starts = [self._surroundings()]
            self._iterator = iter(self._source)
        return _Pass(self)

    def advance(self) -> Any:
        if self.resume is not None:
            self._replay()
        elif len(self._starts) == 1:
            self._starts.append(self._surroundings())
        if self.ended:
            raise StopIteration
        item, error = self._peeked.pop() if self._peeked else self._attempt()
        self.ended = isinstance(error, StopIteration)
        self.count += not self.ended
        if error is None:
            self.latest = item
            return item
        try:
            raise error
        finally:
            del error  # Or its traceback would keep this frame, and the loader's workers.

    def _attempt(self) -> tuple[Any, Exception | None]:
        try:
            return next(self._iterator), None
        except Exception as error:
            return None, error

    def _replay(self) -> None:
        state, self.resume = self.resume, None
        assert state is not None
        self.count, self.ended = state["count"], state["ended"]
        self._starts, self._saved = state["starts"], state["saved"]
        if self.ended and self._saved is None and not self._generators:
            if self._own_process:  # A persistent worker must not draw its first epoch again.
                _seeds.set_state(self._starts[0])
                _seeds.seed_batch(random.getrandbits(64))
            return
        with contextlib.ExitStack() as undo:
            if not self._own_process:
                undo.enter_context(_seeds.preserved())
            for sampler, epoch in zip(self._epochal, self._starts[0]["epochs"], strict=False):
                undo.callback(sampler.set_epoch, sampler.epoch)
                sampler.set_epoch(epoch)  # Lightning sets it only after iter().
            self._restart()
            skipped = self.count - (self._saved["count"] if self._saved else 0)
            self._skip(skipped)
            if self.ended or not skipped:
                self._peek()

    def _skip(self, count: int) -> None:
        size, collate = self.replay
        group: list[Any] = []
        for _ in range(count):
            self.last_skipped, error = self._attempt()
            group.append(self.last_skipped)
            if error is None and len(group) == size:
                with contextlib.suppress(Exception):  # The loop has had that one.
                    collate(group)
            if error is not None or len(group) == size:
                group = []

    def _peek(self) -> None:
        """A generator does nothing until it is asked, and has to begin as it did before."""
        self._peeked = [self._attempt()]
        is_over = isinstance(self._peeked[0][1], StopIteration)
        if self.ended and not is_over:
            self._load_source_state()  # It had already turned to the next pass.
        elif self.count == 0 and is_over and not self.ended:
            self._iterator = iter(self._source)  # Its state was still that of the last pass.
            self._peeked = [self._attempt()]

    def _restart(self) -> None:
        self._set_generators(self._starts[0])
        self._load_source_state()
        self._iterator = iter(self._source)
        if self._saved and self._saved["iterator"] is not None:
            self._iterator.load_state_dict(copy.deepcopy(self._saved["iterator"]))
        if len(self._starts) == 1:
            self._starts.append(self._surroundings())
        self._set_generators(self._starts[1])

    def _load_source_state(self) -> None:
        if self._saved and self._saved["source"] is not None:
            self._source.load_state_dict(copy.deepcopy(self._saved["source"]))

    def _surroundings(self) -> dict[str, Any]:
        return {
            **_seeds.get_state(),
            "own": [generator.get_state() for generator in self._generators],
            "epochs": [sampler.epoch for sampler in self._epochal],
        }

    def _set_generators(self, state: dict[str, Any]) -> None:
        _seeds.set_state(state)
        for generator, saved in zip(self._generators, state["own"], strict=False):
            generator.set_state(saved.cpu())

    def state(self, ask_source: bool = True) -> dict[str, Any]:
        """Without `ask_source` it holds the source's last known state, and replays from there."""
        if self.resume is not None:
            return dict(self.resume)
        iterator = None if self._iterator is self._source else self._iterator
        parts = {"source": self._source, "iterator": iterator}
        if (ask_source or self.ended) and any(map(_offers_state, parts.values())):
            self._saved = {"count": self.count}
            for name, part in parts.items():
                self._saved[name] = (
                    copy.deepcopy(part.state_dict()) if _offers_state(part) else None
                )
        return {
            "count": self.count,
            "ended": self.ended,
            "starts": self._starts,
            "saved": self._saved,
        }


class _Pass:
    """Not a generator, which would end at the first exception where the source goes on."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        return self._cursor.advance()
