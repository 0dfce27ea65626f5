"""The cache on disk, with NumPy alone. A new wrapper of a new dataset stands for the next run."""

import importlib
import multiprocessing
import os
import pickle
import shutil
import signal
import stat
import struct
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import xxhash
from plain_calls import Calls

from ringloader import CachedDataset, _core
from ringloader._cache import command, samples

pytestmark = pytest.mark.filterwarnings("error:CachedDataset")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals or modes")
STORED = Path(__file__).parents[1] / "stored"
RECORD = 12288  # The room that a sample of `Rows` takes.


class Rows:
    def __init__(self, offset=0, length=8, width=1100):
        self.offset, self.length, self.width = offset, length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(self.width, index + self.offset, np.int64)


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "deep" / "cache"


def misses_of_a_run(dataset, directory, **options):
    cached = CachedDataset(dataset, directory=directory, **options)
    got = [cached[index] for index in range(len(dataset))]
    assert all(np.array_equal(sample, dataset[index]) for index, sample in enumerate(got))
    return cached.cache_info().misses


def files_in(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def test_the_next_run_loads_nothing_unless_an_argument_differs(directory):
    runs = Rows(), Rows(), Rows(offset=1), Rows(), Rows(offset=1)
    assert [misses_of_a_run(rows, directory) for rows in runs] == [8, 0, 8, 0, 0]
    copy = pickle.loads(pickle.dumps(CachedDataset(Rows(), directory=directory)))
    assert (copy[1][0], copy.cache_info()[:4]) == (1, (1, 0, 8, 8 * RECORD + 4096))


def test_another_process_finds_the_records_until_an_imported_function_changes(run, tmp_path):
    program = f"""
        import sys
        sys.modules["torch"], sys.dont_write_bytecode = None, True
        import steps
        from ringloader import CachedDataset

        class Numbers:
            names = {{"a", "b", "c"}}

            def __len__(self):
                return 8

            def __getitem__(self, index):
                import later
                return steps.step(index) + later.OFFSET

        cached = CachedDataset(Numbers(), directory={str(tmp_path / "cache")!r})
        print(sum(cached), cached.cache_info().misses)
    """
    outputs = []
    for step, offset in ("index", 0), ("index", 0), ("index + (index == 5)", 0), ("index", 1):
        for name, text in (
            ("steps", f"def step(index): return {step}"),
            ("later", f"OFFSET = {offset}"),
        ):
            path = tmp_path / f"{name}.py"
            if not path.exists() or path.read_text() != text:
                path.write_text(text)
        outputs.append(run(program).stdout.strip())
    assert outputs == ["28 8", "28 0", "29 8", "36 8"]


def test_another_version_of_a_library_or_of_one_that_it_requires(directory, tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    (site / "Filters-1.0.dist-info").mkdir(parents=True)
    (site / "Filters-1.0.dist-info/METADATA").write_text("Requires-Dist: inner-part>=1\n")
    (site / "Filters-1.0.dist-info/top_level.txt").write_text("some_filters\n")
    (site / "inner_part-1.0.dist-info").mkdir()
    (site / "some_filters.py").write_text("def blur(index): return index")
    monkeypatch.syspath_prepend(site)
    dataset = Calls(importlib.import_module("some_filters").blur)
    assert [misses_of_a_run(dataset, directory) for _ in range(2)] == [4, 0]
    (site / "inner_part-1.0.dist-info").rename(site / "inner_part-1.1.dist-info")
    assert misses_of_a_run(dataset, directory) == 4
    monkeypatch.setattr(sys.modules["some_filters"], "__version__", "2", raising=False)
    assert misses_of_a_run(dataset, directory) == 4


def read_in_python(path):
    return np.fromfile(path, np.uint8)


def read_in_a_library(path):
    import sqlite3

    connection = sqlite3.connect(path)
    [[value]] = connection.execute("pragma user_version")
    connection.close()
    return value


@pytest.mark.parametrize(
    "read", [read_in_python, pytest.param(read_in_a_library, marks=linux_only)]
)
def test_only_the_source_file_that_was_written_again_is_loaded(directory, tmp_path, read):
    import sqlite3

    def write(index, value):
        connection = sqlite3.connect(tmp_path / f"{index}.db")
        connection.execute(f"pragma user_version = {value}")
        connection.close()

    for index in range(4):
        write(index, index + 1)
    dataset = Calls(lambda index: read(tmp_path / f"{index}.db"))
    assert [misses_of_a_run(dataset, directory) for _ in range(2)] == [4, 0]
    write(2, 9)
    assert [misses_of_a_run(dataset, directory) for _ in range(2)] == [1, 0]


def test_a_file_that_appears_and_a_folder_that_is_listed_are_sources(directory, tmp_path):
    def load(index):
        try:
            return (tmp_path / "mask").read_text() if index else os.listdir(tmp_path / "frames")
        except FileNotFoundError:
            return ""

    (tmp_path / "frames").mkdir()
    misses_of_a_run(Calls(load, 2), directory)
    for path in "mask", "frames/0":
        (tmp_path / path).write_text("new")
        assert misses_of_a_run(Calls(load, 2), directory) == 1


def test_a_log_that_the_loads_write_is_no_source(directory, tmp_path):
    def load(index):
        with open(tmp_path / "log", "a") as log:
            print(index, file=log)
        return index

    assert [misses_of_a_run(Calls(load), directory) for _ in range(2)] == [4, 0]


class ReadsOnce(Rows):
    def __init__(self, path):
        super().__init__()
        self.path, self.table = path, None

    def __getitem__(self, index):
        self.table = self.table or self.path.read_text()
        return self.table[index]


def test_a_file_that_is_read_once_is_a_source_of_every_record(directory, tmp_path):
    path = tmp_path / "table"
    path.write_text("abcdefgh")
    old = CachedDataset(ReadsOnce(path), directory=directory)
    assert old[0] == "a"
    assert [misses_of_a_run(ReadsOnce(path), directory) for _ in range(2)] == [7, 0]
    path.write_text("ABCDEFGH")
    assert misses_of_a_run(ReadsOnce(path), directory) == 8
    files_in(directory)[5].unlink()
    assert old[5] == "f"
    assert misses_of_a_run(ReadsOnce(path), directory) == 1


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def test_a_cut_or_damaged_file_costs_only_a_reload(directory):
    misses_of_a_run(Rows(length=2), directory)
    for path in files_in(directory):
        size = path.stat().st_size
        places = {*range(0, min(size, 160), 8), size // 2, size - 1}
        for place, is_cut in [(place, is_cut) for place in places for is_cut in (False, True)][::3]:
            data = path.read_bytes()
            path.write_bytes(data[:place] if is_cut else flipped(data, place))
            expected = {"usage": 0, "about": 2}.get(path.name, 1)
            assert misses_of_a_run(Rows(length=2), directory) == expected
    first, second = files_in(directory)[:2]
    shutil.copy(first, second)
    assert [misses_of_a_run(Rows(length=2), directory) for _ in range(2)] == [1, 0]


def test_a_sample_that_is_held_outlives_its_file(directory):
    cached = CachedDataset(Rows(1, width=2**18), directory=directory)
    held = cached[0], cached[0]
    files_in(directory)[0].write_bytes(b"")
    assert all((row == 1).all() for row in held)


@linux_only
def test_a_full_disk_costs_only_reloads_and_one_warning(directory):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    cached = CachedDataset(Rows(), directory=directory)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.warns(RuntimeWarning, match="cannot store sample 0") as caught:
            got = [row[0] for row in cached]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (got, len(caught), cached.cache_info().samples) == (list(range(8)), 1, 0)
    assert [misses_of_a_run(Rows(), directory) for _ in range(2)] == [8, 0]


def churn(directory, offset, rounds, started):
    cached = CachedDataset(Rows(offset, width=2**16), directory=directory, max_bytes=6e6)
    for turn in range(rounds):
        assert (cached[turn % 8] == turn % 8 + offset).all()
        if turn % 20 == 3:
            started.release()
            cached.clear()


@linux_only
def test_runs_share_a_directory_while_others_are_killed(directory):
    fork = multiprocessing.get_context("fork")
    runs = [
        fork.Process(target=churn, args=(directory, offset, 100, fork.Semaphore()))
        for offset in (0, 0, 1)
    ]
    for process in runs:
        process.start()
    for offset in range(6):
        started = fork.Semaphore(0)
        victim = fork.Process(target=churn, args=(directory, offset % 2, 10**9, started))
        victim.start()
        assert started.acquire(timeout=60)
        os.kill(victim.pid, signal.SIGKILL)
        victim.join()
    for process in runs:
        process.join()
    assert [process.exitcode for process in runs] == [0, 0, 0]
    assert sum(path.stat().st_size for path in files_in(directory)) <= 6e6
    assert [misses_of_a_run(Rows(width=2**16), directory) for _ in range(2)][1] == 0


def test_max_bytes_holds_for_the_directory_and_outdated_records_go_first(directory):
    limit = 12 * RECORD + 3 * 4096
    misses_of_a_run(Rows(offset=9), directory)
    train, val = (
        CachedDataset(Rows(offset), directory=directory, max_bytes=limit) for offset in (0, 1)
    )
    for _ in range(2):
        list(train), list(val)
        assert (train.cache_info().samples, val.cache_info().samples) == (8, 4)
    val.dataset.offset = 2
    list(val)
    assert val.cache_info().samples == 8
    CachedDataset(Rows(2), directory=directory, max_bytes=3 * RECORD)
    assert 0 < len(list(directory.rglob("*.record"))) < 3


def test_a_digest_in_use_stays_where_the_file_system_keeps_whole_seconds(directory):
    train, val = (
        CachedDataset(Rows(offset), directory=directory, max_bytes=10 * RECORD) for offset in (0, 1)
    )
    start = time.time_ns()
    list(train)
    os.utime(next(directory.rglob("about")), (start // 10**9,) * 2)
    list(val)
    assert train.cache_info().samples == 8


def test_large_samples_that_are_held_or_edited_stay_apart(directory):
    cached = CachedDataset(Rows(width=2**18), directory=directory)
    list(cached)
    held = [cached[index][::2] for index in range(8)]
    del held[::2]
    for index in range(8):
        assert (cached[index] == index).all()
        cached[index][:] = -1
    del cached
    assert [(row.min(), row.max()) for row in held] == [(1, 1), (3, 3), (5, 5), (7, 7)]


def test_the_default_limit_leaves_the_disk_room(directory):
    limit = CachedDataset(Rows(), directory=directory).cache_info().max_bytes
    assert 0.4 < limit / shutil.disk_usage(directory).free < 0.6


def test_the_command_shows_and_clears_and_only_our_files_are_deleted(directory, capsys):
    misses_of_a_run(Rows(), directory)
    record = files_in(directory)[0]
    others = [folder / "notes.record" for folder in (*record.parents[:3], directory)]
    for path in others:
        path.write_text("mine")
    command.show_or_clear(str(directory), False)
    shown = capsys.readouterr().out
    assert "test_cache_directory.Rows" in shown and "holds 8 records" in shown
    command.show_or_clear(str(directory), True)
    assert "Deleted 8 records" in capsys.readouterr().out
    assert files_in(directory) == sorted(others)


def test_the_command_line_clears_a_directory_and_names_one_that_is_not_there(run, directory):
    command = [sys.executable, "-m", "ringloader", "cache", str(directory), "--clear"]
    assert "no such directory" in run(command, check=False).stderr
    misses_of_a_run(Rows(), directory)
    assert "Deleted 8 records" in run(command).stdout and not list(directory.iterdir())


def test_clear_keeps_the_records_of_other_datasets(directory):
    misses_of_a_run(Rows(1), directory)
    cached = CachedDataset(Rows(), directory=directory)
    list(cached)
    cached.clear()
    assert cached.cache_info()[:4] == (0, 0, 0, 0)
    assert [misses_of_a_run(Rows(offset), directory) for offset in (0, 1)] == [8, 0]


@linux_only
@pytest.mark.parametrize("mode", [0o777, 0o770, 0o1777])
def test_the_directory_is_private_and_one_that_others_can_write_is_refused(directory, mode):
    misses_of_a_run(Rows(), directory)
    assert all(
        stat.S_IMODE(path.stat().st_mode) & 0o77 == 0 for path in [directory, *directory.rglob("*")]
    )
    directory.chmod(mode)
    with pytest.raises(PermissionError, match="other users can write"):
        CachedDataset(Rows(), directory=directory)


def test_bad_directories_are_named(tmp_path):
    (tmp_path / "file").touch()
    for directory, error in (5, TypeError), ("", ValueError), (tmp_path / "file", OSError):
        with pytest.raises(error, match=r"directory|cache in"):
            CachedDataset(Rows(), directory=directory)


def bulk_checksum(data, seed):
    """As checksum.hpp describes it."""
    if not (size := len(data) // 1024 * 1024):
        return xxhash.xxh64_intdigest(data, seed)
    keys = [0]
    for _ in range(24):
        word = (keys[-1] + 0xC2B2AE3D27D4EB4F) % 2**64
        keys.append((word << 31 | word >> 33) * 0x9E3779B185EBCA87 % 2**64)
    secret, sums = np.array(keys[1:], np.uint64), np.zeros(8, np.uint64)
    for block in np.frombuffer(data[:size], np.uint64).reshape(-1, 16, 8):
        keyed = block ^ np.lib.stride_tricks.sliding_window_view(secret, 8)[:16]
        sums += ((keyed & 0xFFFFFFFF) * (keyed >> 32) + block[:, np.arange(8) ^ 1]).sum(0)
        sums = (sums ^ sums >> 47 ^ secret[16:]) * 0x9E3779B1
    return xxhash.xxh64_intdigest(data[size:], xxhash.xxh64_intdigest(sums.tobytes(), seed))


def test_a_record_is_laid_out_as_its_format_says(directory):
    CachedDataset(Rows(width=70_001), directory=directory)[3]
    data = next(directory.rglob("3.record")).read_bytes()
    mark, _, index, count, checksum = struct.unpack_from("<8s4Q", data)
    at, total = 40, 0
    for size in 8 * count, *struct.unpack_from(f"<{count}Q", data, at):
        for start in range(at, at + size, 2**18):
            total = bulk_checksum(data[start : min(start + 2**18, at + size)], total)
        at += size
    assert (mark, index, total, at) == (b"ringrec2", 3, checksum, len(data))


@pytest.mark.parametrize("stored", ["cache_1", "cache_2"])
def test_the_stored_directories_open(directory, monkeypatch, stored):
    pytest.importorskip("torch"), pytest.importorskip("PIL")
    monkeypatch.syspath_prepend(STORED)
    written = importlib.import_module("write_cache")
    _core.prepare_cache_directory(str(directory))
    for path in files_in(STORED / stored):
        copy = directory / path.relative_to(STORED / stored)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(path.read_bytes())
    store = _core.DiskStore(str(directory), written.DIGEST, "", None, 0)
    for index, sample in written.samples().items():
        assert written.described(samples.decode(store.find(index))) == written.described(sample)
    [(_, title, records, _, _)] = _core.list_cache_directory(str(directory))
    assert (title, records) == (b"Stored", len(written.samples()))
