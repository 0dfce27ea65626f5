"""Batches that were loaded ahead are dropped if anything that they were made of has changed."""

import collections
import functools
import importlib
import itertools
import mmap
import multiprocessing
import os
import pathlib
import random
import sqlite3
import sys
import tempfile
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

import ringloader
from ringloader._prefetch.worker_watch import WorkerWatch
from support import Calls, linux_only, ours, side_by_side

pytestmark = [linux_only, pytest.mark.filterwarnings("error:prefetch_next_epoch")]


def ahead(dataset, **options):
    options = {"batch_size": None, "num_workers": 1, **options}
    return ours(dataset, persistent_workers=True, prefetch_next_epoch=True, **options)


def skips(loader):
    return " / ".join(reason for reason, _ in loader.stats().prefetch_skips)


def wait_for_workers(loader):
    """Returns once they have loaded all that they were asked for."""
    loader._iterator._source.runner.inspect({})


def check(read, write, reason, **options):
    """Each sample is `read()`, which should give what `write` was last given."""
    write(0)
    with ahead(Calls(lambda _: int(read()), 6), **options) as loader:
        for epoch in range(3):
            write(epoch)
            assert set(loader) == {epoch}
            wait_for_workers(loader)
        assert reason in skips(loader)
        assert reason in str(loader.stats())


GLOBAL = multiprocessing.RawValue("i")


def test_a_value_in_a_global():
    check(lambda: GLOBAL.value, functools.partial(setattr, GLOBAL, "value"), "GLOBAL has changed")


def test_a_value_in_the_collate_fn():
    value = multiprocessing.Value("i")
    check(
        int,
        functools.partial(setattr, value, "value"),
        "collate_fn.value._obj has changed",
        collate_fn=lambda _: value.value,
    )


def test_a_modules_weights_through_data():
    layer = torch.nn.Linear(1, 1).share_memory()
    check(lambda: layer.bias.item(), layer.bias.data.fill_, "['bias'] has changed")


def test_the_end_of_a_large_array():
    array = np.frombuffer(mmap.mmap(-1, 1 << 20), np.uint8)
    check(lambda: array[-1], functools.partial(array.__setitem__, -1), "array has changed")


def test_an_array_that_workers_write_to_is_never_written_ahead():
    numbers = multiprocessing.Array("i", 2)

    def read():
        numbers[1] += 1
        return numbers[0]

    check(read, functools.partial(numbers.__setitem__, 0), "during an epoch")
    assert numbers[1] == 18


def test_a_managers_proxy():
    with multiprocessing.get_context("fork").Manager() as manager:
        value = manager.Value("i", 0)
        check(lambda: value.get(), value.set, "another process")


def test_a_flag_that_is_set_between_epochs_and_back_before_the_next():
    validating, go = multiprocessing.RawValue("i"), multiprocessing.Lock()

    def read(index):
        with go:
            return validating.value

    with ahead(Calls(read, 2)) as loader:
        batches = iter(loader)
        wait_for_workers(loader)
        with go:
            assert list(batches) == [0, 0]
            validating.value = 1
        wait_for_workers(loader)
        validating.value = 0
        assert list(loader) == [0, 0]


def age(path):
    """The loader distrusts a file that has only just been written."""
    os.utime(path, (0, time.time() - 100 + random.random()))
    return path


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(
    "way", ["opened", "kept open", "mapped", "a tensor", "copy-on-write", "natively", "in a folder"]
)
def test_a_file(tmp_path, way):
    path = tmp_path / "label"
    path.write_bytes(b"\0")
    name, kept = os.fsencode(path), {}  # The loader takes no bytes for a path.

    def write(value):
        with open(path, "r+b") as file:
            file.write(bytes([value]))
        age(path), age(tmp_path)

    def once(make):
        return kept["it"] if kept else kept.setdefault("it", make(os.fsdecode(name)))

    readers = {
        "opened": lambda: np.fromfile(name, np.uint8)[0],
        "kept open": lambda: os.pread(once(open).fileno(), 1, 0)[0],
        "mapped": lambda: once(lambda name: np.memmap(name, mode="r"))[0],
        "a tensor": lambda: once(lambda name: torch.from_numpy(np.memmap(name, mode="r")))[0],
        "copy-on-write": lambda: once(lambda name: np.memmap(name, mode="c"))[0],
        "natively": lambda: torch.from_file(str(path), size=1, dtype=torch.uint8),
        "in a folder": lambda: torch.from_file(f"{tmp_path}/label", size=1, dtype=torch.uint8),
    }
    check(readers[way], write, way if way == "copy-on-write" else "label has been written")


def test_a_database_that_the_worker_connects_to(tmp_path):
    path, kept = tmp_path / "labels", []

    def read():
        kept[:] = kept or [sqlite3.connect(path)]
        return kept[0].execute("pragma user_version").fetchone()[0]

    check(read, lambda value: sqlite3.connect(path).execute(f"pragma user_version={value}"), "kept")


def test_unchanged_inputs_keep_the_guess(tmp_path):
    (tmp_path / "0").write_text("1")
    age(tmp_path / "0")
    value, items = multiprocessing.Value("i", 1), ringloader.SharedList([1])

    def read(index):
        return int((tmp_path / str(index % 1)).read_text()) + value.value + items[0]

    with ahead(Calls(read, 6)) as loader:
        for epoch in range(3):
            assert set(loader) == {3}
            wait_for_workers(loader)
            (tmp_path / f"checkpoint{epoch}").write_text("")
        assert (loader.stats().prefetch_hits, skips(loader)) == (2, "")


def test_a_cache_that_is_cleared(tmp_path):
    (path := tmp_path / "label").write_text("0")
    name = os.fsencode(age(path))
    cached = ringloader.CachedDataset(Calls(lambda _: int(np.loadtxt(os.fsdecode(name))), 6))
    with ahead(cached) as loader:
        assert {*loader, *loader} == {0}
        wait_for_workers(loader)
        assert loader.stats().prefetch_hits == 1
        path.write_text("1")
        cached.clear()
        assert set(loader) == {1}


def test_a_wrong_guess_puts_the_datasets_own_generators_back():
    def make(kind):
        own = np.random.default_rng(0)
        dataset = Calls(lambda _: own.random(), 6)
        build = ahead if kind is ours else functools.partial(kind, persistent_workers=True)
        return build(
            dataset, batch_size=None, num_workers=1, sampler=DistributedSampler(dataset, 1, 0)
        )

    def drive(loader):
        return [(loader.sampler.set_epoch(epoch), list(loader)) for epoch in (0, 5, 6)]

    side_by_side(make, drive)


class PassesOnItsEpoch(DistributedSampler):
    def set_epoch(self, epoch):
        self.dataset.epoch.value = epoch


def test_a_sampler_that_could_write_to_shared_memory_is_not_run_early():
    dataset = Calls(lambda _: dataset.epoch.value, 6)
    dataset.epoch = multiprocessing.Value("i")
    with ahead(dataset, sampler=PassesOnItsEpoch(dataset, 1, 0)) as loader:
        assert set(loader) == {0} == {dataset.epoch.value}
        assert "a copy of the sampler could write" in skips(loader)


SHUFFLER = random.Random()


class ShufflesByAGlobal:
    def __iter__(self):
        return iter(SHUFFLER.sample(range(6), 6))


def test_a_copy_of_the_sampler_leaves_a_generator_in_a_global_as_it_was():
    def make(kind):
        SHUFFLER.seed(0)
        build = ahead if kind is ours else functools.partial(kind, persistent_workers=True)
        return build(range(6), batch_size=None, num_workers=1, sampler=ShufflesByAGlobal())

    side_by_side(make)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="it needs sys.monitoring")
@pytest.mark.parametrize("way", ["native", "exists", "Path.is_file", "getsize"])
def test_a_file_that_python_does_not_open_and_the_dataset_does_not_name(tmp_path, way):
    folder = os.fsencode(tmp_path)

    def name(number):
        return f"{os.fsdecode(folder)}/{number}"

    def write(value):
        pathlib.Path(name(value)).touch()
        pathlib.Path(name("label")).write_bytes(bytes([value] * (value + 1)))
        age(name("label")), age(name(value))

    readers = {
        "native": lambda: torch.from_file(name("label"), size=1, dtype=torch.uint8),
        "exists": lambda: os.path.exists(name(1)) + os.path.exists(name(2)),
        "Path.is_file": lambda: sum(pathlib.Path(name(one)).is_file() for one in (1, 2)),
        "getsize": lambda: os.path.getsize(name("label")) - 1,
    }
    check(readers[way], write, "has been written")


def test_a_file_in_dev_shm():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        name = os.fsencode(file.name)

        def write(value):
            np.uint8(value).tofile(file.name)
            age(name)

        check(lambda: np.fromfile(name, np.uint8)[0], write, "has been written")


def test_a_log_that_the_workers_append_to_keeps_the_guess(tmp_path):
    def load(index):
        with open(path, "a") as file:
            return file.write("x")

    path = tmp_path / "log"
    with ahead(Calls(load, 6)) as loader:
        for _ in range(3):
            list(loader), wait_for_workers(loader)
        assert (loader.stats().prefetch_hits, skips(loader)) == (2, "")


COUNT = 0


class Slotted:
    __slots__ = ("count",)


class Remembers:
    """Each sample tells how often something has been loaded."""

    shared_by_all = 0

    def __init__(self, way, path):
        self.way, self.path, self.count, self.slotted = way, path, 0, Slotted()
        self.memo, self.recent = {}, collections.deque()
        self.array, self.tensor, self.large = np.zeros(6), torch.zeros(6), np.zeros(100_000)
        self.records, self.few_records = ([{"seen": 0} for _ in range(n)] for n in (2000, 100))
        self.counter, self.later = itertools.count() if way == "counter" else None, set()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        global COUNT
        match self.way:
            case "attribute":
                self.count += 1
            case "global":
                self.count = COUNT = COUNT + 1
            case "class":
                self.count = Remembers.shared_by_all = Remembers.shared_by_all + 1
            case "slot":
                self.count = self.slotted.count = getattr(self.slotted, "count", 0) + 1
            case "memo":
                return self.memo.setdefault(len(self.memo), random.random()), len(self.memo)
            case "recent":
                return self.recent.append(index), list(self.recent)
            case "array" | "tensor" | "large":
                getattr(self, self.way)[index] += 1
                return float(getattr(self, self.way).sum())
            case "records" | "few_records":
                getattr(self, self.way)[index]["seen"] += 1
                return getattr(self, self.way)[index]["seen"]
            case "later":
                self.count += 1
                return self.count > 1 and (self.later.add(self.count), len(self.later))
            case "counter":
                return next(self.counter)
            case "file":
                self.file = vars(self).get("file") or open(self.path, "rb")  # noqa: SIM115
                return self.file.read(1)
            case "stream":
                self.stream = vars(self).get("stream") or (one for one in range(99))
                return next(self.stream)
        return self.count


UNDONE = ["attribute", "global", "class", "slot", "memo", "recent", "array", "tensor", "file"]


@pytest.mark.parametrize(
    "way", [*UNDONE, "large", "records", "few_records", "counter", "stream", "later"]
)
def test_a_wrong_guess_leaves_no_trace_in_the_dataset_or_is_never_made(tmp_path, way):
    def make(kind):
        dataset = Remembers(way, path)
        build = ahead if kind is ours else functools.partial(kind, persistent_workers=True)
        sampler = DistributedSampler(dataset, 1, 0)
        return build(dataset, batch_size=None, num_workers=1, sampler=sampler)

    def drive(loader):
        for epoch in (0, 5, 6):
            loader.sampler.set_epoch(epoch)
            yield list(loader)
            if isinstance(loader, ringloader.DataLoader):
                wait_for_workers(loader)
                outcome[:] = loader.stats().prefetch_hits, skips(loader)

    path, outcome = tmp_path / "bytes", []
    path.write_bytes(bytes(range(99)))
    age(path)
    side_by_side(make, lambda loader: list(drive(loader)))
    assert outcome == [1, ""] if way in UNDONE else f"dataset.{way}" in outcome[1]


def test_a_position_that_other_processes_share_is_not_moved_back(tmp_path):
    (path := tmp_path / "bytes").write_bytes(bytes(range(99)))
    with (
        age(path).open("rb", buffering=0) as file,
        ahead(Calls(lambda _: file.read(1)[0], 6)) as loader,
    ):
        assert [*loader, *loader] == list(range(12))
        assert "file.tell() has changed" in skips(loader)


def after_wrong_guess(dataset, epochs):
    """The samples of that many foreseen epochs and of one that was not, and the skips."""
    with ahead(dataset, sampler=DistributedSampler(dataset, 1, 0)) as loader:
        samples = []
        for epoch in (*range(epochs), 50):
            loader.sampler.set_epoch(epoch)
            samples += loader
        return samples, skips(loader)


@pytest.mark.parametrize("first", [6, 9, 12])
@pytest.mark.parametrize("slow", [False, True])
def test_a_change_that_begins_late_keeps_the_worker_from_loading_ahead(first, slow, monkeypatch):
    def load(_):
        count.append(0)
        if len(count) >= first:
            seen.add(len(count))
        return len(seen)

    def begin_late(watch, job, begin=WorkerWatch.begin):
        time.sleep(0.1 * slow)
        begin(watch, job)

    monkeypatch.setattr(WorkerWatch, "begin", begin_late)
    count, seen = [], set()
    samples, reasons = after_wrong_guess(Calls(load, 6), epochs=(first + 5) // 6)
    assert samples == [max(0, number + 2 - first) for number in range(len(samples))]
    assert "seen has changed" in reasons


def test_an_iterator_that_no_batch_has_used_yet_keeps_the_worker_from_loading_ahead():
    count, later = [], iter(range(99))
    dataset = Calls(lambda _: count.append(0) or (len(count) > 6 and next(later)), 6)
    samples, reasons = after_wrong_guess(dataset, epochs=1)
    assert samples[6:] == list(range(6)) and "later is an iterator" in reasons


def test_a_dataset_that_closes_one_file_for_the_next_is_not_loaded_ahead(tmp_path):
    def load(_):
        if files:
            files.pop().close()
        files.append(path.open("rb"))
        return files[0].read(1)[0]

    files, path = [], tmp_path / "shard"
    path.write_bytes(b"\7")
    age(path)
    samples, reasons = after_wrong_guess(Calls(load, 6), epochs=1)
    assert samples == [7] * 12 and "closed" in reasons


@pytest.mark.parametrize("way", ["seen", "large"])
def test_a_trace_that_only_a_dropped_batch_leaves_is_an_error_and_no_wrong_batch(way):
    def load(_):
        if count.append(0) or len(count) > 6:
            seen.add(len(count)) if way == "seen" else large.fill(len(count))

    count, seen, large = [], set(), np.zeros(100_000)
    dataset = Calls(load, 6)
    with ahead(dataset, sampler=DistributedSampler(dataset, 1, 0)) as loader:
        list(loader), wait_for_workers(loader)
        loader.sampler.set_epoch(5)
        with pytest.raises(RuntimeError, match=f"cannot undo .*{way} has changed"):
            next(iter(loader))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "a_package.py").write_text(
        "import multiprocessing, random\n"
        "epoch, generator, seen = multiprocessing.RawValue('i'), random.Random(0), []\n"
    )
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("a_package")
    del sys.modules["a_package"]


def test_a_value_in_an_installed_package(installed):
    write = functools.partial(setattr, installed.epoch, "value")
    check(lambda: installed.epoch.value, write, "a_package.epoch has changed")


@pytest.mark.parametrize("way", ["generator", "seen"])
def test_a_wrong_guess_leaves_no_trace_in_an_installed_package(installed, way):
    def load(index):
        if way == "seen":
            return installed.seen.append(index), len(installed.seen)
        return installed.generator.random()

    def make(kind):
        dataset = Calls(load, 6)
        build = ahead if kind is ours else functools.partial(kind, persistent_workers=True)
        sampler = DistributedSampler(dataset, 1, 0)
        return build(dataset, batch_size=None, num_workers=1, sampler=sampler)

    def drive(loader):
        for epoch in (0, 5):
            loader.sampler.set_epoch(epoch)
            yield list(loader)
            if isinstance(loader, ringloader.DataLoader):
                wait_for_workers(loader)

    side_by_side(make, lambda loader: list(drive(loader)))


def samples_of(dataset, epochs, before_epoch=id, loads_ahead=True):
    """Each guess has been loaded by the time that the next epoch begins."""
    options = {"sampler": DistributedSampler(dataset, 1, 0), "batch_size": None, "num_workers": 1}
    samples = []
    with ours(
        dataset, persistent_workers=True, prefetch_next_epoch=loads_ahead, **options
    ) as loader:
        for epoch in epochs:
            before_epoch(epoch), loader.sampler.set_epoch(epoch)
            samples += loader
            wait_for_workers(loader)
        return samples, loader.stats().prefetch_hits


def test_a_package_that_changes_only_from_a_later_epoch_on(installed):
    def load(_):
        if count.append(0) or len(count) > 8:
            installed.seen.append(0)
        return len(installed.seen)

    count = []
    assert samples_of(Calls(load, 6), (0, 1, 5))[0] == [0] * 8 + list(range(1, 11))


def test_a_trace_that_only_a_dropped_batch_leaves_in_a_package_is_an_error(installed):
    count = []
    dataset = Calls(lambda _: count.append(0) or (len(count) > 6 and installed.seen.append(0)), 6)
    with pytest.raises(RuntimeError, match=r"cannot undo .*a_package\.seen has changed"):
        samples_of(dataset, (0, 5))


@pytest.mark.parametrize(
    ("source", "hits"),
    [
        ("import random\ngenerator = random.Random(0)\ndef draw(): return generator.random()", 1),
        ("import mmap\nmemory = mmap.mmap(-1, 1)\ndef draw(): memory[0] += 1; return memory[0]", 0),
    ],
    ids=["generator", "shared memory"],
)
def test_a_package_that_the_first_sample_imports(installed, source, hits):
    def load(_):
        import a_late_package

        return a_late_package.draw()

    pathlib.Path(installed.__file__).with_stem("a_late_package").write_text(source)
    importlib.invalidate_caches()
    expected, _ = samples_of(Calls(load, 6), (0, 5, 6), loads_ahead=False)
    assert samples_of(Calls(load, 6), (0, 5, 6)) == (expected, hits)


def test_a_large_array_that_each_worker_shuffles_as_a_shared_epoch_changes():
    def load(index):
        if epoch.value != seen[0]:
            seen[0] = epoch.value
            np.random.default_rng(epoch.value).shuffle(order)
        return int(order[index])

    epoch, seen, order = multiprocessing.RawValue("i"), [0], np.arange(100_000)
    arguments = Calls(load, 6), range(4), functools.partial(setattr, epoch, "value")
    assert samples_of(*arguments) == samples_of(*arguments, loads_ahead=False)


def test_a_workers_log_of_the_guess_before_does_not_vouch_for_this_one(monkeypatch):
    """All of each epoch is loaded ahead, so the loop need not wait for the worker."""

    def load(_):
        if count.append(0) or len(count) > 2:
            seen.add(len(count))
        return len(seen)

    def end_late(watch, rewinds, end=WorkerWatch.end):
        time.sleep(0.2 * (len(count) == 4))
        end(watch, rewinds)

    monkeypatch.setattr(WorkerWatch, "end", end_late)
    count, seen = [], set()
    with ahead(Calls(load, 2)) as loader:
        assert [*loader, *loader, *loader] == [0, 0, 1, 2, 3, 4]


def test_shared_memory_that_a_worker_makes_for_itself_is_never_written_ahead():
    def load(_):
        kept[:] = kept or [multiprocessing.RawValue("i")]
        kept[0].value += 1
        return kept[0].value

    kept = []
    assert samples_of(Calls(load, 6), range(3)) == (list(range(1, 19)), 0)
