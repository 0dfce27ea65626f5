"""Pinning beside torch's: what next() costs the loop, GB/s to a CUDA device, and a ResNet-50 step.

The argument `next` gives the first table alone, which needs no kernels.
"""

import gc
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from complaints import trainer_of
from contenders import ring, stock
from jobs import Decoded, Job

JOB = Job(Decoded(64 * 48), 64)
BEST = {"pin_memory": True, "persistent_workers": True, "num_workers": min(8, os.cpu_count() or 1)}


def tokenized() -> Job:
    keys = ("input_ids", "attention_mask", "labels")
    return Job([{key: torch.randint(30_000, (512,)) for key in keys} for _ in range(16 * 20)], 16)


def detection() -> Job:
    keys = ("boxes", "labels", "area", "iscrowd", "keypoints", "image_id")
    scenes = [(torch.rand(3, 64, 64), {key: torch.rand(9, 4) for key in keys}) for _ in range(320)]
    return Job(scenes, 16, list)


def token_lists() -> Job:
    ids = torch.randint(30_000, (32 * 20, 512)).tolist()
    return Job([{"ids": row, "weights": torch.rand(4)} for row in ids], 32, list)


def cost_of_next(loader: Any) -> float:
    """The CPU time of the loop's thread, when each batch is ready before it is asked for."""
    batches, costs = iter(loader), []
    for _ in range(16):
        time.sleep(0.15)
        start = time.thread_time()
        batch = next(batches)
        costs.append(time.thread_time() - start)
        del batch
    return statistics.median(costs[3:])


def print_costs_of_next() -> None:
    print("| next() with pin_memory, ms | torch | staged | direct |\n|---|--:|--:|--:|")
    for make_job in (tokenized, detection, token_lists):
        costs = []
        for make, route in [(stock, ""), (ring, "staged"), (ring, "direct")]:
            os.environ["RINGLOADER_PIN"] = route
            gc.collect()  # Torch's forked workers abort if they collect pinned tensors.
            costs.append(cost_of_next(make(make_job(), num_workers=1, pin_memory=True)))
        cells = " | ".join(f"{cost * 1e3:.2f}" for cost in costs)
        print(f"| {make_job.__name__.replace('_', ' ')} | {cells} |", flush=True)


def seconds_per_batch(loader: Any, step: Callable[[Any], None]) -> float:
    times = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for batch in loader:
            step([tensor.to("cuda", non_blocking=True) for tensor in batch])
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / len(loader))
    return statistics.median(times[1:])


def print_throughput() -> None:
    from torchvision.models import resnet50

    train = trainer_of(resnet50().cuda(), lambda batch: batch[0])
    gigabytes = JOB.batch_size * JOB.dataset[0][0].nbytes / 1e9
    print(
        f"| {torch.cuda.get_device_name()} | route | GB/s | ResNet-50 step, ms |\n|---|---|--:|--:|"
    )
    for name, route, make, options in [
        ("torch", "", stock, {}),
        ("ringloader", "staged", ring, {}),
        ("ringloader", "direct", ring, {}),
        ('ringloader, device="cuda"', "direct", ring, {"device": "cuda"}),
    ]:
        os.environ["RINGLOADER_PIN"] = route
        loader = make(JOB, **BEST, **options)
        rate = gigabytes / seconds_per_batch(loader, lambda batch: None)
        step = seconds_per_batch(loader, train)
        taken = loader.stats().pin_route if make is ring else ""
        print(f"| {name} | {taken} | {rate:.1f} | {step * 1e3:.1f} |", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        print("The GPU benchmark is skipped: there is no CUDA device.", file=sys.stderr)
        return
    print_costs_of_next()
    if sys.argv[1:] != ["next"]:
        print()
        print_throughput()


if __name__ == "__main__":
    main()
