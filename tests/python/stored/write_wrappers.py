"""Wrote wrappers_0.2.0.pickle. Run it with that release, which is the commit fb6ad38."""

import pickle
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from ringloader import CachedDataset, ThreadedDataset

rows = TensorDataset(torch.arange(6), 10 * torch.arange(6))
wrappers = {
    "cached": CachedDataset(rows, sum, max_bytes=1 << 20, check=False),
    "threaded": ThreadedDataset(rows, sum, threads=3),
    "both": CachedDataset(ThreadedDataset(rows, threads=2), sum),
}
for wrapper in wrappers.values():
    wrapper.__getitems__([0, 1, 2])
Path(__file__).with_name("wrappers_0.2.0.pickle").write_bytes(pickle.dumps(wrappers))
