"""How ringloader's time and memory grow with the work."""

import time

import meter
from contenders import ring
from jobs import Decoded, Job, Table, features

CASES = {
    "dataset": ([20_000, 200_000], lambda rows: (Job(Table(rows), 64), 2)),
    "batch size": ([16, 160], lambda size: (Job(Decoded(16 * size, side=112), size), 2)),
    "tensors in a batch": ([10, 100], lambda count: (Job(features(1024, count), 32), 2)),
    "workers": ([1, 2, 4, 8, 16], lambda workers: (Job(Decoded(4096, side=112), 64), workers)),
    "workers, tiny batches": ([2, 16, 64], lambda workers: (Job(Table(32_000), 16), workers)),
}


def cases() -> list[tuple[str, str]]:
    return [(axis, str(size)) for axis, (sizes, _) in CASES.items() for size in sizes]


def run(axis: str, size: str) -> meter.Figures:
    job, workers = CASES[axis][1](int(size))
    loader = ring(job, num_workers=workers, persistent_workers=True)
    figures = meter.measure(lambda: loader, len(job.dataset), budget=0.5)
    start = time.thread_time()
    batches = sum(1 for _ in loader)
    loop_seconds = time.thread_time() - start
    return {
        "loop's CPU for a batch, µs": [1e6 * loop_seconds / batches],
        "epoch, ms": [1e3 * len(job.dataset) / rate for rate in figures["samples/s"]],
        "ring, MiB": [loader.stats().ring_bytes / 2**20],
        "peak PSS, MiB": figures["peak PSS, MiB"],
        "descriptors": figures["descriptors"],
    }
