"""Builds each problem that the verdict knows, and times it before and after taking the advice.

A case fails if the verdict does not give the advice that it takes. Those of the group "flags" run
this file as an unchanged script under `ringloader run`, and add whatever flags the verdict names.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, Subset, get_worker_info

import meter
import ringloader
from ringloader import CachedDataset, ThreadedDataset

CORES = 2  # Each case is held to these, so that the same problems arise on any machine.
EPOCHS = 4


class Samples:
    def __init__(self, load: Callable[[int], Any], length: int) -> None:
        self.load, self.length = load, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.load(index)


class Shards(IterableDataset):
    def __init__(self, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[int]:
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        for shard in range(first, self.count, stride):
            yield from map(download, range(shard, 96, self.count))


def decode(index: int) -> int:
    return sum(number * number for number in range(30_000)) + index


def download(index: int) -> int:
    time.sleep(0.002)
    return index


def one_huge_file(index: int) -> int:
    time.sleep(0.2 if index == 37 else 0.0002)
    return index


def now_and_then_slow(index: int) -> int:
    time.sleep(0.06 if index % 128 == 64 else 0)
    return index


def open_database(worker: int) -> None:
    time.sleep(0.15)


def pad_by_element(rows: list[torch.Tensor]) -> torch.Tensor:
    batch = torch.zeros(len(rows), max(map(len, rows)))
    for place, row in enumerate(rows):
        for column, value in enumerate(row):
            batch[place, column] = value
    return batch


def pad(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


class Case(NamedTuple):
    problem: dict[str, Any]  # The loader's arguments.
    advice: str  # What the verdict must hold.
    remedy: Callable[[Any, re.Match[str]], dict[str, Any]]  # From the dataset and that advice.
    step_seconds: float = 0.001


def advised_workers(dataset: Any, advice: re.Match[str]) -> dict[str, Any]:
    return {"num_workers": int(advice[1])}


def without_sample(dataset: Any, advice: re.Match[str]) -> dict[str, Any]:
    return {"dataset": Subset(dataset, [n for n in range(len(dataset)) if n != int(advice[1])])}


STORAGE = {"dataset": Samples(download, 256)}
CASES = {
    "saturated cores: CachedDataset": Case(
        {"dataset": Samples(decode, 256)},
        "CachedDataset",
        lambda dataset, _: {"dataset": CachedDataset(dataset)},
    ),
    "cores to spare: more workers": Case(
        {"dataset": Samples(decode, 128), "num_workers": 1},
        r"cores to spare: try num_workers=(\d+)",
        advised_workers,
    ),
    "slow storage: ThreadedDataset": Case(
        STORAGE, "ThreadedDataset", lambda dataset, _: {"dataset": ThreadedDataset(dataset)}
    ),
    "slow storage: more workers": Case(STORAGE, r"num_workers=(\d+)", advised_workers, 0.002),
    "too few shards: more shards": Case(
        {"dataset": Shards(1), "num_workers": 4},
        "too few shards",
        lambda *_: {"dataset": Shards(4)},
    ),
    "slow start: persistent_workers": Case(
        {"dataset": range(128), "worker_init_fn": open_database, "persistent_workers": False},
        "persistent_workers=True",
        lambda *_: {"persistent_workers": True},
    ),
    "slow start: prefetch_next_epoch": Case(
        {"dataset": Samples(download, 64), "batch_size": 16},
        "Set prefetch_next_epoch=True",
        lambda *_: {"prefetch_next_epoch": True},
        0.025,
    ),
    "one slow sample: leave it out": Case(
        {"dataset": Samples(one_huge_file, 256)}, r"at index (\d+)", without_sample
    ),
    "slow collate_fn: whole tensors": Case(
        {"dataset": [torch.ones(200 + n) for n in range(256)], "collate_fn": pad_by_element},
        "collate_fn takes",
        lambda *_: {"collate_fn": pad},
    ),
}


SLOW_START = {"dataset": range(128), "worker_init_fn": open_database, "num_workers": CORES}
UNEVEN = {"dataset": Samples(now_and_then_slow, 1280), "num_workers": 1, "prefetch_factor": 1}
# The arguments of a stock loader, the flags that the verdict must name, and the step's seconds.
SCRIPTS: dict[str, tuple[dict[str, Any], str, float]] = {
    "no workers, computing": ({"dataset": Samples(decode, 256)}, "--num-workers", 0.004),
    "no workers, slow storage": (STORAGE, "--num-workers", 0.002),
    "no workers, slow collate_fn": (
        CASES["slow collate_fn: whole tensors"].problem,
        "--num-workers",
        0.004,
    ),
    "no workers, a stream": ({"dataset": Shards(32)}, "--num-workers", 0.004),
    "one worker, slow storage": (STORAGE | {"num_workers": 1}, "--num-workers", 0.002),
    "slow start": (SLOW_START, "--persistent-workers", 0.001),
    "uneven batches": (UNEVEN | {"persistent_workers": True}, "--prefetch-factor", 0.008),
}


def cases() -> list[tuple[str, str]]:
    return [("advice", name) for name in CASES] + [("flags", name) for name in SCRIPTS]


def time_epochs(loader: Any, step_seconds: float) -> list[float]:
    """The milliseconds of each epoch but the first."""
    times = []
    for _ in range(EPOCHS):
        begun = time.perf_counter()
        for _ in loader:
            time.sleep(step_seconds)
        times.append(1e3 * (time.perf_counter() - begun))
    return times[1:]


def train(arguments: dict[str, Any], step_seconds: float) -> tuple[list[float], str]:
    usual = {"batch_size": 8, "num_workers": CORES, "persistent_workers": True}
    with ringloader.DataLoader(**usual | arguments) as loader:
        return time_epochs(loader, step_seconds), loader.stats().verdict


def follow_advice(name: str) -> tuple[list[float], list[float]]:
    problem, advice, remedy, step_seconds = CASES[name]
    before, verdict = train(problem, step_seconds)
    if (given := re.search(advice, verdict)) is None:
        raise AssertionError(f"the verdict lacks {advice!r}: {verdict}")
    return before, train(problem | remedy(problem["dataset"], given), step_seconds)[0]


def run_script(name: str, flags: list[str]) -> tuple[list[float], str]:
    command = [sys.executable, "-m", "ringloader", "run", "--stats", *flags, __file__, name]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout), done.stderr


def follow_flags(name: str) -> tuple[list[float], list[float]]:
    before, report = run_script(name, [])
    flags = " ".join(re.findall(r"--(?!profile)[a-z-]+(?: \d+)?", report)).split()
    if SCRIPTS[name][1] not in flags:
        raise AssertionError(f"the verdict lacks {SCRIPTS[name][1]}: {report}")
    return before, run_script(name, flags)[0]


def run(group: str, name: str) -> meter.Figures:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    before, after = follow_flags(name) if group == "flags" else follow_advice(name)
    return {
        "epoch before, ms": before,
        "epoch after, ms": after,
        "times as fast": [sum(before) / sum(after)],
    }


if __name__ == "__main__":
    arguments, _, step = SCRIPTS[sys.argv[1]]
    print(time_epochs(torch.utils.data.DataLoader(batch_size=8, **arguments), step))
