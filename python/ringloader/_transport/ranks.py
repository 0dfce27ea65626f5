"""Shares a segment among the torch.distributed ranks of each machine."""

import os
import socket
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from .. import _core
from .._shared_list import Packed

T = TypeVar("T")

_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _cpu_group() -> Any:
    """It lasts as long as the default group. One that is dropped just after a collective can
    deadlock: its destructor holds the GIL, and waits for a thread that needs it."""
    world = dist.group.WORLD
    if world not in _cpu_groups:
        _cpu_groups[world] = dist.new_group(backend="gloo")
    return _cpu_groups[world]


def _gather(group: Any, value: object) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=group)
    return values


def _together(group: Any, step: Callable[[], T], verb: str) -> T:
    """Runs `step` on every rank. If it fails on one, all raise, and none is left waiting."""
    try:
        result = step()
    except Exception as error:
        _gather(group, repr(error))
        raise
    for rank, failure in enumerate(_gather(group, None)):
        if failure is not None:
            raise RuntimeError(f"rank {rank} could not {verb} a SharedList: {failure}")
    return result


def share_on_machine(build: Callable[[], Packed]) -> Packed:
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise RuntimeError(
                "call torch.distributed.init_process_group() before SharedList.per_machine()"
            )
        return build()

    group = _cpu_group()
    # Containers may share a host name, but each one's torchrun has its own GROUP_RANK.
    machine = (socket.gethostname(), os.environ.get("GROUP_RANK"))
    builder = _gather(group, machine).index(machine)
    own = _together(group, lambda: build() if dist.get_rank() == builder else None, "build")
    offer = own and (os.getpid(), own.segment.native, own.segment.size, own.count)
    *address, count = _gather(group, offer)[builder]
    return _together(group, lambda: own or Packed(_core.Segment.open(*address), count), "open")
