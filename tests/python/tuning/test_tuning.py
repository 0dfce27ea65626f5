"""A patch that sets the workers of a loader gives torch's batches, or says why it does not."""

import itertools
import os
import random
import sqlite3
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import ringloader
from support import Calls, assert_same, draws, linux_only, noisy, pid, seed_everything, two_epochs

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


@pytest.fixture(autouse=True)
def forking():
    before = torch.multiprocessing.get_start_method()
    torch.multiprocessing.set_start_method("fork", force=True)
    yield
    torch.multiprocessing.set_start_method(before, force=True)


class Numbers(IterableDataset):
    def __init__(self, count, how="stride"):
        self.count, self.how = count, how

    def __iter__(self):
        info, numbers = get_worker_info(), list(range(self.count))
        if info and self.how == "stride":
            return iter(numbers[info.id :: info.num_workers])
        if info and self.how == "seed":
            random.Random(info.id).shuffle(numbers)
        if info and self.how == "log":
            self.workers = info.num_workers
        return iter(
            numbers[: self.count // info.num_workers] if info and self.how == "cut" else numbers
        )


def shard_in_init(worker):
    info = get_worker_info()
    info.dataset.count //= info.num_workers


@pytest.mark.parametrize(
    ("dataset", "own", "asked"),
    [
        (Calls(noisy, 8), {"shuffle": True}, {"num_workers": 2}),
        (Calls(noisy, 8), {"shuffle": True}, {"num_workers": 2, "persistent_workers": True}),
        (Calls(noisy, 8), {"num_workers": 1}, {"persistent_workers": True, "prefetch_factor": 3}),
        (Calls(noisy, 8), {"num_workers": 2}, {"num_workers": 0}),
        (Calls(noisy, 8), {}, {"persistent_workers": False}),
        (Numbers(9), {}, {"num_workers": 2}),
        (Numbers(1200), {"num_workers": 2}, {"num_workers": 3}),
        (Numbers(9, "whole"), {}, {"num_workers": 1}),
        (Numbers(8, "whole"), {"worker_init_fn": shard_in_init}, {"num_workers": 2}),
    ],
)
def test_the_batches_are_torchs_for_that_setting(dataset, own, asked):
    seed_everything()
    expected = two_epochs(DataLoader(dataset, 2, **own | asked)), draws()
    seed_everything()
    loader = DataLoader(dataset, 2, **own)
    with ringloader.patch(**asked):
        assert_same((two_epochs(loader), draws()), expected)
    assert loader.num_workers == own.get("num_workers", 0) and not loader.persistent_workers
    assert DataLoader.__iter__.__module__ == DataLoader.__module__
    assert not hasattr(DataLoader.__iter__, "__wrapped__")


class Resuming(Numbers):
    """Each pass gives the next samples."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return (self.passes * 100 + number for number in super().__iter__())


class Holding(Calls):
    def __init__(self, held, read):
        super().__init__(None, 4)
        self.held, self.read = held, read

    def __getitem__(self, index):
        return self.read(self.held, index)


UNFIT = {
    "whole": (lambda: Numbers(6, "whole"), "does not shard itself"),
    "long": (lambda: Numbers(600, "whole"), "does not shard itself"),
    "seeded by the worker": (lambda: Numbers(5000, "seed"), "does not shard itself"),
    "only asks": (lambda: Numbers(600, "log"), "does not shard itself"),
    "drops a remainder": (lambda: Numbers(7, "cut"), "fewer samples"),
    "goes on": (lambda: Resuming(4), "depends on the one before"),
    "file": (
        lambda: Holding(open(__file__, "rb"), lambda file, at: file.seek(at) + file.read(1)[0]),  # noqa: SIM115
        "dataset.held is an open file",
    ),
    "iterator": (lambda: Holding(itertools.count(), lambda it, _: next(it)), "loaded before"),
    "connection": (lambda: Holding(sqlite3.connect(":memory:"), lambda *_: 0), "open connection"),
    "generator": (
        lambda: Holding(np.random.default_rng(0), lambda rng, _: rng.random()),
        "draws from dataset.held",
    ),
    "fails": (
        lambda: Holding(os.getpid(), lambda own, _: 1 // (own == os.getpid())),
        "ZeroDivision",
    ),
}


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("case", UNFIT)
def test_a_loader_that_would_give_wrong_data_is_left_alone(case):
    make, reason = UNFIT[case]
    expected, loader = two_epochs(DataLoader(make(), 50)), DataLoader(make(), 50)
    with ringloader.patch(num_workers=2), pytest.warns(UserWarning, match=reason) as caught:
        assert_same(two_epochs(loader), expected)
        verdict = ringloader.stats(loader).verdict
    assert sum("left alone" in str(one.message) for one in caught) == 1
    assert reason in verdict and "num_workers=" not in verdict


def test_kept_workers_are_renewed_when_the_script_changes_its_dataset():
    dataset = Holding(1, lambda factor, index: (factor * index, os.getpid()))
    loader = DataLoader(dataset, None)
    with ringloader.patch(num_workers=1, persistent_workers=True):
        assert list(loader) == list(loader)
        dataset.held = 10
        with pytest.warns(UserWarning, match="dataset.held has changed"):
            assert [value for value, _ in loader] == [0, 10, 20, 30]


def test_two_passes_at_once_stay_apart_and_a_break_keeps_the_workers():
    with ringloader.patch(num_workers=1, persistent_workers=True):
        loader = DataLoader(range(6), None)
        assert list(zip(loader, loader, strict=True)) == [(n, n) for n in range(6)]
        loader = DataLoader(Calls(pid, 6), None)
        first, second = next(iter(loader)), next(iter(loader))
        assert first == second


def test_a_stateful_loader_resumes_under_the_same_patch():
    def make():
        return ringloader.StatefulDataLoader(Numbers(12), 2)

    with ringloader.patch(num_workers=2), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(left alone|repeat)")
        whole, first, second = list(make()), make(), make()
        begun = list(itertools.islice(first, 3))
        second.load_state_dict(first.state_dict())
        assert_same(begun + list(second), whole)
        assert second.num_workers == 2


@pytest.mark.parametrize(
    "wrong",
    [{"num_workers": -1}, {"num_workers": "2"}, {"persistent_workers": 1}, {"prefetch_factor": 0}],
)
def test_a_wrong_value_is_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        ringloader.patch(**wrong)
