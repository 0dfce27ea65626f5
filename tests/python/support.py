"""What the tests share. Torch's loader is their oracle."""

import contextlib
import dataclasses
import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Mapping

import numpy as np
import psutil
import pytest
import torch

import ringloader
from ringloader._workers.reaper import reaper
from ringloader._workers.runner import EpochRunner

START_METHODS = multiprocessing.get_all_start_methods()
# This one starts fastest.
QUICK = "fork" if "fork" in START_METHODS else "spawn"
if "forkserver" in START_METHODS:  # Or each of its children would take seconds to import these.
    multiprocessing.set_forkserver_preload(["__main__", "torch", "pytest"])
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
ON_LOOPBACK = [
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals or /proc")


def ours(dataset, **options):
    options.setdefault("num_workers", 2)
    if options["num_workers"]:
        options.setdefault("multiprocessing_context", QUICK)
    return options.pop("kind", ringloader.DataLoader)(dataset, **options)


def theirs(dataset, **options):
    return ours(dataset, kind=torch.utils.data.DataLoader, **options)


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, torch.Tensor):
        assert_same_tensor(got, expected)
    elif isinstance(got, np.ndarray):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert repr(got.tolist()) == repr(expected.tolist())
        assert got.flags.writeable
    elif isinstance(got, Mapping):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(got, (list, tuple)):
        assert len(got) == len(expected)
        for one, other in zip(got, expected, strict=True):
            assert_same(one, other)
    elif dataclasses.is_dataclass(got):
        assert_same(vars(got), vars(expected))
    else:
        assert got == expected or repr(got) == repr(expected)


def assert_same_tensor(got, expected):
    if got.is_nested:
        return assert_same(got.unbind(), expected.unbind())
    for name in ("dtype", "shape", "layout", "requires_grad", "device"):
        assert getattr(got, name) == getattr(expected, name)
    if got.layout is not torch.strided:
        return assert_same_tensor(got.to_dense(), expected.to_dense())
    if got.untyped_storage().nbytes() == expected.untyped_storage().nbytes():
        assert got.stride() == expected.stride()
    assert bits(got) == bits(expected)
    return None


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.copy_(tensor.detach().as_subclass(torch.Tensor).reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def seed_everything(seed=0):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class Preempted(Exception):
    pass


def preempt():
    """A signal arrives, and its handler raises."""

    def handler(*_):
        raise Preempted

    before = signal.signal(signal.SIGTERM, handler)
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def two_epochs(loader):
    return [list(loader), list(loader)]


@contextlib.contextmanager
def counting_deliveries():
    """Gives a list with an entry for each time that a loop turns to the ring for a batch."""
    entries, fill = [], EpochRunner.fill
    EpochRunner.fill = lambda runner: (entries.append(None), fill(runner))[1]
    try:
        yield entries
    finally:
        EpochRunner.fill = fill


def side_by_side(make, drive=two_epochs):
    """Runs `make(ours)` and `make(theirs)` from one seed, and compares what `drive` gets from each
    and the random state afterwards. Where there are workers, the ring must have served ours alone.
    Returns what ours gave."""
    results = []
    for kind in (ours, theirs):
        seed_everything()
        loader = make(kind)
        with counting_deliveries() as deliveries:
            results.append((drive(loader), draws()))
        assert bool(deliveries) == (kind is ours and getattr(loader, "num_workers", 1) > 0)
    assert_same(*results)
    return results[0][0]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return True


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_and_wait(worker):
    """Returns once the loader can know of the death."""
    worker.kill()
    eventually(lambda: not worker.is_alive())
    processes = [one for one in reaper().processes if one.process is worker]
    eventually(lambda: all(one.worker.dead for one in processes))


def identity(value):
    return value


class Calls(torch.utils.data.Dataset):
    """Sample `index` is `function(index)`."""

    def __init__(self, function, length):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def noisy(index):
    return index, *draws()


def pid(index):
    return os.getpid()


def large(index):
    """Large enough to stay in the ring."""
    return torch.full((10_000,), float(index))


def is_large(tensor, index):
    return bool((torch.as_tensor(tensor) == index).all())


class Stream(torch.utils.data.IterableDataset):
    """Worker `k` yields `lengths[k]` samples."""

    def __init__(self, *lengths):
        self.lengths = lengths

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        worker = info.id if info else 0
        return (noisy(100 * worker + index) for index in range(self.lengths[worker]))
