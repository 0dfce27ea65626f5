"""What workers have let go of when a loop ends, and when a kept one may serve again."""

import functools
import gc
import mmap
import multiprocessing.util
import os
import threading
import time

import pytest
import torch
from torch.utils.data import Subset

from support import Calls, eventually, is_gone, linux_only, ours, pid

cached_file = None


def open_and_lock(path):
    import fcntl

    file = open(path)  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def can_write(path):
    import fcntl

    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


class Locks(Calls):
    """Opens its file on first use and holds a shared lock on it, as HDF5 does."""

    file = None

    def __init__(self, path, way):
        self.path, self.way, self.length = path, way, 4

    @functools.lru_cache  # noqa: B019
    def cached(self):
        return open_and_lock(self.path)

    def __getitem__(self, index):
        global cached_file
        if self.way == "lru_cache":
            self.cached()
        elif self.way == "global":
            cached_file = cached_file or open_and_lock(self.path)
        elif self.file is None:
            self.file = open_and_lock(self.path)
            if self.way == "mapped":
                self.view = mmap.mmap(self.file.fileno(), 1, access=mmap.ACCESS_READ)
        return {index} if self.way == "pickled" else index


@pytest.fixture
def path(tmp_path):
    (tmp_path / "features").write_text("x")
    return tmp_path / "features"


@linux_only
@pytest.mark.parametrize(
    ("method", "way"),
    [
        *(("fork", way) for way in ("attribute", "global", "mapped", "pickled")),
        *(("forkserver", way) for way in ("attribute", "global", "lru_cache")),
    ],
)
def test_a_file_can_be_written_after_a_whole_epoch(path, method, way):
    options = {"multiprocessing_context": method, "num_workers": 1, "batch_size": None}
    with ours(Locks(path, way), **options) as loader:
        for _ in range(8 if method == "fork" else 2):
            assert len(list(loader)) == 4
            assert can_write(path)


@linux_only
def test_that_holds_for_a_loop_that_does_not_ask_past_the_last_batch(path):
    for _ in range(8):
        assert len(list(zip(range(4), ours(Locks(path, "attribute")), strict=False))) == 4
        assert can_write(path)


@linux_only
def test_workers_let_go_as_soon_as_their_last_task_is_done(path):
    iterator = iter(ours(Locks(path, "attribute")))
    next(iterator)
    assert eventually(lambda: can_write(path))
    assert len(list(iterator)) == 3


def write_at_exit(folder, worker):
    def write():
        time.sleep(0.1)
        (folder / str(worker)).touch()

    multiprocessing.util.Finalize(None, write, exitpriority=0)


@linux_only
def test_a_workers_finalizers_have_run_after_a_whole_epoch(tmp_path):
    list(ours(range(4), worker_init_fn=functools.partial(write_at_exit, tmp_path)))
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def hang_at_exit(worker):
    multiprocessing.util.Finalize(None, time.sleep, (1000,), exitpriority=0)


@linux_only
def test_a_worker_that_never_lets_go_does_not_hold_the_loop():
    with ours(range(4), worker_init_fn=hang_at_exit) as loader:
        assert len(list(loader)) == 4


class CleansUp(torch.utils.data.IterableDataset):
    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        try:
            while True:
                yield 0
        finally:
            (self.folder / str(torch.utils.data.get_worker_info().id)).touch()


@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"multiprocessing_context": "spawn"}]
)
def test_a_streams_finally_block_runs_after_a_break(tmp_path, options):
    next(iter(ours(CleansUp(tmp_path), num_workers=1, **options)))
    assert eventually(lambda: os.listdir(tmp_path) == ["0"])


class EndlessSecondBatch(CleansUp):
    def __iter__(self):
        samples = super().__iter__()
        yield from (next(samples) for _ in range(2000))
        for sample in samples:
            time.sleep(1)
            yield sample


def test_a_break_cancels_a_streams_batch_after_the_current_sample(tmp_path):
    next(iter(ours(EndlessSecondBatch(tmp_path), num_workers=1, batch_size=2000)))
    assert eventually(lambda: os.listdir(tmp_path) == ["0"])  # A killed worker would not get there.


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_shutdown_workers_joins_them(persistent_workers):
    iterator = iter(ours(range(100), persistent_workers=persistent_workers))
    next(iterator)
    assert (iterator._send_idx, iterator._rcvd_idx) == (5, 1)
    iterator._shutdown_workers()
    assert not any(worker.is_alive() for worker in iterator._workers)


def kept(dataset, **options):
    method = "forkserver" if os.name == "posix" else "spawn"
    return ours(dataset, num_workers=1, multiprocessing_context=method, **options)


first_name = None


class CachesItsName:
    def __init__(self, name):
        self.name = name

    def __call__(self, samples):
        global first_name
        first_name = first_name or self.name
        return first_name


def test_another_collate_fn_gets_another_worker():
    with kept([0], collate_fn=CachesItsName("train")) as loader:
        assert list(loader) == ["train"]
        with kept(loader.dataset, collate_fn=CachesItsName("valid")) as other:
            assert list(other) == ["valid"]


class StaysAlive(Calls):
    @functools.lru_cache  # noqa: B019
    def __getitem__(self, index):
        return os.getpid()


def start_a_thread(worker):
    threading.Thread(target=threading.Event().wait).start()


@pytest.mark.parametrize(
    ("dataset", "init"),
    [(Subset(StaysAlive(None, 1), [0]), None), (Calls(pid, 1), start_a_thread)],
    ids=["an inner dataset", "a thread"],
)
def test_a_worker_with_leftovers_is_restarted(dataset, init):
    with kept(dataset, batch_size=None, worker_init_fn=init) as loader:
        assert list(loader) != list(loader)


def test_an_idle_worker_that_was_killed_is_replaced_and_ends_with_its_dataset():
    loader = kept(Calls(pid, 1), batch_size=None)
    iterator = iter(loader)
    (first,) = iterator
    iterator._workers[0].kill()
    (second,) = loader
    assert second != first
    del loader, iterator
    gc.collect()
    assert eventually(lambda: is_gone(second))


def test_an_iterator_whose_workers_have_been_released_can_be_reset():
    loader = ours(range(3), batch_size=None)
    iterator = iter(loader)
    next(iterator)
    iterator._reset(loader)
    assert list(iterator) == [0, 1, 2]
