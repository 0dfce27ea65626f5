"""Under the patch, no two batches draw alike, and a resumed run draws what the whole one did."""

import pytest
import torch
from torch.utils.data import DistributedSampler

import ringloader
from support import Calls, seed_everything, theirs

any_workers = pytest.mark.parametrize("workers", [0, 1])


@pytest.fixture(autouse=True)
def patched():
    seed_everything()
    with ringloader.patch(seed_per_batch=True):
        yield


def draw(index):
    return index + torch.rand((), dtype=torch.float64).item()


class Keys(list):
    epoch = 0


def values(loader):
    return [value for batch in loader for value in batch.reshape(-1).tolist()]


def view(epoch=0, length=4, **options):
    sampler = DistributedSampler(range(4), 1, 0)
    sampler.set_epoch(epoch)
    return theirs(Calls(draw, length), sampler=sampler, **{"num_workers": 0, **options})


@any_workers
@pytest.mark.parametrize("batch_size", [None, 2])
def test_the_same_keys_draw_anew_each_time(workers, batch_size):
    keys = Keys([0, 1] * 4)
    options = {"batch_size": batch_size, "num_workers": workers, "collate_fn": torch.tensor}
    loader = theirs(Calls(draw, 2), sampler=keys, **options)
    got = values(loader)
    assert [int(value) for value in got] == keys and len(set(got)) == 8
    assert all(keys in ([0, 1], 0, 1) for _, keys in ringloader.stats(loader).slowest)


def test_repeated_keys_are_loaded_ahead_with_their_own_seeds():
    def run(ahead):
        seed_everything()
        loader = theirs(Calls(draw, 2), sampler=(keys := Keys([0] * 6)), persistent_workers=True)
        with ringloader.patch(prefetch_next_epoch=ahead):
            got = [values(loader) for keys.epoch in range(3)]
        assert ringloader.stats(loader).prefetch_hits == 2 * ahead
        return got

    assert run(True) == run(False)


def test_other_and_rebuilt_loaders_draw_anew_until_the_program_seeds_again():
    def run():
        seed_everything()
        kept = [view(), view(), view(length=5)]
        return [value for _ in range(2) for one in [*kept, view()] for value in values(one)]

    first = run()
    assert len(set(first)) == len(first) == 32
    assert run() == first


@pytest.mark.parametrize("seeds_again", [False, True])
def test_two_views_with_repeated_keys_resume_exactly(seeds_again):
    accelerate = pytest.importorskip("accelerate")

    def views(epoch):
        (keys := Keys([0, 1] * 3)).epoch = epoch
        return [theirs(Calls(draw, 2), sampler=keys, num_workers=0) for _ in range(2)]

    whole = [[values(one) for one in views(epoch)] for epoch in range(3)]
    if seeds_again:
        seed_everything()
    resumed = views(1)
    for skipped in (3, 1):
        rest = [values(accelerate.skip_first_batches(one, skipped)) for one in resumed]
        assert rest == [one[skipped:] for one in whole[1]]
    assert [values(one) for one in views(2)] == whole[2]


def test_evaluating_does_not_change_the_seeds_of_training():
    alone = [values(view(epoch)) for epoch in range(2)]
    seed_everything()
    assert [(values(view(epoch)), values(view(1, length=9)))[0] for epoch in range(2)] == alone
