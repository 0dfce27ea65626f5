"""Pinning and devices without a GPU. The accelerator is a stand-in, which shows only what the
loader asks of it; tests/gpu has the real thing."""

import collections
import dataclasses
import gc
import threading
import warnings
import weakref

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from ringloader._placement.move import pin_sources
from support import (
    Calls,
    assert_same,
    eventually,
    identity,
    is_large,
    large,
    linux_only,
    ours,
    side_by_side,
)

no_accelerator = pytest.mark.skipif(torch.accelerator.is_available(), reason="there is one")


@pytest.fixture
def accelerator(monkeypatch):
    """Lets loaders pin. A tensor is pinned by copying it, and says on which thread that was."""

    def pin_memory(tensor, device=None):
        pinned = tensor.clone()
        pinned.pinned_on = threading.get_ident()
        return pinned

    original = torch.utils.data.dataloader._BaseDataLoaderIter.__init__

    def init(self, loader):
        original(self, loader)
        self._pin_memory = True

    monkeypatch.setattr(torch.utils.data.dataloader._BaseDataLoaderIter, "__init__", init)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)


@no_accelerator
def test_without_an_accelerator_it_warns_as_torch_does_and_pins_nothing():
    def drive(loader):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            return list(loader), [
                str(item.message) for item in caught if "pin" in str(item.message)
            ]

    batches, _ = side_by_side(lambda kind: kind(range(4), pin_memory=True), drive)
    assert not batches[0].is_pinned()


def mixed(index):
    return {"image": large(index), "label": index, "name": "x"}


def test_tensors_are_pinned_on_the_pin_thread_which_leaves_the_loops_settings_alone(accelerator):
    threads, loader = torch.get_num_threads(), ours(Calls(mixed, 8))
    with torch.inference_mode():
        batches = list(loader)
    for index, batch in enumerate(batches):
        assert is_large(batch["image"], index) and not batch["image"].is_inference()
        assert batch["image"].pinned_on == batch["label"].pinned_on != threading.get_ident()
    assert loader.stats().pin_route == "staged"
    assert loader.stats().bytes > 8 * large(0).nbytes
    assert torch.get_num_threads() == threads


def test_each_occurrence_is_pinned_apart_and_other_objects_are_left_alone(accelerator):
    ids = large(1)
    sample = {"input_ids": ids, "labels": ids, "shifted": ids[1:], "holder": Holder(ids)}
    (batch,) = ours([sample], batch_size=None, collate_fn=identity)
    batch["labels"].fill_(-100)
    batch["shifted"].fill_(-100)
    assert is_large(batch["input_ids"], 1) and is_large(batch["holder"].tensor, 1)
    assert not hasattr(batch["holder"].tensor, "pinned_on")


per_thread = threading.local()


class CountsItsPinning:
    def pin_memory(self):
        per_thread.count = getattr(per_thread, "count", 0) + 1
        return per_thread.count


def test_an_objects_own_pin_memory_is_called_in_one_lasting_thread_state(accelerator):
    loader = ours([CountsItsPinning()] * 4, batch_size=None, collate_fn=identity, num_workers=1)
    assert list(loader) == [1, 2, 3, 4]


def test_a_route_that_cannot_be_had_falls_back_with_one_warning(accelerator, monkeypatch):
    monkeypatch.setenv("RINGLOADER_PIN", "direct")
    loader = ours(Calls(large, 4))
    with pytest.warns(UserWarning, match="by copying them, because the accelerator") as caught:
        assert len(list(loader) + list(loader)) == 8
    assert sum("copying" in str(item.message) for item in caught) == 1
    assert loader.stats().pin_route == "staged"


class FailsToPin:
    def pin_memory(self):
        return 1 / 0


def test_a_failure_to_pin_takes_the_batchs_place(accelerator):
    batches = iter(ours([FailsToPin(), 1], batch_size=None, collate_fn=identity))
    with pytest.raises(ZeroDivisionError, match="in pin memory thread for device 0"):
        next(batches)
    assert list(batches) == [1]


class CollectsGarbage:
    may_collect = threading.Event()

    def pin_memory(self):
        self.may_collect.wait()
        gc.collect()


@linux_only
def test_the_pin_thread_may_collect_its_own_iterator(accelerator):
    cycle = [iter(ours([CollectsGarbage()], batch_size=None, collate_fn=identity, num_workers=1))]
    cycle.append(cycle)
    iterator, worker = weakref.ref(cycle[0]), cycle[0]._workers[0]
    del cycle
    CollectsGarbage.may_collect.set()
    assert eventually(lambda: iterator() is None and not worker.is_alive())


def test_a_hundred_early_breaks(accelerator):
    loader = ours(Calls(large, 50), persistent_workers=True)
    assert all(is_large(next(iter(loader)), 0) for _ in range(100))


@linux_only
def test_a_validation_loader_forks_while_the_pin_thread_runs(accelerator):
    for index, batch in enumerate(ours(Calls(large, 10), persistent_workers=True)):
        assert len(list(ours(Calls(large, 4)))) == 4
        assert is_large(batch, index)


@pytest.mark.parametrize("workers", [0, 2])
def test_device_cpu_gives_the_same_batches_and_random_state(workers):
    def make(kind):
        options = {"device": "cpu"} if kind is ours else {}
        return kind(Calls(mixed, 9), batch_size=2, shuffle=True, num_workers=workers, **options)

    side_by_side(make)


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Holder:
    tensor: torch.Tensor


@pytest.mark.parametrize("workers", [0, 1])
def test_every_tensor_reaches_the_device(workers):
    one = torch.ones(2)
    batch = {"pair": Pair(one, [Holder(one), "text"]), "packed": pack_sequence([one])}
    options = {"batch_size": None, "collate_fn": identity, "num_workers": workers}
    (moved,) = ours([batch], device="meta", **options)
    assert moved["pair"].first.is_meta
    assert moved["pair"].second[0].tensor.is_meta
    assert moved["pair"].second[0].tensor is not moved["pair"].first
    assert moved["packed"].data.is_meta
    assert_same(moved["packed"].batch_sizes, batch["packed"].batch_sizes)


class Row(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


class Fields(collections.abc.Mapping):
    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, key):
        return self.fields[key]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


@dataclasses.dataclass
class PartlySet:
    tensor: torch.Tensor
    later: int = dataclasses.field(init=False)


def on_meta(batch):
    (moved,) = ours([batch], batch_size=None, collate_fn=identity, num_workers=0, device="meta")
    return moved


def test_a_mapping_with_an_update_of_its_own_keeps_its_values():
    assert on_meta(collections.Counter(cats=2)) == collections.Counter(cats=2)


def test_a_container_that_wraps_another_is_not_edited():
    class Slotted(collections.abc.MutableMapping):
        __slots__ = ("fields",)
        __delitem__ = None

        def __init__(self, fields):
            self.fields = fields

        def __getitem__(self, key):
            return self.fields[key]

        def __setitem__(self, key, value):
            self.fields[key] = value

        def __iter__(self):
            return iter(self.fields)

        def __len__(self):
            return len(self.fields)

    batch = Slotted(Slotted({"x": torch.ones(2)}))
    assert on_meta(batch)["x"].is_meta and batch["x"].is_cpu


def test_a_tuple_keeps_its_class_its_items_and_its_attributes():
    row = Row(torch.ones(2), 3)
    row.name = "first"
    moved, size, largest = on_meta([row, torch.Size([2]), torch.ones(2).max(0)])
    assert (type(moved), moved[1:], moved.name) == (Row, (3,), "first") and moved[0].is_meta
    assert type(size) is torch.Size and largest.values.is_meta


def test_a_mapping_that_cannot_be_made_from_a_dict_becomes_one_if_it_has_tensors():
    moved, left = on_meta([Fields(tensor=torch.ones(2)), Fields(label=3)])
    assert moved["tensor"].is_meta and type(left) is Fields


def test_a_field_of_a_dataclass_may_be_unset():
    batch = PartlySet(torch.ones(2, device="meta"))
    pin_sources(batch)
    assert on_meta(batch).tensor.is_meta


def fail_at_two(index):
    return 1 // (index - 2)


def test_with_a_device_an_exception_still_arrives_in_its_place():
    iterator = iter(ours(Calls(fail_at_two, 4), batch_size=None, device="cpu"))
    assert [next(iterator), next(iterator)] == [-1, -1]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert list(iterator) == [1]
