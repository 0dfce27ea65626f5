"""Pinning and devices without a GPU. The accelerator is a stand-in, which shows only what the
loader asks of it; tests/gpu has the real thing."""

import collections
import dataclasses
import threading
import warnings

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import ringloader._iteration.pinning
from support import Calls, assert_same, identity, is_large, large, linux_only, ours, side_by_side

no_accelerator = pytest.mark.skipif(torch.accelerator.is_available(), reason="there is one")


@pytest.fixture
def allocations(monkeypatch):
    """Lets loaders pin, and lists the stand-in allocator's tensors."""
    made = []

    class StandIn:
        cuda_device = None

        def __init__(self, device):
            pass

        def allocate(self, sizes, on_pin_thread):
            assert on_pin_thread == (threading.current_thread() is not threading.main_thread())
            made.extend(tensors := [torch.empty(size, dtype=torch.uint8) for size in sizes])
            return tensors

    original = torch.utils.data.dataloader._BaseDataLoaderIter.__init__

    def init(self, loader):
        original(self, loader)
        self._pin_memory = True

    monkeypatch.setattr(torch.utils.data.dataloader._BaseDataLoaderIter, "__init__", init)
    monkeypatch.setattr(ringloader._iteration.pinning, "Pinning", StandIn)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, device=None: self)
    return made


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


def test_staged_tensors_lie_on_the_allocators_own_storages(allocations):
    loader = ours(Calls(mixed, 8))
    batches = list(loader)
    storages = {tensor.untyped_storage()._cdata for tensor in allocations}
    for index, batch in enumerate(batches):
        assert is_large(batch["image"], index)
        assert {batch[key].untyped_storage()._cdata for key in ("image", "label")} <= storages
    assert loader.stats().pin_route == "staged"


class OwnPinning:
    def pin_memory(self):
        return "pinned"


def test_an_objects_own_pin_memory_is_called(allocations):
    assert list(ours([[OwnPinning()]], batch_size=None, collate_fn=identity)) == [["pinned"]]


def test_a_route_that_cannot_be_had_falls_back_with_one_warning(allocations, monkeypatch):
    monkeypatch.setenv("RINGLOADER_PIN", "direct")
    loader = ours(Calls(large, 4))
    with pytest.warns(UserWarning, match="by copying them, because the accelerator") as caught:
        assert len(list(loader) + list(loader)) == 8
    assert sum("copying" in str(item.message) for item in caught) == 1
    assert loader.stats().pin_route == "staged"


def test_a_failure_to_pin_takes_the_batchs_place(allocations, monkeypatch):
    monkeypatch.setattr(ringloader._iteration.pinning.Pinning, "allocate", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(iter(ours(Calls(large, 4))))


def test_a_hundred_early_breaks(allocations):
    loader = ours(Calls(large, 50), persistent_workers=True)
    assert all(is_large(next(iter(loader)), 0) for _ in range(100))


@linux_only
def test_a_validation_loader_forks_while_the_pin_thread_runs(allocations):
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


def fail_at_two(index):
    return 1 // (index - 2)


def test_with_a_device_an_exception_still_arrives_in_its_place():
    iterator = iter(ours(Calls(fail_at_two, 4), batch_size=None, device="cpu"))
    assert [next(iterator), next(iterator)] == [-1, -1]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert list(iterator) == [1]
