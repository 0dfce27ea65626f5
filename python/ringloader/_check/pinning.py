"""Races the loader against copies to a GPU, and times both pinning routes beside torch."""

import gc
import itertools
import math
import multiprocessing
import os
import time
import warnings
from typing import Any
from unittest import mock

import torch
import torch.utils.data

from .._diagnosis.measure import usable_cores
from .._loader import DataLoader
from .outcome import Failed, Skipped

_RACE_BATCHES = 100
_RACE_LENGTH = 2**16
# Each copy of the race is queued behind this much other work. A worker refills a slot far sooner.
_DELAY_SECONDS = 0.005
_TIMED_SECONDS = 1.0
_TIMEOUT_SECONDS = 40


class Filled(torch.utils.data.Dataset[torch.Tensor]):
    """Each sample holds its index."""

    def __init__(self, count: int, length: int) -> None:
        self.count, self.length = count, length

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((self.length,), float(index))


def _pinned(kind: Any, dataset: Filled, batch_size: int, workers: int) -> Any:
    gc.collect()  # Torch's forked workers abort if they collect pinned tensors.
    forks = "fork" in multiprocessing.get_all_start_methods()
    return kind(
        dataset,
        batch_size,
        num_workers=workers,
        pin_memory=True,
        timeout=_TIMEOUT_SECONDS,
        multiprocessing_context="fork" if forks else "spawn",
    )


def _start_on(route: str, loader: Any) -> Any:
    with mock.patch.dict(os.environ, RINGLOADER_PIN=route):
        return iter(loader)


def _now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


class _Delay:
    """Keeps the current stream busy. Copies take much the same time on any GPU, unlike kernels."""

    def __init__(self) -> None:
        self._source = torch.empty(2**25, dtype=torch.uint8, pin_memory=True)
        self._target = self._source.to("cuda")
        start = _now()
        self._target.copy_(self._source)
        self._copies = math.ceil(_DELAY_SECONDS / (_now() - start))

    def queue(self) -> None:
        for _ in range(self._copies):
            self._target.copy_(self._source, non_blocking=True)


def _count_overwritten(route: str, guarded: bool) -> int:
    """Drops each batch while its copy is still queued, on a stream that the loader never sees."""
    delay, stream, copies = _Delay(), torch.cuda.Stream(), []
    loader = _pinned(DataLoader, Filled(_RACE_BATCHES, _RACE_LENGTH), 1, workers=2)
    with loader, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = _start_on(route, loader)
        if not guarded:
            batches._source.pinner.switch_guard_off()
        for batch in batches:
            with torch.cuda.stream(stream):
                delay.queue()
                copies.append(batch.to("cuda", non_blocking=True))
        torch.cuda.synchronize()
        if loader.stats().pin_route != route:
            reasons = [str(one.message) for one in caught if "copying" in str(one.message)]
            raise Skipped(" ".join(reasons) or f"the {route} route cannot be had")
    if len(copies) != _RACE_BATCHES:
        raise Failed(f"{len(copies)} batches came, of {_RACE_BATCHES}")
    return sum(not (copy.cpu() == index).all() for index, copy in enumerate(copies))


def check_race(route: str) -> str:
    if wrong := _count_overwritten(route, guarded=True):
        raise Failed(f"{wrong} of {_RACE_BATCHES} batches were overwritten before their copy ran")
    return f"all {_RACE_BATCHES} batches outlived their queued copies"


def check_control() -> str:
    wrong = _count_overwritten("direct", guarded=False)
    if not wrong:
        raise Failed("no batch was overwritten with the guard off, so the race proves nothing")
    return f"with the guard off, {wrong} of {_RACE_BATCHES} were overwritten, as they should be"


def _gigabytes_per_second(kind: Any, route: str) -> float:
    workers, dataset = min(4, usable_cores()), Filled(10**7, 2**17)
    loader = _pinned(kind, dataset, 16, workers)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The race has said why a route cannot be had.
        batches = _start_on(route, loader)
        for batch in itertools.islice(batches, 8 * workers):
            batch.to("cuda", non_blocking=True)
        start, size = _now(), 0
        while time.perf_counter() - start < _TIMED_SECONDS:
            size += next(batches).to("cuda", non_blocking=True).nbytes
    if route and loader.stats().pin_route != route:
        return math.nan
    return size / (_now() - start) / 1e9


def time_routes() -> str:
    rates = {"torch": _gigabytes_per_second(torch.utils.data.DataLoader, "")}
    rates |= {route: _gigabytes_per_second(DataLoader, route) for route in ("staged", "direct")}
    figures = (f"{name} {rate:.1f}" for name, rate in rates.items() if not math.isnan(rate))
    return f"{', '.join(figures)} GB/s to the device"
