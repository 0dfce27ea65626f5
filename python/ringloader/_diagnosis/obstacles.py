"""What shows, without running a dataset, that workers would give wrong data or none."""

import io
import itertools
import multiprocessing
import socket
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.utils.data import IterableDataset

from .. import _torch
from .._inspect.objects import Kind, Part, walk
from .._job.job import DATAPIPES

UNSHARDED = "the stream does not shard itself by get_worker_info(), so each worker would repeat it"
TRIAL_SECONDS = 10.0  # The longest pass over a stream that a trial of its sharding waits for.
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)


def _is_read_by_position(part: Part) -> bool:
    if part.kind not in (Kind.FILE, Kind.PROXY) or not issubclass(type(part.value), _FILES):
        return False
    try:
        return bool(part.value.readable() and part.value.fileno() >= 0)
    except (OSError, ValueError):  # It is in memory, or has been closed.
        return False


def _why_unshareable(part: Part) -> str | None:
    kind, sqlite = type(part.value), sys.modules.get("sqlite3")
    if _is_read_by_position(part):
        return f"{part.path} is an open file, whose position all the workers would share"
    if issubclass(kind, socket.socket) or (sqlite and issubclass(kind, sqlite.Connection)):
        return f"{part.path} is an open connection, which workers cannot share"
    if issubclass(kind, torch.Tensor) and part.value.device.type not in ("cpu", "meta"):
        return f"{part.path} is a {part.value.device.type.upper()} tensor, which is not for workers"
    return None


def why_unshareable(loader: Any) -> str | None:
    """Why several processes cannot each work with a copy of the dataset and collate_fn."""
    if multiprocessing.current_process().daemon:
        return "it runs in a daemonic process, which can have no children"
    parts = itertools.chain(walk(loader.dataset), walk(loader.collate_fn, "collate_fn"))
    return next(filter(None, map(_why_unshareable, parts)), None)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def is_sharded_by_library(stream: Any) -> bool:
    """Whether a Hugging Face stream or a plain WebDataset deals out its files among the workers."""
    module = type(stream).__module__
    if not module.startswith("webdataset.") or getattr(stream, "repetitions", None) != 1:
        return module == "datasets.iterable_dataset"
    stages = [getattr(stage, "__name__", type(stage).__name__) for stage in stream.pipeline]
    stages = [name for name in stages if name not in ("single_node_only", "split_by_node")]
    return stages[:2] == ["SimpleShardList", "split_by_worker"]


def may_shard_itself(loader: Any) -> bool:
    """Whether any of the stream's code asks which worker it runs in."""
    for part in (one for root in (loader.dataset, loader.worker_init_fn) for one in walk(root)):
        kind, functions = type(part.value), [part.value]
        if issubclass(kind, DATAPIPES):
            return True
        if issubclass(kind, IterableDataset):  # The walk does not enter a library's classes.
            functions = [value for base in kind.__mro__ for value in vars(base).values()]
        for function in functions:
            names = _names_in(function.__code__) if type(function) is FunctionType else ()
            if any(name.endswith("worker_info") for name in names):
                return True
    return False


def why_no_workers(loader: Any) -> str | None:
    """For a loader that has none."""
    is_unsharded = _torch.reads_a_stream(loader) and not may_shard_itself(loader)
    return UNSHARDED if is_unsharded else why_unshareable(loader)
