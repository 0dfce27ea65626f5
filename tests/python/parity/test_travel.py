"""What a batch may hold."""

import collections
import dataclasses
import datetime

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pack_sequence
from torchvision import tv_tensors

from support import Calls, assert_same, identity, ours, side_by_side

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Record:
    image: torch.Tensor
    tags: set


DTYPES = [
    getattr(torch, name)
    for name in """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32
    float64 complex64 complex128 float8_e4m3fn""".split()  # noqa: SIM905
]


def tensors():
    for dtype in DTYPES:
        yield (100 * torch.rand(3, 4)).to(dtype)
    yield from (torch.tensor(1.5), torch.empty(0), torch.empty(2, 0, 3), torch.randn(200, 300))
    yield from (torch.randn(4, 6)[1:, ::2], torch.randn(3, 1).expand(3, 5), torch.randn(99, 99).T)
    yield torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    yield torch.ones([1] * 40)
    yield from (torch.randn(3, requires_grad=True), torch.nn.Parameter(torch.randn(3)))
    yield from (torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr())
    yield torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    yield tv_tensors.Image(torch.rand(3, 80, 80))
    yield pack_sequence([torch.ones(3), torch.ones(2)])


# Where it is no wider than a double, as on Windows, pickle makes it one.
LONG_DOUBLE = "g" if np.dtype("g").itemsize > 8 else "d"


def arrays():
    for dtype in f"? i1 u8 f2 {LONG_DOUBLE} c16 >i4 S3 U2 M8[s] i4,f8 O".split():
        yield np.arange(6).reshape(2, 3).astype(dtype)
    block = np.random.rand(40, 50, 3)
    yield from (block, np.asfortranarray(block), block[::-2, 3:], np.array(2.5), np.empty((0, 2)))
    yield np.zeros((4, 5, 1)).swapaxes(0, 1)[..., ::-1]
    yield from (np.broadcast_to(np.arange(3), (2, 3)), np.frombuffer(b"read only", np.uint8))
    yield from (np.float32(2), np.str_("s"), np.ma.masked_array([1, 2], [0, 1]))


def others():
    yield from (None, True, -(2**63), 2**80, float("nan"), -0.0, 1j, "", "żółw", "\udc80", b"\0")
    yield from ([], (), {}, [1, True], {(1, 2): {"a": [b"x" * 100_000]}}, bytearray(b"ab"))
    yield from (Point(torch.ones(2), 3), Record(torch.randn(70, 70), {1}), datetime.date.min)
    yield from (collections.OrderedDict(b=1, a=np.ones(2)), Image.new("RGB", (4, 3), "red"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("values", [tensors, arrays, others])
@pytest.mark.parametrize("pickled", [False, True])
def test_values_arrive_as_under_torch(values, pickled):
    def make(kind):
        batches = [Point(value, 0) if pickled else value for value in values()]
        return kind(batches, batch_size=None, collate_fn=identity)

    side_by_side(make, list)


@pytest.mark.parametrize(
    "sample",
    [
        lambda n: (n, n / 2, n > 1, f"s{n}", b"b"),
        lambda n: [np.float32(n), np.float64(n), np.int16(n), np.bool_(n), np.float16(n)],
        lambda n: {
            "a": [np.full((2, 3), n).T, np.array(n)],
            "name": "x",
            3: {"b": torch.tensor(n)},
        },
        lambda n: [torch.full((70, 70), n).to(dtype) for dtype in DTYPES],
        lambda n: torch.rand(5, 4, 3).permute(2, 0, 1),
        lambda n: (torch.empty(0, 2), np.empty(0), (), {}),
        lambda n: Point(torch.rand(80, 80), collections.OrderedDict(k=n)),
        lambda n: (n if n % 2 else n + 0.5, [n] if n % 2 else (n,), True if n % 2 else 3),
        lambda n: torch.ones(2, dtype=torch.float64 if n % 2 else torch.float32),
        lambda n: tv_tensors.Mask(torch.full((2, 2), n)),
    ],
)
def test_default_collate_gives_what_torchs_does(sample):
    side_by_side(lambda kind: kind([sample(n) for n in range(7)], batch_size=3), list)


def through_the_ring(function):
    return next(iter(ours(Calls(function, 1), batch_size=None, collate_fn=identity, num_workers=1)))


def aliased(index):
    tensor, items = torch.arange(10_000.0), [1]
    return [tensor, tensor, tensor[2:], items, items]


def aliased_and_pickled(index):
    return [*aliased(index), Point(0, 0)]


@pytest.mark.parametrize("function", [aliased, aliased_and_pickled])
def test_identity_and_aliasing_survive(function):
    tensor, again, view, items, items_again = through_the_ring(function)[:5]
    assert tensor is again
    assert items is items_again
    view[0] = -1
    assert tensor[2] == -1


def two_tensors_on_one_array(index):
    array = np.zeros(10_000)
    return torch.from_numpy(array), torch.from_numpy(array)


def test_separate_storages_stay_separate():
    first, second = through_the_ring(two_tensors_on_one_array)
    first += 1
    assert not second.any()


def views_of_much_more(index):
    def whole():
        return torch.arange(1e6).reshape(1000, 1000)

    return whole()[3], whole()[:, 5], tv_tensors.Mask(whole()[7:8])


def test_a_view_of_a_much_larger_storage_is_compacted():
    views = through_the_ring(views_of_much_more)
    assert_same(views, views_of_much_more(0))
    assert [view.untyped_storage().nbytes() for view in views] == [4000] * 3


def test_each_tensor_has_an_aligned_storage_of_exact_size():
    for tensor in next(iter(ours([(torch.ones(9001), torch.ones(3), 1)] * 3, batch_size=3))):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor.data_ptr() % 64 == 0
        assert not tensor.is_shared()


def conjugated(index):
    return torch.tensor([1 + 2j]).conj()


def test_a_conjugate_view_keeps_its_values():
    assert through_the_ring(conjugated).item() == 1 - 2j


def test_a_storage_that_the_user_shared_stays_shared():
    shared = torch.zeros(3).share_memory_()
    (batch,) = ours([shared], batch_size=None, num_workers=1)
    batch += 1
    assert shared.sum() == 3


def containing_itself(index):
    batch = [torch.ones(2)]
    batch.append(batch)
    return batch


def test_a_batch_that_contains_itself_arrives():
    batch = through_the_ring(containing_itself)
    assert batch[1] is batch


def nested(depth):
    batch = torch.ones(1)
    for _ in range(depth):
        batch = [batch]
    return batch


def test_deep_nesting_arrives_and_absurd_nesting_raises():
    loader = ours(Calls(nested, 0), sampler=[99, 100, 101, 200, 100_000], batch_size=None)
    loader.collate_fn = identity
    iterator = iter(loader)
    for depth in (99, 100, 101, 200):
        assert_same(next(iterator), nested(depth))
    with pytest.raises(RecursionError):
        next(iterator)


def not_a_leaf(index):
    return torch.ones(2, requires_grad=True) * 2


def test_a_tensor_with_a_history_raises():
    with pytest.raises(RuntimeError, match="non-leaf"):
        through_the_ring(not_a_leaf)


def test_arrays_arrive_in_the_byte_order_that_torch_gives():
    arrays = [np.arange(9000, dtype=">i4"), np.array(["a"], ">U2"), np.ones(2, [("a", ">f8")])]
    side_by_side(lambda kind: kind(arrays, batch_size=3, num_workers=1, collate_fn=list))
