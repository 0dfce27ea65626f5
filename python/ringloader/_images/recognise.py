"""Turns a transform of torchvision or timm into a `Step`, if its settings are of the usual kinds.

Any setting that the original would raise for, or warn of, makes it unknown.
"""

import enum
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import _core
from . import steps, timm_steps
from .draws import Pair
from .steps import Border, Sides, Step

_FILTERS = {"nearest": 0, "nearest-exact": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
_FILTERS |= {"box": 4, "hamming": 5}
_PADDINGS = {
    "constant": _core.PAD_CONSTANT,
    "edge": _core.PAD_EDGE,
    "reflect": _core.PAD_REFLECT,
    "symmetric": _core.PAD_SYMMETRIC,
}
_LARGEST = 2**14


class Unknown(Exception):
    """Its argument says why a transform has to be called as it is."""


def require(holds: object, setting: str) -> None:
    if not holds:
        raise Unknown(f"the kernels do not cover its {setting}")


def family_of(transform: object) -> str | None:
    """ "v1", "v2" or "timm" for an instance of one of their own classes."""
    module = type(transform).__module__
    if module.startswith("torchvision.transforms.v2."):
        return "v2"
    return {"torchvision.transforms.transforms": "v1", "timm.data.transforms": "timm"}.get(module)


def _is_sequence(value: object, *lengths: int) -> bool:
    return type(value) in (list, tuple) and len(value) in lengths  # type: ignore[arg-type]


def _count(value: Any, setting: str, least: int = 1) -> int:
    require(type(value) is int and least <= value <= _LARGEST, setting)
    return int(value)


def _real(value: Any, setting: str, least: float = 0, most: float = 1e6) -> float:
    require(type(value) in (int, float, np.float64) and least <= value <= most, setting)
    return float(value)


def _range(value: Any, setting: str, least: float = 1e-6, most: float = 1e6) -> Pair:
    require(_is_sequence(value, 2), setting)
    low = _real(value[0], setting, least, most)
    return low, _real(value[1], setting, low, most)


def _logs(pair: Pair) -> Pair:
    return math.log(pair[0]), math.log(pair[1])


def _width_and_height(size: Any) -> tuple[int, int]:
    require(_is_sequence(size, 2), "size")
    return _count(size[1], "size"), _count(size[0], "size")


def _chance(step: Any) -> float:
    """Torch compares its draw with `p` in single precision."""
    return float(np.float32(_real(step.p, "p", most=1)))


def _filter(interpolation: Any, step: Any) -> int:
    require(getattr(step, "antialias", True) is not False, "antialias=False")
    if isinstance(interpolation, int) and interpolation in _FILTERS.values():
        return int(interpolation)
    is_name = type(interpolation) is str and family_of(step) == "v2"
    require(is_name or isinstance(interpolation, enum.Enum), "interpolation")
    name = interpolation if is_name else interpolation.value
    require(name in _FILTERS, "interpolation")
    return _FILTERS[name]


def _timm_filters(step: Any) -> int | tuple[int, ...]:
    if type(step.interpolation) in (list, tuple) and step.interpolation:
        return tuple(_filter(one, step) for one in step.interpolation)
    return _filter(step.interpolation, step)


def _sides(padding: Any) -> Sides:
    values = padding if _is_sequence(padding, 1, 2, 4) else [padding]
    left, top, right, bottom = ([_count(one, "padding", 0) for one in values] * 4)[:4]
    return left, top, right, bottom


def _border(step: Any) -> Border:
    require(type(step.padding_mode) is str and step.padding_mode in _PADDINGS, "padding_mode")
    fill = step.fill
    if family_of(step) == "v2":
        require(type(step._fill) is dict and list(step._fill) == ["others"], "fill for each type")
        fill = step._fill["others"]
    values = fill if _is_sequence(fill, 1, 3) else [0 if fill is None else fill]
    colour = tuple(int(_real(one, "fill", most=255)) for one in values)
    if len(colour) == 1:
        return Border(_PADDINGS[step.padding_mode], colour * 3)
    return Border(_PADDINGS[step.padding_mode], colour, channels=3)


def _resize(step: Any) -> Step:
    size, longest, filter = step.size, step.max_size, _filter(step.interpolation, step)
    if _is_sequence(size, 2):
        require(longest is None, "max_size")
        return steps.Resize(step, *_width_and_height(size), filter)
    if size is None and family_of(step) == "v2":
        return steps.ResizeShortSide(step, None, _count(longest, "max_size"), filter)
    short = _count(size[0] if _is_sequence(size, 1) else size, "size")
    longest = None if longest is None else _count(longest, "max_size", short + 1)
    return steps.ResizeShortSide(step, short, longest, filter)


def _random_crop(step: Any) -> Step:
    require(type(step.pad_if_needed) is bool, "pad_if_needed")
    sides = None if step.padding is None else _sides(step.padding)
    kind: type[steps.RandomCrop] = steps.RandomCropV1
    if family_of(step) == "v2":
        kind = steps.RandomCropV2
        if sides is not None:  # It keeps left, right, top and bottom.
            require(_is_sequence(step.padding, 4), "padding")
            sides = sides[0], sides[2], sides[1], sides[3]
    return kind(step, *_width_and_height(step.size), sides, step.pad_if_needed, _border(step))


def _random_resized_crop(step: Any) -> Step:
    size, ratio = _width_and_height(step.size), _range(step.ratio, "ratio")
    logs = step._log_ratio if family_of(step) == "v2" else torch.log(torch.tensor(step.ratio))
    require(type(logs) is torch.Tensor, "ratio")
    scale, log_ratio = _range(step.scale, "scale", 0), _range(logs.tolist(), "ratio", -20)
    filter = _filter(step.interpolation, step)
    return steps.RandomResizedCrop(step, *size, scale, ratio, log_ratio, filter)


def _timm_resized_crop(step: Any) -> Step:
    size, ratio = _width_and_height(step.size), _range(step.ratio, "ratio")
    scale = _range(step.scale, "scale", 0)
    return timm_steps.RandomResizedCropAndInterpolation(
        step, *size, scale, ratio, _logs(ratio), _timm_filters(step)
    )


def _timm_resize(step: Any) -> Step:
    require(type(step.random_scale_area) is bool, "random_scale_area")
    return timm_steps.ResizeKeepRatio(
        step,
        *_width_and_height(step.size),
        _real(step.longest, "longest", most=1),
        _real(step.random_scale_prob, "random_scale_prob"),
        _range(step.random_scale_range, "random_scale_range"),
        step.random_scale_area,
        _real(step.random_aspect_prob, "random_aspect_prob"),
        _logs(_range(step.random_aspect_range, "random_aspect_range")),
        _timm_filters(step),
    )


JITTERED = {
    "brightness": (0, 1e6),
    "contrast": (0, 1e6),
    "saturation": (0, 1e6),
    "hue": (-0.5, 0.5),
}


def _color_jitter(step: Any) -> Step:
    ranges = (
        None if getattr(step, name) is None else _range(getattr(step, name), name, *limits)
        for name, limits in JITTERED.items()
    )
    return steps.ColorJitter(step, tuple(ranges))


def _grayscale(step: Any) -> Step:
    channels = _count(step.num_output_channels, "num_output_channels")
    require(channels in (1, 3), "num_output_channels")
    return steps.Grayscale(step, channels)


def _random_apply(step: Any) -> Step:
    chance = _chance(step)
    if family_of(step) == "v1":  # It applies its steps at a draw of exactly `p` too.
        chance = math.nextafter(chance, math.inf)
    if type(step.transforms) not in (list, tuple) or not all(map(is_known, step.transforms)):
        raise Unknown("a step in it has no kernel")
    return steps.RandomApply(step, chance, [recognise(inner) for inner in step.transforms])


_TORCHVISION: dict[str, Callable[[Any], Step]] = {
    "Resize": _resize,
    "CenterCrop": lambda step: steps.CenterCrop(step, *_width_and_height(step.size), steps.BLACK),
    "Pad": lambda step: steps.Pad(step, _sides(step.padding), _border(step)),
    "RandomCrop": _random_crop,
    "RandomResizedCrop": _random_resized_crop,
    "RandomHorizontalFlip": lambda step: steps.RandomFlip(
        step, _chance(step), _core.FLIP_LEFT_RIGHT
    ),
    "RandomVerticalFlip": lambda step: steps.RandomFlip(step, _chance(step), _core.FLIP_TOP_BOTTOM),
    "ColorJitter": _color_jitter,
    "Grayscale": _grayscale,
    "RandomGrayscale": lambda step: steps.RandomGrayscale(step, _chance(step)),
    "RandomApply": _random_apply,
}
_TIMM: dict[str, Callable[[Any], Step]] = {
    "RandomResizedCropAndInterpolation": _timm_resized_crop,
    "ResizeKeepRatio": _timm_resize,
    "CenterCropOrPad": lambda step: steps.CenterCrop(
        step, *_width_and_height(step.size), _border(step)
    ),
    "RandomCropOrPad": lambda step: timm_steps.RandomCropOrPad(
        step, *_width_and_height(step.size), _border(step)
    ),
    "TrimBorder": lambda step: timm_steps.TrimBorder(
        step, _count(step.border_size, "border_size", 0)
    ),
}
_READERS = {"v1": _TORCHVISION, "v2": _TORCHVISION, "timm": _TIMM, None: {}}


def is_known(transform: object) -> bool:
    return type(transform).__name__ in _READERS[family_of(transform)]


def recognise(transform: object) -> Step:
    """For a known class. Raises Unknown."""
    try:
        return _READERS[family_of(transform)][type(transform).__name__](transform)
    except AttributeError as error:
        raise Unknown(f"it has no attribute {error.name}") from None
