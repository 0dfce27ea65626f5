"""Folders, caches and streams of images, with workers and without."""

import os
import random
import struct
import warnings
from functools import partial

import pytest
import torch
from pictures import (
    Image,
    all_native,
    encoded,
    generators,
    look,
    needs_decoder,
    noise,
    outcome,
    steps_of,
    torchvision,
    usual,
    v1,
    v2,
)
from PIL import ImageFile
from torch.utils.data import ConcatDataset, IterableDataset, Subset

import ringloader
from ringloader._images import checks, pending
from ringloader._images.findings import DECODING
from support import START_METHODS, Calls, linux_only, ours, seed_everything, theirs

ImageFolder = torchvision.datasets.ImageFolder
WORKERS = pytest.mark.parametrize("workers", [0, pytest.param(2, marks=linux_only)])


def write(root, files):
    for place, (name, data) in enumerate(files.items()):
        (root / str(place // 4)).mkdir(parents=True, exist_ok=True)
        (root / str(place // 4) / f"{place:02} {name}").write_bytes(data)
    return str(root)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    files = {
        f"{index}.jpg": encoded(noise(90 + index, 70, seed=index), subsampling=index % 3)
        for index in range(12)
    }
    return write(tmp_path_factory.mktemp("photos"), files)


@pytest.fixture(scope="module")
def odd_files(tmp_path_factory):
    image = noise(120, 200)
    whole, exif = encoded(image), Image.Exif()
    exif[274] = 6  # The orientation, which ImageFolder ignores.

    def with_segment(marker, data):
        return whole[:2] + marker + struct.pack(">H", len(data) + 2) + data + whole[2:]

    files = {
        "first.jpg": whole,
        "second.jpg": whole,
        "grey.jpg": encoded(image.convert("L")),
        "cmyk.jpg": encoded(image.convert("CMYK")),
        "progressive.JPEG": encoded(image, progressive=True),
        "truncated.jpg": whole[:-900],
        "no end.jpg": whole[:-2],
        "only a header.jpg": whole[:300],
        "stray marker.jpg": whole[:-500] + b"\xff\xc4\x00\x01" + whole[-500:],
        "early end.jpg": whole[:2000] + b"\xff\xd9",
        "zeros.jpg": whole[:1500] + bytes(800) + whole[2300:],
        "more after the end.jpg": whole + b"more",
        "png.jpg": encoded(image.convert("RGBA"), "PNG"),
        "palette.png": encoded(image.convert("P"), "PNG", transparency=3),
        "jpeg.png": whole,
        "empty.jpg": b"",
        "one pixel.jpg": encoded(noise(1, 1)),
        "one row.jpg": encoded(noise(70, 1)),
        "exif.jpg": encoded(image, exif=exif, icc_profile=b"made up", comment=b"hello"),
        "bad exif.jpg": with_segment(b"\xff\xe1", b"Exif\0\0II*\0\x08\0\0\0\x09\0"),
        "short jfif.jpg": with_segment(b"\xff\xe0", b"JFIF\0"),
        "two frames.jpg": encoded(image, "MPO", save_all=True, append_images=[noise(9, 9)]),
        "gone.jpg": whole,
    }
    return write(tmp_path_factory.mktemp("odd"), files)


def both(make, drive=None, **options):
    """Two epochs under each loader, which must give the same. Returns ours."""
    results = []
    for kind in (theirs, ours):
        seed_everything()
        loader = kind(make(kind is ours), **{"batch_size": 4, "shuffle": True, **options})
        results.append(
            (drive(loader) if drive else [look(list(loader)) for _ in "12"], generators())
        )
    assert results[1] == results[0]
    return loader


def one_by_one(loader):
    batches = iter(loader)
    outcomes = [outcome(next, batches) for _ in range(len(loader))]
    return dict(zip(loader.dataset.samples, outcomes, strict=True))


RECIPES = {
    "usual": usual,
    "top": lambda: v1.Compose([v1.Pad((0, 0, 0, 300)), v1.RandomHorizontalFlip(), v1.ToTensor()]),
    "middle": lambda: v2.Compose([v2.CenterCrop(16), v2.RandomVerticalFlip(), v2.PILToTensor()]),
    "image": lambda: v1.Compose([v1.RandomCrop(30), lambda image: str(image.info), len]),
    "nothing": lambda: v1.Compose([v1.RandomHorizontalFlip(), lambda image: image.tobytes()]),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("setting", [None, "truncated", "warning", "limit"])
def test_each_odd_file_gives_or_raises_what_it_does_under_torch(
    odd_files, monkeypatch, recipe, setting
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", setting == "truncated")

    def make(_):
        folder = ImageFolder(odd_files, RECIPES[recipe]())
        folder.samples[-1] = (os.path.join(odd_files, "missing.jpg"), 0)
        return folder

    def drive(loader):
        """The limit is lowered once the kernels are in use."""
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
        list(zip(range(2), loader, strict=False))
        monkeypatch.setattr(
            Image, "MAX_IMAGE_PIXELS", {"warning": 20_000, "limit": 9000}.get(setting)
        )
        return one_by_one(loader)

    steps = steps_of(both(make, drive, batch_size=1, shuffle=False, num_workers=0))
    assert (None in steps[DECODING]) == (ringloader._core.jpeg_library() is not None)


@needs_decoder
@WORKERS
@pytest.mark.parametrize("family", [v1, v2])
def test_a_folder_is_decoded_and_transformed_natively(photos, family, workers):
    loader = both(lambda _: ImageFolder(photos, usual(family), str), num_workers=workers)
    assert steps_of(loader) == all_native(usual(family), decoding=True)
    assert "libjpeg-turbo" in str(loader.stats())


@needs_decoder
@pytest.mark.parametrize("method", [one for one in START_METHODS if one != "fork"])
def test_spawned_workers_run_the_steps_natively(photos, method):
    options = {"batch_size": 4, "num_workers": 1, "multiprocessing_context": method}
    seed_everything()
    loader = ours(ImageFolder(photos, usual()), **options)
    got = look(list(loader))
    assert steps_of(loader) == all_native(usual(), decoding=True)
    loader.close()
    seed_everything()
    assert got == look(list(theirs(ImageFolder(photos, usual()), batch_size=4, num_workers=1)))


def test_a_stock_loader_under_the_patch_runs_the_steps_natively(photos):
    with ringloader.patch():
        loader = torch.utils.data.DataLoader(ImageFolder(photos, usual()), 4)
        list(loader)
    assert steps_of(loader)["RandomResizedCrop"] == [None]


def test_without_the_decoder_pillow_decodes_and_stats_say_so(photos, monkeypatch):
    monkeypatch.setattr(ringloader._core, "jpeg_library", lambda: None)
    loader = both(lambda _: ImageFolder(photos, usual()), num_workers=0)
    assert steps_of(loader)["RandomResizedCrop"] == [None]
    assert "libjpeg-turbo is missing" in str(loader.stats())


class Renamed(ImageFolder):
    def __getitem__(self, index):
        return dict(zip(("image", "label"), super().__getitem__(index), strict=True))


class Undecided(ImageFolder):
    choices = usual(), usual(v2)
    transform = property(lambda self: random.choice(self.choices), lambda self, value: None)


def upside_down(path):
    return Image.open(path).rotate(180)


WRAPPED = {
    "subset": lambda root: Subset(ImageFolder(root, usual()), [7, 1, 2, 2, 9]),
    "concatenated": lambda root: ConcatDataset([ImageFolder(root, usual())] * 2),
    "subclass": lambda root: Renamed(root, usual()),
    "property": Undecided,
    "loader": lambda root: ImageFolder(root, usual(), loader=upside_down),
    "step first": lambda root: ImageFolder(root, v1.Compose([v1.RandAugment(), usual()])),
    "step last": lambda root: ImageFolder(
        root, v1.Compose([*usual().transforms, v1.RandomErasing()])
    ),
    "bytes": lambda root: ImageFolder(
        root, v1.Compose([v1.RandomResizedCrop(9), v1.PILToTensor()])
    ),
    "grey": lambda root: ImageFolder(
        root, v1.Compose([v1.RandomResizedCrop(9), v1.Grayscale(), v1.ToTensor()])
    ),
}


@WORKERS
@pytest.mark.parametrize("name", WRAPPED)
def test_other_folders_give_torchs_batches(photos, name, workers):
    loader = both(lambda _: WRAPPED[name](photos), num_workers=workers)
    assert steps_of(loader)["RandomResizedCrop"] == [None]


@WORKERS
def test_a_collate_fn_sees_torchvisions_samples(photos, workers):
    both(lambda _: ImageFolder(photos, usual(v2)), collate_fn=look, num_workers=workers)


@pytest.mark.parametrize("name", ["open", "pil_loader"])
def test_a_replaced_way_to_open_files_is_used(photos, monkeypatch, name):
    stock = Image.open
    owner = Image if name == "open" else torchvision.datasets.folder
    monkeypatch.setattr(owner, name, lambda file: stock(file).rotate(180))
    loader = both(lambda _: ImageFolder(photos, usual()), num_workers=0)
    assert "has replaced" in steps_of(loader)[DECODING][0]


def test_images_of_unequal_sizes_raise_torchs_error(photos):
    compose = v1.Compose([v1.RandomVerticalFlip(), v1.ToTensor()])
    both(lambda _: ImageFolder(photos, compose), one_by_one_batch, num_workers=0)


def one_by_one_batch(loader):
    batches = iter(loader)
    outcomes = [outcome(next, batches) for _ in range(len(loader))]
    assert all("equal size" in result[1] for result, *_ in outcomes)
    return outcomes


@WORKERS
def test_a_bad_file_leaves_no_gap_in_its_batch(odd_files, workers):
    folder = ImageFolder(odd_files, v1.Compose([v1.CenterCrop(8), v1.ToTensor()]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loader = ours(folder, batch_size=6, num_workers=workers, max_bad_samples=20)
        got = torch.cat([images for images, _ in loader])
        bad = {index for index, _ in loader.stats().bad_samples}
        expected = [folder[index][0] for index in range(len(folder)) if index not in bad]
    assert 3 < len(bad) < 10
    assert torch.equal(got, torch.stack(expected))


def count_calls(monkeypatch, owner, name, path):
    """Gives a function that counts the calls, forked workers' too."""
    stock = getattr(owner, name)

    def counted(*arguments, **keywords):
        with open(path, "a") as file:
            file.write(".")
        return stock(*arguments, **keywords)

    path.touch()
    monkeypatch.setattr(owner, name, counted)
    return lambda: len(path.read_text())


@WORKERS
def test_the_checks_run_in_a_loaders_first_epoch_alone(photos, monkeypatch, tmp_path, workers):
    calls = count_calls(monkeypatch, checks, "_noise", tmp_path / "probes")
    samples = count_calls(monkeypatch, checks, "_both_ways", tmp_path / "samples")
    loader = ours(ImageFolder(photos, usual()), batch_size=2, num_workers=workers)
    list(loader)
    first = calls(), samples()
    list(loader)
    assert min(first) > 0
    assert (calls(), samples()) == first


@pytest.mark.parametrize("cached", [False, True])
def test_images_are_written_straight_into_the_batch(photos, monkeypatch, cached):
    targets, write = [], pending.PendingImage.write

    def noting(image, table, channels_last, tensor):
        targets.append(tensor.data_ptr())
        write(image, table, channels_last, tensor)

    dataset = ImageFolder(photos, usual())
    if cached:
        dataset = ringloader.CachedDataset(ImageFolder(photos), usual(), field=0)
    loader = ours(dataset, batch_size=4, num_workers=0)
    list(loader)
    monkeypatch.setattr(pending.PendingImage, "write", noting)
    batches = [images for images, _ in loader]
    # A batch's first image is copied, since it decides the shape.
    assert {row.data_ptr() for images in batches for row in images[1:]} <= set(targets)


@WORKERS
@pytest.mark.parametrize("recipe", ["usual", "v2", "image", "step first"])
def test_a_cache_with_a_field_gives_the_folders_batches(photos, workers, recipe):
    steps = {**RECIPES, "v2": lambda: usual(v2)}
    steps["step first"] = lambda: v1.Compose([v1.RandomInvert(), *usual().transforms])

    def make(is_ours):
        if is_ours:
            return ringloader.CachedDataset(ImageFolder(photos), steps[recipe](), field=0)
        return ImageFolder(photos, steps[recipe]())

    loader = both(make, num_workers=workers)
    assert loader.dataset.cache_info().hits == 12
    assert [None] in steps_of(loader).values()


def test_a_cache_calls_a_compose_whose_call_is_replaced_later(photos, monkeypatch):
    def make(is_ours):
        monkeypatch.undo()
        if is_ours:
            return ringloader.CachedDataset(ImageFolder(photos), steps, field=0)
        return ImageFolder(photos, steps)

    def drive(loader):
        first = look(list(loader))
        batches = iter(loader)
        second = look(next(batches))
        monkeypatch.setattr(v2.Compose, "__call__", lambda self, image: -self.forward(image))
        return first, second, look(list(batches))

    steps = usual(v2)
    both(make, drive, num_workers=0)


@WORKERS
@pytest.mark.parametrize("outer", ["folder", "cache"])
def test_another_cache_with_the_same_steps_gives_finished_images(photos, workers, outer):
    steps = v1.Compose([v1.CenterCrop(8), v1.ToTensor()])

    def make(is_ours):
        if not is_ours:
            return ImageFolder(photos, steps, partial(doubled, ImageFolder(photos, steps)))
        partner = partial(doubled, ringloader.CachedDataset(ImageFolder(photos), steps, field=0))
        if outer == "folder":
            return ImageFolder(photos, steps, partner)
        return ringloader.CachedDataset(ImageFolder(photos, None, partner), steps, field=0)

    def doubled(dataset, label):
        return dataset[label][0] * 2

    both(make, num_workers=workers)


class Halving(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value / 2 if torch.is_tensor(value) else value)


@pytest.mark.parametrize("kind", [dict, Halving])
def test_a_large_batch_from_a_cache_is_whole_for_any_class_of_sample(kind):
    samples = [kind(image=noise(30, 20, seed=index), label=index) for index in range(40)]

    def transformed(index):
        sample = kind(samples[index])
        sample["image"] = usual()(sample["image"])
        return sample

    def make(is_ours):
        if is_ours:
            return ringloader.CachedDataset(samples, usual(), field="image")
        return Calls(transformed, len(samples))

    both(make, batch_size=40, num_workers=0)


def test_a_cached_image_is_read_in_place(photos, monkeypatch):
    cached = ringloader.CachedDataset(ImageFolder(photos), usual(), field=0)
    loader = ours(ConcatDataset([cached]), batch_size=4, num_workers=0)
    list(loader)
    batches = iter(loader)
    next(batches)
    monkeypatch.setattr(Image.Image, "__init__", None)  # No PIL image can be made.
    assert len(list(batches)) == 2


class Frames(IterableDataset):
    steps = usual()

    def __iter__(self):
        return (self.steps(noise(30, 30, seed=index)) for index in range(6))


@WORKERS
def test_a_stream_runs_the_steps_natively(workers):
    loader = both(lambda _: Frames(), shuffle=False, num_workers=workers)
    assert steps_of(loader) == all_native(usual())


@WORKERS
def test_steps_that_are_edited_between_epochs_hold(photos, workers):
    def drive(loader):
        epochs = []
        for size in (8, 12, 8):
            loader.dataset.transform.transforms[0].size = (size, size)
            epochs.append(look(list(loader)))
        return epochs

    loader = both(lambda _: ImageFolder(photos, usual()), drive, num_workers=workers)
    assert steps_of(loader)["RandomResizedCrop"] == [None]


def test_stats_and_profile_say_what_ran_natively(photos):
    compose = v1.Compose([*usual().transforms, v1.RandomErasing()])
    loader = ours(ImageFolder(photos, compose), batch_size=2)
    list(loader)
    for report in (loader.stats(), ringloader.profile(loader, batches=2)):
        assert ("RandomResizedCrop", None) in report.image_steps
        assert "RandomErasing: it has no kernel" in str(report)
        assert "RandomErasing: it has no kernel" in report._repr_html_()
