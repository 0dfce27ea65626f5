"""Reads and replays the states of format 1, which release 0.1.0 wrote."""

import random
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler

from .._random.states import PackedStates, state_of
from . import state
from .cursors import Cursor, SamplerCursor
from .replay import Match, Replay, Route
from .requests import is_plain_batch_sampler
from .state import Mark, Position, RestorePoint, ResumeState, SamplerPosition


class Format1Replay(Replay):
    """Such a mark has no checksum and no count of errors. A sampler's may have its last index."""

    def __init__(self, cursor: Cursor, mark: Mark) -> None:
        super().__init__(cursor, mark)
        self._most_errors = float("inf")

    def _find_mark(self) -> Match:
        has_read = self._settle_on(self._plain) is not Match.UNCHECKED
        differs = has_read and self._mark.last_key not in (None, _last_index(self._last_batch))
        return Match.DIFFERENT if differs else Match.UNCHECKED

    def _skip(self, route: Route) -> None:
        super()._skip(route)
        cursor = self._cursor
        if isinstance(cursor, SamplerCursor) and cursor.count > self._mark.count - cursor.size:
            self._failure = None  # Some samplers' keys were counted only in whole batches.

    def _begin_generator(self) -> None:
        cursor = self._cursor
        if self._mark.count:
            super()._begin_generator()
            return
        cursor.may_be_stale = False  # That release began an empty pass again, with new draws.
        cursor.peeked = [cursor.attempt()]
        if isinstance(cursor.peeked[0][1], StopIteration):
            cursor.iterator, cursor.peeked = iter(cursor.source), []
            cursor.peeked = [cursor.attempt()]


def _last_index(keys: Any) -> Any:
    """What format 1 kept of the last key, or of the last batch of keys."""
    for _ in range(2):
        keys = keys.tolist() if isinstance(keys, (np.generic, np.ndarray)) else keys
        keys = keys[-1] if type(keys) in (list, tuple) and keys else keys
    return keys if isinstance(keys, (int, np.integer)) else None


class _Fields:
    """Reads a dict, and names the field at fault."""

    def __init__(self, value: Any, path: str) -> None:
        self.value, self.prefix = state.expect(dict, value, path), path and f"{path}."

    def __getitem__(self, name: str) -> Any:
        if name not in self.value:
            raise state.incomplete(self.prefix + name)
        return self.value[name]

    def part(self, name: str) -> "_Fields":
        return _Fields(self[name], self.prefix + name)

    def items(self, name: str) -> tuple[Any, ...]:
        return tuple(state.expect(tuple, self[name], self.prefix + name))


def migrate(
    stored: dict[str, Any], shape: dict[str, Any], index_sampler: Any, own_names: list[str]
) -> ResumeState:
    """`shape` supplies the settings that format 1 did not record. `own_names` name the loader's
    own generators, which format 1 only listed. The result is still to be checked."""
    top = _Fields(stored, "")
    old = top.part("position")
    saved_shape = {**shape, **top.part("shape").value}
    if shape["dataset"] == "map-style" and saved_shape["num_replicas"] is None:
        saved_shape["num_replicas"] = shape["num_replicas"]  # It saw none behind a batch sampler.
    sampler, rank = SamplerPosition(), None
    if old["sampler"] is not None:
        sampler = _sampler(old.part("sampler"), index_sampler, own_names)
        rank = old["sampler"].get("rank")
    streams = (
        Mark() if one is None else _mark(_Fields(one, f"position.streams[{index}]"), [])
        for index, one in enumerate(old.items("streams"))
    )
    position = Position(
        started=True,
        finished=old["finished"],
        batches=old["batches"],
        base_seed=old["base_seed"],
        shared_seed=old["shared_seed"],
        next_worker=old["next_worker"],
        sampler=sampler,
        streams=tuple(streams),
    )
    return ResumeState(saved_shape, rank, top["run_seed"], top["epoch"], 0, {}, position)


def _sampler(old: _Fields, index_sampler: Any, own_names: list[str]) -> SamplerPosition:
    last = old.value.get("last")
    mark = _mark(old.part("cursor"), own_names)
    mark = mark._replace(last_key=last if type(last) is int and last >= 0 else None)
    is_subclass = is_plain_batch_sampler(index_sampler) and type(index_sampler) is not BatchSampler
    if is_subclass and type(mark.count) is int:  # Format 1 counted its batches, and not its keys.
        mark = mark._replace(count=mark.count * index_sampler.batch_size)
    return SamplerPosition(mark, pending=old.items("pending"))


def _mark(old: _Fields, own_names: list[str]) -> Mark:
    snapshots: tuple[RestorePoint, ...] = ()
    if old["saved"] is not None:
        saved = old.part("saved")
        states = state.pickled(saved["source"], saved["iterator"])
        snapshots = (RestorePoint(saved["count"], states=states),)
    starts = old.items("starts")
    try:
        at_iter, *at_first = (_generators(start, own_names) for start in starts)
        epochs = tuple(starts[0]["epochs"])
    except Exception as error:
        problem = "does not hold the states of generators"
        raise state.damaged(f"{old.prefix}starts", problem) from error
    return Mark(
        begun=True,
        count=old["count"],
        digest=None,
        ended=old["ended"],
        epochs=epochs,
        at_iter=at_iter,
        at_first=at_first[0] if at_first else {},
        snapshots=snapshots,
    )


def _generators(start: dict[str, Any], own_names: list[str]) -> PackedStates:
    name, words, *rest = start["numpy"]
    (numpy := np.random.RandomState(0)).set_state((name, words.tolist(), *rest))
    version, words, spare = start["python"]
    (python := random.Random(0)).setstate((version, tuple(words), spare))
    tensors = {"torch": start["torch"], **dict(zip(own_names, start["own"], strict=False))}
    packed = {name: one.cpu().numpy().tobytes() for name, one in tensors.items()}
    return {"numpy": state_of(numpy), "python": state_of(python), **packed}
