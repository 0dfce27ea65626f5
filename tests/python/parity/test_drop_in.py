"""Order, randomness, errors and the class itself, beside torch."""

import copy
import inspect
import itertools
import pickle
import time
import typing

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter
from torch.utils.data.datapipes.iter import IterableWrapper

import ringloader
from support import (
    QUICK,
    START_METHODS,
    Calls,
    Stream,
    identity,
    linux_only,
    noisy,
    ours,
    pid,
    side_by_side,
    theirs,
)

both_modes = pytest.mark.parametrize("persistent_workers", [False, True])


@both_modes
@pytest.mark.parametrize("method", START_METHODS)
def test_shuffled_random_batches(method, persistent_workers):
    options = {"multiprocessing_context": method, "persistent_workers": persistent_workers}
    side_by_side(lambda kind: kind(Calls(noisy, 23), batch_size=4, shuffle=True, **options))


@both_modes
@pytest.mark.parametrize("drop_last", [False, True])
def test_an_iterable_is_batched_by_each_worker(persistent_workers, drop_last):
    options = {"num_workers": 3, "drop_last": drop_last, "persistent_workers": persistent_workers}
    side_by_side(lambda kind: kind(Stream(11, 0, 4), batch_size=3, **options))


@both_modes
def test_an_abandoned_epoch_leaves_no_batch_behind(persistent_workers):
    side_by_side(
        lambda kind: kind(Calls(noisy, 40), shuffle=True, persistent_workers=persistent_workers),
        lambda loader: [list(itertools.islice(loader, count)) for count in (1, 0, 5, 40)],
    )


def test_default_iterators_are_independent():
    side_by_side(
        lambda kind: kind(Calls(noisy, 9), shuffle=True),
        lambda loader: list(zip(loader, loader, strict=True)),
    )


def test_a_generator_gives_the_seeds():
    side_by_side(
        lambda kind: kind(Calls(noisy, 9), shuffle=True, generator=torch.Generator().manual_seed(4))
    )


class Logged:
    """An endless sampler that draws from the global generator, and logs each call."""

    def __init__(self):
        self.log = []

    def __iter__(self):
        self.log.append("iter")
        return self

    def __next__(self):
        self.log.append("next")
        return int(torch.randint(50, ()))


@both_modes
def test_the_sampler_is_advanced_when_torch_advances_it(persistent_workers):
    def drive(loader):
        for _ in range(2):
            for batch in itertools.islice(loader, 4):
                loader.sampler.log.append((batch, torch.rand(1)))
        return loader.sampler.log

    options = {"batch_size": None, "prefetch_factor": 3, "persistent_workers": persistent_workers}
    side_by_side(lambda kind: kind(Calls(noisy, 50), sampler=Logged(), **options), drive)


@pytest.mark.parametrize(
    "keys",
    [
        ["a", "b"],
        [(1, "x"), frozenset({2})],
        [np.int64(3), 2**70],
        list(torch.arange(3)),
        [[], [1]],
    ],
)
def test_a_sampler_may_yield_any_key(keys):
    side_by_side(lambda kind: kind(Calls(repr, 0), sampler=keys, batch_size=2))


def test_a_batch_sampler_may_yield_arrays_and_tensors():
    batches = [np.array([2, 0]), torch.tensor([1, 1, 3]), (4,), range(2)]
    side_by_side(lambda kind: kind(TensorDataset(torch.randn(5, 2)), batch_sampler=batches))


class Batched(Calls):
    def __getitems__(self, indices):
        return [-index for index in indices]


def test_getitems_is_used():
    assert side_by_side(lambda kind: kind(Batched(identity, 4), batch_size=4))[0][0][3] == -3


@pytest.mark.parametrize("indices", [[7, -1, 0, 3, 3], range(2, 9), np.array([4, 1, 2])])
def test_subsets_of_a_tensor_dataset(indices):
    def make(kind):
        columns = torch.randn(9, 3, 2).transpose(1, 2), torch.arange(9), torch.ones(9).bfloat16()
        return kind(Subset(Subset(TensorDataset(*columns), indices), [2, 0, 1]), batch_size=2)

    side_by_side(make)


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return 2 * self.tensors[0][index]


def test_a_subclass_of_tensor_dataset_is_asked_for_its_samples():
    side_by_side(lambda kind: kind(Doubled(torch.arange(6)), batch_size=3))


def describe_worker(index):
    info = get_worker_info()
    return info.id, info.num_workers, str(info.seed), torch.get_num_threads(), info.dataset.mark


def mark_dataset(worker):
    get_worker_info().dataset.mark = worker + torch.rand(1)


def test_worker_info_and_worker_init_fn():
    options = {"num_workers": 3, "worker_init_fn": mark_dataset}
    side_by_side(lambda kind: kind(Calls(describe_worker, 7), **options))


@both_modes
def test_datapipes_are_sharded_and_shuffled(persistent_workers):
    side_by_side(
        lambda kind: kind(
            IterableWrapper(range(20)).shuffle().sharding_filter(),
            batch_size=3,
            shuffle=True,
            persistent_workers=persistent_workers,
        )
    )


@linux_only
def test_default_collate_fn_map_is_honoured(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, collate_fn_map: sum(batch))
    assert side_by_side(lambda kind: kind(range(6), batch_size=3))[0] == [3, 12]


@linux_only
def test_forked_workers_see_changes_between_epochs():
    dataset = [1, 2]
    loader = ours(dataset, batch_size=None)
    assert list(loader) == [1, 2]
    dataset[0] = 5
    assert list(loader) == [5, 2]


def slow_at_zero(index):
    time.sleep(1 if index == 0 else 0)
    return index


def test_out_of_order_a_slow_batch_is_overtaken():
    batches = list(ours(Calls(slow_at_zero, 20), batch_size=None, in_order=False))
    assert sorted(batches) == list(range(20))
    assert batches[0] != 0


def test_out_of_order_an_iterable_loses_nothing():
    loader = ours(Stream(30, 1, 0, 7), num_workers=4, prefetch_factor=1, in_order=False)
    assert len(list(loader)) == 38


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


def fail(index):
    failures = {1: KeyError("k"), 3: ValueError("v"), 4: Odd(1, 2), 6: StopIteration()}
    if index in failures:
        raise failures[index]
    return index


def outcomes(loader):
    iterator, seen = iter(loader), []
    for _ in range(len(loader)):
        try:
            seen.append(next(iterator))
        except Exception as error:
            # Where torch loses an exception's class, ours has that and RuntimeError.
            kind = RuntimeError if isinstance(error, RuntimeError) else type(error)
            seen.append((kind, str(error).splitlines()[0], str(error).splitlines()[-1]))
    iterator._shutdown_workers()  # Torch's takes seconds if the collector has to do it.
    return seen


def test_an_exception_arrives_in_its_place_and_iteration_goes_on():
    side_by_side(lambda kind: kind(Calls(fail, 9)), outcomes)
    with pytest.raises(KeyError, match=r"(?s)worker process 1.*in fail"):
        list(ours(Calls(fail, 9)))


@pytest.mark.parametrize(
    "samples",
    [
        [torch.ones(2), torch.ones(3)],
        [np.ones(2), np.ones(3)],
        [torch.ones(2, 2), torch.eye(2).to_sparse()],
        [[1], [1, 2]],
        [{"a": 1}, {"b": 1}],
        [None, None],
        [2**64, 1],
        [np.array(["a"])] * 2,
        pytest.param([np.arange(3)[::-1]] * 2, marks=linux_only),  # Spawn would pack it.
        [torch.ones(2, requires_grad=True)] * 2,
    ],
)
def test_samples_that_do_not_collate_give_torchs_error(samples):
    ((kind, *_),) = side_by_side(lambda kind: kind(samples, batch_size=2), outcomes)
    assert issubclass(kind, Exception)


def refuse(worker):
    raise OSError("no device")


def test_an_error_in_worker_init_fn_is_raised():
    with pytest.raises(OSError, match="no device"):
        next(iter(ours(range(4), worker_init_fn=refuse)))


def unpicklable(index):
    return (lambda: 0) if index == 0 else index


def test_a_batch_that_cannot_be_pickled_raises():
    iterator = iter(ours(Calls(unpicklable, 2), batch_size=None))
    with pytest.raises((AttributeError, pickle.PicklingError), match="has to be picklable"):
        next(iterator)
    assert next(iterator) == 1


def test_iteration_goes_on_after_a_time_out():
    iterator = iter(ours(Calls(slow_at_zero, 2), batch_size=None, timeout=0.1))
    batches, time_outs = [], 0
    while len(batches) < 2:
        try:
            batches.append(next(iterator))
        except RuntimeError as error:
            assert "DataLoader timed out after 0.1 seconds" in str(error)
            time_outs += 1
    assert batches == [0, 1]
    assert time_outs > 0


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"batch_size": 0},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"num_workers": 1, "multiprocessing_context": "thread"},
        {"num_workers": 1, "prefetch_factor": 0},
    ],
)
def test_bad_arguments_get_torchs_errors(options):
    with pytest.raises(Exception) as expected:
        iter(torch.utils.data.DataLoader([1], **options))
    with pytest.raises(expected.type):
        iter(ringloader.DataLoader([1], **options))


class Understated(Stream):
    def __len__(self):
        return 1


def test_an_iterable_that_outruns_its_length_warns():
    loader = ours(Understated(2, 2))
    assert len(loader) == 1
    with pytest.warns(UserWarning, match="was reported to be 1"):
        assert len(list(iter(loader))) == 4


def test_the_annotations_of_all_public_functions_can_be_evaluated():
    for public in (getattr(ringloader, name) for name in ringloader.__all__):
        members = vars(public).items() if inspect.isclass(public) else ()
        own = [one for name, one in members if name[0] != "_" or name == "__init__"]
        for one in filter(inspect.isfunction, [public, *own]):
            typing.get_type_hints(one)
    assert typing.get_type_hints(ringloader.DataLoader.stats) == {"return": ringloader.Stats}


def test_the_signature_has_all_of_torchs_arguments():
    own = list(inspect.signature(ringloader.DataLoader).parameters)
    stock = list(inspect.signature(torch.utils.data.DataLoader).parameters)
    added = ["seed_per_batch", "max_worker_restarts", "prefetch_next_epoch", "max_bad_samples"]
    assert own == [*stock, "device", *added]


def test_without_workers_the_iterator_is_of_torchs_class():
    assert isinstance(iter(ours([1], num_workers=0)), type(iter(theirs([1], num_workers=0))))


def test_attributes_are_read_at_iter():
    loader = ours(Calls(pid, 6), batch_size=None, num_workers=1)
    loader.num_workers = 3
    assert len(set(loader)) == 3
    assert loader.worker_init_fn is None


@both_modes
def test_a_used_loader_pickles_and_copies(persistent_workers):
    loader = ours(range(4), batch_size=None, persistent_workers=persistent_workers)
    next(iter(loader))
    for twin in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader), copy.copy(loader)):
        assert list(twin) == [0, 1, 2, 3]
        assert twin.stats().batches == 4


def test_what_frameworks_touch():
    loader = ours(Calls(pid, 4), batch_size=None, persistent_workers=True)
    first = set(loader)
    assert isinstance(loader._iterator, _MultiProcessingDataLoaderIter)
    assert {worker.pid for worker in loader._iterator._workers} == first == set(loader)
    iterator = iter(loader)
    iterator._shutdown_workers()
    assert next(iterator, "end") == "end"
    loader._iterator = None
    assert not set(loader) & first


class Pairs(torch.utils.data.DataLoader):
    def __init__(self, dataset, workers):
        super().__init__(dataset, 2, num_workers=workers, multiprocessing_context=QUICK)


class Under(Pairs, ringloader.DataLoader):
    pass


class Over(ringloader.DataLoader, Pairs):
    pass


@pytest.mark.parametrize("kind", [Under, Over])
def test_it_works_as_a_mixin(kind):
    loader = kind(range(4), workers=1)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert loader.stats().batches == 2


def test_close_ends_the_workers_and_leaves_the_loader_usable():
    with ours(range(9), batch_size=None, persistent_workers=True) as loader:
        iterator = iter(loader)
        next(iterator)
    assert not any(worker.is_alive() for worker in iterator._workers)
    with pytest.raises(RuntimeError, match="closed before its epoch ended"):
        next(iterator)
    assert list(loader) == list(range(9))
