"""Loaders with no workers are measured too, and no advice is given that could not be taken."""

import dataclasses
import os
import re
import shutil
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image

import ringloader
from ringloader import _core, _settings
from support import Calls, linux_only, ours

GIB = 2**30


def compute(index):
    until = time.thread_time() + 0.004
    while time.thread_time() < until:
        pass
    return index


def wait(index):
    time.sleep(0.01)
    return index


def local_stats(dataset, step=0, **options):
    loader = ours(dataset, **{"num_workers": 0, "batch_size": 2, **options})
    for _ in loader:
        time.sleep(step)
    return loader.stats()


def test_a_loader_without_workers_has_its_figures():
    stats = local_stats(Calls(wait, 12), 0.01, collate_fn=lambda rows: compute(rows))
    assert (stats.batches, stats.epochs, stats.worker_batches) == (6, 1, ())
    assert stats.fetch_seconds >= 0.12 and stats.collate_seconds >= 0.024
    assert stats.wait_seconds >= stats.fetch_seconds + stats.collate_seconds
    assert stats.compute_seconds >= 0.06
    assert 0.02 <= stats.cpu_seconds < 0.1
    assert "loading " in str(stats) and "in use" not in str(stats)


@pytest.mark.parametrize(
    ("dataset", "options", "said"),
    [
        (Calls(compute, 24), {}, "computing in the dataset"),
        (Calls(wait, 24), {}, "waits for storage"),
        (range(24), {"collate_fn": wait}, "collate_fn takes"),
    ],
)
def test_its_verdict_gives_a_number_of_workers(dataset, options, said):
    verdict = local_stats(dataset, **options).verdict
    assert re.search(r"num_workers=[1-9]", verdict)
    assert said in verdict or "One slow sample" in verdict  # A busy machine can make one.


def test_the_processor_time_of_other_threads_is_not_the_datasets():
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            np.sort(np.arange(100_000)[::-1])

    (thread := threading.Thread(target=spin)).start()
    try:
        assert local_stats(Calls(wait, 20)).cpu_seconds < 0.03
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("keys", [range(20), np.arange(20)])
def test_its_slowest_sample_is_named(keys):
    stats = local_stats(Calls(lambda key: time.sleep(0.4 * (key == 5)) or 0, 20), sampler=keys)
    assert stats.slowest[0][1] == [4, 5] and stats.slowest_samples[0][1] == 5
    assert "at index 5 " in stats.verdict


def test_keys_that_cannot_be_pickled_are_no_trouble():
    stats = local_stats(Calls(lambda key: 0, 1), sampler=[threading.Lock(), "\udc80"])
    assert stats.slowest[0][1] == ["<_thread.lock>", "\udc80"] and "udc80" in str(stats)


def test_workers_are_not_advised_for_a_slow_sampler():
    verdict = local_stats(range(20), sampler=Unsharded()).verdict
    assert "the sampler's" in verdict and "num_workers" not in verdict


class Unsharded(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(wait, range(20))


class Sharded(Unsharded):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return map(wait, range(info.id, 20, info.num_workers) if info else range(20))


def test_workers_are_advised_only_for_a_stream_that_shards_itself():
    assert "num_workers=" in local_stats(Sharded()).verdict
    verdict = local_stats(Unsharded()).verdict
    assert "num_workers=" not in verdict and "does not shard itself" in verdict


def test_the_flag_is_not_advised_for_a_stream_that_is_too_long_for_its_trial(monkeypatch):
    monkeypatch.setattr(_settings, "is_under_run", True)
    short = local_stats(Sharded())
    names = ("wait_seconds", "fetch_seconds")
    long = dataclasses.replace(short, **{name: 100 * getattr(short, name) for name in names})
    assert "--num-workers" in short.verdict
    assert re.search(r"num_workers=\d+ in the script", long.verdict)


@pytest.fixture
def machine(monkeypatch):
    """It has 8 GiB of memory and 100 GiB of disk free."""
    monkeypatch.setattr(_core, "available_memory", lambda: 8 * GIB)
    usage = shutil.disk_usage(".")._replace(free=100 * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def saturated_verdict(dataset, key=0):
    seconds = {"wait_seconds": 2, "compute_seconds": 1, "fetch_seconds": 3, "cpu_seconds": 3}
    delivered = {"batches": 9, "bytes": 9 << 20, "worker_batches": (9,), "slowest": [(0.4, [key])]}
    return dataclasses.replace(
        ours(dataset).stats(), epochs=1, cores=1, **seconds, **delivered
    ).verdict


def mebibyte(index):
    return torch.full((2**18,), float(compute(index)))


@pytest.mark.parametrize(
    ("gibibytes", "is_advised", "needs_disk"),
    [(1, True, False), (20, True, True), (651, False, False)],
)
def test_a_cache_is_weighed_against_memory_and_disk(machine, gibibytes, is_advised, needs_disk):
    dataset = Calls(mebibyte, gibibytes * 1024)
    for text in saturated_verdict(dataset), str(ringloader.profile(ours(dataset), batches=2)):
        assert ("CachedDataset" in text, "directory=" in text) == (is_advised, needs_disk)
        assert is_advised or "about 651" in text


def test_the_verdict_advises_no_cache_for_keys_that_it_would_refuse():
    assert "CachedDataset" not in saturated_verdict({"a": 1}, "a")


@pytest.mark.parametrize(
    ("dataset", "options", "reason"),
    [
        (Calls(lambda key: compute(len(key)), 4), {"sampler": "abcd"}, "must be integers"),
        (Calls(lambda index: (compute(index), os.urandom(4)), 4), {}, "two different results"),
        (Calls(lambda index: [compute(index), threading.Lock()], 4), {"collate_fn": len}, "store"),
        (
            Calls(lambda index: torch.ones(1, requires_grad=True) * 2, 4),
            {"collate_fn": len},
            "graph",
        ),
    ],
)
def test_profile_advises_no_cache_that_would_refuse(dataset, options, reason):
    profile = ringloader.profile(ours(dataset, **options), batches=2)
    assert profile.cache_saving is None and not any(step.is_cacheable for step in profile.steps)
    assert reason in str(profile) and "CachedDataset" not in str(profile)


@linux_only
def test_the_verdict_names_a_step_that_is_not_native():
    transforms = pytest.importorskip("torchvision.transforms")

    class Solarise:
        def __call__(self, image):
            return wait(image)

    recipe = transforms.Compose([transforms.Resize(8), Solarise(), transforms.ToTensor()])
    stats = local_stats(Calls(lambda _: recipe(Image.new("RGB", (16, 16))), 8))
    assert "native kernels do not run Solarise" in stats.verdict


@pytest.mark.parametrize(
    ("figures", "flags"),
    [
        ({"cores": 8}, "--num-workers 4"),
        ({"cores": 8, "epochs": 3}, "--num-workers 4 --persistent-workers"),
        ({"cpu_seconds": 0.1}, "--num-workers 4"),
        ({}, "--profile"),
        ({"idle_seconds": 4}, "--prefetch-factor 8"),
        ({"start_seconds": 2}, "--persistent-workers --prefetch-next-epoch"),
        (
            {"slowest": [(1.5, [7])], "slowest_samples": ((1.5, 7),), "idle_seconds": 1},
            "--prefetch-factor 15",
        ),
    ],
)
def test_under_run_the_advice_is_a_flag(monkeypatch, figures, flags):
    monkeypatch.setattr(_settings, "is_under_run", True)
    seconds = {"wait_seconds": 2, "compute_seconds": 1, "fetch_seconds": 3, "cpu_seconds": 3}
    usual = {"batches": 9, "epochs": 1, "worker_batches": (9,), "cores": 1, **seconds}
    verdict = dataclasses.replace(ours([]).stats(), **usual | figures).verdict
    assert " ".join(re.findall(r"--[a-z-]+(?: \d+)?", verdict)) == flags
    assert "=" not in verdict and "ringloader." not in verdict
