"""Turns a state of format 1, which release 0.1.0 wrote, into one of format 2."""

from typing import Any

import numpy as np
from torch.utils.data import BatchSampler

from . import generators
from .generators import States
from .requests import is_plain_batch_sampler
from .state import Mark, Position, ResumeState, SamplerPosition, Snapshot, damaged, pickled


class _Fields:
    """Reads a dict, and names the field at fault."""

    def __init__(self, value: Any, path: str) -> None:
        if not isinstance(value, dict):
            raise damaged(path, f"should be a dict, not {value!r:.60}")
        self.value, self.prefix = value, path and f"{path}."

    def __getitem__(self, name: str) -> Any:
        if name not in self.value:
            raise ValueError(f"this state is incomplete: it lacks {self.prefix}{name}")
        return self.value[name]

    def part(self, name: str) -> "_Fields":
        return _Fields(self[name], self.prefix + name)

    def items(self, name: str) -> tuple[Any, ...]:
        if not isinstance(self[name], (list, tuple)):
            raise damaged(self.prefix + name, f"should be a list, not {self[name]!r:.60}")
        return tuple(self[name])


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
    snapshots: tuple[Snapshot, ...] = ()
    if old["saved"] is not None:
        saved = old.part("saved")
        snapshots = (Snapshot(saved["count"], states=pickled(saved["source"], saved["iterator"])),)
    starts = old.items("starts")
    try:
        at_iter, *at_first = (_generators(start, own_names) for start in starts)
        epochs = tuple(starts[0]["epochs"])
    except Exception as error:
        raise damaged(f"{old.prefix}starts", "does not hold the states of generators") from error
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


def _generators(start: dict[str, Any], own_names: list[str]) -> States:
    name, words, *rest = start["numpy"]
    own = zip(own_names, start["own"], strict=False)
    return {
        "torch": generators.pack_torch(start["torch"]),
        "numpy": generators.pack_numpy((name, np.asarray(words.cpu()), *rest)),
        "python": generators.pack_python(start["python"]),
        **{name: generators.pack_torch(state) for name, state in own},
    }
