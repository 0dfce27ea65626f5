"""What the tests of image steps share."""

import io
import random
import warnings
import zlib

import numpy as np
import pytest
import torch

import ringloader
from ringloader._images.findings import DECODING
from support import Calls, bits, identity, ours, seed_everything, theirs

Image = pytest.importorskip("PIL.Image")
torchvision = pytest.importorskip("torchvision")
v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
needs_decoder = pytest.mark.skipif(
    ringloader._core.jpeg_library() is None, reason="it needs libjpeg-turbo"
)


def noise(width, height, mode="RGB", seed=0):
    pixels = np.random.default_rng([seed, width, height]).integers(256, size=(height, width, 4))
    image = Image.fromarray(pixels.astype(np.uint8))
    image = image if mode == "RGBA" else image.convert("RGB").convert(mode)
    image.info["origin"] = seed
    return image


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def usual(family=v1, size=24):
    to_floats = [v1.ToTensor()]
    if family is v2:
        to_floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    steps = [family.RandomResizedCrop(size), family.RandomHorizontalFlip(), *to_floats]
    return family.Compose([*steps, family.Normalize(MEAN, STD)])


def look(value):
    """All that a program can see of a result, in a form that can be compared."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.stride(), zlib.crc32(bits(value))
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, zlib.crc32(value.tobytes())
    if isinstance(value, dict):
        return {key: look(item) for key, item in value.items()}
    return [look(item) for item in value] if isinstance(value, (list, tuple)) else value


def generators():
    return zlib.crc32(torch.get_rng_state().numpy()), hash(random.getstate()[1])


def outcome(function, *arguments):
    """The result or the error, the warnings, and the generators afterwards."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = look(function(*arguments))
        except Exception as error:
            result = type(error), str(error).partition("\nThe dataset raised")[0]
    return result, {str(warning.message) for warning in caught}, generators()


def each_sample(make, count=6):
    """`make()(index)` must give the same under either loader. Returns `steps_of` ours."""
    results = []
    for kind in (theirs, ours):
        seed_everything()
        function = make()
        dataset = Calls(lambda index, function=function: outcome(function, index), count)
        loader = kind(dataset, batch_size=2, num_workers=0, collate_fn=identity)
        results.append([sample for batch in loader for sample in batch])
    for index, (expected, got) in enumerate(zip(*results, strict=True)):
        assert got == expected, f"sample {index}"
    return steps_of(loader)


def steps_of(loader):
    """For each step, None if it has run natively, and the reasons why it has not."""
    found = {}
    for name, reason in ringloader.stats(loader).image_steps:
        found.setdefault(name, []).append(reason)
    return found


def all_native(compose, decoding=False):
    names = [type(step).__name__ for step in compose.transforms]
    return {name: [None] for name in [*names, *[DECODING] * decoding]}


def on_noise(compose, mode="RGB"):
    return lambda index: compose(noise(40 + index, 36, mode, index))
