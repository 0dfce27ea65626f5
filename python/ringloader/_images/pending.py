"""An image whose operations have been decided, and wait to be run in one call of the engine."""

from collections.abc import Callable
from typing import Any, Protocol

from PIL import Image

from .. import _core

Colour = tuple[int, ...]
# Whether Pillow resizes from (width, height) to (width, height) with its vertical pass first.
PassOrder = Callable[[int, int, int, int], bool]

CHANNELS = {"L": 1, "RGB": 3}
MODES = {1: "L", 3: "RGB"}
# Reading such a file's pixels changes neither its size nor its mode.
_SIMPLE_FORMATS = {"JPEG", "MPO", "PNG", "WEBP", "BMP", "PPM"}
# Pillow keeps a larger image in several blocks, of which the kernels could only be given a copy.
_MOST_PIXELS_IN_A_BLOCK = 2**22
_HAS_ARROW = hasattr(Image.Image, "__arrow_c_array__")
_LONGEST_SIDE = 2**16 - 1


class Undecodable(Exception):
    """Pillow has to read the file: libjpeg-turbo has found a flaw, or a step needs the image."""


class Source(Protocol):
    """Pixels that no PIL image holds yet."""

    @property
    def info(self) -> dict[Any, Any]: ...

    def to_image(self) -> Any: ...


def objection_to(value: Any) -> str | None:
    """Why the kernels cannot take this as their input, if they cannot."""
    kind = type(value)
    if kind is not Image.Image:
        if not (isinstance(value, Image.Image) and kind.__module__.startswith("PIL.")):
            return f"its input is a {kind.__name__}, and not one of Pillow's images"
        if value.format not in _SIMPLE_FORMATS:
            return f"its input is an open {value.format} file"
    if value.mode not in CHANNELS:
        return f"its input has the mode {value.mode}"
    if "transparency" in value.info:
        return "its input has a transparent colour"
    return "its input is empty" if 0 in value.size else None


def pixels_of(image: Any, core: Any) -> Any:
    """An Arrow array, or else bytes. `core` is the `im` of a loaded image."""
    # A read-only image lies in memory that is not Pillow's, and exporting that can crash.
    if _HAS_ARROW and not image.readonly:
        try:
            return core.__arrow_c_array__()
        except ValueError:  # It lies in several blocks.
            pass
    return image.tobytes()


class PendingImage:
    """Its methods stand for Pillow's. They leave to Pillow whatever it would raise or warn of."""

    __slots__ = (
        *("source", "pixels", "width", "height", "channels"),
        *("operations", "_keeps_info", "_pass_order"),
    )

    def __init__(self, source: Any, pixels: Any, pass_order: PassOrder | None) -> None:
        """`source` is a `Source` with its `pixels`, or a PIL image with None. With no `pass_order`,
        Pillow resizes."""
        self._pass_order = pass_order
        self._start_from(source, pixels)

    def _start_from(self, source: Any, pixels: Any) -> None:
        self.source, self.pixels = source, pixels
        if pixels is None:
            self.width, self.height = source.size
            self.channels = CHANNELS[source.mode]
        else:
            self.width, self.height, self.channels = pixels.width, pixels.height, pixels.channels
        self.operations: list[tuple[Any, ...]] = []
        self._keeps_info = True

    def _add(self, *operation: Any) -> None:
        if self.pixels is None:
            self._read()
        self.operations.append(operation)

    def _read(self) -> None:
        """A file is read at its first operation, so that its error comes after the same draws."""
        image = self.source
        if type(image) is not Image.Image:
            image.load()
        self.pixels = _core.Pixels(
            pixels_of(image, image.im), self.width, self.height, self.channels
        )

    def _suits_kernels(self, width: int, height: int) -> bool:
        """Whether they should make an image of that size from this one."""
        limit = Image.MAX_IMAGE_PIXELS
        return (
            0 < width <= _LONGEST_SIDE
            and 0 < height <= _LONGEST_SIDE
            and (limit is None or width * height <= limit)
            and (self.pixels is not None or 0 < self.width * self.height <= _MOST_PIXELS_IN_A_BLOCK)
        )

    def hand_to(self, step: Callable[[Any], Any]) -> None:
        """Goes on from what `step` makes of the PIL image."""
        self._start_from(step(self.to_image()), None)

    def crop(self, left: int, top: int, width: int, height: int) -> None:
        if self._suits_kernels(width, height):
            self._add(_core.CROP, left, top, width, height)
            self.width, self.height = width, height
        else:
            self.hand_to(lambda image: image.crop((left, top, left + width, top + height)))

    def resize(self, width: int, height: int, filter: int) -> None:
        if width == self.width and height == self.height:
            return
        if self._pass_order is not None and self._suits_kernels(width, height):
            vertical_first = self._pass_order(self.width, self.height, width, height)
            self._add(_core.RESIZE, width, height, filter, vertical_first)
            self.width, self.height = width, height
        else:
            self.hand_to(lambda image: image.resize((width, height), filter))

    def pad(self, left: int, top: int, right: int, bottom: int, mode: int, fill: Colour) -> None:
        self._add(_core.PAD, left, top, right, bottom, mode, *fill)
        self.width += left + right
        self.height += top + bottom
        self._keeps_info = False

    def flip(self, direction: int) -> None:
        self._add(direction)

    def enhance(self, quality: int, factor: float) -> None:
        self._add(quality, factor)
        self._keeps_info &= quality == _core.SATURATION

    def shift_hue(self, shift: int) -> None:
        if self.channels == 3:
            self._add(_core.HUE, shift)
            self._keeps_info = False

    def make_grey(self, channels: int) -> None:
        self._add(_core.GRAYSCALE, channels)
        self.channels = channels
        self._keeps_info &= channels == 1

    def to_image(self) -> Any:
        source = self.source
        if not self.operations:
            return source if isinstance(source, Image.Image) else source.to_image()
        if (data := _core.image_to_bytes(self.pixels, self.operations)) is None:
            raise Undecodable
        image = Image.frombytes(MODES[self.channels], (self.width, self.height), data)
        if self._keeps_info:
            image.info = source.info.copy()
        return image

    def write(self, table: _core.ImageTable | None, channels_last: bool, tensor: Any) -> None:
        if self.pixels is None:
            self._read()
        target = tensor.data_ptr(), tensor.nbytes
        if not _core.image_into(self.pixels, self.operations, table, channels_last, *target):
            raise Undecodable
