"""Memory follows need."""

import gc
import os
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import default_collate

from ringloader._workers.packed_job import PackedJob
from support import Calls, eventually, is_large, linux_only, ours

MIB = 2**20
pytestmark = linux_only


def shared_mib():
    """What the OS has set aside for this process's segments."""
    sizes = {}
    for file in os.scandir("/proc/self/fd"):
        if os.path.exists(file) and "memfd:ringloader" in os.readlink(file):
            sizes[file.stat().st_ino] = file.stat().st_blocks * 512
    return sum(sizes.values()) // MIB


@pytest.fixture
def before():
    """The shared memory that other tests' batches still hold."""
    gc.collect()
    probe = ours([0])
    list(probe)
    eventually(lambda: probe.stats().ring_bytes - probe.stats().ring_bytes_in_use <= 8 * MIB, 10)
    return shared_mib()


def image(index):
    return torch.full((MIB,), float(index))


@pytest.mark.parametrize("fate", ["persistent", "idle", "deleted", "beside another"])
def test_a_loader_between_epochs_gives_its_memory_back(before, fate):
    loader = ours(Calls(image, 24), batch_size=4, persistent_workers=fate == "persistent")
    other = iter(ours(range(100))) if fate == "beside another" else None
    assert len(list(loader)) == 6
    if fate == "deleted":
        del loader
    assert eventually(lambda: shared_mib() <= before + 8, 10)
    if fate == "persistent":
        assert all(is_large(batch[0], 4 * number) for number, batch in enumerate(loader))
    assert other is None or len(list(other)) == 100


def test_close_gives_it_back_at_once_and_leaves_no_thread(before):
    threads = psutil.Process().num_threads() - threading.active_count()
    with ours(Calls(image, 24), batch_size=4) as loader:
        assert len(list(loader)) == 6
    assert shared_mib() <= before + 8
    assert eventually(lambda: psutil.Process().num_threads() - threading.active_count() <= threads)


def test_one_large_batch_does_not_multiply_the_ring(before):
    dataset = Calls(lambda index: torch.zeros(1024 if index else 64 * MIB, dtype=torch.uint8), 20)
    assert max(shared_mib() for _ in ours(dataset, batch_size=None, num_workers=4)) < before + 80


def test_the_spare_copy_of_a_dataset_for_spawned_workers_is_given_back(before):
    owner, threads = Calls(None, 0), threading.active_count()
    packed = PackedJob(np.ones(40 * MIB, np.uint8))
    packed.write(owner)
    del packed
    assert eventually(lambda: shared_mib() <= before + 8, 10)
    assert eventually(lambda: threading.active_count() <= threads, 10)


def clip(index):
    frames = [np.ones(6_000_000, np.uint8) for _ in range(1 if index else 30)]
    return len(frames), os.getpid()


def test_a_worker_between_epochs_gives_its_heap_back():
    with ours(Calls(clip, 4), batch_size=None, num_workers=1, persistent_workers=True) as loader:
        worker = psutil.Process(list(loader)[-1][1])
        assert eventually(lambda: worker.memory_full_info().uss < 90 * MIB, 10)


def test_a_long_step_gives_nothing_back(before):
    def faults():
        with open(f"/proc/{iterator._workers[0].pid}/stat") as file:
            return int(file.read().rpartition(")")[2].split()[7])

    iterator = iter(ours(Calls(image, 100), batch_size=2, num_workers=1))
    for _ in range(10):
        next(iterator)
        time.sleep(0.02)
    at_first = faults()
    time.sleep(2.2)
    for _ in range(10):
        next(iterator)
    assert faults() - at_first < 500


class Hoarder(Calls):
    """Keeps what default_collate gives it, and lets go of all of it now and then."""

    def __getitem__(self, index):
        if index % 100 == 0:
            self.kept = []
        self.kept.append(default_collate([torch.full((50_000,), float(index % 100))]))
        return index % 100 < 99 or all(is_large(one, n) for n, one in enumerate(self.kept))


def test_what_a_worker_has_kept_and_dropped_is_used_again(before):
    sizes = [shared_mib() for right in ours(Hoarder(None, 600), num_workers=1) if right]
    assert len(sizes) == 600
    assert max(sizes) < before + 40  # All 600 add up to 114 MiB.


def test_no_worker_holds_descriptors_for_those_forked_before_it():
    dataset = Calls(lambda index: psutil.Process().num_fds(), 8)
    counts = list(ours(dataset, batch_size=None, num_workers=8))
    assert max(counts) - min(counts) <= 3, counts
