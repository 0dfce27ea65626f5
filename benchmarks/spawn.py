"""The spawn jobs beside torch, in one process. Unlike run.py, this runs on Windows too.

Any arguments are words that a case's name must hold.
"""

import sys

import torch

import complaints
import meter


def main() -> None:
    torch.set_num_threads(1)
    for job, loader in complaints.cases():
        if all(word in f"{job} {loader}" for word in ["spawn", *sys.argv[1:]]):
            figures = complaints.run(job, loader).items()
            cells = "; ".join(f"{name}: {meter.summary(values)}" for name, values in figures)
            print(f"{job}, {loader}. {cells}", flush=True)


if __name__ == "__main__":
    main()
