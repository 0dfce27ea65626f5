"""Spawned workers share the dataset's tensors with the parent, as torch's do."""

import multiprocessing

import pytest
import torch
from torch.utils.data import TensorDataset

from ringloader import _torch
from support import START_METHODS, assert_same, identity, ours, side_by_side

METHOD = "forkserver" if "forkserver" in START_METHODS else "spawn"
ONE_WORKER = {"num_workers": 1, "multiprocessing_context": METHOD, "batch_size": None}


@pytest.fixture(params=["this torch", "an older torch"])
def any_torch(request, monkeypatch):
    if request.param == "an older torch":
        monkeypatch.setattr(_torch, "_swap_memory", None)


class Ledger(torch.utils.data.Dataset):
    """Counts its loads in one tensor, and reads the others."""

    def __init__(self, whole):
        self.loads, self.part = torch.zeros(8), whole[2:4]
        self.layer = torch.nn.Linear(1, 1)
        self.grid = torch.zeros(6).view(2, 3).T

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.loads.share_memory_()[index] += 1
        read = self.part.tolist(), self.layer.bias.item(), self.grid.tolist()
        return read, self.loads.is_shared()


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_edits_cross_in_both_directions(any_torch, persistent_workers):
    def make(kind):
        dataset = Ledger(whole := torch.zeros(5))
        loader = kind(dataset, persistent_workers=persistent_workers, **ONE_WORKER)
        loader.whole = whole
        return loader

    def drive(loader):
        dataset, seen = loader.dataset, list(loader)
        loader.whole.share_memory_().numpy()[:] = 1
        dataset.layer.bias.data.fill_(2)
        batches = iter(loader)
        seen += [next(batches) for _ in range(2)]
        dataset.grid[1, 0] = 3  # The next two batches may have been loaded.
        return seen, list(batches)[2:], dataset.loads.tolist(), dataset.loads.is_shared()

    assert side_by_side(make, drive)[2] == [2] * 8


class Subclass(torch.Tensor):
    pass


def test_tensors_of_every_kind_arrive_as_they_are(any_torch):
    base = torch.arange(12.0)
    with torch.inference_mode():
        inferred = torch.ones(2)
    items = [base[3:].view(3, 3).T, base[1], base[:1].expand(4), base.view(torch.uint8)[:3]]
    items += [torch.ones(2, dtype=torch.bfloat16), torch.ones(2, requires_grad=True), inferred]
    items += [torch.ones(7, dtype=torch.uint8)[:4].view(torch.int32), torch.empty(0, 2)]
    items += [torch.eye(2).to_sparse(), torch.ones(3).as_subclass(Subclass), torch.tensor(True)]
    with ours(items, collate_fn=identity, **ONE_WORKER) as loader:
        assert_same(list(loader), items)


@pytest.mark.skipif(_torch._swap_memory is None, reason="this torch frees the memory as it moves")
def test_an_array_from_before_the_move_keeps_its_values():
    values = torch.arange(100_000.0)
    array = values.numpy()
    with ours(TensorDataset(values), sampler=[0], **ONE_WORKER) as loader:
        list(loader)
    others = [torch.zeros(100_000) for _ in range(8)]
    assert array.tolist() == values.tolist() != others[0].tolist()


@pytest.mark.skipif(_torch._storage_use_count is None, reason="this torch shares it by itself")
def test_a_batch_is_not_the_datasets_memory():
    items = [torch.zeros(2)]
    with ours(items, **ONE_WORKER) as loader:
        (batch,) = loader
    items[0] += 1
    assert batch.tolist() == [0, 0]


def test_two_loaders_and_a_process_of_torchs_all_see_an_edit():
    values = torch.zeros(1)
    loaders = [ours(TensorDataset(values), persistent_workers=True, **ONE_WORKER) for _ in range(2)]
    assert [value for loader in loaders for (value,) in loader] == [0, 0]
    values += 1
    assert [value for loader in loaders for (value,) in loader] == [1, 1]
    process = multiprocessing.get_context(METHOD).Process(target=values.add_, args=(1,))
    process.start()  # Torch moves the tensor into shared memory of its own.
    process.join()
    assert [value for loader in loaders for (value,) in loader] == [2, 2]
