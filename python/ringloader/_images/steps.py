"""The steps of torchvision that the kernels can run. Each draws what its original draws, in the
same order, and adds the original's operations to a pending image."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from .. import _core
from .draws import Draws, Pair
from .pending import Colour, PendingImage

Sides = tuple[int, int, int, int]  # Left, top, right and bottom.

ATTEMPTS = 10
_MIRRORING = (_core.PAD_REFLECT, _core.PAD_SYMMETRIC)
_ENHANCEMENTS = (_core.BRIGHTNESS, _core.CONTRAST, _core.SATURATION)


@dataclass
class Step:
    """Its repr holds all that its results depend on."""

    original: Any = field(repr=False)
    module: str = field(init=False)  # A check of one library's step says nothing of another's.
    draws_from: ClassVar[tuple[str, ...]] = ()  # The names of global generators.
    # It calls only `choose` and `happens`, whose outcome changes neither the size nor later draws.
    has_few_outcomes: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.module = type(self.original).__module__

    def apply(self, image: PendingImage, draws: Draws) -> None:
        raise NotImplementedError

    def parts(self) -> list["Step"]:
        """This step, and those within it."""
        return [self]


def apply_all(steps: Iterable[Step], image: PendingImage, draws: Draws) -> None:
    for step in steps:
        if image.width and image.height:
            step.apply(image, draws)
        else:
            image.hand_to(step.original)


@dataclass
class Border:
    """What padding is made of."""

    mode: int
    fill: Colour  # Of three values, of which a grey image takes the first.
    channels: int | None = None  # Those that an image must have, if the fill says so.

    def suits(self, image: PendingImage, across: int, down: int) -> bool:
        """For a border of up to that width and height. Versions of NumPy differ in how they mirror
        an image more than once."""
        if self.mode in _MIRRORING and (across >= image.width or down >= image.height):
            return False
        return self.channels is None or self.channels == image.channels


BLACK = Border(_core.PAD_CONSTANT, (0, 0, 0))


def choose_filter(filters: int | tuple[int, ...]) -> int:
    return filters if isinstance(filters, int) else random.choice(filters)


@dataclass
class Resize(Step):
    width: int
    height: int
    filter: int
    has_few_outcomes = True

    def apply(self, image: PendingImage, draws: Draws) -> None:
        image.resize(self.width, self.height, self.filter)


@dataclass
class ResizeShortSide(Step):
    short: int | None
    longest: int | None
    filter: int
    has_few_outcomes = True

    def apply(self, image: PendingImage, draws: Draws) -> None:
        short, long = sorted((image.width, image.height))
        if self.short is not None:
            short, long = self.short, int(self.short * long / short)
        if self.longest is not None and (self.short is None or long > self.longest):
            short, long = int(self.longest * short / long), self.longest
        width, height = (short, long) if image.width <= image.height else (long, short)
        image.resize(width, height, self.filter)


@dataclass
class CenterCrop(Step):
    width: int
    height: int
    border: Border
    has_few_outcomes = True

    def apply(self, image: PendingImage, draws: Draws) -> None:
        across, down = max(self.width - image.width, 0), max(self.height - image.height, 0)
        if not self.border.suits(image, (across + 1) // 2, (down + 1) // 2):
            return image.hand_to(self.original)
        if across or down:
            sides = across // 2, down // 2, (across + 1) // 2, (down + 1) // 2
            image.pad(*sides, self.border.mode, self.border.fill)
            if (image.width, image.height) == (self.width, self.height):
                return None
        left, top = round((image.width - self.width) / 2), round((image.height - self.height) / 2)
        return image.crop(left, top, self.width, self.height)


@dataclass
class Pad(Step):
    sides: Sides
    border: Border
    has_few_outcomes = True

    def apply(self, image: PendingImage, draws: Draws) -> None:
        if not self.border.suits(image, max(self.sides[::2]), max(self.sides[1::2])):
            return image.hand_to(self.original)
        return image.pad(*self.sides, self.border.mode, self.border.fill)


@dataclass
class RandomCrop(Step):
    width: int
    height: int
    sides: Sides | None
    pads_if_needed: bool
    border: Border
    draws_from = ("torch",)
    has_few_outcomes = True

    def _lacking(self, image: PendingImage) -> tuple[int, int] | None:
        """What the padded image lacks across and down. None where the original has to run."""
        left, top, right, bottom = self.sides or (0, 0, 0, 0)
        across = self.width - image.width - left - right
        down = self.height - image.height - top - bottom
        across, down = across if across > 0 else 0, down if down > 0 else 0
        if (across or down) and not self.pads_if_needed:
            return None
        suits = self.border.suits(image, max(left, right) + across, max(top, bottom) + down)
        return (across, down) if suits else None


class RandomCropV1(RandomCrop):
    """It pads up to three times, and then draws both offsets or neither."""

    def apply(self, image: PendingImage, draws: Draws) -> None:
        if (lacking := self._lacking(image)) is None:
            return image.hand_to(self.original)
        (across, down), mode, fill = lacking, self.border.mode, self.border.fill
        if self.sides is not None:
            image.pad(*self.sides, mode, fill)
        if across:
            image.pad(across, 0, across, 0, mode, fill)
        if down:
            image.pad(0, down, 0, down, mode, fill)
        left, top = image.width - self.width, image.height - self.height
        if left or top:
            top, left = draws.choose((top + 1, left + 1))
        return image.crop(left, top, self.width, self.height)


class RandomCropV2(RandomCrop):
    """It draws each offset for which there is a choice, and then pads once."""

    def apply(self, image: PendingImage, draws: Draws) -> None:
        if (lacking := self._lacking(image)) is None:
            return image.hand_to(self.original)
        (across, down), (left, top, right, bottom) = lacking, self.sides or (0, 0, 0, 0)
        left, top, right, bottom = left + across, top + down, right + across, bottom + down
        spare_width = left + image.width + right - self.width
        spare_height = top + image.height + bottom - self.height
        y = spare_height and draws.choose((spare_height + 1,))[0]
        x = spare_width and draws.choose((spare_width + 1,))[0]
        if left or top or right or bottom:
            image.pad(left, top, right, bottom, self.border.mode, self.border.fill)
        if spare_width or spare_height:
            image.crop(x, y, self.width, self.height)
        return None


@dataclass
class ResizedCrop(Step):
    width: int
    height: int
    scale: Pair
    ratio: Pair
    log_ratio: Pair
    filters: int | tuple[int, ...]

    def _central_box(self, image: PendingImage) -> tuple[int, int, int, int]:
        """The box for an image in which no drawn one has fitted."""
        width, height = image.width, image.height
        if width / height < min(self.ratio):
            height = round(width / min(self.ratio))
        elif width / height > max(self.ratio):
            width = round(height * max(self.ratio))
        return (image.width - width) // 2, (image.height - height) // 2, width, height

    def _draw_box(self, image: PendingImage, draws: Draws) -> tuple[int, int, int, int] | None:
        raise NotImplementedError

    def apply(self, image: PendingImage, draws: Draws) -> None:
        box = self._draw_box(image, draws) or self._central_box(image)
        filter = choose_filter(self.filters)
        image.crop(*box)
        image.resize(self.width, self.height, filter)


class RandomResizedCrop(ResizedCrop):
    draws_from = ("torch",)

    def _draw_box(self, image: PendingImage, draws: Draws) -> tuple[int, int, int, int] | None:
        for _ in range(ATTEMPTS):
            width, height = draws.size(image.width * image.height, self.scale, self.log_ratio)
            if 0 < width <= image.width and 0 < height <= image.height:
                top, left = draws.choose((image.height - height + 1, image.width - width + 1))
                return left, top, width, height
        return None


@dataclass
class RandomFlip(Step):
    chance: float
    direction: int
    draws_from = ("torch",)
    has_few_outcomes = True

    def apply(self, image: PendingImage, draws: Draws) -> None:
        if draws.happens(self.chance):
            image.flip(self.direction)


@dataclass
class ColorJitter(Step):
    ranges: tuple[Pair | None, ...]  # Of brightness, contrast, saturation and hue.
    draws_from = ("torch",)

    def apply(self, image: PendingImage, draws: Draws) -> None:
        order = torch.randperm(4).tolist()
        factors = [bounds and draws.uniform(*bounds) for bounds in self.ranges]
        for place in order:
            if not isinstance(factor := factors[place], float):
                continue
            if place < len(_ENHANCEMENTS):
                image.enhance(_ENHANCEMENTS[place], factor)
            else:
                image.shift_hue(int(factor * 255) % 256)


@dataclass
class Grayscale(Step):
    channels: int

    def apply(self, image: PendingImage, draws: Draws) -> None:
        image.make_grey(self.channels)


@dataclass
class RandomGrayscale(Step):
    chance: float
    draws_from = ("torch",)

    def apply(self, image: PendingImage, draws: Draws) -> None:
        if draws.happens(self.chance):
            image.make_grey(image.channels)


@dataclass
class RandomApply(Step):
    chance: float
    steps: list[Step]
    draws_from = ("torch",)

    def apply(self, image: PendingImage, draws: Draws) -> None:
        if draws.happens(self.chance):
            apply_all(self.steps, image, draws)

    def parts(self) -> list[Step]:
        return [self, *(part for step in self.steps for part in step.parts())]
