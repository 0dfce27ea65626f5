"""What shows neither in the walk nor in a sample's own files must not make the next run stale.

A new wrapper of a new dataset stands for the next run. Each change leaves sample 0 as it was, so
that no spot check can cover for it.
"""

import concurrent.futures
import contextlib
import errno
import functools
import gc
import importlib
import json
import linecache
import multiprocessing
import os
import sqlite3
import ssl
import struct
import sys
import threading
import urllib.error
import warnings
import zipfile

import pytest
from plain_calls import Calls

from ringloader import CachedDataset, ThreadedDataset, _core

pytestmark = pytest.mark.filterwarnings("error:CachedDataset")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, or native calls")
LENGTH = 12


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "w") as file:
        file.write(text)


def read(name):
    with open(name) as file:
        return file.read()


def misses_of_a_run(make):
    cached = CachedDataset(make(), directory="cache")
    got = cached.__getitems__(range(6)) + cached.__getitems__(range(6, LENGTH))
    plain = make()
    assert got == [plain[index] for index in range(LENGTH)]
    return cached.cache_info().misses


def numbers_in_a_dict(memo):
    def load(index):
        if (name := f"{index // 4}.txt") not in memo:
            memo[name] = int(read(name))
        return memo[name]

    return load


def numbers_in_a_list():
    memo = []

    def load(index):
        if not memo:
            memo.extend(int(read(f"{part}.txt")) for part in range(3))
        return memo[index // 4]

    return load


def memoized_number():
    number = functools.cache(lambda name: float(read(name)))
    return lambda index: number(f"{index // 4}.txt")


def inside_a_library():
    json.memo = {}  # The walk does not enter a library.
    return lambda index: (read(f"own/{index}"), numbers_in_a_dict(json.memo)(index))


def lines(is_read_before=False):
    linecache.clearcache()
    if is_read_before:
        linecache.getlines("1.txt")
    return lambda index: linecache.getline(f"{index // 4}.txt", 1)


MEMOS = {
    "numbers in a dict": lambda: numbers_in_a_dict({}),
    "numbers in a list": numbers_in_a_list,
    "functools.cache": memoized_number,
    "inside a library": inside_a_library,
    "linecache": lines,
    "linecache, filled before": lambda: lines(is_read_before=True),
}


@pytest.mark.parametrize("memo", MEMOS)
def test_a_file_whose_contents_an_earlier_load_has_kept(memo, monkeypatch):
    monkeypatch.setattr(json, "memo", None, raising=False)
    for index in range(LENGTH):
        write(f"own/{index}", "own")
        write(f"{index // 4}.txt", "1")
    make = lambda: Calls(MEMOS[memo](), LENGTH)  # noqa: E731
    assert [misses_of_a_run(make) for _ in range(2)] == [LENGTH, 0]
    write("1.txt", "77")
    assert [misses_of_a_run(make) for _ in range(2)] == [LENGTH, 0]


def test_samples_with_more_files_than_others_keep_their_files_apart():
    for index in range(LENGTH):
        write(f"{index}.txt", "old")

    def make():
        log = []
        return Calls(lambda at: log.append(at) or (at % 2 and read(f"{at}.txt")), LENGTH)

    misses_of_a_run(make)
    write("5.txt", "new")
    assert misses_of_a_run(make) == 1


class ArchiveForEachThread(Calls):
    def __init__(self):
        self.local, self.length = threading.local(), LENGTH

    def __getitem__(self, index):
        if not hasattr(self.local, "members"):
            with zipfile.ZipFile("a.zip") as archive:
                self.local.members = [archive.read(name) for name in archive.namelist()]
        return self.local.members[index]


def test_a_file_that_each_thread_reads_once():
    for factor in (1, 2):
        with zipfile.ZipFile("a.zip", "w") as archive:
            for index in range(LENGTH):
                archive.writestr(str(index), str(index * factor))
        assert misses_of_a_run(lambda: ThreadedDataset(ArchiveForEachThread(), threads=2)) == LENGTH


@linux_only
def test_a_descriptor_that_was_opened_before():
    write("data", "a" * LENGTH)
    with open("data") as file:
        descriptor = file.fileno()
        make = lambda: Calls(lambda index: os.pread(descriptor, 1, index), LENGTH)  # noqa: E731
        assert [misses_of_a_run(make) for _ in range(2)] == [LENGTH, 0]
        write("data", "a" + "b" * LENGTH)
        misses_of_a_run(make)


def write_table(name, factor, mode="delete"):
    with contextlib.closing(sqlite3.connect(name)) as connection, connection:
        connection.execute(f"pragma journal_mode = {mode}")
        connection.execute("create table if not exists labels (id integer primary key, label)")
        rows = [(index, index * factor) for index in range(LENGTH)]
        connection.executemany("replace into labels values (?, ?)", rows)


@pytest.fixture
def table():
    """Counting its rows leaves all of them in the connection's buffers."""
    with contextlib.ExitStack() as stack:

        def open_table(name):
            connection = stack.enter_context(contextlib.closing(sqlite3.connect(name, uri=True)))
            [[length]] = connection.execute("select count(*) from labels")
            query = "select label from labels where id = ?"
            return Calls(lambda index: connection.execute(query, [index]).fetchall(), length)

        yield open_table


@pytest.mark.parametrize(("mode", "name"), [("wal", "a.db"), ("delete", "file:a.db?immutable=1")])
def test_a_database_whose_pages_the_connection_already_has(table, mode, name):
    write_table("a.db", 1, mode)
    assert [misses_of_a_run(lambda: table(name)) for _ in range(2)] == [LENGTH, 0]
    write_table("a.db", 2, mode)
    assert misses_of_a_run(lambda: table(name)) == LENGTH


@linux_only
def test_a_database_that_is_replaced_under_its_connection(table):
    write_table("a.db", 1)
    write_table("new.db", 2)
    cached = CachedDataset(table("a.db"), directory="cache")
    os.replace("new.db", "a.db")
    assert [cached[index] for index in range(LENGTH)] == [[(at,)] for at in range(LENGTH)]
    cached.function.__closure__[0].cell_contents.close()  # As the end of its run would.
    misses_of_a_run(lambda: table("a.db"))


def setting(name):
    return os.environ.get(name)


@pytest.mark.parametrize(
    "load",
    [
        lambda index: index and setting("RINGLOADER_TEST_SPLIT"),
        lambda index: index and os.path.expandvars("${RINGLOADER_TEST_SPLIT}/images"),
        functools.partial(lambda name, index: index and os.getenv(name), "RINGLOADER_TEST_SPLIT"),
    ],
)
def test_a_variable_that_is_not_named_where_it_is_looked_up(load, monkeypatch):
    for split, misses in [("train", LENGTH), ("val", LENGTH), ("train", 0)]:
        monkeypatch.setenv("RINGLOADER_TEST_SPLIT", split)
        monkeypatch.setenv("RINGLOADER_TEST_JOB", str(misses))
        assert misses_of_a_run(lambda: Calls(load, LENGTH)) == misses


def test_another_home_folder(monkeypatch):
    for home in ("a", "b"):
        write(f"{home}/label", home)
        for name in ("HOME", "USERPROFILE"):
            monkeypatch.setenv(name, os.path.abspath(home))
        load = lambda index: index and read(os.path.expanduser("~/label"))  # noqa: E731
        assert misses_of_a_run(lambda: Calls(load, LENGTH)) == LENGTH  # noqa: B023


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", True), ("PIL.Image", "MAX_IMAGE_PIXELS", None)],
)
def test_a_switch_of_pillows(module, name, value, monkeypatch):
    module = pytest.importorskip(module)
    monkeypatch.setattr(module, name, 0 if value else 89_478_485)
    make = lambda: Calls(lambda index: index and str(getattr(module, name)), LENGTH)  # noqa: E731
    misses_of_a_run(make)
    setattr(module, name, value)
    assert [misses_of_a_run(make) for _ in range(2)] == [LENGTH, 0]


def test_torchs_default_dtype():
    torch = pytest.importorskip("torch")
    make = lambda: Calls(lambda index: torch.tensor(index / 3).item(), LENGTH)  # noqa: E731
    misses_of_a_run(make)
    torch.set_default_dtype(torch.float64)
    try:
        assert misses_of_a_run(make) == LENGTH
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("edited", ["named_steps.py", "its_helper.py"])
def test_a_module_that_is_imported_by_its_name_and_was_used_before(edited, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write("named_steps.py", "import its_helper\nload = lambda index: its_helper.scale(index)")
    write("its_helper.py", "scale = lambda index: index")
    monkeypatch.syspath_prepend(os.getcwd())
    make = lambda: Calls(lambda at: importlib.import_module("named_steps").load(at), LENGTH)  # noqa: E731

    def run():
        make()[0]
        try:
            return misses_of_a_run(make)
        finally:
            del sys.modules["named_steps"], sys.modules["its_helper"]

    assert [run(), run()] == [LENGTH, 0]
    write(edited, read(edited) + " * 2")
    assert run() == LENGTH


class NotesItsFile(Calls):
    def __init__(self, note):
        self.note, self.length = note, LENGTH

    def __getitem__(self, index):
        self.latest = self.note(name := f"{index}.txt")
        return read(name)


@pytest.mark.parametrize("note", [str, lambda name: (name,)])
def test_a_dataset_that_notes_its_files_name_keeps_its_files_apart(note):
    for index in range(LENGTH):
        write(f"{index}.txt", "old")
    misses_of_a_run(lambda: NotesItsFile(note))
    write("5.txt", "new")
    assert misses_of_a_run(lambda: NotesItsFile(note)) == 1


class ChoosesItsFile(Calls):
    def __init__(self):
        self.path, self.length = None, LENGTH

    def __getitem__(self, index):
        if self.path is None:
            self.path = "full" if os.path.exists("full") else "small"
        return index and read(self.path)


def test_what_has_chosen_the_name_of_a_file_counts_for_all_samples():
    write("small", "a")
    misses_of_a_run(ChoosesItsFile)
    write("full", "b")
    cached = CachedDataset(ChoosesItsFile(), directory="cache")
    assert [cached[index] for index in range(LENGTH - 1, 0, -1)] == ["b"] * (LENGTH - 1)


def test_a_kept_file_that_is_written_again_while_its_records_are_served():
    for part in range(3):
        write(f"{part}.txt", "1")
    make = lambda: Calls(numbers_in_a_dict({}), LENGTH)  # noqa: E731
    misses_of_a_run(make)
    cached = CachedDataset(make(), directory="cache")
    assert [cached[index] for index in range(len(cached))] == [1] * LENGTH
    write("1.txt", "77")
    assert [cached[index] for index in range(len(cached))[::-1]] == [1] * 4 + [77] * 4 + [1] * 4


def test_a_file_system_of_fsspecs_is_the_same_in_each_run():
    fsspec = pytest.importorskip("fsspec")
    write("label", "a")

    def make():
        with concurrent.futures.ThreadPoolExecutor() as pool:  # Its token holds the thread's id.
            files = pool.submit(fsspec.filesystem, "file").result()
        return Calls(lambda index: files.cat("label"), LENGTH)

    def make_here():
        dataset = make()
        dataset.function.__closure__[0].cell_contents = fsspec.filesystem("file")
        return dataset

    assert [misses_of_a_run(make), misses_of_a_run(make_here)] == [LENGTH, 0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_monais_steps_of_an_earlier_run_can_be_served_and_inverted():
    torch, monai = map(pytest.importorskip, ("torch", "monai"))
    volumes = [torch.arange(8.0).reshape(1, 2, 4) + index for index in range(64)]
    runs = [monai.transforms.Compose([monai.transforms.Flip(0)]) for _ in range(2)]
    for steps in runs:
        cached = CachedDataset(monai.data.Dataset(volumes, steps), directory="cache")
        for index, volume in enumerate(volumes):
            assert steps.inverse(cached[index]).equal(volume)
    assert cached.cache_info().misses == 0
    own = {"id": 7, "class": "tumour", "tracing": True}
    assert CachedDataset([own], directory="cache")[0] == own


class ReopenedAfterFork(Calls):
    def __init__(self):
        self.pid, self.length = os.getpid(), LENGTH

    def __getitem__(self, index):
        self.pid = os.getpid()
        return index


@linux_only
def test_the_id_of_the_process_is_no_part_of_the_digest():
    first = multiprocessing.get_context("fork").Process(
        target=misses_of_a_run, args=[ReopenedAfterFork]
    )
    first.start()
    first.join()
    assert misses_of_a_run(ReopenedAfterFork) == 0


@pytest.mark.parametrize("metadata", [[], ["METADATA"], ["METADATA", "direct_url.json", "RECORD"]])
def test_a_package_that_is_installed_again_with_the_same_version(metadata, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for factor in (1, 2):
        write("site-packages/own_steps/__init__.py", f"def load(index): return index * {factor}")
        for name in metadata:
            write(f"site-packages/own_steps-1.0.dist-info/{name}", str(factor))
        with monkeypatch.context() as patch:
            patch.syspath_prepend(os.path.abspath("site-packages"))
            dataset = Calls(importlib.import_module("own_steps").load, LENGTH)
            del sys.modules["own_steps"]
            assert [misses_of_a_run(lambda: dataset) for _ in range(2)] == [LENGTH, 0]  # noqa: B023


def in_a_database_in_memory(values, stack):
    connection = stack.enter_context(contextlib.closing(sqlite3.connect(":memory:")))
    connection.execute(f"create table labels as select '{json.dumps(values)}'")
    return lambda index: json.loads(connection.execute("select * from labels").fetchone()[0])[index]


def in_a_generator(values, _):
    rows = (row for row in [values] * 1000)
    return lambda index: next(rows)[index]


def in_a_manager(values, stack):
    rows = stack.enter_context(multiprocessing.Manager()).list(values)
    return lambda index: rows[index]


@pytest.mark.parametrize("hide", [in_a_database_in_memory, in_a_generator, in_a_manager])
def test_datasets_that_cannot_be_compared_share_no_records_and_leave_none(hide):
    with contextlib.ExitStack() as stack:
        values = [0, 1, 2, 3], [0, 5, 6, 7]
        with pytest.warns(RuntimeWarning, match=r"this run only: dataset\.function\.\w+ cannot"):
            caches = [CachedDataset(Calls(hide(one, stack)), directory="cache") for one in values]
        assert [*map(list, caches * 2)] == [*values * 2]
        assert [cached.cache_info().hits for cached in caches] == [4, 4]
    del caches
    gc.collect()
    assert _core.list_cache_directory("cache") == []


def test_what_holds_no_samples_is_no_obstacle():
    def make(code="<h"):
        dataset = Calls(lambda index: dataset.packer.pack(index), LENGTH)
        dataset.packer, dataset.names = struct.Struct(code), {"a": 1}.keys()
        dataset.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        dataset.parser, dataset.progress = json.JSONDecoder(), multiprocessing.SimpleQueue()
        return dataset

    runs = make, make, lambda: make(">h")
    assert [*map(misses_of_a_run, runs)] == [LENGTH, 0, LENGTH]


class WithStandIn(Calls):
    def __init__(self, stand_in):
        self.stand_in, self.length = stand_in, LENGTH

    def __getitem__(self, index):
        try:
            if index == 7 and json.outage:
                raise json.outage
        except Exception:
            return self.stand_in(self, index)
        return index, "label"


def misses_after(error, make, monkeypatch):
    monkeypatch.setattr(json, "outage", error, raising=False)
    misses_of_a_run(make)
    json.outage = None
    return misses_of_a_run(make)


@pytest.mark.parametrize("failed", [(None, None), {"image": None, "label": None}])
def test_a_sample_whose_parts_are_all_none_is_not_stored(failed, monkeypatch):
    assert misses_after(KeyError(), lambda: WithStandIn(lambda *_: failed), monkeypatch) == 1


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python does not tell of handled errors")
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, ThreadedDataset])
@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        TimeoutError(),
        urllib.error.URLError(""),
        OSError(errno.ESTALE, ""),
        sqlite3.OperationalError("database is locked"),
    ],
)
def test_what_stands_in_during_an_outage_is_not_stored(error, wrap, monkeypatch):
    make = lambda: wrap(WithStandIn(lambda dataset, index: dataset[index + 1]))  # noqa: E731
    assert misses_after(error, make, monkeypatch) == 1


def test_what_stands_in_for_a_missing_file_is_stored(monkeypatch):
    monkeypatch.setattr(json, "outage", FileNotFoundError(), raising=False)
    make = lambda: WithStandIn(lambda *_: (0, None))  # noqa: E731
    assert [misses_of_a_run(make) for _ in range(2)] == [LENGTH, 0]


@linux_only
def test_no_worker_serves_a_hit_before_the_first_check_has_ended(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(json, "server", ("old", None), raising=False)

    def load(index):
        answer, both_have_asked = json.server
        if both_have_asked and index in (0, 50):  # The first sample of each worker.
            json.server = answer, None
            both_have_asked.wait(20)
        return answer

    def run():
        cached = CachedDataset(Calls(load, 100), directory="cache")
        loader = torch.utils.data.DataLoader(
            cached, 50, num_workers=2, collate_fn=list, multiprocessing_context="fork"
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return {sample for batch in loader for sample in batch}

    assert run() == {"old"}
    json.server = "new", multiprocessing.get_context("fork").Barrier(2)
    assert run() == {"new"}
