"""Random recipes give what their libraries give. RINGLOADER_IMAGE_RECIPES sets their number."""

import os
import random
import warnings

import numpy as np
import pytest
import torch
from pictures import MEAN, STD, Image, all_native, each_sample, noise, on_noise, usual, v1, v2

from ringloader import _core
from ringloader._images.checks import DIFFERS, UNCHECKED

RECIPES = int(os.environ.get("RINGLOADER_IMAGE_RECIPES", "25"))
FILTERS = [v1.InterpolationMode(name) for name in ("nearest", "nearest-exact", "bilinear")]
FILTERS += [v1.InterpolationMode(name) for name in ("bicubic", "box", "hamming", "lanczos")]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int16, torch.uint8]
MODES = ["RGB"] * 8 + ["L"] * 4 + ["RGBA", "LA", "P", "1", "CMYK", "I", "F"]


@pytest.fixture(params=["vectorised", "portable"])
def kernels(request):
    _core.use_portable_image_kernels(request.param == "portable")
    yield request.param
    _core.use_portable_image_kernels(False)


def size(rng):
    side = lambda: rng.choice([1, 2, 16, 16, rng.randint(3, 48), rng.randint(3, 48)])  # noqa: E731
    return side() if rng.random() < 0.5 else (side(), side())


def padding(rng):
    return [rng.randint(0, 6) for _ in range(rng.choice([1, 2, 4]))] if rng.random() < 0.7 else 3


def border(rng):
    return {
        "fill": rng.choice([0, 200, 17.9, (9,), (1, 128, 255)]),
        "padding_mode": rng.choice(["constant", "constant", "edge", "reflect", "symmetric"]),
    }


def resize(rng, family):
    wanted, options = size(rng), {"interpolation": rng.choice([*FILTERS, 3])}
    if type(wanted) is int and rng.random() < 0.4:
        options["max_size"] = wanted + rng.randint(1, 9)
        wanted = None if family is v2 and rng.random() < 0.3 else wanted
    return family.Resize(wanted, **options)


def box_ranges(rng):
    scale = rng.choice([(0.08, 1.0), (0.001, 0.01), (0.9, 2), (1, 1)])
    return scale, rng.choice([(3 / 4, 4 / 3), (1, 1), (0.1, 10.0), (3.0, 5.0)])


def jitter(rng, family):
    amounts = [rng.choice([0, 0.4, 1.5]) for _ in range(3)]
    return family.ColorJitter(*amounts, rng.choice([0, 0.1, 0.5]))


def torchvision_step(rng, family):
    chance, needed = rng.choice([0, 0.3, 0.5, 1]), rng.random() < 0.7
    makers = [
        lambda: resize(rng, family),
        lambda: family.RandomResizedCrop(size(rng), *box_ranges(rng), rng.choice(FILTERS)),
        lambda: family.CenterCrop(size(rng)),
        lambda: family.RandomCrop(
            size(rng), rng.choice([None, padding(rng)]), needed, **border(rng)
        ),
        lambda: family.Pad(padding(rng), **border(rng)),
        lambda: family.RandomHorizontalFlip(chance),
        lambda: family.RandomVerticalFlip(chance),
        lambda: jitter(rng, family),
        lambda: family.Grayscale(rng.choice([1, 3])),
        lambda: family.RandomGrayscale(chance),
        lambda: family.RandomApply([jitter(rng, family), resize(rng, family)], chance),
        lambda: family.RandomInvert(),
    ]
    return rng.choice(makers)()


def timm_step(rng, timm):
    interpolation = rng.choice(["random", "bicubic", "nearest"])
    chances = {"random_scale_prob": rng.random(), "random_aspect_prob": rng.random()}
    makers = [
        lambda: timm.RandomResizedCropAndInterpolation(size(rng), *box_ranges(rng), interpolation),
        lambda: timm.ResizeKeepRatio(size(rng), rng.choice([0, 0.3, 1]), interpolation),
        lambda: timm.ResizeKeepRatio(size(rng), random_scale_area=rng.random() < 0.5, **chances),
        lambda: timm.CenterCropOrPad(size(rng), **border(rng)),
        lambda: timm.RandomCropOrPad(size(rng), **border(rng)),
        lambda: timm.TrimBorder(rng.randint(0, 9)),
        lambda: torchvision_step(rng, v1),
    ]
    return rng.choice(makers)()


def conversion(rng, family):
    dtype = rng.choice(DTYPES)
    statistics = rng.choice([(MEAN, STD), ([0.5], [0.3]), (torch.tensor(MEAN), torch.tensor(STD))])
    normalize = [family.Normalize(*statistics, rng.random() < 0.3)] * (rng.random() < 0.6)
    choices = [[], [family.PILToTensor(), family.ConvertImageDtype(dtype), *normalize]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # v2's ToTensor is deprecated.
        choices += [[family.ToTensor(), *normalize], [family.PILToTensor()]]
    if family is v2:
        to_floats = [v2.ToImage(), v2.ToDtype(dtype, rng.random() < 0.7), *normalize]
        choices += [to_floats, [*to_floats, v2.ToPureTensor()]]
    return rng.choice(choices)


def recipe(rng, library):
    family = v2 if library == "v2" else v1
    if library == "timm":
        timm = pytest.importorskip("timm.data.transforms")
        steps = [timm_step(rng, timm) for _ in range(rng.randint(1, 3))]
        last = [timm.MaybeToTensor(), timm.MaybePILToTensor(), timm.ToTensor(torch.float16)]
        return v1.Compose([*steps, rng.choice(last)])
    steps = [torchvision_step(rng, family) for _ in range(rng.randint(1, 4))]
    return family.Compose([*steps, *conversion(rng, family)])


def picture(rng):
    width, height = (rng.choice([1, 16, rng.randint(2, 90), rng.randint(2, 90)]) for _ in "wh")
    width, height = (2, 330) if rng.random() < 0.05 else (width, height)
    return noise(width, height, rng.choice(MODES))


@pytest.mark.parametrize("library", ["v1", "v2", "timm"])
def test_random_recipes_give_the_librarys_results_errors_and_draws(library, kernels):
    native = 0
    for seed in range(RECIPES):
        rng = random.Random(f"{library} {kernels} {seed}")
        compose, images = recipe(rng, library), [picture(rng) for _ in range(12)]
        try:
            steps = each_sample(lambda: lambda index: compose(images[index]), len(images))  # noqa: B023
            reasons = {reason for found in steps.values() for reason in found}
            # A check that fails would hide a wrong kernel behind the plain way.
            assert not reasons & {DIFFERS, UNCHECKED}, steps
        except AssertionError as error:
            raise AssertionError(f"recipe {seed}: {compose}") from error
        native += None in reasons
    assert native > RECIPES * 0.7


@pytest.mark.parametrize("family", [v1, v2])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_listed_step_runs_natively(family, mode):
    steps = [family.Resize(30), family.Pad(2), family.RandomCrop(28, 3, padding_mode="reflect")]
    steps += [family.RandomResizedCrop(26), family.CenterCrop(20), family.RandomHorizontalFlip()]
    steps += [family.RandomVerticalFlip(), family.ColorJitter(0.4, 0.4, 0.4, 0.1)]
    steps += [family.RandomGrayscale(0.5), family.RandomApply([family.Pad(1)]), family.Grayscale(3)]
    steps += [family.PILToTensor(), family.ConvertImageDtype(torch.float32)]
    compose = family.Compose([*steps, family.Normalize(MEAN, STD)])
    assert each_sample(lambda: on_noise(compose, mode)) == all_native(compose)


@pytest.mark.parametrize(
    "options",
    [
        {"is_training": True, "interpolation": "random", "vflip": 0.5, "grayscale_prob": 0.3},
        {"is_training": True, "train_crop_mode": "rkrc", "color_jitter_prob": 0.5},
        {"is_training": True, "train_crop_mode": "rkrr", "use_prefetcher": True},
        {"is_training": True, "no_aug": True},
        {"crop_mode": "border", "crop_border_pixels": 2},
        {"crop_mode": "squash"},
        {"input_size": (3, 24, 32)},
    ],
)
def test_timms_recipes_run_natively(options):
    compose = pytest.importorskip("timm.data").create_transform(**{"input_size": 24, **options})
    assert each_sample(lambda: on_noise(compose)) == all_native(compose)


@pytest.mark.parametrize("family", [v1, v2])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("padding_mode", ["constant", "reflect"])
def test_thumbnails_of_a_few_sizes(family, mode, padding_mode):
    """There are enough draws for torch's generator to renew its words, and some sizes raise."""
    crop = family.RandomCrop((12, 14), 4, padding_mode=padding_mode)
    flips = [family.RandomHorizontalFlip(0.3), family.RandomVerticalFlip()]
    compose = family.Compose([crop, *flips, *usual(family).transforms[2:-1]])
    sizes = [(14, 12)] * 6 + [(6, 4), (6, 9), (3, 3), (14, 4), (100, 100)]
    images = [noise(*size, mode) for size in sizes]
    images[1] = Image.fromarray(np.asarray(images[1]))
    steps = each_sample(lambda: lambda index: compose(images[index % len(images)]), 220)
    assert steps == all_native(compose)


def test_the_engine_draws_in_place_as_torch_does_unless_another_thread_could(run):
    program = """
        import threading, torch
        from ringloader import _core
        from ringloader._images.draws import Draws

        draws, bounds = Draws(), (9, 0.5, 4000, 1)
        torch.manual_seed(1)
        got = [draws.choose(bounds) for _ in range(400)], torch.get_rng_state().tolist()
        torch.manual_seed(1)
        below = lambda bound: torch.randint(bound, ())
        one = lambda: (below(9), torch.rand(()) < 0.5, below(4000), below(1))
        assert got == ([one() for _ in range(400)], torch.get_rng_state().tolist())

        def sizes(draws):
            torch.manual_seed(2)
            ranges = [((0.08, 1), (-0.3, 0.3)), ((0, 1e-3), (-9, 9)), ((0.5, 0.5), (0, 0))]
            found = [draws.size(7**power, *one) for power in range(12) for one in ranges * 100]
            return found, draws.choose((3, 2**40)), torch.get_rng_state().tolist()

        by_torch = Draws()
        by_torch._engine = None
        assert sizes(draws) == sizes(by_torch)
        assert any(_core.draw_size(draws._engine, 100, 0.1, 1, 0, 1) for _ in range(3))
        assert _core.draw_choices(draws._engine, bounds) is not None
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        assert _core.draw_choices(draws._engine, bounds) is None
        assert _core.draw_size(draws._engine, 100, 0.1, 1, 0, 1) is None
    """
    run(program)


def test_other_steps_run_as_they_are_between_the_runs():
    steps = [v1.RandomResizedCrop(24), v1.RandAugment(), v1.RandomHorizontalFlip(), v1.ToTensor()]
    compose = v1.Compose([*steps, v1.Resize(9), lambda tensor: tensor * 2, v1.Normalize(MEAN, STD)])
    assert each_sample(lambda: on_noise(compose)) == {
        "RandomResizedCrop": [None],
        "RandAugment": ["it has no kernel"],
        "RandomHorizontalFlip": [None],
        "ToTensor": [None],
        "Resize": ["it works on tensors"],
        "<lambda>": ["it has no kernel"],
        "Normalize": ["it works on tensors"],
    }


@pytest.mark.parametrize("sizes", [(500, 375, 224, 224), (60, 700, 50, 90), (2300, 1900, 64, 48)])
def test_photographs_of_real_sizes(sizes):
    image = noise(sizes[0], sizes[1], "L").convert("RGB")
    steps = [v1.RandomVerticalFlip(), v1.RandomResizedCrop(sizes[2:], (0.97, 1)), v1.ToTensor()]
    compose = v1.Compose(steps)
    assert each_sample(lambda: lambda index: compose(image), 4) == all_native(compose)
