"""The engine's image steps and JPEG decoder, against Pillow itself."""

import io
import os
import random

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from ringloader import _core

# RINGLOADER_IMAGE_SWEEP=1 tries fifty times as many cases, and every colour.
SWEEP = bool(os.environ.get("RINGLOADER_IMAGE_SWEEP"))
CASES = 10_000 if SWEEP else 200
PAD_MODES = {_core.PAD_EDGE: "edge", _core.PAD_REFLECT: "reflect", _core.PAD_SYMMETRIC: "symmetric"}
ENHANCERS = {
    _core.BRIGHTNESS: ImageEnhance.Brightness,
    _core.CONTRAST: ImageEnhance.Contrast,
    _core.SATURATION: ImageEnhance.Color,
}

needs_jpeg = pytest.mark.skipif(_core.jpeg_library() is None, reason="needs libjpeg-turbo")


@pytest.fixture(params=["portable", "fastest"])
def kernels(request):
    _core.use_portable_image_kernels(request.param == "portable")
    yield
    _core.use_portable_image_kernels(False)


def noise(rng, width, height, mode="RGB"):
    return Image.frombytes(mode, (width, height), rng.randbytes(width * height * len(mode)))


def pixels_of(image):
    return _core.Pixels(image.tobytes(), *image.size, len(image.mode))


def in_pillow(image, step):
    match step:
        case _core.CROP, left, top, width, height:
            return image.crop((left, top, left + width, top + height))
        case _core.PAD, left, top, right, bottom, _core.PAD_CONSTANT, *fill:
            fill = tuple(fill[: len(image.mode)])
            return ImageOps.expand(image, (left, top, right, bottom), fill)
        case _core.PAD, left, top, right, bottom, mode, *_:
            widths = [(top, bottom), (left, right)] + [(0, 0)] * (image.mode == "RGB")
            return Image.fromarray(np.pad(np.asarray(image), widths, PAD_MODES[mode]))
        case _core.RESIZE, width, height, resample, vertical_first:
            halfway = (image.width, height) if vertical_first else (width, image.height)
            return image.resize(halfway, resample).resize((width, height), resample)
        case (_core.FLIP_LEFT_RIGHT,):
            return ImageOps.mirror(image)
        case (_core.FLIP_TOP_BOTTOM,):
            return ImageOps.flip(image)
        case _core.HUE, shift if image.mode == "RGB":
            hue, *rest = image.convert("HSV").split()
            return Image.merge("HSV", [hue.point(lambda h: (h + shift) % 256), *rest]).convert(
                "RGB"
            )
        case _core.HUE, _:
            return image
        case _core.GRAYSCALE, channels:
            return image.convert("L").convert("L" if channels == 1 else "RGB")
        case kind, factor:
            return ENHANCERS[kind](image).enhance(factor)


def any_side(rng):
    return rng.randint(1, rng.choice([4, 40, 150]))


def any_step(rng, image):
    width, height = image.size
    corner = rng.randint(-3, width), rng.randint(-3, height)
    padding = [rng.randrange(side) for side in image.size * 2]
    resize = _core.RESIZE, any_side(rng), any_side(rng), rng.randrange(6), rng.random() < 0.5
    factors = [0.0, 1.0, 1e30, rng.uniform(0, 2), rng.uniform(0, 2)]
    return rng.choice(
        [
            (_core.CROP, *corner, rng.randint(1, width), rng.randint(1, height)),
            (_core.PAD, *padding, rng.randrange(4), *rng.randbytes(3)),
            *[resize] * 3,
            (_core.FLIP_LEFT_RIGHT,),
            (_core.FLIP_TOP_BOTTOM,),
            *[(kind, rng.choice(factors)) for kind in ENHANCERS],
            (_core.HUE, rng.randrange(256)),
            (_core.GRAYSCALE, rng.choice([1, 3])),
        ]
    )


def test_any_steps_give_pillows_bytes(kernels):
    for seed in range(CASES):
        rng = random.Random(seed)
        image = noise(rng, any_side(rng), any_side(rng), rng.choice(["L", "RGB", "RGB"]))
        source, steps = pixels_of(image), []
        for _ in range(rng.randint(1, 5)):
            steps.append(any_step(rng, image))
            image = in_pillow(image, steps[-1])
            assert _core.image_to_bytes(source, steps) == image.tobytes(), (seed, steps)


@pytest.mark.parametrize("step", [(_core.HUE, 0), (_core.HUE, 201), (_core.GRAYSCALE, 1)])
def test_colours_become_what_they_do_in_pillow(kernels, step):
    colours = np.arange(0, 1 << 24, 1 if SWEEP else 101, dtype="<u4")
    image = Image.frombytes("RGB", (len(colours), 1), colours.tobytes(), "raw", "RGBX")
    assert _core.image_to_bytes(pixels_of(image), [step]) == in_pillow(image, step).tobytes()


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_table_gives_each_value_its_element(kernels, dtype, channels_last):
    image = noise(random.Random(0), 43, 5)
    table = np.random.default_rng(0).uniform(0, 255, (3, 256)).astype(dtype)
    expected = table[np.arange(3), np.asarray(image)]
    expected = expected if channels_last else expected.transpose(2, 0, 1)
    out = np.zeros(expected.shape, dtype)
    target = _core.ImageTable(table, 3), channels_last, out.ctypes.data, out.nbytes
    assert _core.image_into(pixels_of(image), [], *target)
    assert np.array_equal(out, expected)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_pixels_are_read_in_place(mode):
    image = noise(random.Random(0), 50, 9, mode)
    part = np.asarray(image)[::-2, 3:40]
    assert _core.image_to_bytes(_core.Pixels(part, 37, 5, len(mode)), []) == part.tobytes()
    if hasattr(image, "__arrow_c_array__"):
        source = _core.Pixels(image.__arrow_c_array__()[1], 50, 9, len(mode))
        assert _core.image_to_bytes(source, []) == image.tobytes()


def test_arguments_that_do_not_fit_are_refused():
    source = _core.Pixels(bytes(12), 2, 2, 3)
    for step, words in [
        ((_core.CROP, 0, 0, 0, 1), "at least one pixel"),
        ((_core.CROP, 0, 0, 1), "number of items"),
        ((_core.CROP, 0, 0, 1, 1 << 40), "out of range"),
        ((_core.RESIZE, 1, 1, 6, False), "no such filter"),
        ((_core.CONTRAST, float("nan")), "finite"),
        ((99,), "no such image step"),
    ]:
        with pytest.raises(ValueError, match=words):
            _core.image_to_bytes(source, [step])
    with pytest.raises(ValueError, match="takes 12 bytes, and its target has 11"):
        _core.image_into(source, [], None, False, 0, 11)
    with pytest.raises(ValueError, match="size does not fit"):
        _core.Pixels(bytes(13), 2, 2, 3)
    with pytest.raises(ValueError, match="in one piece"):
        _core.Pixels(np.zeros((2, 4, 3), np.uint8)[:, ::2], 2, 2, 3)


def saved(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def any_jpeg(rng):
    image = noise(rng, any_side(rng), any_side(rng), rng.choice(["L", "RGB", "RGB", "RGB"]))
    options = {"quality": rng.randint(5, 100), "restart_marker_blocks": rng.choice([0, 0, 3])}
    options["optimize"] = rng.random() < 0.5  # It then has Huffman tables of its own.
    return saved(image, subsampling=rng.randrange(len(image.mode)), **options)


def any_crop(rng, jpeg):
    left, top = rng.randrange(jpeg.width), rng.randrange(jpeg.height)
    size = rng.randint(1, jpeg.width - left), rng.randint(1, jpeg.height - top)
    return _core.CROP, left, top, *size


def decoded_by_pillow(file, crop):
    return in_pillow(Image.open(io.BytesIO(file)).convert("RGB"), crop).tobytes()


@needs_jpeg
def test_a_region_of_a_jpeg_is_that_of_the_whole():
    for seed in range(CASES):
        rng = random.Random(seed)
        file = any_jpeg(rng)
        jpeg = _core.Jpeg.open(file)
        for crop in [any_crop(rng, jpeg) for _ in range(3)]:
            assert _core.image_to_bytes(jpeg, [crop]) == decoded_by_pillow(file, crop), (seed, crop)


@needs_jpeg
@pytest.mark.parametrize("quality", [20, 100])
@pytest.mark.parametrize("subsampling", [0, 2])
def test_a_long_scan_with_full_and_empty_blocks_is_read_as_pillow_reads_it(quality, subsampling):
    rng = random.Random(quality)
    image = noise(rng, 400, 300)
    image.paste((200, 30, 90), (90, 60, 250, 200))
    image.paste(noise(rng, 9, 9).resize((200, 150)), (180, 130))
    for optimize in {False, quality < 100}:  # Pillow's buffer is too small for optimised noise.
        file = saved(image, quality=quality, subsampling=subsampling, optimize=optimize)
        jpeg = _core.Jpeg.open(file)
        for crop in [(_core.CROP, 0, 0, 400, 300), *(any_crop(rng, jpeg) for _ in range(5))]:
            assert _core.image_to_bytes(jpeg, [crop]) == decoded_by_pillow(file, crop), crop
        short = _core.Jpeg.open(file[:-40] + file[-2:])
        assert short is None or _core.image_to_bytes(short, []) is None


@needs_jpeg
def test_a_damaged_jpeg_is_declined_or_gives_what_pillow_gives():
    taken = 0
    for seed in range(5 * CASES):
        rng = random.Random(seed)
        file = bytearray(any_jpeg(rng))
        at, marker = rng.randrange(len(file)), bytes([0xFF, rng.randrange(0xC0, 0x100)])
        file[at : at + rng.choice([0, 1, 2, 50])] = rng.choice([b"", rng.randbytes(1), marker])
        jpeg = _core.Jpeg.open(bytes(file))
        if jpeg is None or jpeg.has_metadata or jpeg.width * jpeg.height > 1 << 20:
            continue
        crop = any_crop(rng, jpeg)
        if (ours := _core.image_to_bytes(jpeg, [crop])) is not None:
            taken += 1
            assert ours == decoded_by_pillow(file, crop), seed
    assert taken > CASES / 2


@needs_jpeg
def test_unusual_files_are_left_to_pillow():
    image = noise(random.Random(0), 40, 30)
    whole = saved(image)
    assert not _core.Jpeg.open(whole).has_metadata
    assert _core.Jpeg.open(saved(image, icc_profile=b"profile")).has_metadata
    unusual = [saved(image, progressive=True), saved(image.convert("CMYK")), saved(image, "PNG")]
    for file in [*unusual, b"", whole[:-1], whole[:-20] + b"\xff\xc0" + whole[-20:]]:
        assert _core.Jpeg.open(file) is None
