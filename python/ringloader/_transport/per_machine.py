"""Shares segments among the torch.distributed ranks of each machine."""

import os
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .. import _core

T = TypeVar("T")

_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _cpu_group() -> Any:
    """It lasts as long as the default group. One that is dropped just after a collective can
    deadlock: its destructor holds the GIL, and waits for a thread that needs it."""
    import torch.distributed as dist

    world = dist.group.WORLD
    if world not in _cpu_groups:
        _cpu_groups[world] = dist.new_group(backend="gloo")
    return _cpu_groups[world]


def _gather(group: Any, value: object) -> list[Any]:
    import torch.distributed as dist

    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=group)
    return values


def _together(group: Any, step: Callable[[], T], aim: str) -> T:
    """Runs `step` on every rank. If it fails on one, all raise, and none is left waiting."""
    try:
        result = step()
    except Exception as error:
        _gather(group, repr(error))
        raise
    for rank, failure in enumerate(_gather(group, None)):
        if failure is not None:
            raise RuntimeError(f"rank {rank} could not {aim}: {failure}")
    return result


def share_on_machine(
    name: str,
    build: Callable[[], T],
    describe: Callable[[T], tuple[Sequence[_core.Segment], Any]],
    attach: Callable[[list[_core.Segment], Any], T],
) -> T:
    """The first rank of each machine calls `build`. The others call `attach`, with the segments and
    the picklable details that `describe` gave there. `name` is the class that errors name."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise RuntimeError(
                f"call torch.distributed.init_process_group() before {name}.per_machine()"
            )
        return build()

    group = _cpu_group()
    # Containers may share a host name, but each one's torchrun has its own GROUP_RANK.
    machine = (socket.gethostname(), os.environ.get("GROUP_RANK"))
    builder = _gather(group, machine).index(machine)
    builds = dist.get_rank() == builder
    built = _together(group, lambda: [build()] if builds else [], f"build a {name}")
    segments, details = describe(built[0]) if builds else ((), None)
    addresses = [(os.getpid(), segment.native, segment.size) for segment in segments]
    addresses, details = _gather(group, (addresses, details))[builder]

    def open_segments() -> T:
        return attach([_core.Segment.open(*address) for address in addresses], details)

    return _together(group, built.pop if builds else open_segments, f"open a {name}")
