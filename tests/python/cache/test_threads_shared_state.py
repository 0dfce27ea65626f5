"""`ThreadedDataset` gives the plain dataset's samples, and keeps its threads where it can."""

import functools
import gzip
import io
import mmap
import os
import pathlib
import random
import sqlite3
import tarfile
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch

from ringloader import ThreadedDataset
from support import Calls, linux_only, seed_everything

BATCHES = [[5, 3, 7, 1], [0, 6, 2, 4], [11, 8, 10, 9]]


def wait(index):
    time.sleep(0.001 * (4 - index % 4))


class Lazy:
    """From key `first` on, it reads from something that it makes when it needs it."""

    def __init__(self, make, read, first):
        self.make, self.read, self.first, self.handle = make, read, first, None
        if first is None:
            self.handle = make()

    def __getitem__(self, index):
        if index < (self.first or 0):
            return index
        if self.handle is None:
            self.handle = self.make()
        return self.read(self.handle, index)


def seek_and_read(file, index):
    file.seek(index)
    wait(index)
    return file.read(1)


def read_on(file, index):
    wait(index)
    return file.read(1)


def read_member(archive, index):
    return archive.extractfile(str(index)).read()


def query(cursor, index):
    cursor.execute("select ?", (index,))
    wait(index)
    return cursor.fetchone()


def draw(generator, index):
    wait(index)
    if isinstance(generator, torch.Generator):
        return torch.rand(1, generator=generator).item()
    return generator.random()


def fill(buffer, index):
    buffer[:] = index
    wait(index)
    return buffer.tolist()


def archive():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as written:
        for index in range(12):
            (info := tarfile.TarInfo(str(index))).size = 1
            written.addfile(info, io.BytesIO(bytes([index])))
    return tarfile.open(fileobj=io.BytesIO(file.getvalue()))


def mapping():
    (memory := mmap.mmap(-1, 12))[:] = bytes(range(12))
    return memory


HAZARDS = {
    "file": (lambda: open(__file__, "rb"), seek_and_read),  # noqa: SIM115
    "gzip": (lambda: gzip.open(io.BytesIO(gzip.compress(bytes(range(12))))), seek_and_read),  # noqa: SIM115
    "mmap": (mapping, seek_and_read),
    "tar": (archive, read_member),
    "cursor": (lambda: sqlite3.connect(":memory:", check_same_thread=False).cursor(), query),
    "connection": (lambda: sqlite3.connect(":memory:"), lambda one, at: query(one.cursor(), at)),
    "python": (lambda: random.Random(0), draw),
    "numpy": (lambda: np.random.default_rng(0), draw),
    "torch": (lambda: torch.Generator().manual_seed(0), draw),
    "buffer": (lambda: np.zeros(3), fill),
    "sequential": (lambda: io.BytesIO(bytes(range(12))), read_on),
}


def check_in_turn(make, named):
    seed_everything()
    plain = make()
    expected = [[plain[index] for index in batch] for batch in BATCHES * 2]
    seed_everything()
    threaded = ThreadedDataset(make())
    with pytest.warns(RuntimeWarning, match=f"{named}.*in turn") as caught:
        assert [threaded.__getitems__(batch) for batch in BATCHES * 2] == expected
    assert [one.category for one in caught].count(RuntimeWarning) == 1


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("first", [None, 0, 8], ids=["at once", "on first use", "later"])
@pytest.mark.parametrize(("make", "read"), HAZARDS.values(), ids=HAZARDS)
def test_shared_state_is_named_and_the_samples_are_the_plain_ones(make, read, first):
    check_in_turn(lambda: Lazy(make, read, first), r"dataset\.handle")


def test_state_is_found_in_a_memoized_function_and_far_inside_the_dataset():
    def memoized():
        generator = functools.lru_cache(4)(lambda: random.Random(0))
        return Calls(lambda index: draw(generator(), index), 12)

    def far():
        parts = [Lazy(*HAZARDS["python"], 0) for _ in range(5000)]
        return Calls(lambda index: parts[700][index], 12)

    check_in_turn(memoized, "generator")
    check_in_turn(far, r"\[700\]\.handle")


def test_a_variable_that_holds_the_current_sample():
    class Current:
        def __getitem__(self, index):
            self.name = f"{index}.jpg"
            wait(index)
            return self.name

    check_in_turn(Current, r"dataset\.name")


class Number:
    label = 1  # Each batch leaves it at the label of its last key.

    def __getitem__(self, index):
        self.label = index % 2
        wait(index)
        return self.label


class Path:
    def __getitem__(self, index):
        self.path = pathlib.Path(str(index))
        wait(index)
        return self.path


class Key:
    def __init__(self):
        self.state = {"row": 0}

    def __getitem__(self, index):
        self.state["row"] = index
        wait(index)
        return self.state["row"]


class PutBack:
    def __init__(self):
        self.row = None

    def __getitem__(self, index):
        self.row = index
        time.sleep(0.02)
        sample, self.row = self.row, None
        return sample


@pytest.mark.parametrize(
    ("make", "named"), [(Number, "label"), (Path, "path"), (Key, "state.'row'"), (PutBack, "row")]
)
def test_a_variable_of_any_type_that_each_load_overwrites(make, named):
    check_in_turn(make, rf"dataset\.{named}")


@linux_only
def test_a_raw_descriptor():
    class Raw:
        def __getitem__(self, index):
            os.lseek(self.descriptor, index, os.SEEK_SET)
            wait(index)
            return os.read(self.descriptor, 1)

    Raw.descriptor = os.open(__file__, os.O_RDONLY)
    check_in_turn(Raw, r"self\.descriptor")
    os.close(Raw.descriptor)


def test_a_global_generator_that_is_seeded_for_each_sample_and_put_back():
    from torchvision.datasets import FakeData

    def seeded(index):
        np.random.seed(index)
        return np.random.rand()

    check_in_turn(lambda: Calls(seeded, 12), r"random\.seed")
    check_in_turn(lambda: FakeData(12, (1, 2, 2)), r"torch\.\w+\(\) in __getitem__")


class Record:
    def __init__(self):
        self.handle = None


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("hazard", ["mmap", "python"])
@pytest.mark.parametrize("kind", [Record, dict, types.SimpleNamespace])
def test_one_record_of_thousands_holds_the_state(kind, hazard, is_late):
    make, read = HAZARDS[hazard]

    def dataset():
        records = [kind() if kind is Record else kind(handle=None) for _ in range(4200)]

        def load(index):
            if index < 8:
                return index
            if kind is dict:
                if records[1234]["handle"] is None:
                    records[1234]["handle"] = make()
                return read(records[1234]["handle"], index)
            if records[1234].handle is None:
                records[1234].handle = make()
            return read(records[1234].handle, index)

        if not is_late:
            load(8)
        return Calls(load, 12)

    check_in_turn(dataset, r"records\[1234\]")


def test_samples_that_are_drawn_from_a_global_generator():
    check_in_turn(lambda: Calls(functools.partial(draw, random), 12), "global random generator")


class Safe:
    """It has every kind of state that threads may share, and loads only four at a time."""

    def __init__(self, folder):
        self.barrier, self.local = threading.Barrier(4, timeout=20), threading.local()
        self.count, self.log, self.memo, self.files = 0, [], {}, {}
        self.counts, self.unused, self.client = np.zeros(12), random.Random(), None
        self.written = open(folder / "log", "w")  # noqa: SIM115
        self.shared = open(__file__, "rb")  # noqa: SIM115

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.barrier.wait()
        self.client = self.client or threading.Lock()
        self.count += 1
        self.counts[index] += 1
        self.log.append(f"{index}")
        self.memo[index] = np.zeros(2)
        self.written.write("loaded")
        self.local.file = self.files[threading.get_ident()] = io.BytesIO(b"a")
        self.local.file.read()
        return os.pread(self.shared.fileno(), 1, index)


@linux_only
def test_counters_memos_and_files_of_one_thread_keep_the_threads(tmp_path):
    threaded = ThreadedDataset(safe := Safe(tmp_path))
    with safe.written, safe.shared, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert all(len(threaded.__getitems__(batch)) == 4 for batch in BATCHES)
    assert len(safe.log) == 12


def test_a_random_delay_keeps_the_threads():
    barrier = threading.Barrier(4, timeout=20)
    threaded = ThreadedDataset(Calls(lambda index: (random.random(), barrier.wait(), index)[2], 12))
    with pytest.warns(RuntimeWarning, match="cannot be repeated"):
        assert [threaded.__getitems__(batch) for batch in BATCHES] == BATCHES


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.float16),
        lambda: torch.device("meta"),
    ],
)
def test_the_threads_run_in_the_callers_modes(mode):
    def modes(_):
        product = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
        return product.requires_grad, product.is_inference(), product.dtype, product.device

    threaded = ThreadedDataset(Calls(modes, 2))
    with mode():
        assert threaded.__getitems__([0, 1]) == [inside := modes(0)] * 2
    assert threaded.__getitems__([0, 1]) == [modes(0)] * 2 != [inside] * 2
