"""Keeps a measurement from changing what the user's loader gives afterwards.

The dataset runs only in other processes, on copies. What those share with this process is dealt
with here: the positions of open files, shared memory, and pipes and queues.
"""

import contextlib
import io
import multiprocessing.connection
import multiprocessing.queues
import os
import stat
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.managers import BaseProxy
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _torch
from .._inspect.layout import memory_of
from .._inspect.objects import Kind, Part, walk
from .._inspect.samplers import SamplerChain
from .._random import states

_DESCRIPTORS = "/proc/self/fd"
# Shared memory is put back from a copy. Counters, flags and statistics are small, and anything
# larger is taken for the data itself.
_LARGEST_PART, _LARGEST_COPY = 16 << 20, 1 << 30
_CHANNELS = (
    io.IOBase,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
    multiprocessing.connection.Connection,
)


def forks(context: Any) -> bool:
    return bool((context or torch.multiprocessing).get_start_method() == "fork")


class _OwnPositions(NamedTuple):
    """A `worker_init_fn` for a forked worker, which shares each file's position with its parent.
    It opens the files again, whoever holds them, and then calls the user's function."""

    descriptors: list[int]
    then: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        import fcntl

        for descriptor in self.descriptors:
            with contextlib.suppress(OSError):  # It has been closed since.
                flags, mode = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.fstat(descriptor).st_mode
                if not flags & os.O_WRONLY and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                    position = os.lseek(descriptor, 0, os.SEEK_CUR)
                    flags &= os.O_RDWR | os.O_APPEND | os.O_DIRECT
                    own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
                    os.lseek(own, position, os.SEEK_SET)
                    os.dup2(own, descriptor, os.get_inheritable(descriptor))
                    os.close(own)
        if self.then is not None:
            self.then(worker)


def with_own_positions(context: Any, worker_init_fn: Any) -> Any:
    """The `worker_init_fn` for a worker of this context. Its output still goes where ours does."""
    if not forks(context):
        return worker_init_fn
    descriptors = [int(one) for one in os.listdir(_DESCRIPTORS) if int(one) > 2]
    return _OwnPositions(descriptors, worker_init_fn)


def _memory_of(value: Any) -> np.ndarray[Any, Any]:
    """It is looked up anew, since a tensor's memory moves as it is sent to a spawned worker."""
    memory = memory_of(value)
    return np.empty(0) if memory is None else memory.elements(writable=True)


def _copies_of_shared(parts: list[Part], spawns: bool) -> list[tuple[Any, bytes]]:
    """Copies of the job's shared memory, or none unless all of it can be put back. A dataset may
    note in one place, such as a manager's dict, that it has filled another. What it writes to a
    mapped file stays, as in any file."""
    copies, total = [], 0
    for part in parts:
        if part.kind is Kind.PROXY and isinstance(part.value, BaseProxy):
            return []
        is_sent = spawns and isinstance(part.value, torch.Tensor)
        is_shared = (is_sent or part.kind is Kind.SHARED_MEMORY) and not _shows_file(part)
        if is_shared and (memory := _memory_of(part.value)).nbytes <= _LARGEST_PART:
            copies.append((part.value, memory.tobytes()))
            total += memory.nbytes
        if total > _LARGEST_COPY:
            return []
    return copies


def _shows_file(part: Part | None) -> bool:
    return part is not None and (isinstance(part.value, np.memmap) or _shows_file(part.parent))


def _put_back(copies: list[tuple[Any, bytes]]) -> None:
    for value, before in copies:
        if (memory := _memory_of(value)).tobytes() != before:
            memory[...] = np.frombuffer(before, memory.dtype).reshape(memory.shape)


def _refuse_channels(parts: list[Part]) -> None:
    for part in parts:
        is_queue = isinstance(part.value, BaseProxy) and hasattr(type(part.value), "get_nowait")
        if part.kind is Kind.PROXY and (is_queue or isinstance(part.value, _CHANNELS)):
            raise ValueError(
                f"{part.path} is a pipe or a queue, so measuring would use up the stream's samples"
            )


@contextlib.contextmanager
def undisturbed(loader: Any) -> Iterator[Callable[[], None]]:
    """Undoes what a measurement changes all the same, at its end and on each call of the result."""
    method = multiprocessing.get_start_method(allow_none=True)  # Starting a worker settles it.
    job = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
    parts = [part for name, root in job.items() for part in walk(root, name)]
    if _torch.reads_a_stream(loader):
        _refuse_channels(parts)
    copies = _copies_of_shared(parts, not forks(loader.multiprocessing_context))
    # The sampler runs in this process. Its copy shares globals with it, and what cannot be copied.
    sampler = _torch.index_sampler(loader)
    data = {id(loader.dataset)} - {id(one) for one in SamplerChain(sampler)}
    local = list(walk([sampler, loader.generator], ignore=lambda part: id(part.value) in data))
    generators = {
        str(id(part.value)): part.value
        for part in [*parts, *local]
        if part.kind is Kind.GENERATOR and states.can_read(part.value)
    }
    before = states.capture(states.global_generators() | generators)
    files = [(part.value, _position(part)) for part in local if part.kind is Kind.FILE]
    del parts, local

    def undo() -> None:
        _put_back(copies)
        states.restore(before)
        for file, position in files:
            if position is not None:
                file.seek(position)

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            yield undo
    finally:
        undo()
        multiprocessing.set_start_method(method, force=True)


def _position(part: Part) -> int | None:
    try:
        return part.value.tell() if part.value.readable() else None
    except OSError as error:
        raise ValueError(
            "the loader's sampler is in the middle of a file, so measuring would use it up"
        ) from error
