"""Memory that torch keeps private is private, whoever forks."""

import multiprocessing
import os
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from support import Calls, eventually, identity, is_large, large, linux_only, ours

pytestmark = linux_only


class Child:
    """A forked process that runs `before`, and later, in `finish()`, says whether `check` holds."""

    def __init__(self, check, before=lambda: None):
        ready, self._go = (
            multiprocessing.Event(),
            multiprocessing.Event(),
        )
        self._pid = os.fork()
        if self._pid == 0:
            try:
                torch.set_num_threads(1)  # GNU's OpenMP would wait for the parent's threads.
                before()
                ready.set()
                os._exit(0 if self._go.wait(60) and check() else 1)
            finally:
                os._exit(2)
        assert ready.wait(60)

    def finish(self):
        self._go.set()
        return os.waitpid(self._pid, 0)[1] == 0


@pytest.mark.parametrize("length", [10, 8192, 100_001])
@pytest.mark.parametrize("wrap", [list, lambda arrays: [*arrays, {0}]], ids=["plain", "pickled"])
def test_edits_of_an_array_do_not_cross_a_fork(length, wrap):
    dataset = Calls(lambda index: np.full(length, index, np.float32), 40)
    loader = ours(dataset, batch_size=2, collate_fn=wrap, persistent_workers=True)
    first, second = next(iter(loader))[:2]
    child = Child(lambda: is_large(second, 1), before=lambda: first.fill(-1))
    second.fill(-2)
    assert child.finish()
    assert is_large(first, 0)
    assert is_large(second, -2)
    first = second = None
    assert all(is_large(batch[1], 2 * number + 1) for number, batch in enumerate(loader))


def test_more_arrays_than_a_process_can_have_mappings_for_are_private():
    dataset = Calls(lambda index: np.zeros(2**16, np.uint8), 8300)
    arrays = [one for batch in ours(dataset, batch_size=100, collate_fn=identity) for one in batch]
    assert Child(lambda: True, before=lambda: [one[:1].fill(1) for one in arrays]).finish()
    assert not any(one[0] for one in arrays)


def test_a_child_that_closes_its_descriptors_keeps_its_batch():
    [batch] = ours(Calls(large, 8), sampler=[7])
    child = Child(lambda: is_large(batch, 7), before=lambda: os.closerange(3, 1024))
    batch = None
    assert len(list(ours(Calls(lambda index: large(-1), 200)))) == 200
    assert child.finish()


class Nested(IterableDataset):
    def __init__(self, kind):
        self.kind = kind

    def __iter__(self):
        multiprocessing.current_process().daemon = False
        for batch in ours(Calls(large, 100), kind=self.kind, batch_size=2, timeout=60):
            yield batch[:, -1].tolist()


@pytest.mark.parametrize("kind", [DataLoader, type(ours([]))])
def test_a_workers_own_workers_do_not_collate_into_its_slot(kind):
    outer = ours(Nested(kind), batch_size=None, num_workers=1)
    assert list(outer) == [[index, index + 1] for index in range(0, 100, 2)]


class ForksWithABatch(Calls):
    def __getitem__(self, index):
        if index == 0:
            held = default_collate([large(7)])
            self.child = Child(lambda: is_large(held, 7))
        return large(self.child.finish() if index == self.length - 1 else -1)


def test_what_a_worker_has_collated_stays_intact_for_a_child_that_it_forks():
    for batch in ours(ForksWithABatch(None, 50), num_workers=1):
        verdict = batch[0, 0].item()
    assert verdict == 1


def pad_in_shared_memory(samples):
    first, longest = samples[0], max(map(len, samples))
    batch = first.new(first._typed_storage()._new_shared(len(samples) * longest)).view(-1, longest)
    for row, sample in zip(batch, samples, strict=True):
        row[: len(sample)] = sample
    return batch


@pytest.mark.parametrize("longest", [100, 5000])
def test_new_shared_memory_is_zero(longest):
    dataset = Calls(lambda index: torch.ones(longest - (0 if index % 2 else index)), 40)
    loader = ours(dataset, batch_size=2, num_workers=1, collate_fn=pad_in_shared_memory)
    assert [int(batch.sum()) for batch in loader] == [2 * (longest - n) for n in range(20)]


def shared(index):
    return torch.tensor([os.getpid(), index]).share_memory_()


def test_a_batch_in_torchs_shared_memory_outlives_its_worker():
    loader = ours(Calls(shared, 8), batch_size=None, num_workers=1, max_worker_restarts=1)
    iterator = iter(loader)
    victim = psutil.Process(int(next(iterator)[0]))
    time.sleep(0.3)  # Lets the next batches be published.
    victim.kill()
    assert [int(batch[1]) for batch in iterator] == list(range(1, 8))


def test_shared_tensors_in_dropped_batches_leave_no_descriptors():
    def count():
        return psutil.Process().num_fds() + psutil.Process(pid).num_fds()

    with ours(Calls(shared, 9), batch_size=None, num_workers=1, persistent_workers=True) as loader:
        pid = int(list(loader)[-1][0])
        before = count()
        for _ in range(20):
            next(iter(loader))
            time.sleep(0.01)
        assert len(list(loader)) == 9
        assert eventually(lambda: count() <= before + 1, 10)


def test_more_shared_tensors_than_a_queue_holds_arrive_shared():
    [batch] = ours(Calls(shared, 320), batch_size=320, num_workers=1, collate_fn=identity)
    assert [int(one[1]) for one in batch if one.is_shared()] == list(range(320))
