"""The cache and the threads, beside torch's loader and MONAI's cache, where the dataset is slow."""

import importlib.util
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

import meter
import ringloader
from contenders import WORKERS
from slow_jobs import JOBS, Mapped, SlowJob

TENFOLD = ", ten times the samples"


def loader_of(kind: Any, job: SlowJob, dataset: Any = None, **options: Any) -> Any:
    options = {"num_workers": WORKERS, "persistent_workers": True, **options}
    dataset = Mapped(job.augment, job.source) if dataset is None else dataset
    return kind(dataset, job.batch_size, shuffle=True, **options)


def stock(job: SlowJob, dataset: Any = None, **options: Any) -> Any:
    return loader_of(torch.utils.data.DataLoader, job, dataset, **options)


def ring(job: SlowJob, dataset: Any = None, **options: Any) -> Any:
    return loader_of(ringloader.DataLoader, job, dataset, **options)


def half_cached(job: SlowJob) -> Any:
    probe = ringloader.CachedDataset(job.source, check=False)
    probe[0]
    max_bytes = probe.cache_info().bytes * len(job.source) // 2
    return ring(job, ringloader.CachedDataset(job.source, job.augment, max_bytes=max_bytes))


def monai_cached(job: SlowJob, **options: Any) -> Any:
    """MONAI caches the steps that come before the first which is not one of its own transforms."""
    from monai.data import CacheDataset
    from monai.transforms import Compose, Transform

    class Load(Transform):
        def __call__(self, index: int) -> Any:
            return job.source[index]

    steps = Compose([Load(), job.augment], map_items=False)
    indices = range(len(job.source))
    return stock(job, CacheDataset(indices, steps, num_workers=WORKERS, progress=False, **options))


# Workers are persistent, unless the name says otherwise.
CONTENDERS: dict[str, Callable[[SlowJob], Any]] = {
    "torch, no workers": lambda job: stock(job, num_workers=0, persistent_workers=False),
    "torch, default": lambda job: stock(job, persistent_workers=False),
    "torch, persistent": stock,
    "ringloader, persistent": ring,
    "CachedDataset": lambda job: ring(job, ringloader.CachedDataset(job.source, job.augment)),
    "CachedDataset, half fits": half_cached,
    "MONAI, filled ahead": monai_cached,
    "MONAI, runtime_cache": lambda job: monai_cached(job, runtime_cache="processes"),
    "ThreadedDataset": lambda job: ring(job, ringloader.ThreadedDataset(job.source, job.augment)),
}


def cases() -> list[tuple[str, str]]:
    *cached, threaded = CONTENDERS
    found = [(job, name) for job in JOBS if job != "remote" for name in cached]
    found += [("remote", name) for name in (*cached[:4], threaded)]
    found += [(f"speech{TENFOLD}", name) for name in (cached[4], *cached[6:])]
    needs = {"MONAI": "monai", "text": "tokenizers"}
    absent = [word for word, package in needs.items() if not importlib.util.find_spec(package)]
    return [case for case in found if not any(word in " ".join(case) for word in absent)]


def kilobytes(path: str, field: str) -> int:
    words = Path(path).read_text().split()
    return int(words[words.index(field) + 1])


def unshared_kilobytes(process: psutil.Process) -> float:
    path = f"/proc/{process.pid}/smaps_rollup"
    return kilobytes(path, "Pss:") - kilobytes(path, "Pss_Shmem:")


def megabytes() -> float:
    """PSS misses shared memory that nobody has mapped, so that is counted for the whole machine."""
    return (meter.over_the_tree(unshared_kilobytes) + kilobytes("/proc/meminfo", "Shmem:")) / 1024


def run(group: str, name: str) -> meter.Figures:
    if "MONAI" in name:
        importlib.import_module("monai.data")
    for lazy in "DataLoader", "CachedDataset", "ThreadedDataset":
        getattr(ringloader, lazy)
    with tempfile.TemporaryDirectory() as folder:
        job = JOBS[group.removesuffix(TENFOLD)](Path(folder), 10 if TENFOLD in group else 1)
        before, start = megabytes(), time.perf_counter()
        loader = CONTENDERS[name](job)
        meter.time_epoch(loader)
        first = time.perf_counter() - start
        readings = [megabytes()]
        later: list[float] = []
        while sum(later) < 0.8 and len(later) < 15:
            later.append(meter.time_epoch(loader)["seconds"])
        readings += [megabytes() for _ in itertools.islice(loader, 2)]
    return {
        "first epoch, ms": [first * 1e3],
        "later epochs, ms": [seconds * 1e3 for seconds in later],
        "peak memory added, MiB": [max(readings) - before],
    }
