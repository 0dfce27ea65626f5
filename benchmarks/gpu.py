"""Pinning beside torch's: what next() costs the loop, copies to a CUDA device, and training.

The argument `next` gives the first table alone, which needs no kernels.
"""

import gc
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from complaints import trainer_of
from contenders import load, ring, stock
from jobs import Decoded, Job, Photographs

WORKERS = 4
SECONDS = 2
ENDLESS = 10**9
# The loader, RINGLOADER_PIN, and more keywords.
SETUPS = [
    (stock, "", {}),
    (ring, "staged", {}),
    (ring, "direct", {}),
    (ring, "direct", {"device": "cuda"}),
]


class Windows(torch.utils.data.Dataset[Any]):
    """Runs of `length` rows from a tensor in memory, as clips are cut from decoded video."""

    def __init__(self, length: int, width: int) -> None:
        self.length, self.rows = length, torch.rand(256 + length, width)

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.rows[index % 256 :][: self.length], index % 10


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
        time.sleep(0.1)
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


def samples_per_second(batches: Iterator[Any], step: Callable[[Any], None], size: int) -> float:
    """The steady state. Workers deliver in bursts, so whole rounds of them are timed."""

    def run_round() -> int:
        for batch in itertools.islice(batches, WORKERS):
            step([tensor.to("cuda", non_blocking=True) for tensor in batch])
        return WORKERS * size

    for _ in range(4):
        run_round()
    torch.cuda.synchronize()
    start, samples = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        samples += run_round()
    torch.cuda.synchronize()
    return samples / (time.perf_counter() - start)


def resnet50_step() -> Callable[[Any], None]:
    from torchvision.models import resnet50

    layout = torch.channels_last
    model = resnet50().to("cuda", memory_format=layout)
    train = trainer_of(model, lambda batch: batch[0].contiguous(memory_format=layout))
    return torch.autocast("cuda", torch.bfloat16)(train)


def print_row(name: str, job: Job, step: Callable[[Any], None] | None = None) -> None:
    cells = []
    for make, route, options in SETUPS:
        os.environ["RINGLOADER_PIN"] = route
        gc.collect()
        loader = make(job, num_workers=WORKERS, pin_memory=True, shuffle=False, **options)
        rate = samples_per_second(iter(loader), step or id, job.batch_size)
        fell_back = route and loader.stats().pin_route != route
        cells.append("cannot be had" if fell_back else f"{rate:,.0f}")
    alone = ""
    if step is not None:
        batch = [tensor.cuda() for tensor in load(job, range(job.batch_size))]
        alone = f"{samples_per_second(itertools.repeat(batch), step, job.batch_size):,.0f}"
    print(f"| {name} | {' | '.join(cells)} | {alone} |", flush=True)


def print_throughput() -> None:
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {WORKERS} workers\n")
    print("| Samples a second | torch | staged | direct | direct, with `device=` | model alone |")
    print("|---|--:|--:|--:|--:|--:|")
    print_row("Copying batches of 64 KiB", Job(Windows(1, 4096), 4))
    print_row("Copying batches of 2 MiB", Job(Windows(8, 4096), 16))
    print_row("Copying batches of 74 MiB", Job(Windows(16, 3 * 224 * 224), 8))
    print_row("ResNet-50 on decoded images", Job(Decoded(ENDLESS), 128), resnet50_step())
    print_row("ResNet-50 on JPEGs", Job(Photographs(ENDLESS), 128), resnet50_step())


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
