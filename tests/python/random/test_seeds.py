"""No two lifetimes of a worker, and no two ranks, make the same random draws."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, get_worker_info

from support import Calls, draws, kill_and_wait, ours, seed_everything

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class ManyGenerators(Calls):
    """Draws from the global generators, and from private ones seeded in the usual ways."""

    lazy = None

    def __getitem__(self, index):
        self.lazy = self.lazy or np.random.default_rng(torch.initial_seed())
        return (*draws(), self.seeded.random(), self.lazy.random())


def seed_from_worker_info(worker):
    info = get_worker_info()
    info.dataset.seeded = random.Random(info.seed + 1000)


def refresh(loader):
    loader.refresh()


def kill(loader):
    kill_and_wait(loader._iterator._workers[0])


def kill_and_refresh(loader):
    kill(loader)
    refresh(loader)


def kill_for_good(loader):
    loader.max_worker_restarts = 0
    list(loader)
    kill(loader)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)
    loader.max_worker_restarts = 1


@pytest.mark.parametrize(
    "events",
    [
        [refresh, refresh],
        [kill, kill],
        [kill, refresh, kill, kill_and_refresh],
        [kill, kill_for_good, kill, kill_for_good],
    ],
)
def test_no_draw_is_repeated(events):
    options = {"persistent_workers": True, "max_worker_restarts": 1, "batch_size": None}
    with ours(ManyGenerators(None, 4), worker_init_fn=seed_from_worker_info, **options) as loader:
        samples = list(loader)
        for event in events:
            event(loader)
            samples += loader
    for column in zip(*samples, strict=True):
        assert len(set(column)) == 4 * (1 + len(events))


def noise(key):
    return draws()


def draws_of(sampler, workers, **options):
    seed_everything()  # As on every rank of a job.
    options = {"batch_size": 2, "seed_per_batch": True, "num_workers": workers, **options}
    return [batch[0].tolist() for batch in ours(Calls(noise, 8), sampler=sampler, **options)]


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_draw_alike_only_for_the_same_samples(workers):
    def rank(number, workers=workers):
        return draws_of(DistributedSampler(range(8), 2, number), workers)

    assert not {*map(tuple, rank(0))} & {*map(tuple, rank(1))}
    assert rank(0) == rank(0, workers=1)


class Key:
    def __init__(self, index):
        self.index = index


@pytest.mark.parametrize("key", [int, np.int64, torch.tensor, str, Key, lambda n: (n, {"a", "b"})])
def test_a_launchers_ranks_differ_for_any_sampler_and_key(key, monkeypatch):
    def rank(number, workers):
        return draws_of([key(index) for index in range(number, 4, 2)], workers)

    assert rank(0, 0) == rank(1, 0)  # A single process seeds a batch by its number alone.
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert rank(0, 0) == rank(0, 1) != rank(1, 1)
