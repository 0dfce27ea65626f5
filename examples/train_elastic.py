"""DDP on scikit-learn's digits, which goes on in mid-epoch when nodes leave or join.

Run this on each node, or in two terminals, with a folder that all of them see. Then kill one that
does not host the rendezvous.

torchrun --nnodes 1:2 --nproc-per-node 1 --max-restarts 3 --rdzv-backend c10d \\
    --rdzv-endpoint localhost:29400 examples/train_elastic.py checkpoints
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

from ringloader import StatefulDataLoader

GLOBAL_BATCH_SIZE = 64


def train(folder: Path, epochs: int) -> Iterator[tuple[int, list[int]]]:
    """After each step, yields the epoch and the numbers of this rank's samples."""
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    dataset = TensorDataset(torch.arange(len(digits)), pixels.float() / 16, digits)
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    batch_size = GLOBAL_BATCH_SIZE // dist.get_world_size()
    loader = StatefulDataLoader(dataset, batch_size, sampler=sampler, num_workers=1)
    model = nn.parallel.DistributedDataParallel(nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    path, first_epoch = folder / "checkpoint.pt", 0
    if path.exists():
        first_epoch, weights, state = torch.load(path, weights_only=True)
        model.load_state_dict(weights)
        loader.load_state_dict(state)  # That of rank 0, from a job of any size.
    for epoch in range(first_epoch, epochs):
        sampler.set_epoch(epoch)
        for numbers, images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            if dist.get_rank() == 0:
                torch.save((epoch, model.state_dict(), loader.state_dict()), folder / "new.pt")
                (folder / "new.pt").replace(path)
            yield epoch, numbers.tolist()


def main() -> None:
    dist.init_process_group("gloo")
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    for epoch, numbers in train(folder, epochs=1000):
        print(f"epoch {epoch}, rank {dist.get_rank()} of {dist.get_world_size()}: {numbers[:4]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
