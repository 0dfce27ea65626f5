import csv
import functools
import multiprocessing
import os
import random
import threading

import pytest
import torch
from torch.utils.data import IterableDataset, Sampler

import ringloader
from support import QUICK, Calls, linux_only, ours

ROWS = 3000  # More than a file's buffer holds.
ORDER = random.Random(0)

pytestmark = pytest.mark.parametrize(
    "measure",
    [ringloader.profile, functools.partial(ringloader.compare, num_workers=[0, 1], batches=3)],
    ids=["profile", "compare"],
)


@pytest.fixture
def forking():
    default = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(default, force=True)


def values(loader):
    return torch.cat(list(loader)).tolist()


class Reads(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (int(row[0] if isinstance(row, list) else row) for row in self.source)


def through_a_generator(file):
    yield from file


def through_a_descriptor(file):
    return iter(lambda: os.read(file.fileno(), 8), b"")


@linux_only
@pytest.mark.parametrize("hold", [iter, csv.reader, through_a_generator, through_a_descriptor])
@pytest.mark.parametrize("taken", [0, 1])
def test_an_open_file_keeps_its_position(measure, tmp_path, hold, taken, forking):
    (path := tmp_path / "rows").write_text("".join(f"{row:07}\n" for row in range(ROWS)))
    with open(path) as file:
        loader = ours(Reads(hold(file)), batch_size=600, num_workers=0)
        batches = iter(loader)
        first = [row for _ in range(taken) for row in next(batches).tolist()]
        measure(loader)
        assert first + values(batches) == list(range(ROWS))


class Counts(Calls):
    """Its samples show how many have been read before."""

    def __init__(self):
        super().__init__(None, 4)
        self.plain, self.generator = [0], random.Random(0)
        self.tensor, self.shared = torch.zeros(1), torch.zeros(1).share_memory_()
        self.value = multiprocessing.get_context("spawn").RawValue("i")

    def __getitem__(self, index):
        self.plain[0] += 1
        self.tensor += 1
        self.shared += 1
        self.value.value += 1
        counts = self.plain[0], self.tensor, self.shared, self.value.value, self.generator.random()
        return torch.tensor(counts)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_datasets_own_state_stays(measure, workers):
    measure(ours(dataset := Counts(), num_workers=workers))
    assert torch.equal(dataset[0], Counts()[0])


class Restless(Sampler):
    def __init__(self, file):
        self.lock, self.file, self.passes = threading.Lock(), file, 0

    def __iter__(self):
        self.passes += 1
        return iter([ORDER.randrange(4), int(self.file.read(1))])


def test_a_sampler_that_cannot_be_copied_stays(measure, tmp_path):
    (path := tmp_path / "order").write_text("0123" * 20)
    with open(path) as file:
        sampler, before = Restless(file), ORDER.getstate()
        measure(ours(range(4), sampler=sampler))
        assert (sampler.passes, file.tell(), ORDER.getstate()) == (0, 0, before)


def test_a_stream_from_a_queue_is_refused(measure):
    queue = multiprocessing.get_context(QUICK).SimpleQueue()
    queue.put(7)
    with pytest.raises(ValueError, match=r"dataset\.source is a pipe or a queue"):
        measure(ours(Reads(queue)))
    assert queue.get() == 7
