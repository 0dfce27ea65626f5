"""A CachedDataset gives what the plain dataset would give, also after that has changed."""

import functools
import itertools
import multiprocessing
import os
import pickle
import sqlite3
import subprocess
import threading
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from ringloader import CachedDataset, ThreadedDataset
from ringloader._cache import records, version
from support import Calls, linux_only, ours, theirs

pytestmark = pytest.mark.filterwarnings("error:CachedDataset")
SCALE = 1


class Slotted:
    __slots__ = ("size",)

    def __init__(self):
        self.size = 0


def scaled(value, by=1):
    return value * by * SCALE


class Parts:
    epoch = 0

    def __init__(self, length):
        offset = 0

        def shift(by=None):
            nonlocal offset
            offset = offset if by is None else by
            return offset

        self.shift, self.slotted, self.options = shift, Slotted(), {"steps": [{"size": 0}]}
        self.labels, self.rows = list(range(length)), [{"label": 0} for _ in range(length)]
        self.array, self.tensor = np.zeros(length), torch.zeros(length)
        self.dropped, self.step = set(), functools.partial(scaled, by=1)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return (
            (self.epoch, self.shift(), self.slotted.size, self.options["steps"][0]["size"]),
            (self.labels[index], self.rows[index]["label"], self.step(1), index in self.dropped),
            (float(self.array[index]), float(self.tensor[index]), os.environ.get("CACHE_TEST")),
        )


EDITS = {
    "a new attribute": lambda parts, _: setattr(parts, "epoch", 1),
    "a class's attribute": lambda _, patch: patch.setattr(Parts, "epoch", 1),
    "a method": lambda _, patch: patch.setattr(Parts, "__getitem__", lambda self, index: index),
    "a global": lambda _, patch: patch.setitem(globals(), "SCALE", 2),
    "a function's code": lambda _, patch: patch.setattr(
        scaled, "__code__", (lambda value, by: 7).__code__
    ),
    "the environment": lambda _, patch: patch.setenv("CACHE_TEST", "1"),
    "a closure": lambda parts, _: parts.shift(5),
    "a slot": lambda parts, _: setattr(parts.slotted, "size", 5),
    "a nested option": lambda parts, _: parts.options["steps"][0].update(size=5),
    "a partial": lambda parts, _: parts.step.keywords.update(by=5),
    "a set": lambda parts, _: parts.dropped.add(3),
    "a label": lambda parts, _: parts.labels.__setitem__(3, 99),
    "a removed row": lambda parts, _: parts.labels.pop(0),
    "a row's field": lambda parts, _: parts.rows[3].update(label=5),
    "an array": lambda parts, _: parts.array.__setitem__(3, 5),
    "a tensor": lambda parts, _: parts.tensor.__setitem__(3, 5),
}


@pytest.fixture
def only_quick_checks(monkeypatch):
    """No walk is made by the clock, or because an index has come again."""
    monkeypatch.setattr(version, "_WALKS_BY_THE_CLOCK", 1e-9)
    monkeypatch.setattr(version.Version, "_begin_pass", lambda self: None)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("length", [8, 80])
def test_the_very_next_sample_shows_an_edit(edit, length, monkeypatch, only_quick_checks):
    parts = Parts(length)
    cached = CachedDataset(parts)
    before = cached[3]
    assert (cached[3], cached.cache_info().hits) == (before, 1)
    EDITS[edit](parts, monkeypatch)
    assert cached[3] == parts[3] != before


@pytest.mark.parametrize("edit", ["a label", "a removed row", "an array", "a tensor"])
def test_so_it_does_in_a_large_dataset(edit, only_quick_checks):
    parts = Parts(30_000)
    cached = CachedDataset(parts)
    before = cached[3]
    EDITS[edit](parts, None)
    assert cached[3] == parts[3] != before


@pytest.mark.parametrize("loader", [ours, theirs])
@pytest.mark.parametrize("workers", [0, 1])
def test_each_epoch_shows_an_edit_that_only_the_walk_can_see(loader, workers, monkeypatch):
    monkeypatch.setattr(version, "_WALKS_BY_THE_CLOCK", 1e-9)
    table = np.zeros((100, 1000))
    cached = CachedDataset(Calls(lambda index: table[-index, 0], 100))
    batches = loader(Subset(cached, range(100)), batch_size=100, num_workers=workers)
    for table[5, 0] in range(3):
        for _ in range(2):
            assert next(iter(batches)).sum() == table[5, 0]
    assert cached.cache_info()[:2] == (300, 300)


def test_hits_do_not_walk(monkeypatch):
    monkeypatch.setattr(version, "_WALKS_BY_THE_CLOCK", 1e-9)
    cached, walks, snapshot = CachedDataset(Parts(500)), [], version.Snapshot
    list(cached)
    monkeypatch.setattr(version, "Snapshot", lambda *a, **k: walks.append(1) or snapshot(*a, **k))
    list(cached)
    assert len(walks) == 1


class Bookkeeping:
    """Its loads change it, in each of the usual ways."""

    def __init__(self, path):
        self.path, self.file, self.memo, self.offset = path, None, {}, 0
        self.loads, self.asked, self.counts, self.ticks = 0, [], np.zeros(1000), itertools.count()

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        self.loads += 1
        self.asked.append(index)
        self.counts[index] += 1
        next(self.ticks)
        self.file.seek(index % 4)
        return self.memo.setdefault(index // 100, [self.file.read(1)]) and index + self.offset


@pytest.mark.parametrize("on_disk", [False, True])
def test_what_loading_changes_costs_no_record(tmp_path, on_disk):
    (tmp_path / "data").write_bytes(b"abcd")
    dataset = Bookkeeping(tmp_path / "data")
    cached = CachedDataset(dataset, directory=tmp_path / "cache" if on_disk else None)
    for _ in range(3):
        assert list(cached) == list(range(1000))
        assert dataset.loads <= (1016 if cached.cache_info().hits == 0 else 20)
        dataset.loads = 0
    assert cached.cache_info()[:3] == (2000, 1000, 1000)
    dataset.offset = 1
    assert cached[7] == 8
    dataset.file.close()


class Counted:
    loads, scale = 0, 1.0

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.loads += 1
        self.scale *= 1.0
        return index * self.scale


@pytest.mark.parametrize("workers", [0, 1])
def test_loads_past_the_cache_cost_no_record(workers):
    dataset = Counted()
    cached = CachedDataset(dataset)
    loader = ours(cached, batch_size=20, num_workers=workers)
    for dataset.scale in 1.0, 1.0, 1.0, 2.0:
        assert next(iter(loader)).tolist() == [dataset[index] for index in range(20)]
    assert cached.cache_info()[:2] == (40, 40)


def test_what_only_a_rare_load_changes_is_learned(monkeypatch):
    monkeypatch.setattr(version, "_STUDY_SECONDS", 1e6)
    local = threading.local()

    def load(index):
        if index % 20 == 7:
            local.errors = getattr(local, "errors", 0) + 1
        return index

    cached = CachedDataset(Calls(load, 40))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(5):
            assert list(cached) == list(range(40))
    misses = cached.cache_info().misses
    assert list(cached) == list(range(40)) and cached.cache_info().misses == misses


class Scheduled:
    def __init__(self):
        self.loads, self.epoch = multiprocessing.Value("q"), torch.zeros(()).share_memory_()

    def __len__(self):
        return 200

    def __getitem__(self, index):
        with self.loads.get_lock():
            self.loads.value += 1
        return index + int(self.epoch)


@linux_only
@pytest.mark.parametrize("persistent", [False, True])
def test_a_shared_counter_costs_no_record_and_a_shared_epoch_is_followed(persistent):
    dataset = Scheduled()
    loader = ours(CachedDataset(dataset), batch_size=10, persistent_workers=persistent)
    for epoch in 0, 0, 0, 5, 5:
        dataset.epoch.fill_(epoch)
        assert torch.cat(list(loader)).tolist() == list(range(epoch, 200 + epoch))
    assert 400 <= dataset.loads.value < 500


@linux_only
def test_workers_with_the_old_dataset_cannot_poison_the_new_ones_records():
    parts = Parts(8)
    cached = CachedDataset(parts, lambda sample: sample[0][0])
    old = theirs(cached, batch_size=8, num_workers=1, persistent_workers=True)
    assert next(iter(old)).tolist() == [0] * 8
    parts.epoch = 1
    for _ in range(2):
        cached.clear()
        assert next(iter(old)).tolist() == [0] * 8
        assert list(cached) == list(cached) == [1] * 8
        assert next(iter(old)).tolist() == [0] * 8
        assert list(cached) == [1] * 8 and cached.cache_info().hits == 16


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_changes_in_every_epoch_is_named_once(workers):
    parts = Parts(8)
    loader = ours(CachedDataset(parts, len), batch_size=4, num_workers=workers)
    with pytest.warns(RuntimeWarning, match="reuse nothing, because dataset.epoch") as caught:
        for parts.epoch in range(5):
            list(loader)
    assert sum("CachedDataset" in str(warning.message) for warning in caught) == 1


def test_a_few_hits_are_compared_with_a_database():
    database, loads = sqlite3.connect(":memory:"), []
    database.execute("create table factor as select 1 as value")

    def load(index):
        loads.append(index)
        return index + database.execute("select value from factor").fetchone()[0]

    cached = CachedDataset(Calls(load, 500))
    list(cached)
    loads.clear()
    assert list(cached) == list(range(1, 501)) and 1 <= len(loads) <= 10
    database.execute("update factor set value = 2")
    with pytest.warns(RuntimeWarning, match="sample 0 now differs"):
        assert list(cached) == list(range(2, 502))
    database.close()


def test_a_file_that_is_written_again_is_loaded_again(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path in paths:
        path.write_text("old")
    cached = CachedDataset(ThreadedDataset(Calls(lambda index: paths[index].read_text(), 3)))
    cached.__getitems__([0, 1, 2])
    times = paths[1].stat()
    paths[1].write_text("new")
    os.utime(paths[1], ns=(times.st_atime_ns, times.st_mtime_ns))
    assert list(cached) == list(cached) == ["old", "new", "old"]
    assert cached.cache_info()[:3] == (5, 4, 3)
    paths[0].unlink()
    with pytest.raises(FileNotFoundError):
        cached[0]


@linux_only
def test_so_is_a_file_that_a_child_process_reads(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path in paths:
        path.write_text("old")
    cached = CachedDataset(Calls(lambda index: subprocess.check_output(["cat", paths[index]]), 3))
    assert list(cached) == [b"old"] * 3
    paths[1].write_text("new")
    assert list(cached) == [b"old", b"new", b"old"] and cached.cache_info().hits == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_any_of_many_files_that_the_dataset_keeps_is_a_source(tmp_path, workers, monkeypatch):
    monkeypatch.setattr(records, "_TIME_PER_CHECK", 0)
    shards = {}

    def load(index):
        if index // 4 not in shards:
            shards[index // 4] = (tmp_path / str(index // 4)).read_bytes()
        return shards[index // 4][index % 4]

    for shard in range(10):
        (tmp_path / str(shard)).write_bytes(bytes(4))
    cached = CachedDataset(Calls(load, 40))
    loader = theirs(cached, batch_size=40, num_workers=workers)
    assert not next(iter(loader)).any() and cached.cache_info().samples == 40
    (tmp_path / "7").write_bytes(bytes([1] * 4))
    shards.clear()
    for _ in range(2):
        assert next(iter(loader)).sum() == 4
    assert cached.cache_info()[:3] == (40, 80, 40)


@pytest.mark.parametrize("column", ["label", 1])
def test_a_label_is_edited_in_a_table_in_which_loads_keep_their_results(column):
    memo = "image" if column == "label" else 0
    rows = [{"image": None, "label": 0} if memo else [None, 0] for _ in range(1500)]

    def load(index):
        rows[index][memo] = rows[index][memo] or f"{index}"
        return rows[index][column]

    cached = CachedDataset(Calls(load, 1500))
    assert sum(cached) == sum(cached) == sum(cached) == 0 and cached.cache_info().hits >= 1500
    rows[1234][column] = 7
    assert sum(cached) == 7


def test_counters_in_large_tables_cost_no_record():
    counts, rows = [0] * 100, [{"loads": 0} for _ in range(100)]

    def load(index):
        counts[index] += 1
        rows[index]["loads"] += 1
        return index

    cached = CachedDataset(Calls(load, 100))
    assert list(cached) == list(cached) == list(cached) and cached.cache_info().hits == 200


def test_a_load_that_removes_its_damaged_row():
    class Cleaning:
        def __init__(self):
            self.rows = list(range(10))

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            if self.rows[index] == 3:
                del self.rows[index]
            return self.rows[index]

    cached, plain = CachedDataset(Cleaning()), Cleaning()
    for index in (7, 8, 3, 7, 8, 3):
        assert cached[index] == plain[index]


def test_threads_may_share_a_cache_whose_dataset_counts():
    loads = []
    cached = CachedDataset(Calls(lambda index: loads.append(index) or index, 400))
    threads = [threading.Thread(target=list, args=(cached,)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    misses = cached.cache_info().misses
    assert list(cached) == list(range(400)) and cached.cache_info().misses == misses


def test_a_copy_follows_its_own_dataset():
    cached = CachedDataset([1, 2])
    copy = pickle.loads(pickle.dumps(cached))
    copy[0]
    copy.dataset[0] = 5
    assert (copy[0], cached[0]) == (5, 1)
