"""Times the checkout beside any commit, in turn, on the jobs where the loader is the cost.

A speed-up over torch moves by more than a tenth between runs, and so hides a loss of that size.
"""

import hashlib
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import meter
import ringloader
from jobs import JOBS

ROOT = Path(__file__).resolve().parents[1]
MODES = {
    "default": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "no workers": {},
}
MOST_RATIO = 1.1


def cases() -> list[tuple[str, str]]:
    return [(job, mode) for job in JOBS if job != "jpeg" for mode in MODES]


def run(job_name: str, mode: str) -> meter.Figures:
    job = JOBS[job_name]()
    options = {"shuffle": True, "collate_fn": job.collate_fn, **MODES[mode]}
    loader = ringloader.DataLoader(job.dataset, job.batch_size, **options)
    digest = hashlib.sha256()
    for leaf in (leaf for batch in loader for leaf in tree_leaves(batch)):
        digest.update(torch.as_tensor(leaf).numpy().tobytes())
    seconds: list[float] = []
    while len(seconds) < 5 or sum(seconds) < 0.5:
        seconds.append(meter.time_epoch(loader)["seconds"])
    return {"ms": [1e3 * statistics.median(seconds)], "hash": list(digest.digest())}


def install(commit: str) -> Path:
    """Builds the commit's package under build/, once."""
    name = subprocess.check_output(["git", "rev-parse", "--short", commit], cwd=ROOT, text=True)
    target = ROOT / "build" / "commits" / name.strip()
    if not target.exists():
        options = ["--quiet", "--no-deps", "--no-build-isolation", "--target", str(target)]
        source = f"git+{ROOT.as_uri()}@{name.strip()}"
        subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return target


def compare(
    commit: str, rounds: int, only: list[str], run_apart: Callable[..., meter.Figures]
) -> bool:
    """Whether every job gives the commit's batches, and none takes a tenth longer."""
    theirs = {**os.environ, "PYTHONPATH": str(install(commit))}
    print(f"| Epoch | {commit}, ms | now, ms | ratio | batches |\n|---|--:|--:|--:|---|")
    passed = True
    for case in cases():
        if not all(word in " ".join(case) for word in only):
            continue
        pairs = [
            [run_apart("against", *case, env) for env in (theirs, None)] for _ in range(rounds)
        ]
        before, now = ([one["ms"][0] for one in side] for side in zip(*pairs, strict=True))
        ratio = statistics.median(new / old for old, new in zip(before, now, strict=True))
        same = all(old["hash"] == new["hash"] for old, new in pairs)
        passed &= same and ratio <= MOST_RATIO
        cells = meter.summary(before), meter.summary(now), f"{ratio:.2f}"
        print(f"| {', '.join(case)} | {' | '.join(cells)} | {'same' if same else 'DIFFER'} |")
    return passed
