"""CachedDataset with torch. The oracle is `transform(dataset[index])` under torch's loader."""

import collections
import copy
import io
import itertools
import os
import pickle
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from torch.utils.data import Subset
from torchvision import tv_tensors

from ringloader import CachedDataset, ThreadedDataset
from ringloader._cache import images
from support import (
    QUICK,
    Calls,
    Stream,
    assert_same,
    draws,
    identity,
    large,
    linux_only,
    ours,
    seed_everything,
    theirs,
    two_epochs,
)

pytestmark = pytest.mark.filterwarnings("error:CachedDataset")
Pair = collections.namedtuple("Pair", "first second")


def add_noise_in_place(tensor):
    return tensor.add_(torch.rand(1))


def noisy_large(index):
    return add_noise_in_place(large(index))


def each_way(sample):
    """The sample from a miss, from a hit, and from a cache that is full."""
    cached, full = CachedDataset([sample]), CachedDataset([sample], max_bytes=0)
    copies = [cached[0], cached[0], full[0]]
    assert (cached.cache_info()[:3], full.cache_info()[:4]) == ((1, 1, 1), (0, 1, 0, 0))
    return copies


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        (ours, {"num_workers": 0}),
        (ours, {}),
        (ours, {"persistent_workers": True}),
        (ours, {"num_workers": 1, "multiprocessing_context": "spawn"}),
        (theirs, {}),
    ],
)
def test_batches_are_torchs_and_each_sample_is_loaded_once(loader, options):
    cached = CachedDataset(Calls(large, 12), add_noise_in_place)
    options = {"batch_size": 4, "shuffle": True, **options}
    seed_everything()
    expected = two_epochs(theirs(Calls(noisy_large, 12), **options)), draws()
    seed_everything()
    assert_same((two_epochs(loader(cached, **options)), draws()), expected)
    list(ours(Subset(cached, [3, 5]), multiprocessing_context=QUICK))
    assert cached.cache_info()[:3] == (14, 12, 12)


def with_attribute(value):
    value.spacing = (1.0, 2.0)
    return value


class Labelled(np.ndarray):
    pass


GRID = np.arange(24 * 30, dtype=np.float32).reshape(24, 30)
VIEWS = {
    "transposed": lambda grid: grid.T,
    "permuted": lambda grid: grid.reshape(4, 6, 30).swapaxes(0, 1),
    "every other": lambda grid: grid[:, ::2],
    "a column": lambda grid: grid[:, 3],
    "a crop": lambda grid: grid[2:5, 7:9],
    "a new axis": lambda grid: grid[None, 3],
    "no axis": lambda grid: grid[1, 2, ...],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides_are_kept(view):
    array, tensor = view(GRID), view(torch.tensor(GRID))
    for got in each_way((array, tensor)):
        assert_same(got, (array, tensor))
        assert (got[0].strides, got[1].stride()) == (array.strides, tensor.stride())


def test_reversed_and_broadcast_views_are_kept():
    sample = GRID[::-1, ::-7], np.broadcast_to(GRID[0].copy(), (5, 30)), torch.ones(3).expand(9, 3)
    for got in each_way(sample):
        assert all(map(np.array_equal, got[:2], sample)) and got[2].equal(sample[2])
        assert [got[0].strides, got[1].strides] == [sample[0].strides, (0, 4)]
        assert (got[1].flags.writeable, got[2].stride()) == (False, (0, 1))


def test_a_view_of_a_far_larger_array_costs_its_own_size_and_stays_a_view():
    table = torch.arange(4_000_000.0).reshape(100, 40_000)
    sample = table[:, 5], table[:, 10:20].T
    cached = CachedDataset([sample])
    for got in cached[0], cached[0]:
        assert all(map(torch.equal, got, sample))
        assert not got[0].is_contiguous() and got[1].stride() == (1, 11)
    assert cached.cache_info().bytes < 6000


def test_kinds_of_values_are_kept():
    sample = {
        "tensors": [
            *(torch.ones(2, 3, dtype=dtype) for dtype in (torch.bfloat16, torch.bool)),
            torch.empty(0, 4),
            torch.ones(2, requires_grad=True),
            torch.nn.Parameter(torch.ones(2)),
            torch.tensor([1j]).conj(),
            torch.eye(3).to_sparse(),
            torch.arange(400_000.0).bfloat16().repeat(2),
        ],
        "arrays": [
            np.array(["a", "bc"]),
            np.array([1, 2], ">i4"),
            np.array([(1, 2.0)], np.dtype("i1,f8", align=True)),
            np.array(["2020-01-01"], "M8[D]"),
            np.array([{"a": 1}, None]),
            np.empty((0, 2)),
            np.frombuffer(b"read only", np.uint8),
            np.ma.array([1, 2], mask=[0, 1]),
        ],
        "others": Pair(np.float32(1), {1j, b"x", 2**80}),
    }
    for got in each_way(sample):
        assert_same(got, sample)
        assert got["arrays"][1].dtype.byteorder == ">"


def test_subclasses_and_attributes_are_kept():
    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYWH", canvas_size=(8, 9))
    image = tv_tensors.Image(torch.ones(4, 5, 3).permute(2, 0, 1))
    sample = boxes, image, with_attribute(torch.ones(2)), with_attribute(GRID.view(Labelled))
    for got in each_way(sample):
        assert_same(got, sample)
        assert (got[0].format, got[0].canvas_size) == (boxes.format, (8, 9))
        assert got[1].stride() == image.stride()
        assert got[2].spacing == got[3].spacing == (1.0, 2.0)


@pytest.mark.parametrize("length", [10, 1_000_000])
def test_parts_that_share_memory_still_do_and_edits_stay_private(length):
    tokens = torch.zeros(length)
    for got in each_way([tokens, tokens, tokens[1:], tokens.numpy()[::2]]):
        assert got[0] is got[1] and not got[0].any()
        got[2][1] = 7
        assert got[0][2] == got[3][1] == 7
    assert not tokens.any()


def test_a_small_sample_can_be_resized_in_place():
    for tensor, array in each_way((torch.ones(2), np.ones(2))):
        array.resize(9, refcheck=False)
        assert len(tensor.resize_(9)) == len(array) == 9


def picture(mode):
    return Image.fromarray(np.arange(180, dtype=np.uint8).reshape(6, 10, 3)).convert(mode)


def assert_same_image(got, expected):
    assert got.tobytes() == expected.tobytes()
    assert type(got) is type(expected)
    for name in ("mode", "size", "info", "format"):
        assert getattr(got, name) == getattr(expected, name)
    assert got.getpalette(None) == expected.getpalette(None)
    assert dict(got.getexif()) == dict(expected.getexif())
    assert got.convert("RGBA").tobytes() == expected.convert("RGBA").tobytes()
    got.load()[0, 0] = got.getpixel((3, 3))


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I", "F", "I;16"])
def test_images_are_kept(mode):
    image = picture("L" if mode == "I;16" else mode).convert(mode)
    image.info["dpi"] = (3, 4)
    if mode == "P":
        image.putpalette(list(range(256)) * 4, "RGBA")
    for got in each_way(image):
        assert_same_image(got, image)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "TIFF", "BMP", "WEBP"])
def test_an_image_that_was_only_opened_is_stored_whole(kind, tmp_path):
    path = tmp_path / "image"
    picture("P" if kind in ("PNG", "GIF") else "RGB").save(path, kind, transparency=3)
    file = path.read_bytes()
    cached = CachedDataset(Calls(lambda _: Image.open(path), 1))
    assert_same_image(cached[0], Image.open(io.BytesIO(file)))
    hit = cached[0]
    path.write_bytes(b"")
    assert_same_image(hit, Image.open(io.BytesIO(file)))
    assert len(list(ImageSequence.Iterator(hit))) == cached.cache_info().hits == 1


@pytest.mark.parametrize("kind", ["GIF", "MPO", "ICO"])
@pytest.mark.parametrize("is_closed", [False, True])
def test_still_pictures_in_formats_of_several_frames_are_stored(kind, is_closed, tmp_path):
    photo, path = picture("RGB").resize((32, 32)), tmp_path / "image"
    more = {"save_all": True, "append_images": [picture("RGB")]} if kind == "MPO" else {}
    photo.save(path, kind, disposal=2, **more)

    def load(_):
        if not is_closed:
            return Image.open(path)
        with Image.open(path) as image:
            image.load()
        return image

    cached = CachedDataset(Calls(load, 1))
    for got in cached[0], cached[0]:
        assert got.convert("RGB").tobytes() == load(0).convert("RGB").tobytes()
    assert cached.cache_info().hits == 1
    if kind == "MPO" and not is_closed:
        got.seek(1)
        assert got.convert("RGB").size == (10, 6)


def test_steps_on_pixels_read_the_cache_in_place(monkeypatch):
    monkeypatch.setattr(images, "steps_on_pixels", lambda transform, dataset: identity)
    photo, mask = picture("RGB"), picture("P")
    photo.info["dpi"] = (3, 4)
    cached = CachedDataset([(photo, 1), (photo, mask), (photo, photo), (mask, 1)], str, field=0)
    assert not any(isinstance(part, images.Pixels) for sample in cached for part in sample)
    (pixels, label), *others = cached
    assert not any(isinstance(part, images.Pixels) for sample in others for part in sample)
    assert np.shares_memory(pixels.array, cached[0][0].array) and not pixels.array.flags.writeable
    cached.clear()
    assert (pixels.mode, pixels.info, label) == ("RGB", photo.info, 1)
    assert np.array_equal(pixels.array, photo)
    assert_same_image(pixels.to_image(), photo)


@pytest.mark.parametrize("check", [True, False])
def test_the_error_of_an_image_that_was_only_opened_passes_through(check):
    file = io.BytesIO()
    picture("RGB").save(file, "PNG")
    start = file.getvalue().index(b"IDAT") + 4
    broken = file.getvalue()[:start] + bytes(8) + file.getvalue()[start + 8 :]
    cached = CachedDataset(Calls(lambda _: Image.open(io.BytesIO(broken)), 1), check=check)
    with pytest.raises(OSError, match="broken data stream"):
        cached[0]


@pytest.mark.frameworks
def test_monais_tensors_and_tokenizers_results_are_kept():
    monai, tokenizers = pytest.importorskip("monai"), pytest.importorskip("tokenizers")
    scan = monai.data.MetaTensor(torch.ones(1, 4, 5), meta={"name": "a"})
    scan = monai.transforms.Flip(0)(scan)
    for got in each_way(scan):
        assert_same([got, got.affine], [scan, scan.affine])
        assert (got.meta["name"], len(got.applied_operations)) == ("a", 1)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    pairs = CachedDataset(Calls(lambda _: tokenizer.encode("a", "b"), 20))
    assert [pair.ids for pair in [*pairs, *pairs]] == [[0, 1]] * 40


def test_samples_that_cannot_be_stored_are_loaded_each_time_with_one_warning():
    weight, frames = torch.ones(1, requires_grad=True), io.BytesIO()
    picture("L").save(frames, "TIFF", save_all=True, append_images=[picture("L")])
    samples = [threading.Lock(), weight * 2, torch.empty(1, device="meta"), Image.open(frames), 5]
    cached = CachedDataset(samples)
    with pytest.warns(RuntimeWarning, match="cannot store sample 0.*lock") as caught:
        assert all(cached[index % 5] is samples[index % 5] for index in range(10))
    assert (len(caught), cached.cache_info()[:3]) == (1, (1, 9, 1))


def test_indices_are_a_lists():
    cached = CachedDataset(Calls(lambda index: (index, type(index)), 3))
    keys = [-1, np.int8(2), torch.tensor(2), np.uint64(2)]
    assert [cached[key] for key in keys] == [(2, int)] * 4
    assert len(list(cached)) == 3 and isinstance(cached + cached, torch.utils.data.ConcatDataset)
    for key in 3, -4, 2**70:
        with pytest.raises(IndexError, match="3 samples"):
            cached[key]
    for key in "a", 1.0, slice(2), [0, 1], torch.tensor([0, 1]):
        with pytest.raises(TypeError, match="indices must be integers"):
            cached[key]


def test_bad_arguments_are_named():
    for kind, stream in itertools.product((CachedDataset, ThreadedDataset), (Stream(1), iter([]))):
        with pytest.raises(TypeError, match="map-style"):
            kind(stream)
    with pytest.raises(TypeError, match="transform"):
        CachedDataset([], 5)
    with pytest.raises(TypeError, match="max_bytes"):
        CachedDataset([], max_bytes="1 GB")
    with pytest.raises(ValueError, match="max_bytes"):
        CachedDataset([], max_bytes=-1)


def test_errors_pass_through_and_are_not_cached():
    files = {}
    cached = CachedDataset(Calls(files.__getitem__, 1))
    with pytest.raises(KeyError):
        cached[0]
    files[0] = "there"
    assert cached[0] == "there"


def test_a_new_transform_keeps_the_cache_and_a_new_dataset_or_a_copy_does_not():
    cached = CachedDataset([1, 2], max_bytes=1e6)
    cached[0]
    cached.transform = str
    assert (cached[0], cached.cache_info().hits) == ("1", 1)
    for other in pickle.loads(pickle.dumps(cached)), copy.deepcopy(cached):
        assert (other.cache_info(), other[1]) == ((0, 0, 0, 0, 1_000_000), "2")
    cached.dataset = [3]
    assert list(cached) == ["3"]


class PadsItsBatches(list):
    def __getitems__(self, indices):
        return [self[index].ljust(max(len(self[other]) for other in indices)) for index in indices]


def test_a_stored_sample_does_not_depend_on_the_batch_that_asked_for_it():
    words = ["a"] * 40 + ["bcd"]
    cached = CachedDataset(PadsItsBatches(words))
    assert cached.__getitems__(range(40)) + cached.__getitems__([40]) == words
    cached.clear()
    assert cached.__getitems__(range(41)) == list(cached) == words


def test_the_misses_of_a_batch_go_to_a_threaded_dataset_together():
    together = threading.Barrier(3, timeout=30)
    source = Calls(lambda index: (index in (0, 2, 8) and together.wait(), large(index))[1], 9)
    cached = CachedDataset(ThreadedDataset(source), lambda row: int(row.add_(1)[0]), check=False)
    cached[1]
    assert cached.__getitems__([0, 1, 2, 0, -1]) == [1, 2, 3, 1, 9]


def test_none_is_not_stored():
    failures = [None]
    cached = CachedDataset(
        Calls(lambda index: failures.pop() if failures else (index,), 1), str, field=0
    )
    assert [cached[0], cached[0], cached[0], cached.cache_info().hits] == [None, ("0",), ("0",), 1]


@pytest.mark.parametrize("kind", [CachedDataset, ThreadedDataset])
def test_a_subclasss_getitem_is_not_skipped(kind):
    class Negated(kind):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert next(iter(ours(Negated(Subset([1, 2], [0, 1])), batch_size=2))).tolist() == [-1, -2]


DRAWS = {
    "torch's": lambda: torch.rand(1),
    "NumPy's": np.random.rand,
    "Python's": random.random,
}


@pytest.fixture(params=["alone", "beside an idle thread"])
def company(request):
    done = threading.Event()
    thread = threading.Thread(target=int if request.param == "alone" else done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


@pytest.mark.parametrize("name", DRAWS)
def test_a_dataset_that_always_draws_raises_even_if_that_changes_nothing(name, company):
    source = Calls(lambda index: (DRAWS[name](), index)[1], 100)
    with pytest.raises(RuntimeError, match=f"{name} global.*`transform`"):
        CachedDataset(source)[0]
    assert list(CachedDataset(source, check=False)) == list(range(100))


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("damaged", [0, 20])
def test_a_load_that_draws_is_not_stored_and_the_draws_are_the_plain_datasets(name, damaged):
    source = Calls(lambda index: float(DRAWS[name]()) if index == damaged else index, 60)
    cached, results = CachedDataset(source), []
    for dataset in source, cached:
        seed_everything()
        results.append([[dataset[index] for index in range(60)] for _ in range(12)] + [draws()])
    assert results[0] == results[1] and cached.cache_info().samples == 59


def test_taking_numpys_spare_normal_draw_is_a_draw():
    cached = CachedDataset(Calls(lambda index: index == 20 and 0 * np.random.randn(), 21))
    np.random.seed(0)
    np.random.randn()
    list(cached)
    assert cached.cache_info().samples == 20


class SeldomFlipped(list):
    def __init__(self, make):
        super().__init__(range(30))
        self.make, self.steps = make, []

    def __getitem__(self, index):
        self.steps = self.steps or [{"generator": self.make(0)}]
        return -index if self.steps[0]["generator"].random() < 0.001 else index


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_private_generator_is_named_also_if_the_first_load_makes_it(make):
    with pytest.raises(RuntimeError, match=r"dataset.steps\[0\]\['generator'\]"):
        CachedDataset(SeldomFlipped(make))[0]


def test_seeding_a_global_generator_for_each_sample_raises(company):
    with pytest.raises(RuntimeError, match="NumPy's"):
        list(CachedDataset(Calls(np.random.seed, 10)))


def test_differing_results_raise_until_the_cache_is_cleared():
    flips = itertools.cycle([0, 0, 0, 0, 0, 1])
    cached = CachedDataset(Calls(lambda index: {"x": torch.full((3,), next(flips))}, 9))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="two different results for sample 2"):
            list(cached)
    flips = itertools.repeat(0)
    cached.clear()
    assert len(list(cached)) == 9


def test_the_check_draws_nothing_and_loads_at_most_16_samples_twice():
    calls = []
    seed_everything()
    expected = draws()
    seed_everything()
    list(CachedDataset(Calls(lambda index: calls.append(index) or float("nan"), 3000)))
    assert draws() == expected
    assert 3000 < len(calls) <= 3016


def test_another_threads_draws_raise_nothing():
    done, pause = threading.Event(), threading.Event()

    def draw():
        while not done.wait(0.0002):
            draws()

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        cached = CachedDataset(Calls(lambda index: pause.wait(0.002) or index, 50))
        assert list(cached) == list(cached) == list(range(50))
    finally:
        done.set()
        thread.join()
    assert cached.cache_info().hits > 40


def test_randomness_is_caught_in_workers_and_in_threads():
    source = ThreadedDataset(Calls(identity, 8), lambda index: index + 0 * random.random())
    with pytest.raises(RuntimeError, match="Python's global"):
        list(ours(CachedDataset(source), batch_size=4))


def test_default_caches_are_divided_among_a_machines_ranks(monkeypatch):
    whole = CachedDataset([])
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    limits = [
        cached([]).cache_info().max_bytes for cached in (CachedDataset, CachedDataset.per_machine)
    ]
    assert limits == [whole.cache_info().max_bytes // 4, whole.cache_info().max_bytes]


@linux_only
def test_a_forked_childs_sample_outlives_the_parents_clear():
    cached = CachedDataset(Calls(lambda index: np.full(2**20, index + 1), 2))
    sample = cached[0]
    cleared, tell = os.pipe()
    if (child := os.fork()) == 0:
        os.read(cleared, 1)
        os._exit(int((sample != 1).any()))
    del sample
    cached.clear()
    cached[1]
    os.write(tell, b"x")
    assert os.waitpid(child, 0)[1] == 0
    os.close(cleared), os.close(tell)


@linux_only
@pytest.mark.parametrize("when", ["at the start", "later"])
def test_a_refusal_by_the_os_gives_uncached_samples_and_one_warning(when):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        made = CachedDataset(Calls(large, 3)) if when == "later" else None
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            cached = made or CachedDataset(Calls(large, 3))
            samples = two_epochs(cached)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(samples, two_epochs([large(index) for index in range(3)]))
    assert ["shared memory" in str(warning.message) for warning in caught] == [True]
    assert cached.cache_info()[:4] == (0, 6, 0, 0)


@linux_only
def test_a_rank_keeps_the_cache_after_the_first_has_exited(run, environment, tmp_path):
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    run(f"""
        import contextlib
        import torch.distributed as dist
        from ringloader import CachedDataset
        from support import *

        def share(rank):
            dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
            cached = CachedDataset.per_machine(Calls(large, 8))
            with pytest.raises((ValueError, RuntimeError), match="same dataset on every rank"):
                CachedDataset.per_machine(range(rank))
            with pytest.warns(match="cache of its own") if rank else contextlib.nullcontext():
                shard = CachedDataset.per_machine([rank])
            for _ in range(2):
                dist.barrier()
                assert shard[0] == rank
            dist.destroy_process_group()
            return cached

        if (first := os.fork()) == 0:
            list(torch.utils.data.Subset(share(0), range(5)))
            sys.exit()
        cached = share(1)
        assert os.waitpid(first, 0)[1] == 0
        assert all(is_large(batch, index) for index, batch in enumerate(ours(cached)))
        assert cached.cache_info()[:3] == (5, 8, 8)
    """)


def test_two_default_caches_reach_one_spawned_worker():
    both = CachedDataset([1, 2]) + CachedDataset([3])
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "spawn"}
    with ours(both, **options) as loader:
        assert list(loader) == [1, 2, 3]
    assert [cache.cache_info().samples for cache in both.datasets] == [2, 1]
