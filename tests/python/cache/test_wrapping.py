"""Both wrappers stand in for the dataset inside them."""

import collections
import copy
import multiprocessing
import pickle

import pytest
import torch
import wrapt
from torch.utils.data import Subset

import ringloader
from ringloader import CachedDataset, ThreadedDataset
from support import Calls, ours, theirs

WRAPPERS = {
    "threaded": ThreadedDataset,
    "cached": CachedDataset,
    "both": lambda dataset, *rest, **options: CachedDataset(
        ThreadedDataset(dataset), *rest, **options
    ),
}
wrappers = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


class Folder(torch.utils.data.Dataset):
    classes = ("cat", "dog")

    def __init__(self, transform=None):
        self.transform, self.epoch = transform, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(index) if self.transform else index, self.epoch


def double(value):
    return 2 * value


@wrappers
def test_attributes_and_methods_reach_the_dataset(wrap):
    wrapper = wrap(inner := Folder())
    assert wrapper.classes == inner.classes and "classes" in dir(wrapper)
    assert not hasattr(wrapper, "state_dict")
    wrapper.set_epoch(1)
    assert inner.epoch == 1
    wrapper.epoch, wrapper.name = 2, "train"
    assert (inner.epoch, wrapper[0], wrapper.name) == (2, (0, 2), "train")
    for other in (pickle.loads(pickle.dumps(wrapper)), copy.deepcopy(wrapper), copy.copy(wrapper)):
        assert type(other) is type(wrapper) and other.epoch == 2


@wrappers
def test_a_new_attribute_reaches_the_dataset_and_can_be_deleted(wrap):
    class Optional(Folder):
        def __getitem__(self, index):
            return getattr(self, "size", 0)

    wrapper = wrap(Optional())
    wrapper.size = 3
    assert wrapper.__getitems__([0, 1]) == [3, 3]
    del wrapper.size
    assert wrapper.__getitems__([0, 1]) == [0, 0]

    def start(_):
        torch.utils.data.get_worker_info().dataset.size = 5

    options = {"worker_init_fn": start, "multiprocessing_context": "fork"}
    if "fork" in multiprocessing.get_all_start_methods():
        assert next(iter(theirs(wrapper, batch_size=2, num_workers=1, **options))).tolist() == [
            5,
            5,
        ]
    (listed := wrap([1])).name = "train"  # A list takes no attributes.
    assert listed.name == "train"


@wrappers
def test_a_shallow_copy_has_attributes_of_its_own(wrap):
    train = wrap(Folder(), field=0)
    assert train.__getitems__([1, 2]) == [(1, 0), (2, 0)]
    first, second = copy.copy(train), copy.copy(train)
    first.epoch, first.transform = 1, double
    second.set_epoch(2)
    assert [one.__getitems__([1, 2])[0] for one in (train, first, second)] == [
        (1, 0),
        (2, 1),
        (1, 2),
    ]


def test_a_subclass_keeps_its_own_attributes_and_steps():
    class Shifted(ThreadedDataset):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.epoch = 10

        def __getitem__(self, index):
            return super().__getitem__(index)[1] + self.epoch

    assert Shifted(Folder()).__getitems__([0, 1]) == [10, 10]


@wrappers
def test_a_new_transform_does_what_it_would_in_the_dataset_or_raises(wrap):
    wrapper = wrap(Folder(), field=0)
    wrapper.transform = double
    assert wrapper.__getitems__([1, 2]) == [Folder(double)[index] for index in (1, 2)]
    for wrapper in (wrap(Folder()), wrap(Folder(abs), field=0)):
        with pytest.raises(TypeError, match=r"\.dataset\.transform.*field=0"):
            wrapper.transform = double


@wrappers
def test_a_wrappers_own_transform_can_be_replaced(wrap):
    wrapper = wrap(Folder(double), sum)
    wrapper.transform = None
    wrapper.transform = list
    assert wrapper[1] == [2, 0]


@wrappers
def test_a_failed_load_has_no_field_to_transform(wrap):
    wrapper = wrap([None, (1, 1)], double, field=0)
    assert wrapper.__getitems__([0, 1]) == [wrapper[0], wrapper[1]] == [None, (2, 1)]


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index] + 100

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "inner"), name)


class Proxy(wrapt.ObjectProxy):
    def __getitem__(self, index):
        return self.__wrapped__[index] + 100


@wrappers
@pytest.mark.parametrize("kind", [ours, theirs])
@pytest.mark.parametrize("outer", [Forwarding, Proxy])
def test_a_forwarding_wrapper_keeps_its_getitem(wrap, kind, outer):
    dataset = outer(wrap(range(3)))
    for one in (dataset, Subset(dataset, range(3))):
        assert next(iter(kind(one, batch_size=3, num_workers=0))).tolist() == [100, 101, 102]


@wrappers
def test_a_resume_finds_the_datasets_state(wrap):
    class Stateful(Folder):
        def state_dict(self):
            return {"epoch": self.epoch}

        def load_state_dict(self, state):
            self.epoch = state["epoch"]

    first, second = (ringloader.StatefulDataLoader(wrap(Stateful()), 2) for _ in range(2))
    first.dataset.set_epoch(7)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [epochs.tolist() for _, epochs in second] == [[7, 7]]


@pytest.mark.filterwarnings("ignore:The sample at index")
@pytest.mark.parametrize(
    "outer",
    [
        lambda one: one,
        lambda one: Subset(one, range(8)),
        lambda one: CachedDataset(one, check=False),
        lambda one: CachedDataset(Subset(one, range(8)), check=False),
    ],
)
def test_the_good_samples_beside_dead_links_are_fetched_once(outer):
    fetches = collections.Counter()

    def fetch(index):
        fetches[index] += 1
        return {2: [], 5: []}.get(index, [index])[0]

    loader = ringloader.DataLoader(outer(ThreadedDataset(Calls(fetch, 8))), 8, max_bad_samples=2)
    assert next(iter(loader)).tolist() == [0, 1, 3, 4, 6, 7]
    assert fetches == dict.fromkeys(range(8), 1)
