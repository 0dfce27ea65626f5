"""A record is served only while the files that its load has used are unchanged."""

import contextlib
import glob
import logging.handlers
import os
import shlex
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from plain_calls import Calls

from ringloader import CachedDataset, ThreadedDataset, _core

pytestmark = [
    pytest.mark.filterwarnings("error:CachedDataset"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what native code uses"),
]


@pytest.fixture(params=["in memory", "on disk"])
def cache(request, tmp_path):
    """Without spot checks, which could cover for a source that was missed."""
    directory = tmp_path / "cache" if request.param == "on disk" else None
    return lambda dataset: CachedDataset(dataset, directory=directory, check=False)


def write_database(path, value):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute(f"pragma user_version = {value}")


def read_database(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute("pragma user_version").fetchone()[0]


QUESTIONS = {
    "exists": os.path.exists,
    "is_file": lambda path: Path(path).is_file(),
    "lexists": os.path.lexists,
    "access": lambda path: os.access(path, os.R_OK),
    "glob": lambda path: glob.glob(path + "*"),
    "glob of one name": glob.glob,
    "shell": lambda path: subprocess.getoutput(f"wc -c <{shlex.quote(path)}"),
    "system": lambda path: os.system(f'test -e "{path}" && true'),
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_file_that_is_only_asked_about(cache, tmp_path, question):
    paths = [str(tmp_path / str(index) / "a mask") for index in range(2)]
    for path in map(Path, paths):
        path.parent.mkdir()
        path.touch()
    ask = QUESTIONS[question]
    dataset = Calls(lambda index: ask(paths[index]), 2)
    cached = cache(dataset)
    before = [cached[0], cached[1]]
    os.remove(paths[1])
    assert [cached[0], cached[1]] == [dataset[0], dataset[1]] != before
    Path(paths[1]).touch()
    assert [cached[0], cached[1]] == before and cached.cache_info().hits == 2


def test_a_folder_that_is_tested_for_may_change_inside(cache, tmp_path):
    folder = tmp_path / "masks"
    folder.mkdir()
    cached = cache(Calls(lambda _: folder.resolve().is_dir(), 1))
    assert cached[0]
    (folder / "new").touch()
    assert cached[0] and cached.cache_info().hits == 1
    folder.rename(tmp_path / "moved")
    assert not cached[0]


def test_a_link_to_a_folder_that_is_resolved(cache, tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "text").write_text(name)
    link = tmp_path / "latest"
    link.symlink_to("old")
    cached = cache(Calls(lambda _: (link / "text").resolve().read_text(), 1))
    assert cached[0] == cached[0] == "old" and cached.cache_info().hits == 1
    link.unlink()
    link.symlink_to("new")
    assert cached[0] == "new"


@pytest.mark.parametrize("put_in_place", [os.symlink, os.rename])
def test_another_file_with_the_same_size_and_times(cache, tmp_path, put_in_place):
    paths = [tmp_path / name / "text" for name in ("old", "new")]
    for path in paths:
        path.parent.mkdir()
    for _ in range(1000):
        for path in paths:
            path.unlink(missing_ok=True)
        for path in paths:  # open() would ask for the times, after which Linux takes finer ones.
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
            os.write(descriptor, path.parent.name.encode())
            os.close(descriptor)
        if len({(one.st_mtime_ns, one.st_ctime_ns) for one in map(os.stat, paths)}) == 1:
            break
    else:
        pytest.skip("this file system gives each write a time of its own")
    put_in_place(tmp_path / "old", tmp_path / "latest")
    cached = cache(Calls(lambda _: (tmp_path / "latest" / "text").read_text(), 1))
    assert cached[0] == cached[0] == "old" and cached.cache_info().hits == 1
    os.rename(tmp_path / "latest", tmp_path / "before")
    put_in_place(tmp_path / "new", tmp_path / "latest")
    assert cached[0] == "new"


@pytest.mark.parametrize("name", ["setup.py", "door-lock"])
def test_a_file_that_is_named_like_a_module_or_a_lock(cache, tmp_path, name):
    cached = cache(Calls(lambda _: (tmp_path / name).exists(), 1))
    assert not cached[0]
    (tmp_path / name).touch()
    assert cached[0]
    (tmp_path / name).unlink()
    assert not cached[0]


def test_a_log_that_is_tested_for_is_no_source(cache, tmp_path):
    with contextlib.closing(logging.handlers.WatchedFileHandler(tmp_path / "log")) as log:
        cached = cache(Calls(lambda index: log.emit(logging.makeLogRecord({})) or index))
        assert list(cached) == list(cached) and cached.cache_info().hits == 4


def test_a_folder_that_an_import_searches_is_no_source(cache, tmp_path, monkeypatch):
    def load(index):
        with contextlib.suppress(ImportError):
            __import__("an_optional_library")
        return index

    (tmp_path / "generated").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "generated")
    cached = cache(Calls(load))
    list(cached)
    (tmp_path / "generated").rmdir()
    assert list(cached) == [0, 1, 2, 3] and cached.cache_info().hits == 4


def test_a_file_that_a_native_library_opens(cache, tmp_path):
    for index in range(4):
        write_database(tmp_path / f"{index}.db", 1)
    cached = cache(Calls(lambda index: read_database(tmp_path / f"{index}.db")))
    assert list(cached) == [1] * 4
    write_database(tmp_path / "2.db", 9)
    assert list(cached) == [1, 1, 9, 1] and cached.cache_info().hits == 3


class Connected(Calls):
    def __init__(self, path, is_lazy=False):
        self.path, self.length = path, 4
        self.connection = None if is_lazy else sqlite3.connect(path)

    def __getitem__(self, index):
        self.connection = self.connection or sqlite3.connect(self.path)
        return self.connection.execute("pragma user_version").fetchone()[0]


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_file_that_a_native_library_holds_open(cache, tmp_path, is_lazy):
    write_database(tmp_path / "labels.db", 1)
    cached = cache(Connected(tmp_path / "labels.db", is_lazy))
    assert list(cached) == [1] * 4
    write_database(tmp_path / "labels.db", 2)
    with pytest.warns(RuntimeWarning, match=r"sample 0 reads .*labels\.db"):
        assert list(cached) == [2] * 4
    assert list(cached) == [2] * 4 and cached.cache_info().hits == 4
    cached.connection.close()


def test_a_write_that_reaches_only_the_log_of_a_held_database(cache, tmp_path):
    path = tmp_path / "labels.db"
    with contextlib.closing(sqlite3.connect(path)) as writer:
        writer.executescript("pragma journal_mode = wal; create table labels as select 1 as label")
    with contextlib.closing(sqlite3.connect(path)) as reader:
        reader.execute("select * from sqlite_master").fetchall()
        cached = cache(Calls(lambda _: reader.execute("select * from labels").fetchall()[0][0]))
        assert list(cached) == [1] * 4
        with contextlib.closing(sqlite3.connect(path)) as writer:
            writer.executescript("update labels set label = 2")
        with pytest.warns(RuntimeWarning, match=r"reads .*labels\.db"):
            assert list(cached) == [2] * 4


def open_sqlite(path, value):
    write_database(path, value)
    connection = sqlite3.connect(path)
    return connection, Calls(lambda _: connection.execute("pragma user_version").fetchone()[0])


def open_hdf5(path, value):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as file:
        file["labels"] = [value] * 4
    file = h5py.File(path)
    labels = file["labels"]
    return file, Calls(lambda index: labels[index])


def open_lmdb(path, value):
    environment = pytest.importorskip("lmdb").open(str(path))
    with environment.begin(write=True) as transaction:
        transaction.put(b"label", bytes([value]))
    return environment, Calls(lambda _: environment.begin().get(b"label")[0])


@pytest.mark.parametrize("open_database", [open_sqlite, open_hdf5, open_lmdb])
def test_datasets_that_differ_only_in_a_handle_share_no_records(tmp_path, open_database):
    for value in (1, 2):
        handle, dataset = open_database(tmp_path / str(value), value)
        with contextlib.closing(handle):
            cached = CachedDataset(dataset, directory=tmp_path / "cache", check=False)
            assert list(cached) == list(cached) == [value] * 4 and cached.cache_info().hits == 4


def test_an_hdf5_file_that_is_opened_again_keeps_its_records(tmp_path):
    open_hdf5(tmp_path / "labels.h5", 1)[0].close()
    for hits in (0, 4):
        with sys.modules["h5py"].File(tmp_path / "labels.h5") as file:
            cached = CachedDataset(file["labels"], directory=tmp_path / "cache", check=False)
            assert list(cached) == [1] * 4 and cached.cache_info().hits == hits


def test_other_readers_of_a_database_with_a_log_cost_no_record(cache, tmp_path):
    path = tmp_path / "labels.db"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("pragma journal_mode = wal")
    cached = cache(Calls(lambda _: read_database(path)))
    list(cached)
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("pragma user_version")
        assert list(cached) == [0] * 4 and cached.cache_info().hits == 4
        connection.execute("pragma user_version = 5")
        assert cached[1] == 5


def test_a_temporary_file_is_no_source(cache):
    def load(index):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(f"echo {index} > {folder}/out", shell=True, check=True)
            return int(Path(folder, "out").resolve().read_text())

    tempfile.gettempdir()
    cached = cache(Calls(load, 2))
    assert list(cached) == list(cached) == [0, 1] and cached.cache_info().hits == 2


def test_a_hit_of_an_inner_cache_passes_its_sources_on(tmp_path):
    (tmp_path / "text").write_text("old")
    inner = CachedDataset(Calls(lambda _: (tmp_path / "text").read_text(), 1), check=False)
    outer = CachedDataset(inner, check=False)
    assert inner[0] == outer[0] == "old"
    (tmp_path / "text").write_text("new")
    assert outer[0] == "new"


def test_threads_above_a_cache_keep_their_sources_apart(cache, tmp_path):
    paths = [tmp_path / str(index) for index in range(8)]
    for path in paths:
        path.write_text("old")
    threaded = ThreadedDataset(cache(Calls(lambda index: paths[index].read_text(), 8)))
    assert threaded.__getitems__(range(8)) == ["old"] * 8
    paths[5].write_text("new")
    assert threaded.__getitems__(range(8)) == ["old"] * 5 + ["new", "old", "old"]
    assert threaded.dataset.cache_info().misses == 9


def test_a_file_that_one_thread_has_read_for_another(cache, tmp_path):
    path, memo = tmp_path / "labels", {}
    is_read, may_end = threading.Lock(), threading.Lock()
    is_read.acquire()

    def load(index):
        if index == 0:
            memo["labels"] = path.read_text()
            is_read.release()
            with may_end:
                return memo["labels"]
        return memo["labels"] if index == 1 else 0

    # Loads with a place in a batch do not note each other's files.
    def at_place(index):
        _core.SourceWatch.work_on(index)
        return cached[index]

    path.write_text("old")
    cached = cache(Calls(load))
    cached[2]
    with ThreadPoolExecutor(2) as pool:
        with may_end:
            first = pool.submit(at_place, 0)
            assert is_read.acquire(timeout=60)
            assert pool.submit(at_place, 1).result() == "old"
        assert first.result() == "old"
    path.write_text("new")
    cached[1]
    assert cached.cache_info().hits == 0
