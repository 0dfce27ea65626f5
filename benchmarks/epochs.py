"""Jobs whose time goes to starting epochs: short ones, and those of spawned workers."""

import time
from typing import Any

import torch

import meter
from complaints import Scans
from contenders import ring, stock
from jobs import Job

STEP_SECONDS = 0.06


class Waits(torch.utils.data.Dataset[Any]):
    """Each sample takes 50 ms, as from a slow disk."""

    def __len__(self) -> int:
        return 32

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.05)
        return torch.full((8,), index)


MODES: dict[str, dict[str, Any]] = {
    "no workers": {"num_workers": 0},
    "default": {},
    "persistent": {"persistent_workers": True},
    "prefetch_next_epoch": {"persistent_workers": True, "prefetch_next_epoch": True},
}


def cases() -> list[tuple[str, str]]:
    names = [f"torch, {mode}" for mode in list(MODES)[:3]]
    names += [f"ringloader, {mode}" for mode in list(MODES)[1:3]]
    found = [(job, name) for job in ("short epochs", "spawn") for name in names]
    return [
        *found,
        ("spawn", "ringloader, no workers"),
        ("short epochs", "ringloader, prefetch_next_epoch"),
    ]


def run(job: str, name: str) -> meter.Figures:
    kind, mode = name.split(", ")
    make, options = stock if kind == "torch" else ring, MODES[mode]
    if job == "spawn":
        context = {"multiprocessing_context": "spawn"} if mode != "no workers" else {}
        loader, step = make(Job(Scans(), 4), **context, **options), meter.consume
    else:
        loader = make(Job(Waits(), 4), **{"num_workers": 4, **options})
        step = lambda batch: time.sleep(STEP_SECONDS)  # noqa: E731
    first = meter.time_epoch(loader, step)["seconds"]
    later: list[float] = []
    while sum(later) < 1.5 and len(later) < 9:
        later.append(meter.time_epoch(loader, step)["seconds"])
    return {"first epoch, ms": [first * 1e3], "later epochs, ms": [one * 1e3 for one in later]}
