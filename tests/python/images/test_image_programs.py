"""Programs that change their steps, or the libraries, get what they get from torch."""

import functools
import io
import os
import pickle
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from pictures import (
    MEAN,
    STD,
    Image,
    all_native,
    each_sample,
    encoded,
    noise,
    on_noise,
    steps_of,
    torchvision,
    usual,
    v1,
    v2,
)

from ringloader._images import checks
from ringloader._images.checks import DIFFERS, UNCHECKED
from ringloader._images.planner import Planner
from support import Calls, linux_only, ours

FAMILIES = pytest.mark.parametrize("family", [v1, v2])
functional = v1.functional


def editing(family, edit):
    """The dataset makes the edit before its fourth sample, which is in the middle of a batch."""

    def make():
        compose = usual(family)

        def sample(index):
            if index == 3:
                edit(compose, family)
            return on_noise(compose)(index)

        return sample

    return make


def mirror(module, inputs, output):
    return functional.vflip(output)


class UpsideDown(v1.RandomHorizontalFlip):
    def forward(self, image):
        return functional.vflip(super().forward(image))


EDITS = {
    "size": lambda compose, _: setattr(compose.transforms[0], "size", (9, 11)),
    "p": lambda compose, _: setattr(compose.transforms[1], "p", 1.0),
    "mean": lambda compose, _: setattr(compose.transforms[-1], "mean", [0.1, 0.2, 0.3]),
    "bad size": lambda compose, _: setattr(compose.transforms[0], "size", "large"),
    "zero": lambda compose, _: setattr(compose.transforms[-1], "std", [0, 1, 1]),
    "no attribute": lambda compose, _: delattr(compose.transforms[1], "p"),
    "antialias": lambda compose, _: setattr(compose.transforms[0], "antialias", False),
    "insert": lambda compose, family: compose.transforms.insert(1, family.Pad(2)),
    "pop": lambda compose, _: compose.transforms.pop(),
    "clear": lambda compose, _: compose.transforms.clear(),
    "item": lambda compose, family: compose.transforms.__setitem__(1, family.RandomVerticalFlip()),
    "list": lambda compose, _: setattr(compose, "transforms", compose.transforms[:1]),
    "iterator": lambda compose, _: setattr(compose, "transforms", iter(compose.transforms)),
    "subclass": lambda compose, _: compose.transforms.__setitem__(1, UpsideDown()),
    "class": lambda compose, _: setattr(compose.transforms[1], "__class__", v1.RandomVerticalFlip),
    "hook": lambda compose, _: compose.transforms[0].register_forward_hook(mirror),
    "pre-hook": lambda compose, _: compose.transforms[1].register_forward_pre_hook(
        lambda module, inputs: functional.invert(*inputs)
    ),
    "forward": lambda compose, _: setattr(compose.transforms[1], "forward", functional.invert),
}


@FAMILIES
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_holds_from_the_next_sample(family, edit):
    steps = each_sample(editing(family, EDITS[edit]))
    assert steps["RandomResizedCrop"][0] is None


@pytest.mark.parametrize("kind", [list, torch.tensor, np.array])
def test_an_edit_within_a_setting_holds(kind):
    def make():
        mean = kind(MEAN)
        compose = v1.Compose([v1.ToTensor(), v1.Normalize(mean, STD)])
        return lambda index: (mean.__setitem__(0, index // 3), on_noise(compose)(index))

    assert each_sample(make, 9) == {"ToTensor": [None], "Normalize": [None]}


def test_a_step_that_edits_the_later_ones_takes_effect_at_once():
    def make():
        def choose_size(image):
            compose.transforms[2].size = (image.width % 3 + 5, 7)
            return image

        compose = v1.Compose([v1.Pad(1), choose_size, v1.CenterCrop(4), v1.ToTensor()])
        return on_noise(compose)

    each_sample(make)


def inverted(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        result = function(*arguments, **keywords)
        return (
            result.point(lambda value: 255 - value) if isinstance(result, Image.Image) else -result
        )

    return wrapper


@pytest.mark.parametrize(
    ("family", "owner", "name"),
    [
        (v1, functional, "hflip"),
        (v1, functional, "resize"),
        (v1, functional, "to_tensor"),
        (v1, functional.F_pil, "crop"),
        (v1, functional.F_t, "normalize"),
        (v1, v1.RandomHorizontalFlip, "forward"),
        (v1, v1.ToTensor, "__call__"),
        (v1, v1.Compose, "__call__"),
        (v1, torch.nn.Module, "__call__"),
        (v1, Image.Image, "resize"),
        (v1, torch, "rand"),
        (v2, Image.Image, "transpose"),
        (v2, v2.functional._geometry, "_resize_image_pil"),
        (v2, v2.Transform, "forward"),
        (v2, v2.Normalize, "transform"),
    ],
)
@pytest.mark.parametrize("when", [0, 3])
def test_a_replaced_function_is_called(family, owner, name, when):
    stock = getattr(owner, name)

    def make():
        setattr(owner, name, stock)
        compose = usual(family)

        def sample(index):
            if index == when:
                setattr(owner, name, inverted(stock))
            return on_noise(compose)(index)

        return sample

    try:
        steps = each_sample(make, 8)
    finally:
        setattr(owner, name, stock)
    reasons = [reason for found in steps.values() for reason in found if reason]
    assert any("has replaced" in reason and name in reason for reason in reasons), steps


def test_a_replaced_way_to_draw_is_called(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, low, high: self.fill_(low))
    assert "has replaced" in each_sample(lambda: on_noise(usual()))["RandomResizedCrop"][0]


def test_a_function_of_the_library_in_anothers_place_is_called(monkeypatch):
    monkeypatch.setattr(functional, "hflip", functional.vflip)
    assert "has replaced" in each_sample(lambda: on_noise(usual()))["RandomHorizontalFlip"][0]


def test_a_method_that_a_class_gains_later_is_called(monkeypatch):
    def make():
        monkeypatch.undo()
        return editing(v2, lambda *_: monkeypatch.setattr(v2.Normalize, "make_params", divmod))()

    each_sample(make)


@FAMILIES
def test_steps_that_a_property_chooses_are_chosen_once(family):
    class SomeOf(family.Compose):
        transforms = property(lambda self: random.sample(choices, 2), lambda self, value: None)

    choices = (family.Pad(1), family.RandomCrop(9), family.Resize(12))
    each_sample(lambda: on_noise(SomeOf(choices)))


def test_a_hook_for_all_modules_is_called():
    with torch.nn.modules.module.register_module_forward_hook(mirror):
        assert each_sample(lambda: on_noise(usual()))["ToTensor"] == [None]


def test_a_hook_on_a_compose_and_a_subclass_of_one_keep_the_kernels():
    class Twice(v1.Compose):
        def __call__(self, image):
            return super().__call__(image), super().__call__(image)

    hooked = usual(v2)
    hooked.register_forward_hook(mirror)
    for compose in (hooked, Twice(usual().transforms)):
        assert each_sample(functools.partial(on_noise, compose)) == all_native(compose)


def test_one_image_gives_two_views_and_stays_as_it_was():
    first, second = usual(), v1.Compose([v1.Compose([v1.ColorJitter(0.5)]), v1.PILToTensor()])

    def views(index):
        image = noise(40, 30, seed=index)
        return first(image), second(image).add_(1), first(image), image

    assert each_sample(lambda: views)["ColorJitter"] == [None]


def test_an_image_that_no_step_changes_is_the_same_object():
    compose, image = v1.Compose([v1.Resize(8), v1.RandomHorizontalFlip()]), noise(8, 8)
    assert each_sample(lambda: lambda index: compose(image) is image, 12) == all_native(compose)


def test_boxes_and_masks_take_torchvisions_way():
    compose, mask = usual(v2), torchvision.tv_tensors.Mask(torch.eye(30))
    calls = [
        lambda image: compose(image, mask),
        lambda image: compose({"image": image, "mask": mask}),
        lambda image: compose(v2.functional.to_image(image)),
    ]
    steps = each_sample(lambda: lambda index: calls[index % 3](noise(30, 30)))
    assert len(steps["RandomResizedCrop"]) == 3
    assert None not in steps["RandomResizedCrop"]


def test_open_files_and_borrowed_memory():
    jpeg, grey = encoded(noise(50, 40)), np.asarray(noise(31, 20, "L"))
    closed = noise(9, 9)
    closed.close()
    inputs = [
        lambda: Image.open(io.BytesIO(jpeg)),
        lambda: Image.open(io.BytesIO(jpeg[:-300])),
        lambda: Image.open(io.BytesIO(encoded(noise(20, 20), "PNG", transparency=(1, 2, 3)))),
        lambda: Image.open(io.BytesIO(encoded(noise(20, 20), "TIFF"))),
        lambda: Image.fromarray(grey),
        lambda: Image.new("RGB", (0, 4)),
        lambda: closed,
        lambda: grey,
    ]
    compose = v1.Compose([v1.RandomCrop(8), v1.RandomVerticalFlip(), v1.RandomGrayscale(0.5)])
    steps = each_sample(lambda: lambda index: compose(inputs[index % len(inputs)]()), 16)
    assert None in steps["RandomCrop"]


@pytest.mark.parametrize("limit", [300, 600])
def test_pillows_limit_on_pixels_holds_for_crops(monkeypatch, limit):
    compose, image = v1.Compose([v1.RandomResizedCrop(8, (0.1, 1)), v1.ToTensor()]), noise(40, 40)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    each_sample(lambda: lambda index: compose(image), 16)


def test_torchs_modes_and_default_dtype_hold():
    def sample(index):
        torch.set_default_dtype(torch.float64 if index in (2, 3) else torch.float32)
        with torch.inference_mode(index in (0, 5)):
            result = on_noise(compose)(index)
        return result, result.is_inference()

    compose = usual()
    assert each_sample(lambda: sample, 8)["ToTensor"] == [None]


def test_torchvisions_return_type_holds():
    def sample(index):
        with torchvision.tv_tensors.set_return_type("TVTensor" if index in (2, 3) else "Tensor"):
            return on_noise(compose)(index)

    compose = v1.Compose([v2.ToImage(), v1.ConvertImageDtype(torch.float32)])
    assert each_sample(lambda: sample) == all_native(compose)


def test_the_checks_do_not_make_a_warning_show_again():
    def sample(index):
        warnings.warn("this shows once", stacklevel=1)
        return on_noise(compose)(index)

    compose = usual()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        list(ours(Calls(sample, 4), batch_size=2, num_workers=0))
    assert [str(warning.message) for warning in caught] == ["this shows once"]


def test_the_checks_do_not_read_a_file_that_the_steps_pass_on():
    compose, truncated = v1.Compose([v1.RandomVerticalFlip(0)]), encoded(noise(50, 40))[:-300]

    def sample(index):
        return compose(Image.open(io.BytesIO(truncated))).tile

    assert each_sample(lambda: sample) == all_native(compose)


def test_a_new_compose_for_each_large_sample_runs_natively():
    steps = each_sample(lambda: lambda index: on_noise(usual(size=200))(index), 50)
    assert steps == all_native(usual())


@pytest.mark.parametrize(("period", "most"), [(1, 36), (50, 8)])
def test_small_samples_get_a_new_plan_only_while_that_pays(monkeypatch, period, most):
    def sample(index):
        if index % period == 0:
            compose.transforms[0].size = tuple([8 + index // period % 2] * 2)
        return compose(image)

    compose, image, made = v1.Compose([v1.RandomCrop(8), v1.ToTensor()]), noise(12, 12), []
    make = Planner._make_plan
    monkeypatch.setattr(Planner, "_make_plan", lambda *given: made.append(1) or make(*given))
    steps = each_sample(lambda: sample, 400)
    assert len(made) <= most
    assert steps.pop("Compose", None) == ([UNCHECKED] if period == 1 else None)
    assert steps == all_native(compose)


def test_new_settings_for_each_sample_are_not_checked_for_ever(monkeypatch):
    def sample(index):
        return on_noise(v1.Compose([v1.Resize(5 + index)]))(index)

    monkeypatch.setattr(checks, "_SHARE_OF_TIME", 1e-9)
    assert each_sample(lambda: sample, 40) == {"Resize": [None, UNCHECKED], "Compose": [UNCHECKED]}


def test_a_long_program_does_not_collect_the_results_of_checks_for_ever(monkeypatch):
    def sample(index):
        return on_noise(v1.Compose([v1.Resize(5 + index)]))(index).size

    monkeypatch.setattr(checks, "_SHARE_OF_TIME", 1e9)
    monkeypatch.setattr(checks, "_MOST_FACTS", 20)
    loader = ours(Calls(sample, 30), num_workers=0)
    list(loader)
    assert steps_of(loader)["Resize"] == [None, UNCHECKED]


def in_library(function, source):
    """Another version of a function, which looks in every way like the library's own."""
    scope = {}
    exec(source, function.__globals__, scope)
    return scope[function.__name__]


def test_a_library_whose_pixels_differ_has_that_step_switched_off(monkeypatch):
    source = "def hflip(img): return img.transpose(Image.FLIP_TOP_BOTTOM)"
    monkeypatch.setattr(functional.F_pil, "hflip", in_library(functional.F_pil.hflip, source))
    compose = usual()
    compose.transforms[1].p = 0.1
    expected = {**all_native(compose), "RandomHorizontalFlip": [DIFFERS]}
    assert each_sample(lambda: on_noise(compose), 40) == expected


def test_a_library_that_draws_more_has_that_step_switched_off(monkeypatch):
    source = "def forward(self, img): return F.hflip(img) if torch.rand(2)[0] < self.p else img"
    flip = v1.RandomHorizontalFlip
    monkeypatch.setattr(flip, "forward", in_library(flip.forward, source))
    assert each_sample(lambda: on_noise(usual()))["RandomHorizontalFlip"] == [DIFFERS]


def test_a_check_of_v1_does_not_vouch_for_v2(monkeypatch):
    source = "def transform(self, inpt, params): return F.vertical_flip(inpt)"
    flip = v2.RandomHorizontalFlip
    monkeypatch.setattr(flip, "transform", in_library(flip.transform, source))
    views = [on_noise(family.Compose([family.RandomHorizontalFlip()])) for family in (v1, v2)]
    steps = each_sample(lambda: lambda index: [view(index) for view in views])
    assert steps == {"RandomHorizontalFlip": [None, DIFFERS]}


def test_a_pillow_with_an_unknown_order_of_passes_resizes_by_itself(monkeypatch):
    source = """def resize(self, size, resample):
        tall = self.im.resize((self.width, size[1]), resample, (0, 0, *self.size))
        return self._new(tall.resize(size, resample, (0, 0, *tall.size)))"""
    monkeypatch.setattr(Image.Image, "resize", in_library(Image.Image.resize, source))
    steps = each_sample(lambda: on_noise(usual()))
    assert (steps["Resizing"], steps["Normalize"]) == ([DIFFERS], [None])


def test_a_difference_that_only_the_real_sample_shows_switches_the_run_off(monkeypatch):
    source = """def crop(img, top, left, height, width):
        top += "origin" in img.info
        return img.crop((left, top, left + width, top + height))"""
    monkeypatch.setattr(functional.F_pil, "crop", in_library(functional.F_pil.crop, source))
    assert each_sample(lambda: on_noise(usual()))["RandomResizedCrop"] == [DIFFERS]


def test_the_programs_objects_and_other_threads_are_left_alone():
    compose, stock = usual(), v1.Compose.__call__
    before = pickle.dumps(compose)

    def sample(index):
        thread = threading.Thread(target=on_noise(other), args=[index])
        thread.start()
        thread.join()
        return on_noise(compose)(index)

    other = v1.Compose([v1.Pad(1)])
    loader = ours(Calls(sample, 4), batch_size=2, num_workers=0)
    for _ in loader:
        assert v1.Compose.__call__ is stock
    assert pickle.dumps(compose) == before
    assert steps_of(loader) == all_native(compose)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_that_is_forked_during_a_load_has_torchvisions_method():
    def sample(index):
        if not (child := os.fork()):
            os._exit(v1.Compose.__call__ is not stock)
        return os.waitpid(child, 0)[1], v1.Compose.__call__ is stock

    stock = v1.Compose.__call__
    assert list(ours(Calls(sample, 1), batch_size=None, num_workers=0)) == [[0, False]]


def test_the_variable_switches_it_off(monkeypatch):
    monkeypatch.setenv("RINGLOADER_IMAGE_STEPS", "0")
    steps = each_sample(lambda: on_noise(usual()))
    assert steps == {"Compose": ["RINGLOADER_IMAGE_STEPS=0 has switched the kernels off"]}


def test_a_loader_imports_neither_torchvision_nor_pillow(run):
    program = """
        import sys, ringloader
        loader = ringloader.DataLoader(ringloader.CachedDataset(range(4)), 2)
        assert len(list(loader)) == 2 and not loader.stats().image_steps
        assert not {"torchvision", "PIL"} & set(sys.modules)
    """
    run(program)
