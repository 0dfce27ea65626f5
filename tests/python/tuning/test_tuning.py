"""A patch that sets the workers of a loader gives torch's batches, or says why it does not."""

import hashlib
import itertools
import multiprocessing
import os
import random
import sqlite3
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import ringloader
from ringloader._tuning import trial
from support import Calls, assert_same, draws, linux_only, noisy, pid, seed_everything, two_epochs

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


@pytest.fixture(autouse=True)
def forking():
    before = torch.multiprocessing.get_start_method()
    torch.multiprocessing.set_start_method("fork", force=True)
    yield
    torch.multiprocessing.set_start_method(before, force=True)


class Numbers(IterableDataset):
    start = 0

    def __init__(self, count, how="stride"):
        self.count, self.how = count, how

    def __iter__(self):
        info, numbers = get_worker_info(), list(range(self.start, self.start + self.count))
        if info and self.how == "unseeded":
            random.Random().shuffle(numbers)
        if info and self.how in ("stride", "unseeded"):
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
    info.dataset.start = worker * info.dataset.count


class Files(IterableDataset):
    """Each worker takes some of the files, which it shuffles first or afterwards."""

    def __init__(self, first=None, files=6, lines=300, tag=int):
        self.first, self.files, self.lines, self.tag = first, files, lines, tag

    def __iter__(self):
        info, files = get_worker_info(), list(range(self.files))
        index, workers = (info.id, info.num_workers) if info else (0, 1)
        if self.first and info:
            self.first(info).shuffle(files)
        files = files[index::workers]
        if info:
            random.shuffle(files)
        for file, line in itertools.product(files, range(self.lines)):
            yield file * self.lines + line, self.tag() if info else 0


class Endless(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return itertools.count(info.id, info.num_workers) if info else iter(range(4))


class Unsharded(Numbers):
    start = 10_000


@pytest.mark.parametrize(
    ("dataset", "own", "asked"),
    [
        (Calls(noisy, 8), {"shuffle": True}, {"num_workers": 2}),
        (Calls(noisy, 8), {"shuffle": True}, {"num_workers": 2, "persistent_workers": True}),
        (Calls(noisy, 8), {"num_workers": 1}, {"persistent_workers": True, "prefetch_factor": 3}),
        (Calls(noisy, 8), {"num_workers": 2}, {"num_workers": 0}),
        (Calls(noisy, 8), {}, {"persistent_workers": False}),
        (Numbers(9), {}, {"num_workers": 2}),
        (Numbers(120), {"num_workers": 2}, {"num_workers": 3}),
        (Files(lines=9), {}, {"num_workers": 2}),
        (Files(lines=9, tag=random.random), {}, {"num_workers": 2}),
        (Files(lines=9, tag=lambda: get_worker_info().id), {}, {"num_workers": 2}),
        (Files(lambda info: random.Random(info.seed - info.id), lines=9), {}, {"num_workers": 2}),
        (Numbers(60) + Unsharded(9), {}, {"num_workers": 2}),
        (IterableWrapper(range(40)).shuffle().sharding_filter(), {}, {"num_workers": 2}),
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
    "seeded by the worker": (lambda: Numbers(50, "seed"), "does not shard itself"),
    "only asks": (lambda: Numbers(60, "log"), "does not shard itself"),
    "drops a remainder": (lambda: Numbers(7, "cut"), "fewer samples"),
    "takes the same share": (lambda: Numbers(8, "cut"), "repeat"),
    "shuffles its files first": (lambda: Files(lambda _: random, lines=9), "repeat"),
    "by its worker's id": (lambda: Files(lambda info: random.Random(info.id), 8), "repeat"),
    "two files": (lambda: Files(lambda _: random.Random(), 2, 9), "repeat"),
    "behind noise": (lambda: Files(lambda _: random, lines=9, tag=random.random), "repeat"),
    "behind a tag": (lambda: Files(lambda _: random, lines=9, tag=os.getpid), "samples vary"),
    "shuffles without a seed": (lambda: Numbers(60, "unseeded"), "repeat"),
    "chained": (lambda: Numbers(60) + Unsharded(9, "whole"), "repeat"),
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


@pytest.mark.parametrize("dataset", [range(4), Numbers(4)])
def test_what_collate_fn_holds_counts_too(dataset):
    generator = random.Random(0)
    with open(__file__, "rb") as file, ringloader.patch(num_workers=2):
        for collate, reason in [
            (lambda _: generator.random(), "draws from collate_fn"),
            (lambda _: file.readline(), "collate_fn.* is an open file"),
        ]:
            with pytest.warns(UserWarning, match=reason):
                list(DataLoader(dataset, collate_fn=collate))


def test_a_stream_that_does_not_end_in_the_trial_is_left_alone(monkeypatch):
    monkeypatch.setattr(trial, "TRIAL_SECONDS", 0.05)
    with ringloader.patch(num_workers=2), pytest.warns(UserWarning, match="not end within 0.05"):
        assert list(DataLoader(Endless(), None)) == [0, 1, 2, 3]


@pytest.mark.frameworks
@pytest.mark.parametrize("library", ["datasets", "webdataset"])
def test_a_stream_that_its_library_shards_may_have_any_length(library, monkeypatch):
    module = pytest.importorskip(library)
    monkeypatch.setattr(trial, "TRIAL_SECONDS", 1e-9)
    if library == "datasets":
        stream = module.Dataset.from_dict({"url": list(map(str, range(40)))}).to_iterable_dataset(4)
    else:
        files = module.SimpleShardList(list(map(str, range(40))))
        stream = module.DataPipeline(files, module.split_by_node, module.split_by_worker)
    loader = DataLoader(stream, None)
    with ringloader.patch(num_workers=2):
        urls = [int(sample["url"]) for sample in loader]
        assert (sorted(urls), loader.num_workers) == (list(range(40)), 2)


def test_kept_workers_are_renewed_when_the_script_changes_its_dataset():
    dataset = Holding(1, lambda factor, index: (factor * index, os.getpid()))
    loader = DataLoader(dataset, None)
    with ringloader.patch(num_workers=1, persistent_workers=True):
        assert list(loader) == list(loader)
        dataset.held = 10
        with pytest.warns(UserWarning, match="dataset.held has changed"):
            assert [value for value, _ in loader] == [0, 10, 20, 30]


def test_kept_workers_are_renewed_for_other_shared_memory_but_not_for_a_write_to_it(tmp_path):
    def mapped(value):
        np.full(4, value, np.uint8).tofile(tmp_path / str(value))
        return np.memmap(tmp_path / str(value))

    dataset = Holding(mapped(1), lambda held, index: (int(held[index]), os.getpid()))
    loader = DataLoader(dataset, None)
    with ringloader.patch(num_workers=1, persistent_workers=True):
        *_, (_, worker) = loader
        dataset.held[:] = 2
        assert list(loader) == [[2, worker]] * 4
        dataset.held = mapped(3)
        with pytest.warns(UserWarning, match="dataset.held has changed"):
            assert [value for value, _ in loader] == [3] * 4


def test_kept_workers_are_renewed_for_a_new_worker_init_fn():
    def setting(value):
        return lambda _: setattr(get_worker_info().dataset, "held", value)

    loader = DataLoader(Holding(0, lambda held, _: held), None, num_workers=1)
    loader.worker_init_fn = setting(1)
    with ringloader.patch(persistent_workers=True):
        assert list(loader) == [1] * 4
        loader.worker_init_fn = setting(2)
        with pytest.warns(UserWarning, match="worker_init_fn.* has changed"):
            assert list(loader) == [2] * 4


def test_workers_are_not_kept_for_a_dataset_that_hides_its_state():
    dataset = Holding(hashlib.md5(), lambda held, _: held.hexdigest())
    loader = DataLoader(dataset, None, num_workers=1)
    with ringloader.patch(persistent_workers=True):
        list(loader)
        dataset.held.update(b"epoch 2")
        with pytest.warns(UserWarning, match="dataset.held may have changed"):
            assert list(loader) == [dataset.held.hexdigest()] * 4


def test_a_measurement_leaves_the_start_method_open():
    multiprocessing.set_start_method(None, force=True)
    ringloader.profile(DataLoader(range(4)), batches=1)
    assert multiprocessing.get_start_method(allow_none=True) is None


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
