import contextlib
import inspect
import signal
import time
import traceback
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import ringloader
from support import Calls, Stream, assert_same, draws, linux_only, noisy, ours, side_by_side, theirs

BAD = (2, 5)


class Truncated(OSError):
    pass


def fragile(index):
    if index in BAD:
        raise Truncated("image file is truncated")
    return index


class Together(Calls):
    def __getitems__(self, indices):
        return [self.function(index) for index in indices]


DATASETS = {
    "plain": lambda: Calls(fragile, 8),
    "getitems": lambda: Together(fragile, 8),
    "subset": lambda: Subset(Calls(fragile, 8), range(8)),
    "subset of getitems": lambda: Subset(Together(fragile, 8), range(8)),
    "cached": lambda: ringloader.CachedDataset(Calls(fragile, 8)),
    "threaded": lambda: ringloader.ThreadedDataset(Calls(fragile, 8)),
    "both": lambda: ringloader.CachedDataset(ringloader.ThreadedDataset(Calls(fragile, 8))),
    "in transform": lambda: ringloader.ThreadedDataset(range(8), fragile),
}
each_dataset = pytest.mark.parametrize("make", DATASETS.values(), ids=DATASETS)
any_workers = pytest.mark.parametrize("workers", [0, 1])
quietly = pytest.mark.filterwarnings("ignore:The sample at index")


def text_of(raised):
    return "".join(traceback.format_exception_only(raised.value))


@each_dataset
@any_workers
def test_an_error_names_its_index_and_keeps_its_type(make, workers):
    iterator = iter(ours(make(), batch_size=4, num_workers=workers))
    for index in BAD:
        with pytest.raises(Truncated) as raised:
            next(iterator)
        assert type(raised.value) is Truncated
        assert f"the sample at index {index}" in text_of(raised)


def test_an_error_names_the_index_under_a_subset_too():
    with pytest.raises(Truncated) as raised:
        list(ours(Subset(Calls(fragile, 8), [7, 5]), batch_size=2, num_workers=0))
    assert "index 1 (index 5 of the Calls in the Subset)" in text_of(raised)


def test_an_error_keeps_its_arguments_and_names_any_key():
    with pytest.raises(KeyError) as raised:
        list(ours({}, sampler=["cat"], batch_size=None, num_workers=0))
    assert raised.value.args[0].startswith("cat")
    assert "index 'cat'" in text_of(raised)


def test_finding_the_index_draws_nothing():
    def drive(loader):
        iterator = iter(loader)
        with pytest.raises(Truncated):
            next(iterator)
        return next(iterator)

    dataset = Together(lambda index: (draws(), fragile(index)), 5)
    side_by_side(lambda kind: kind(dataset, batch_size=3, num_workers=1), drive)


class Counting(Together):
    calls = 0

    def __getitems__(self, indices):
        self.calls += 1
        return [self.calls + sample for sample in super().__getitems__(indices)]


def with_private_generator():
    generator = np.random.default_rng(0)
    return Together(lambda index: generator.random() + fragile(index), 5)


@pytest.mark.parametrize("make", [with_private_generator, lambda: Counting(fragile, 5)])
def test_finding_the_index_leaves_the_datasets_own_state_alone(make):
    def drive(loader):
        with pytest.raises(Truncated):
            next(iterator := iter(loader))
        return next(iterator)

    side_by_side(lambda kind: kind(make(), batch_size=3, num_workers=0), drive)


@each_dataset
@any_workers
def test_bad_samples_are_left_out_with_a_warning_in_each_epoch(make, workers):
    loader = ours(make(), batch_size=4, num_workers=workers, max_bad_samples=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", RuntimeWarning)
        for _ in range(2):
            assert [batch.tolist() for batch in loader] == [[0, 1, 3], [4, 6, 7]]
    caught = [one for one in caught if one.category is RuntimeWarning]
    for warning, index in zip(caught, BAD * 2, strict=True):
        assert f"index {index} " in str(warning.message)
        assert "Truncated: image file is truncated" in str(warning.message)
        assert warning.filename == __file__
    assert [index for index, _ in loader.stats().bad_samples] == [*BAD, *BAD]
    assert "sample 5: " in str(loader.stats())


@quietly
@pytest.mark.parametrize("workers", [0, 2])
def test_one_more_raises_whichever_worker_meets_it(workers):
    iterator = iter(ours(Calls(fragile, 10), batch_size=4, num_workers=workers, max_bad_samples=1))
    assert next(iterator).tolist() == [0, 1, 3]
    with pytest.raises(Truncated) as raised:
        next(iterator)
    assert "index 5" in text_of(raised)
    assert "max_bad_samples=1" in text_of(raised)
    assert next(iterator).tolist() == [8, 9]


@any_workers
@pytest.mark.parametrize("kind", [Calls, Together])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_batch_with_no_good_sample_raises(kind, batch_size, workers):
    options = {"batch_size": batch_size, "num_workers": workers, "max_bad_samples": 9}
    with pytest.raises(Truncated) as raised:
        list(ours(kind(fragile, 8), sampler=BAD, **options))
    assert "no good sample" in text_of(raised)


@quietly
@any_workers
def test_large_samples_close_ranks_around_a_bad_one(workers):
    dataset = Calls(lambda index: torch.full((50_000,), fragile(index)), 8)
    loader = ours(dataset, batch_sampler=[[2, 0, 5, 1, 3]], num_workers=workers, max_bad_samples=2)
    assert_same(list(loader), [torch.stack([dataset[index] for index in (0, 1, 3)])])


def test_an_error_of_collate_fn_is_no_bad_sample():
    with pytest.raises(ZeroDivisionError) as raised:
        list(ours(range(4), collate_fn=lambda _: 1 / 0, max_bad_samples=9))
    assert "index" not in text_of(raised).splitlines()[-1]


@quietly
def test_a_resume_goes_on_after_a_short_batch():
    def make():
        kind = ringloader.StatefulDataLoader
        return ours(Calls(fragile, 8), kind=kind, batch_size=4, max_bad_samples=2)

    first, second = make(), make()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in second] == [[4, 6, 7]]


@quietly
@any_workers
def test_the_patch_sets_it_for_stock_loaders(workers):
    loader = theirs(Calls(fragile, 8), batch_size=8, num_workers=workers)
    with ringloader.patch(max_bad_samples=2):
        assert next(iter(loader)).tolist() == [0, 1, 3, 4, 6, 7]
    assert len(ringloader.stats(loader).bad_samples) == 2


@pytest.mark.parametrize("value", [-1, 1.5, True, None])
def test_a_wrong_value_is_refused(value):
    with pytest.raises(ValueError, match="max_bad_samples"):
        ours(Calls(noisy, 2), max_bad_samples=value)


def test_a_stream_is_refused():
    with pytest.raises(ValueError, match="max_bad_samples needs a map-style"):
        ours(Stream(1), max_bad_samples=1)


@any_workers
@pytest.mark.parametrize(
    ("dataset", "keys"),
    [
        (Calls(fragile, 8), [0, 2, 1, np.int64(2), 3, torch.tensor(2)]),
        (Subset(Calls(fragile, 8), [0, 2, 1, 2, 3, 2]), range(6)),
        (ringloader.ThreadedDataset(Subset(Calls(fragile, 8), [0, 2, 1, 2, 3, 2])), range(6)),
        (ConcatDataset([Calls(fragile, 4)] * 3), [0, 2, 5, 6, 11, -2]),
    ],
)
def test_a_sample_counts_once_however_often_it_is_picked(dataset, keys, workers):
    loader = ours(dataset, sampler=keys, batch_size=2, num_workers=workers, max_bad_samples=1)
    with pytest.warns(RuntimeWarning, match="bad sample 1 of at most 1"):
        assert torch.cat(list(loader)).tolist() == [0, 1, 3]
    assert len(loader.stats().bad_samples) == 1


def complain(*arguments):
    raise Truncated


@quietly
@pytest.mark.parametrize(
    "fail",
    [
        lambda: complain(inspect.currentframe()),
        lambda: complain(signal.SIGINT.value, inspect.currentframe()),
        lambda: complain(signal.SIGINT.value, (lambda: inspect.currentframe().f_back)()),
    ],
)
def test_a_function_that_is_passed_a_frame_is_no_signal_handler(fail):
    dataset = Calls(lambda index: fail() if index == 1 else index, 4)
    loader = ours(dataset, batch_size=4, num_workers=0, max_bad_samples=1)
    assert next(iter(loader)).tolist() == [0, 2, 3]


@contextlib.contextmanager
def alarm_handler(handler):
    before, timer = signal.signal(signal.SIGALRM, handler), signal.getitimer(signal.ITIMER_REAL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, before)


def time_out(*_):
    raise TimeoutError


@linux_only
@quietly
@any_workers
@pytest.mark.parametrize("kind", [Calls, Together])
@pytest.mark.parametrize("installs_it", [False, True])
def test_a_sample_that_meets_the_datasets_own_alarm_is_bad(kind, installs_it, workers):
    def load(index):
        with alarm_handler(time_out) if installs_it else contextlib.nullcontext():
            if index == 1:
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                time.sleep(60)
        return index

    with alarm_handler(signal.SIG_IGN if installs_it else time_out):
        signal.alarm(0)
        loader = ours(kind(load, 4), batch_size=4, num_workers=workers, max_bad_samples=1)
        assert next(iter(loader)).tolist() == [0, 2, 3]


@linux_only
def test_the_loops_alarm_is_no_bad_sample():
    dataset = Calls(lambda index: signal.raise_signal(signal.SIGALRM) if index else index, 2)
    with alarm_handler(time_out), pytest.raises(TimeoutError):
        signal.alarm(600)
        list(ours(dataset, batch_size=2, num_workers=0, max_bad_samples=2))
