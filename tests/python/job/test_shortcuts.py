"""The engine fetches, collates and sends in its own way only where no program can tell."""

import itertools
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.utils.data import Subset, TensorDataset
from torch.utils.data._utils import collate as stock

import ringloader
from support import Calls, assert_same, identity, linux_only, ours, side_by_side

anywhere = pytest.mark.parametrize("workers", [0, pytest.param(1, marks=linux_only)])


def compare(dataset, workers, **options):
    options = {"batch_size": 2, "num_workers": workers, **options}
    return side_by_side(lambda kind: kind(dataset, **options), list)


def labelled(index):
    tensor = torch.zeros(20_000)
    tensor.label = index
    return tensor


def labels(batch, *, collate_fn_map=None):
    return [tensor.label for tensor in batch]


@anywhere
@pytest.mark.parametrize("while_fetching", [False, True])
def test_a_registered_collate_function_sees_the_samples(monkeypatch, workers, while_fetching):
    def sample(index):
        if while_fetching and index == 1:
            stock.default_collate_fn_map[torch.Tensor] = labels
        return labelled(index)

    registered = stock.collate_tensor_fn if while_fetching else labels
    monkeypatch.setitem(stock.default_collate_fn_map, torch.Tensor, registered)
    assert list(ours(Calls(sample, 2), batch_size=2, num_workers=workers)) == [[0, 1]]


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function in (torch.stack, torch.tensor) else result


@anywhere
@pytest.mark.parametrize("change", ["mode", "stack", "collate"])
def test_a_change_to_what_default_collate_calls_is_honoured(monkeypatch, workers, change):
    stack = torch.stack
    if change == "stack":
        monkeypatch.setattr(torch, "stack", lambda *args, **kwargs: -stack(*args, **kwargs))
    elif change == "collate":
        monkeypatch.setattr(stock, "collate", lambda batch, **_: len(batch))
    for dataset in (TensorDataset(torch.rand(4, 3)), [(torch.ones(2), 3)] * 4):
        with Doubling() if change == "mode" else torch.no_grad():
            batches = [
                list(ours(dataset, kind=kind, batch_size=2, num_workers=workers))
                for kind in (ringloader.DataLoader, torch.utils.data.DataLoader)
            ]
        assert_same(*batches)


@anywhere
@pytest.mark.parametrize("make", [lambda: torch.zeros(20_000), lambda: np.zeros(20_000)])
def test_a_sample_lives_until_its_batch_is_collated(workers, make):
    alive = weakref.WeakValueDictionary()

    def sample(index):
        value = alive[index] = make()
        return value, len(alive)

    assert compare(Calls(sample, 3), workers, batch_size=3)[0][1].tolist() == [1, 2, 3]


def mask(side):
    return np.array(Image.new("1", (side, side), 255))  # Its True is the byte 255.


@anywhere
@pytest.mark.parametrize(
    "dataset",
    [
        Calls(lambda index: mask(8)[2:6, 2:6], 2),
        Calls(lambda index: mask(300), 2),
        Calls(lambda index: torch.from_numpy(mask(8)), 2),
        TensorDataset(torch.from_numpy(mask(8))[:2, ::2]),
    ],
)
def test_bools_have_torchs_bytes(workers, dataset):
    got, expected = (
        next(iter(ours(dataset, kind=kind, batch_size=2, num_workers=workers)))
        for kind in (ringloader.DataLoader, torch.utils.data.DataLoader)
    )
    assert torch.equal(got[0].view(torch.uint8), expected[0].view(torch.uint8))


@linux_only
def test_a_batch_whose_size_overflows_is_refused():
    dataset = Calls(lambda index: np.broadcast_to(np.uint8(0), (2**62,)), 4)
    with pytest.raises(OSError, match="limit is 256 GiB"):
        list(ours(dataset, batch_size=4, num_workers=1))


def layouts():
    for shape in [
        (),
        (1,),
        (3, 1),
        (2, 3, 4),
        (1, 1, 1),
        (2, 1, 3, 4),
        (2, 3, 1, 1),
        (2, 3, 2, 2, 2),
    ]:
        for order in itertools.permutations(range(len(shape))):
            yield torch.rand(shape).permute(order)
    yield torch.rand(4, 80, 80, 3).permute(0, 3, 1, 2)


def traits(tensor):
    storage = tensor.untyped_storage()
    return (
        *(tensor.stride(), tensor._version, tensor._base is None, tensor.is_inference()),
        *(storage.resizable(), storage.nbytes(), storage.is_shared(), vars(storage), vars(tensor)),
    )


@pytest.mark.parametrize("inference", [False, True])
def test_with_no_workers_batches_are_torchs_in_every_way(inference):
    for sample in layouts():
        rows = torch.stack([sample, sample])
        for dataset in (
            Calls(lambda index, sample=sample: (sample.clone(), sample.numpy(), 1, 0.5), 2),
            Subset(TensorDataset(rows, sample.expand(2, *sample.shape)), [1, -2]),
        ):
            with torch.inference_mode(inference):
                [got] = ringloader.DataLoader(dataset, batch_size=2)
            with torch.inference_mode(inference):
                [expected] = torch.utils.data.DataLoader(dataset, batch_size=2)
            assert_same(got, expected)
            if not inference:
                assert list(map(traits, got)) == list(map(traits, expected))
            assert all(tensor.is_inference() == inference for tensor in got)


RECORDING = torch.arange(2e6).reshape(2, -1)


def windows(index):
    return [RECORDING[:, start : start + 100] for start in (0, 100, 150, 9000)]


@pytest.mark.parametrize("way", ["batch", "SharedList"])
def test_windows_of_a_recording_travel_without_it(way):
    if way == "batch":
        [got] = ours(Calls(windows, 1), batch_size=None, num_workers=1, collate_fn=identity)
    else:
        [got] = ringloader.SharedList([windows(0)])
    assert_same(got, windows(0))
    assert [window.untyped_storage().nbytes() for window in got] == [800, 1200, 1200, 800]
    got[1][1, 50] = -1
    assert got[2][1, 0] == -1


class Buffers(Calls):
    """Has buffers that it grows, and a cache that the loop may reset."""

    def __init__(self):
        self.length, self.tensor, self.array = 2, torch.empty(0), np.zeros(3)
        self.scale, self.cache, self.filled = torch.ones(()), torch.zeros(2), torch.zeros(2)

    def __getitem__(self, index):
        self.array.resize(4, refcheck=False)
        if not self.filled[index]:
            self.cache[index], self.filled[index] = self.scale * (index + 1), 1
        return self.cache[index].item(), len(torch.rand(4, out=self.tensor)), len(self.array)


def test_a_spawned_worker_grows_its_buffers_and_sees_a_reset_that_changes_nothing_here():
    dataset = Buffers()
    options = {"persistent_workers": True, "multiprocessing_context": "spawn"}
    with ours(dataset, batch_size=None, num_workers=1, **options) as loader:
        assert list(loader) == [[1, 4, 4], [2, 4, 4]]
        dataset.scale.fill_(10)
        dataset.filled.zero_()
        assert list(loader) == [[10, 4, 4], [20, 4, 4]]


def test_under_patch_a_loader_with_no_workers_gives_torchs_batches_by_the_engine():
    def epochs():
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(dataset, batch_size=3, shuffle=True)
        return [list(loader), list(loader), torch.rand(1)], type(iter(loader)).__module__

    dataset = TensorDataset(torch.rand(8, 2), torch.arange(8))
    with ringloader.patch():
        got, module = epochs()
    expected, stock_module = epochs()
    assert_same(got, expected)
    assert module.startswith("ringloader")
    assert stock_module.startswith("torch")
