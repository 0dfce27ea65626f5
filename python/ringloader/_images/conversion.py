"""The steps from a PIL image to a tensor, and those that then change each value by itself.

A byte has 256 values, so one run of the steps themselves gives a table of all their results.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from .. import _core
from .._signals import IgnoringErrors
from .pending import MODES, PendingImage
from .recognise import family_of, require
from .rows import Rows

_FIRST = {
    "v1": {"ToTensor", "PILToTensor"},
    "v2": {"ToTensor", "PILToTensor", "ToImage"},
    "timm": {"ToTensor", "MaybeToTensor", "MaybePILToTensor"},
}
_LATER = {
    "v1": {"ConvertImageDtype", "Normalize"},
    "v2": {"ConvertImageDtype", "Normalize", "ToDtype", "ToPureTensor"},
}
_MOST_TABLES = 64
_WIDTH, _HEIGHT = 32, 8  # Each stride of an image of this size shows what it is made of.


def makes_a_tensor(transform: object) -> bool:
    return type(transform).__name__ in _FIRST.get(family_of(transform) or "", ())


def maps_values(transform: object) -> bool:
    return type(transform).__name__ in _LATER.get(family_of(transform) or "", ())


def _plain_setting(name: str, value: Any) -> Any:
    """A table has one row for each channel, so a setting may hold no more than that."""
    if type(value) in (torch.Tensor, np.ndarray):
        require(value.ndim <= 1 or value.shape[1:] == (1, 1), name)
        require(not getattr(value, "requires_grad", False), name)
        return str(value.dtype), value.tolist()
    if type(value) is dict:
        return [(key, _plain_setting(name, item)) for key, item in value.items()]
    for item in value if type(value) in (list, tuple) else [value]:
        require(isinstance(item, (int, float, np.number, torch.dtype)), name)
    return value


def describe(transform: Any) -> str:
    """All that the results of such a step depend on. Raises Unknown."""
    settings = {
        name: _plain_setting(name, value)
        for name, value in vars(transform).items()
        if not name.startswith("_")
    }
    return f"{family_of(transform)}.{type(transform).__name__}({settings})"


def _strides(channels: int, height: int, width: int) -> list[int]:
    """The strides that a packed image can have, in either order of its dimensions."""
    return [1, channels, width, width * channels, height * width]


class Table(NamedTuple):
    values: _core.ImageTable
    dtype: torch.dtype
    kind: Any
    channels_last: bool
    strides: tuple[int, int, int]  # Their places in `_strides()`.

    @classmethod
    def of(cls, transforms: list[Any], channels: int) -> "Table | None":
        """None if the steps raise, or give anything but a packed image of the same shape."""
        data = np.arange(256, dtype=np.uint8).repeat(channels).tobytes()
        result: Any = Image.frombytes(MODES[channels], (_WIDTH, _HEIGHT), data)
        with IgnoringErrors():
            for transform in transforms:
                result = transform(result)
            plain = result.as_subclass(torch.Tensor)
            channels_last = not plain.is_contiguous()
            if plain.shape != (channels, _HEIGHT, _WIDTH) or plain.requires_grad:
                return None
            if channels_last and not plain.permute(1, 2, 0).is_contiguous():
                return None
            values = _core.ImageTable(plain.flatten().view(torch.uint8).numpy(), channels)
            first, second, third = map(_strides(channels, _HEIGHT, _WIDTH).index, plain.stride())
            return cls(values, plain.dtype, type(result), channels_last, (first, second, third))
        return None

    def strides_for(self, shape: tuple[int, int, int]) -> tuple[int, int, int]:
        possible, (first, second, third) = _strides(*shape), self.strides
        return possible[first], possible[second], possible[third]


Tables = dict[tuple[str, int], Table | None]  # By a conversion's repr, and the channels.


class Conversion:
    """A step that makes a tensor, and the steps after it that map its values."""

    def __init__(self, transforms: list[Any], tables: Tables) -> None:
        self.transforms, self._tables = transforms, tables
        self._description = " ".join(map(describe, transforms))

    def __repr__(self) -> str:
        return self._description

    def table_for(self, image: PendingImage) -> Table | None:
        """Along a side of one pixel any stride would do, so only torch knows which it takes."""
        key = self._description, image.channels
        if key not in self._tables:
            if len(self._tables) >= _MOST_TABLES:
                self._tables.clear()
            self._tables[key] = Table.of(self.transforms, image.channels)
        return self._tables[key] if image.width > 1 and image.height > 1 else None

    def convert(self, image: PendingImage, rows: Rows | None) -> Any:
        if (table := self.table_for(image)) is None:
            value = image.to_image()
            for transform in self.transforms:
                value = transform(value)
            return value if rows is None else rows.adopt(value)
        values, dtype, kind, channels_last, _ = table
        shape = image.channels, image.height, image.width
        strides = table.strides_for(shape)
        if rows is not None and rows.has_room(shape, strides, dtype, kind):
            return rows.fill(image, values)
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        image.write(values, channels_last, tensor)
        tensor = tensor if kind is torch.Tensor else tensor.as_subclass(kind)
        return tensor if rows is None else rows.adopt(tensor)
