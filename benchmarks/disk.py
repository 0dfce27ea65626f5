"""The first epoch of a second run, from records on disk, beside MONAI's PersistentDataset.

A forked child is the first run. "From the disk" stands for a cache that is larger than memory: its
files are dropped from the page cache before the epoch, so that each record is read from the disk.
"""

import importlib.util
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import meter
import ringloader
from caching import TENFOLD, megabytes, ring, stock
from slow_jobs import JOBS, SlowJob

COLD = ", from the disk"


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


def cases() -> list[tuple[str, str]]:
    caches = ["CachedDataset", *(["MONAI"] if importlib.util.find_spec("monai") else [])]
    found = [(job, name) for job in ("scans", "speech") for name in ("torch", *caches)]
    return found + [(job, name) for job in (f"scans{COLD}", f"speech{TENFOLD}") for name in caches]


def drop_from_page_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(group: str, name: str) -> meter.Figures:
    if name == "MONAI":
        importlib.import_module("monai.data")
    for lazy in "DataLoader", "CachedDataset":
        getattr(ringloader, lazy)
    Path("build").mkdir(exist_ok=True)  # The usual temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir="build") as folder:
        job = JOBS[group.partition(",")[0]](Path(folder), 10 if TENFOLD in group else 1)
        directory = Path(folder, "cache")
        if name != "torch":
            first_run = multiprocessing.get_context("fork").Process(
                target=lambda: meter.time_epoch(CONTENDERS[name](job, directory))
            )
            first_run.start()
            first_run.join()
        if COLD in group:
            drop_from_page_cache(directory)
        before = megabytes()
        cpu, start = meter.over_the_tree(meter.cpu_seconds), time.perf_counter()
        loader = CONTENDERS[name](job, directory)
        opening = time.perf_counter() - start
        meter.time_epoch(loader)
        epoch = time.perf_counter() - start
        cpu = meter.over_the_tree(meter.cpu_seconds) - cpu
        return {
            "opening, ms": [opening * 1e3],
            "opening and epoch, ms": [epoch * 1e3],
            "CPU for a sample, µs": [cpu / len(job.source) * 1e6],
            "memory added, MiB": [megabytes() - before],
            "cache, MiB": [sum(path.stat().st_size for path in directory.rglob("*")) / 2**20],
        }
