"""With `prefetch_next_epoch`, batches and random state are those of torch's persistent workers."""

import functools
import itertools
import multiprocessing
import os
import threading
import time
import warnings

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, TensorDataset

import ringloader
from support import (
    QUICK,
    Calls,
    Stream,
    assert_same,
    draws,
    eventually,
    kill_and_wait,
    noisy,
    ours,
    seed_everything,
    side_by_side,
)

pytestmark = pytest.mark.filterwarnings("error:prefetch_next_epoch")


def ahead(dataset, **options):
    return ours(dataset, persistent_workers=True, prefetch_next_epoch=True, **options)


def beside_torch(options, drive, dataset=lambda: Calls(noisy, 14)):
    """Returns our loader's hits and misses."""
    loaders = []

    def make(kind):
        build = ahead if kind is ours else functools.partial(kind, persistent_workers=True)
        loaders.append(build(dataset(), batch_size=2, **options()))
        return loaders[-1]

    side_by_side(make, drive)
    return loaders[0].stats().prefetch_hits, loaders[0].stats().prefetch_misses


def epochs(loader, stops=(None,) * 4, numbers=itertools.count):
    seen = []
    for number, stop in zip(numbers(), stops, strict=False):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(number)
        seen += [(batch, draws()) for batch in itertools.islice(loader, stop)]
    return seen


def with_generator():
    return {"shuffle": True, "generator": torch.Generator().manual_seed(1)}


def distributed():
    return {"sampler": DistributedSampler(range(14), 1, 0)}


@pytest.mark.parametrize(
    ("options", "length"),
    [(dict, 14), (with_generator, 14), (with_generator, 3), (distributed, 14)],
)
def test_right_guesses_are_adopted(options, length):
    assert beside_torch(options, epochs, lambda: Calls(noisy, length)) == (3, 0)


@pytest.mark.parametrize("stops", [(7, 7, 7), (6, 4, 5, None), (1, None, 0, None)])
def test_loops_that_stop_at_or_before_the_last_batch(stops):
    hits, misses = beside_torch(with_generator, functools.partial(epochs, stops=stops))
    assert hits > 0 == misses


def test_after_a_wrong_guess_the_workers_draw_as_if_there_had_been_none():
    drive = functools.partial(epochs, numbers=lambda: [0, 5, 6, 2])
    assert beside_torch(distributed, drive) == (1, 2)


class HoldsALock:
    def __init__(self):
        self.lock = threading.Lock()

    def __iter__(self):
        return iter(range(14))


@pytest.mark.parametrize(
    ("sampler", "counts"), [(lambda: RandomSampler(range(14)), (0, 3)), (HoldsALock, (0, 0))]
)
def test_a_sampler_that_cannot_be_foreseen_costs_one_warning(sampler, counts):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        drive = functools.partial(epochs, stops=[None] * 6)
        assert beside_torch(lambda: {"sampler": sampler()}, drive) == counts
    assert sum("prefetch_next_epoch is now off" in str(one.message) for one in caught) == 1


def test_shuffle_gets_a_generator_that_is_seeded_from_the_global_one():
    def orders(seed):
        seed_everything(seed)
        loader = ahead(range(20), batch_size=20, shuffle=True)
        result = [tuple(batch.tolist()) for batch, _ in epochs(loader)]
        assert loader.stats().prefetch_hits == 3
        return result

    assert orders(0) == orders(0) != orders(1)
    assert len(set(orders(0))) == 4


def test_seed_per_batch_gives_what_it_gives_without():
    results = []
    for kind in (ahead, ours):
        loader = kind(Calls(noisy, 14), seed_per_batch=True, **with_generator())
        seed_everything()
        results.append(epochs(loader))
        assert loader.stats().prefetch_hits == (3 if kind is ahead else 0)
    assert_same(*results)


class Counted(Calls):
    """It counts its loads in a file, since a write to shared memory would stop the guessing."""

    def __init__(self, folder):
        self.length, self.epoch = 8, multiprocessing.get_context(QUICK).Value("i")
        self.shared, self.scale = torch.zeros(1).share_memory_(), 1
        self.log = os.fsencode(folder)

    def __getitem__(self, index):
        value = self.scale * index + self.epoch.value + int(self.shared)
        with open(os.path.join(self.log, b"%d" % os.getpid()), "a") as file:
            file.write("x")
        return value

    def loads(self):
        return sum(entry.stat().st_size for entry in os.scandir(self.log))


def test_the_first_batches_are_loaded_before_iter_and_only_once(tmp_path):
    with ahead(Counted(tmp_path), batch_size=None) as loader:
        for epoch in range(1, 4):
            assert list(loader) == list(range(8))
            assert eventually(lambda count=8 * epoch + 4: loader.dataset.loads() == count)
        time.sleep(0.1)
        assert loader.dataset.loads() == 28


@pytest.mark.parametrize("way", ["refresh", "close", "shared value", "shared tensor"])
def test_a_change_that_workers_are_due_to_see_drops_what_was_loaded_ahead(tmp_path, way):
    with ahead(dataset := Counted(tmp_path), batch_size=None) as loader:
        list(loader)
        eventually(lambda: dataset.loads() == 12)
        if way == "shared value":
            dataset.epoch.value = 10
        elif way == "shared tensor":
            dataset.shared += 10
        else:
            dataset.scale = 10
            getattr(loader, way)()
        assert list(loader)[:2] == ([10, 11] if way.startswith("shared") else [0, 10])


def test_refresh_goes_on_from_before_the_guess():
    def drive(loader):
        first = list(loader)
        getattr(loader, "refresh", int)()
        return first, list(loader)

    assert beside_torch(dict, drive) == (0, 0)


def test_an_edit_in_place_reaches_the_first_batches_of_spawned_workers():
    values = torch.zeros(2)
    with ahead(TensorDataset(values), num_workers=1, multiprocessing_context="spawn") as loader:
        list(loader)
        values += 1
        assert [batch[0].item() for batch in loader] == [1, 1]


def fail_at_zero(index):
    return 1 // index


def test_an_error_waits_for_its_batchs_place():
    loader = ahead(Calls(fail_at_zero, 3), batch_size=None)
    for _ in range(2):
        iterator = iter(loader)
        with pytest.raises(ZeroDivisionError):
            next(iterator)
        assert list(iterator) == [1, 0]
    assert loader.stats().prefetch_hits == 1


def test_a_worker_that_dies_with_a_guess_is_replaced():
    loader = ahead(range(9), batch_size=None, max_worker_restarts=1)
    list(loader)
    kill_and_wait(loader._iterator._workers[0])
    with pytest.warns(RuntimeWarning, match="A new worker"):
        assert list(loader) == list(range(9))


def test_a_state_does_not_count_what_was_loaded_ahead():
    first, second = (
        ahead(range(12), batch_size=2, kind=ringloader.StatefulDataLoader, **with_generator())
        for _ in range(2)
    )
    list(first)
    iterator = iter(first)
    assert len(list(itertools.islice(iterator, 4))) == 4
    second.load_state_dict(first.state_dict())
    assert_same([list(second), list(second)], [list(iterator), list(first)])


@pytest.mark.parametrize(
    ("dataset", "persistent", "need"),
    [(Stream(1), True, "a map-style"), ([1], False, "persistent")],
)
def test_it_says_what_it_needs(dataset, persistent, need):
    with pytest.raises(ValueError, match=f"prefetch_next_epoch needs {need}"):
        ours(dataset, persistent_workers=persistent, prefetch_next_epoch=True)


def test_an_edit_in_mid_epoch_does_not_hide_later_ones(tmp_path):
    with ahead(dataset := Counted(tmp_path), batch_size=None) as loader:
        for _ in loader:
            dataset.epoch.value = 1
        list(loader)
        eventually(lambda: dataset.loads() >= 20)
        dataset.epoch.value = 10
        assert next(iter(loader)) == 10


@pytest.mark.parametrize("between_epochs", [0, 100])
def test_a_shared_step_counter_is_never_stale_at_the_start_of_an_epoch(tmp_path, between_epochs):
    with ahead(dataset := Counted(tmp_path), batch_size=None) as loader:
        for _ in range(3):
            expected = dataset.epoch.value
            for step, batch in enumerate(loader):
                assert step > 0 or batch == expected
                time.sleep(0.02)
                dataset.epoch.value += 1
            dataset.epoch.value += between_epochs


class TellsTheDataset(DistributedSampler):
    def set_epoch(self, epoch):
        self.epoch = self.dataset.epoch = epoch


def test_a_sampler_that_changes_the_dataset_is_reported():
    dataset = Calls(noisy, 4)
    with pytest.warns(UserWarning, match="its sampler changes the dataset"):
        list(ahead(dataset, sampler=TellsTheDataset(dataset, 1, 0)))
