"""The usual image recipes, beside the fastest other ways to run them. Workers are persistent."""

import importlib.util
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import image_jobs
import meter
import ringloader
from contenders import ring, spdl_threads, stock
from jobs import Job
from ringloader import _core

OURS, SWITCHED_OFF = "ringloader", "ringloader, kernels off"
# A name, the package that it needs, its dataset, and its loader.
CONTENDERS: dict[str, tuple[str, Callable[[str, Path], Any], Callable[..., Any]]] = {
    "torch, persistent": ("torch", image_jobs.on_pillow, stock),
    OURS: ("ringloader", image_jobs.on_pillow, ring),
    SWITCHED_OFF: ("ringloader", image_jobs.on_pillow, ring),
    "decode_jpeg and v2": ("torchvision", image_jobs.on_tensors, stock),
    "albumentations": ("albumentations", image_jobs.on_opencv, stock),
    "SPDL": ("spdl", image_jobs.on_ffmpeg, lambda job, **_: spdl_threads(job)),
}
# The jobs of those that do not run all. A peer would run `own_class` and `cached` as it runs
# `imagenet`, and FFmpeg has no ColorJitter.
ON_FOLDERS = ["imagenet", "imagenet_v2", "validation"]
JOBS_OF = {
    SWITCHED_OFF: ["imagenet"],
    "decode_jpeg and v2": [*ON_FOLDERS, "jitter", "cifar"],
    "albumentations": [*ON_FOLDERS, "jitter", "cifar"],
    "SPDL": ON_FOLDERS,
}


def cases() -> list[tuple[str, str]]:
    return [
        (job, name)
        for job in image_jobs.JOBS
        for name, (package, *_) in CONTENDERS.items()
        if job in JOBS_OF.get(name, image_jobs.JOBS) and importlib.util.find_spec(package)
    ]


def floor(job: str, root: Path) -> float:
    """The seconds that decoding alone takes, for the region of a file that the job needs."""
    files = [Path(path).read_bytes() for path in image_jobs.items_of(job, root)]
    boxes = [image_jobs.random_box(500, 375) for _ in files]
    if job in ("validation", "own_class"):
        boxes = [(84, 22, 332, 331) if job == "validation" else (0, 0, 500, 375)] * len(files)
    jpegs = [_core.Jpeg.open(data) for data in files]
    start = time.process_time()
    assert all(jpeg.decode_only(*box) for jpeg, box in zip(jpegs, boxes, strict=True))
    return (time.process_time() - start) / len(files)


def measure(loader: Iterable[Any], samples: int) -> meter.Figures:
    """It times two or more epochs after the first, and then reads the memory within one more."""
    meter.time_epoch(loader)
    before, seconds = meter.over_the_tree(meter.cpu_seconds), []
    while len(seconds) < 2 or sum(seconds) < 1.5:
        seconds.append(meter.time_epoch(loader)["seconds"])
    cpu = (meter.over_the_tree(meter.cpu_seconds) - before) / len(seconds)
    return {
        "samples/s": [samples / one for one in seconds],
        "peak PSS, MiB": [meter.watch_epoch(itertools.islice(loader, 4))[0]],
        "CPU µs/sample": [cpu / samples * 1e6],
    }


def largest_difference(dataset: Any, make_loader: Callable[..., Any], root: Path) -> float:
    """Between the first images of a deterministic job and torchvision's, in steps of 1/255."""
    kind = ringloader.DataLoader if make_loader is ring else DataLoader
    images, _ = next(iter(kind(dataset, 16)))
    expected, _ = next(iter(DataLoader(image_jobs.on_pillow("validation", root), 16)))
    return float(
        ((images - expected) * torch.tensor(image_jobs.STD).view(3, 1, 1)).abs().max() * 255
    )


def run(job: str, name: str) -> meter.Figures:
    os.environ["RINGLOADER_IMAGE_STEPS"] = str(int(name != SWITCHED_OFF))
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it would ask a server for news.
    with tempfile.TemporaryDirectory() as folder:
        image_jobs.write_photos(root := Path(folder))
        _, make_dataset, make_loader = CONTENDERS[name]
        dataset = make_dataset(job, root)
        if job == "cached" and make_loader is ring:
            dataset = ringloader.CachedDataset(ImageFolder(root), dataset.transform, field=0)
        work = Job(dataset, 256 if job == "cifar" else 32)
        figures = measure(make_loader(work, persistent_workers=True), len(dataset))
        if name == OURS and job not in ("cifar", "cached") and _core.jpeg_library():
            figures["decoding alone, µs"] = [floor(job, root) * 1e6]
        if job == "validation":
            figures["pixels differ by up to"] = [largest_difference(dataset, make_loader, root)]
    return figures
