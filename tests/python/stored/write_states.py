"""Writes `states_<format>.pt.xz` with the ringloader that is on the path. Run it once for each new
format, and never again for an old one: the files stand for what users have on their disks.

Each entry is a state, and the batches of the first epoch that the same release resumed from it.
"""

import functools
import io
import itertools
import lzma
import sys
from pathlib import Path

import torch
from torch.utils.data import DistributedSampler
from torch.utils.data.datapipes.iter import IterableWrapper

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

import resumable as kinds  # noqa: E402
from support import identity, seed_everything  # noqa: E402


def seeded():
    return torch.Generator().manual_seed(torch.initial_seed())


SETUPS = {
    "shuffle": lambda: (kinds.Echo(), {"shuffle": True}),
    "generator": lambda: (kinds.Echo(), {"shuffle": True, "generator": seeded()}),
    "seed_per_batch": lambda: (
        kinds.Augments(),
        {"sampler": DistributedSampler(kinds.Echo(), 2, 1), "seed_per_batch": True},
    ),
    "sampler with state": lambda: (kinds.Echo(), {"sampler": kinds.Rewinding()}),
    "iterator with state": lambda: (kinds.Echo(), {"sampler": kinds.IteratorWithState()}),
    "batch sampler": lambda: (
        kinds.Echo(),
        {"batch_sampler": kinds.InheritedBatches(kinds.EagerShuffle(), 2, False), "batch_size": 1},
    ),
    "stream": lambda: (kinds.as_stream(kinds.EagerShuffle), {}),
    "stream with state": lambda: (kinds.as_stream(kinds.Rewinding), {"snapshot_every_n_steps": 2}),
    "stream that skips": lambda: (kinds.as_stream(kinds.ShufflesThenSkips), {}),
    "datapipe": lambda: (IterableWrapper(range(7)).shuffle().sharding_filter(), {"shuffle": True}),
}
PLACES = ["start", "middle", "last batch", "finished"]


def make(setup, workers):
    dataset, options = SETUPS[setup]()
    options = {"batch_size": 2, "num_workers": workers, "collate_fn": identity, **options}
    return kinds.stateful(dataset, **options)


def resume(setup, workers, state):
    seed_everything(1)
    loader = make(setup, workers)
    loader.load_state_dict(state)
    return list(loader)


def save_at(setup, workers, place):
    seed_everything()
    loader = make(setup, workers)
    length = len(list(loader))
    steps = {"start": 0, "middle": 1, "last batch": length, "finished": None}[place]
    list(itertools.islice(iter(loader), steps))
    return loader.state_dict()


@functools.cache
def read(version):
    data = lzma.decompress((HERE / f"states_{version}.pt.xz").read_bytes())
    return torch.load(io.BytesIO(data), weights_only=True)


def main():
    entries = {}
    for setup, workers, place in itertools.product(SETUPS, (0, 2), PLACES):
        state = save_at(setup, workers, place)
        entries[setup, workers, place] = state, resume(setup, workers, state)
    torch.save(entries, file := io.BytesIO())
    path = HERE / f"states_{state['ringloader_format']}.pt.xz"
    path.write_bytes(lzma.compress(file.getvalue(), preset=9))


if __name__ == "__main__":
    main()
