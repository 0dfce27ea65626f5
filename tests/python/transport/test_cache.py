"""The cache with NumPy alone, so that it can run under Wine too."""

import gc
import multiprocessing
import os
import shutil
import sys

import numpy as np
import pytest

from ringloader import CachedDataset, _core

SPAWN = multiprocessing.get_context("spawn")
SMALL, LARGE = 100, 300_000  # Numbers of elements. The second makes a sample that is mapped.
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or its limits")


class Rows:
    def __init__(self, length, width):
        self.length, self.width, self.version = length, width, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(self.width, index + self.version, np.int64)


def backed_bytes(cached):
    return os.fstat(cached._cache.store.segments[0].native).st_blocks * 512


def read_all(cache, length):
    for index in range(length):
        row = cache[index]
        assert (row == index).all()
        row[:] = -1


def test_a_spawned_process_shares_the_cache():
    cache = CachedDataset(Rows(6, LARGE))
    read_all(cache, 2)
    child = SPAWN.Process(target=read_all, args=(cache, 6))
    child.start()
    child.join()
    read_all(cache, 6)
    assert (child.exitcode, cache.cache_info()[:3]) == (0, (8, 6, 6))


def test_a_full_cache_keeps_what_it_has():
    cached = CachedDataset(Rows(50, SMALL), max_bytes=20_000)
    assert [row[0] for row in cached] == list(range(50))
    full = cached.cache_info()
    assert 15 < full.samples < 25 and 19_000 < full.bytes <= full.max_bytes == 20_000
    assert [cached[index][0] for index in reversed(range(50))] == list(reversed(range(50)))
    assert cached.cache_info() == full._replace(hits=full.samples, misses=100 - full.samples)


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_samples_stay_valid_through_clears_and_the_end_of_the_cache(width):
    rows, held = Rows(3, width), []
    cached = CachedDataset(rows, max_bytes=3 * (8 * width + 512))
    for rows.version in range(0, 12, 3):
        held += [(cached[index], cached[index])[index % 2] for index in range(3)]
        assert cached.cache_info()[:3] == (3, 3, 3)
        cached.clear()
        assert cached.cache_info()[:4] == (0, 0, 0, 0)
    del cached
    assert all((row == number).all() for number, row in enumerate(held))


def test_a_sample_that_was_loading_during_a_clear_is_not_stored():
    class Clearing(Rows):
        def __getitem__(self, index):
            cached.clear()
            return index

    cached = CachedDataset(Clearing(1, SMALL))
    assert (cached[0], cached.cache_info().samples) == (0, 0)


def test_an_enormous_or_a_growing_dataset_is_cached():
    rows = Rows(10**15, SMALL)
    cached = CachedDataset(rows, max_bytes=10**6)
    indices = [10**15 - 1, *(2**power for power in range(40))]
    assert [cached[index][0] for index in indices * 2] == indices * 2
    assert cached.cache_info().hits > 30
    grown = CachedDataset([0])
    grown.dataset.extend([1, 2])
    assert (list(grown), list(grown), grown.cache_info().hits) == ([0, 1, 2], [0, 1, 2], 3)


@linux_only
def test_a_dropped_cache_frees_its_memory_while_a_fork_and_a_sample_live():
    cached = CachedDataset(Rows(10, LARGE))
    inherited = os.dup(cached._cache.store.segments[0].native)  # As a forked worker has it.
    held = list(cached)[4]
    del cached
    assert os.fstat(inherited).st_blocks * 512 < 8e6 and (held == 4).all()
    os.close(inherited)


def test_the_default_limit_is_half_of_what_is_available():
    gc.collect()
    limit = CachedDataset([]).cache_info().max_bytes
    assert 0.25 < limit / _core.available_memory() < 1


@linux_only
@pytest.mark.parametrize(
    ("file", "text"),
    [("memory.high", "{}"), ("memory/memory.stat", "cache 0\nhierarchical_memory_limit {}")],
)
def test_the_default_limit_respects_every_kind_of_cgroup_limit(run, tmp_path, file, text):
    """The cgroup's files are made up, in a mount namespace of the test's own."""
    if not shutil.which("unshare") or run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("it needs mount namespaces")
    (tmp_path / "memory").mkdir()
    (tmp_path / file).write_text(text.format(2**28))
    mounted = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /sys/fs/cgroup && exec "$@"']
    program = "from ringloader import _core; print(_core.available_memory())"
    assert int(run([*mounted, tmp_path, sys.executable, "-c", program]).stdout) == 2**28


@linux_only
def test_memory_is_taken_as_the_cache_fills_and_returned_by_clear():
    cached = CachedDataset(Rows(10, LARGE))
    assert backed_bytes(cached) < 2**22
    empty, held = backed_bytes(cached), list(cached)[4]
    assert 24e6 < backed_bytes(cached) - empty < 25e6
    cached.clear()
    assert 2.4e6 < backed_bytes(cached) - empty < 7e6
    del held
    assert backed_bytes(cached) - empty <= 4096


@linux_only
def test_a_large_sample_is_mapped_until_mappings_or_address_space_run_short():
    import resource

    import psutil

    def mappings():
        with open("/proc/self/maps") as lines:
            return sum("rw-p" in line and "memfd:ringloader" in line for line in lines)

    limits, before = resource.getrlimit(resource.RLIMIT_AS), mappings()
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, limits[1]))
    try:
        cached = CachedDataset(Rows(2, LARGE), max_bytes=2**36)
        assert (cached[1][-1], cached[1][-1], cached.cache_info().hits) == (1, 1, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    held = [cached[1] for _ in range(8200)]
    assert (mappings() - before, held[0][-1], held[-1][-1]) == (8192, 1, 1)


def test_a_thread_that_is_stuck_in_a_sample_does_not_delay_the_exit(run):
    run("""
        import sys, threading
        sys.modules["torch"] = None
        from ringloader import ThreadedDataset

        class Stuck:
            def __getitem__(self, index):
                started.wait()
                return threading.Event().wait() if index else 1 / 0

        started = threading.Barrier(2)
        try:
            ThreadedDataset(Stuck()).__getitems__([0, 1])
        except ZeroDivisionError:
            sys.exit()
        sys.exit("the error was lost")
    """)
