"""Pinned batches beside torch's. These need no kernels, so the stand-in for CUDA can run them."""

import collections
import dataclasses
import functools
import itertools
import threading
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import ringloader
from support import assert_same, ours, theirs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

LENGTHS = [6, 60_000]  # One is copied out of the ring, and one stays there.
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    values: object


class Subclass(torch.Tensor):
    pass


class PinsItself:
    def __init__(self, first, second):
        self.first, self.second, self.untouched = first, second, first

    def pin_memory(self):
        self.first, self.second = self.first.pin_memory(), self.second.pin_memory()
        self.on_main_thread = threading.current_thread() is threading.main_thread()
        return self


BATCHES = {
    "alone": lambda t: t,
    "twice": lambda t: {"input_ids": t, "labels": t},
    "shifted": lambda t: {"input_ids": t[:, :-1], "labels": t[:, 1:]},
    "halves": lambda t: [t[0], t[1]],
    "a slice alone": lambda t: [t[:, 1:]],
    "transposed": lambda t: (t.T, t + 1),
    "a list twice": lambda t: [[t]] * 2,
    "a list of numbers twice": lambda t: [[1, 2]] * 2,
    "a key": lambda t: {t: 1},
    "named tuple": lambda t: Pair(t, t),
    "left alone": lambda t: {"pinned": t, "record": Record(t), "set": {t + 1}},
    "namespace": lambda t: types.SimpleNamespace(first=t, second=t),
    "pins itself": lambda t: PinsItself(t, t),
    "arrays": lambda t: [t, t.numpy() + 1],
    "subclass": lambda t: [t.as_subclass(Subclass), t],
    "needs a gradient": lambda t: [t.requires_grad_()],
    "packed": lambda t: pack_sequence(list(t)),
    "other sequences": lambda t: [range(3), collections.deque([t]), collections.OrderedDict(a=t)],
    "empty": lambda t: [t[:0], torch.tensor(1)],
}


def make(function, length, index):
    return function(torch.arange(2.0 * length).reshape(2, length).clone())


def one_batch(kind, function, length=6, **options):
    collate = functools.partial(make, function, length)
    [batch] = kind([0], batch_size=None, collate_fn=collate, num_workers=1, **options)
    return batch


def everything_in(value):
    yield value
    if isinstance(value, dict):
        parts = itertools.chain(*value.items())
    elif isinstance(value, (list, tuple, set, collections.deque)):
        parts = value
    else:
        parts = getattr(value, "__dict__", {}).values()
    for part in parts:
        yield from everything_in(part)


def all_that_shows(batch):
    """For each object: its class, its values, and which others it is or shares memory with."""
    first_seen, facts = {}, []
    for value in list(everything_in(batch)):
        facts.append(type(value))
        if isinstance(value, (list, dict, torch.Tensor)):
            facts.append(first_seen.setdefault(id(value), len(first_seen)))
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            storage = value.untyped_storage()
            facts += [value.tolist(), value.is_pinned(), value.is_leaf, value.is_inference()]
            if value.numel():
                facts += [value.stride(), value.storage_offset(), storage.nbytes()]
                facts.append(first_seen.setdefault(("at", storage.data_ptr()), len(first_seen)))
        elif isinstance(value, (bool, int, str)):
            facts.append(value)
    return facts


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("name", BATCHES)
def test_a_pinned_batch_is_torchs(route, name, length):
    got, expected = (
        one_batch(kind, BATCHES[name], length, pin_memory=True) for kind in (ours, theirs)
    )
    assert all_that_shows(got) == all_that_shows(expected)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("name", ["twice", "shifted"])
@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}], ids=str)
def test_masking_the_labels_leaves_the_inputs_alone(route, options, name, length):
    batch = one_batch(ours, BATCHES[name], length, **options)
    batch["labels"].copy_(torch.full(batch["labels"].shape, -100.0))
    assert_same(
        batch["input_ids"].cpu().tolist(), make(BATCHES[name], length, 0)["input_ids"].tolist()
    )


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}], ids=str)
def test_a_batch_fetched_in_inference_mode_can_be_trained_on(route, options, length):
    with torch.inference_mode():
        assert not one_batch(ours, BATCHES["alone"], length, **options).is_inference()


def expanded(tensor):
    return tensor[0, :1].expand(5)


@pytest.mark.parametrize("kind", [ours, theirs])
def test_a_tensor_that_cannot_be_pinned_raises(route, kind):
    with pytest.raises(RuntimeError, match="Caught RuntimeError in pin memory thread for device 0"):
        one_batch(kind, expanded, pin_memory=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_tensor_that_cannot_be_pinned_still_reaches_the_device(workers):
    (row,) = ringloader.DataLoader(
        [torch.ones(1).expand(5)], None, num_workers=workers, device="cuda"
    )
    assert row.is_cuda and row.tolist() == [1] * 5


def of_every_kind(tensor):
    others = [tensor.as_subclass(Subclass), pack_sequence(list(tensor)), Record(tensor.T)]
    return [*others, types.SimpleNamespace(values=tensor), [1, 2]]


@pytest.mark.parametrize("pin_memory", [False, True])
def test_what_reaches_the_device_keeps_its_class_and_the_rest_is_left_alone(route, pin_memory):
    source = make(BATCHES["alone"], 6, 0)
    batch = one_batch(ours, of_every_kind, device="cuda", pin_memory=pin_memory)
    subclass, packed, record, left, numbers = batch
    assert (type(subclass), type(packed), numbers) == (Subclass, PackedSequence, [1, 2])
    assert subclass.is_cuda and packed.data.is_cuda and record.values.is_cuda
    assert record.values.tolist() == source.T.tolist()
    assert left.values.is_cpu and not left.values.is_pinned()


def test_a_stateful_loader_resumes_with_pinned_batches(route):
    rows = [torch.full((LENGTHS[1],), float(index)) for index in range(8)]
    first, second = (ours(rows, kind=ringloader.StatefulDataLoader, pin_memory=True) for _ in "ab")
    list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert [(batch.is_pinned(), batch[0, -1].item()) for batch in second] == [
        (True, index) for index in range(3, 8)
    ]
