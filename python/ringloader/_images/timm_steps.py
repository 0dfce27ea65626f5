"""The steps that timm puts in the place of torchvision's. They draw from Python's generator."""

import math
import random
from dataclasses import dataclass

from .draws import Draws, Pair
from .pending import PendingImage
from .steps import ATTEMPTS, Border, ResizedCrop, Step, choose_filter


class RandomResizedCropAndInterpolation(ResizedCrop):
    draws_from = ("python",)

    def _draw_box(self, image: PendingImage, draws: Draws) -> tuple[int, int, int, int] | None:
        for _ in range(ATTEMPTS):
            area = image.width * image.height * random.uniform(*self.scale)
            ratio = math.exp(random.uniform(*self.log_ratio))
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if width <= image.width and height <= image.height:
                top = random.randint(0, image.height - height)
                return random.randint(0, image.width - width), top, width, height
        return None


@dataclass
class ResizeKeepRatio(Step):
    width: int
    height: int
    longest: float  # At 0 the image covers the size, and at 1 it fits into it.
    scale_chance: float
    scale: Pair
    scales_area: bool
    aspect_chance: float
    log_aspect: Pair
    filters: int | tuple[int, ...]
    draws_from = ("python",)

    def apply(self, image: PendingImage, draws: Draws) -> None:
        least, most = sorted((image.width / self.width, image.height / self.height))
        shrink = most * self.longest + least * (1 - self.longest)
        across = down = 1.0
        if self.scale_chance > 0 and random.random() < self.scale_chance:
            scale = random.uniform(*self.scale)
            across = down = 1 / math.sqrt(scale) if self.scales_area else scale
        if self.aspect_chance > 0 and random.random() < self.aspect_chance:
            aspect = math.sqrt(math.exp(random.uniform(*self.log_aspect)))
            across, down = across * aspect, down / aspect
        width, height = round(image.width * across / shrink), round(image.height * down / shrink)
        image.resize(width, height, choose_filter(self.filters))


@dataclass
class RandomCropOrPad(Step):
    width: int
    height: int
    border: Border
    draws_from = ("python",)

    def apply(self, image: PendingImage, draws: Draws) -> None:
        if not self.border.suits(image, self.width - image.width, self.height - image.height):
            return image.hand_to(self.original)
        top, left = (
            random.randint(0, spare) if spare >= 0 else -random.randint(0, -spare)
            for spare in (image.height - self.height, image.width - self.width)
        )
        beyond = left + self.width - image.width, top + self.height - image.height
        sides = max(-left, 0), max(-top, 0), max(beyond[0], 0), max(beyond[1], 0)
        if any(sides):
            image.pad(*sides, self.border.mode, self.border.fill)
        return image.crop(max(left, 0), max(top, 0), self.width, self.height)


@dataclass
class TrimBorder(Step):
    size: int

    def apply(self, image: PendingImage, draws: Draws) -> None:
        if min(image.width, image.height) <= 2 * self.size:
            return image.hand_to(self.original)
        size = self.size
        return image.crop(size, size, image.width - 2 * size, image.height - 2 * size)
