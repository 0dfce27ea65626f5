"""The first epoch of a second run, from records on disk, beside MONAI's PersistentDataset.

A forked child is the first run. For a cache that is larger than memory, the second run joins a
memory cgroup of its own. Where none can be made, the cache's files are only dropped from the page
cache before each epoch, and the table's title says so.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

import meter
import ringloader
from caching import TENFOLD, megabytes, ring, stock
from slow_jobs import JOBS, SlowJob

LIMIT = 320 << 20  # Of what the second run adds. Its cache takes 940 MiB.
LIMITED = f", three times the samples, in {LIMIT >> 20} MiB of memory"
EMULATED = ", three times the samples, dropped from the page cache (no cgroup)"
SCALES = {TENFOLD: 10, LIMITED: 3, EMULATED: 3}


def cached(job: SlowJob, directory: Path) -> Any:
    return ring(job, ringloader.CachedDataset(job.source, job.augment, directory=directory))


def monai_persistent(job: SlowJob, directory: Path) -> Any:
    from monai.data import PersistentDataset
    from monai.transforms import Compose, Transform

    class Load(Transform):
        def __call__(self, index: int) -> Any:
            return job.source[index]

    steps = Compose([Load(), job.augment], map_items=False)
    return stock(job, PersistentDataset(range(len(job.source)), steps, directory))


CONTENDERS: dict[str, Callable[[SlowJob, Path], Any]] = {
    "torch": lambda job, _: stock(job),
    "CachedDataset": cached,
    "MONAI": monai_persistent,
}


def own_memory_cgroup() -> tuple[Path, str]:
    """This process's folder, and the name of the file that holds a limit."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controllers: path for _, controllers, path in rows}
    if "memory" in paths:
        return Path(f"/sys/fs/cgroup/memory{paths['memory']}"), "memory.limit_in_bytes"
    return Path(f"/sys/fs/cgroup{paths.get('', '')}"), "memory.max"


@contextlib.contextmanager
def limited_memory() -> Iterator[None]:
    """The new cgroup lies inside this process's own, whose limits still hold."""
    parent, limit = own_memory_cgroup()
    group = parent / f"ringloader-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        (group / limit).write_text(str(LIMIT))
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        while processes := (group / "cgroup.procs").read_text().split():
            for process in processes:  # One that is ending cannot be moved, and soon leaves.
                with contextlib.suppress(ProcessLookupError):
                    (parent / "cgroup.procs").write_text(process)
        group.rmdir()


def can_limit_memory() -> bool:
    with contextlib.suppress(OSError), limited_memory():
        return True
    return False


def cases() -> list[tuple[str, str]]:
    caches = ["CachedDataset", *(["MONAI"] if importlib.util.find_spec("monai") else [])]
    found = [(job, name) for job in ("scans", "speech") for name in ("torch", *caches)]
    large = f"speech{TENFOLD}", f"scans{LIMITED if can_limit_memory() else EMULATED}"
    return found + [(job, name) for job in large for name in caches]


def drop_from_page_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_disk(process: psutil.Process) -> float:
    return process.io_counters().read_bytes


def second_run(job: SlowJob, name: str, directory: Path, is_emulated: bool) -> meter.Figures:
    before, start = megabytes(), time.perf_counter()
    loader = CONTENDERS[name](job, directory)
    opening = time.perf_counter() - start
    meter.time_epoch(loader)
    epoch = time.perf_counter() - start
    if is_emulated:
        drop_from_page_cache(directory)
    read, cpu = map(meter.over_the_tree, (bytes_from_disk, meter.cpu_seconds))
    later = meter.time_epoch(loader)["seconds"]
    cpu = meter.over_the_tree(meter.cpu_seconds) - cpu
    return {
        "opening, ms": [opening * 1e3],
        "opening and epoch, ms": [epoch * 1e3],
        "next epoch, µs a sample": [later / len(job.source) * 1e6],
        "its CPU, µs a sample": [cpu / len(job.source) * 1e6],
        "it reads from disk, MiB": [(meter.over_the_tree(bytes_from_disk) - read) / 2**20],
        "memory added, MiB": [megabytes() - before],
        "cache, MiB": [sum(path.stat().st_size for path in directory.rglob("*")) / 2**20],
    }


def run(group: str, name: str) -> meter.Figures:
    if name == "MONAI":
        importlib.import_module("monai.data")
    for lazy in "DataLoader", "CachedDataset":
        getattr(ringloader, lazy)
    job_name = group.partition(",")[0]
    variant = group.removeprefix(job_name)
    Path("build").mkdir(exist_ok=True)  # The usual temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir="build") as folder:
        job, directory = JOBS[job_name](Path(folder), SCALES.get(variant, 1)), Path(folder, "cache")
        if name != "torch":
            first_run = multiprocessing.get_context("fork").Process(
                target=lambda: meter.time_epoch(CONTENDERS[name](job, directory))
            )
            first_run.start()
            first_run.join()
        if variant in (LIMITED, EMULATED):  # Its pages would count for the first run's cgroup.
            drop_from_page_cache(directory)
        with limited_memory() if variant == LIMITED else contextlib.nullcontext():
            return second_run(job, name, directory, variant == EMULATED)
