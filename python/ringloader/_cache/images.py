"""Stores a PIL image whole. Pillow's own pickling loses its format, its attributes, and the alpha
of its palette."""

import copy
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .._signals import ordinary_errors

# What ties an image to the file that it was read from.
_FILE_ATTRIBUTES = ("fp", "_fp", "map", "_decoder", "pyaccess")
# The readers that icons keep, and the attribute that holds the file of each.
_ICON_READERS = {"ico": "buf", "icns": "fobj"}
_CHANNELS = {"L": 1, "RGB": 3}

# The image steps set this. Given a transform and its dataset, it returns None, or a function that
# does the same and also accepts `Pixels`.
steps_on_pixels: Callable[[Any, Any], Callable[[Any], Any] | None] | None = None


class UnreadableImage(Exception):
    """Carries the error of decoding an image, which is the dataset's and must pass through. Pillow
    may raise it only once, and then hand out what it has decoded so far."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Pixels:
    """A cached image, with no copy made. `array` is read-only. For an "L" or "RGB" image of one of
    Pillow's own classes it is height x width x channels, and for any other it is flat."""

    __slots__ = ("_description", "array")

    def __init__(self, description: bytes, array: Any) -> None:
        self._description, self.array = description, array

    @property
    def mode(self) -> str:
        return "L" if self.array.shape[2] == 1 else "RGB"

    @property
    def info(self) -> dict[Any, Any]:
        return pickle.loads(self._description)[-1]["info"]  # type: ignore[no-any-return]

    def to_image(self) -> Any:
        return open_image(self._description, self.array)


def is_image(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def open_image(description: bytes, pixels: Any) -> Any:
    return rebuild(pickle.loads(description), pixels)


def _is_open(file: object) -> bool:
    return isinstance(file, io.IOBase) and not file.closed


def _in_memory(file: Any) -> io.BytesIO | None:
    if not _is_open(file):
        return None
    place = file.tell()
    file.seek(0)
    whole = io.BytesIO(file.read())
    file.seek(place)
    return whole


def _attributes(image: Any) -> dict[str, Any]:
    """Those of a loaded image, without its pixels and without what needs its file."""
    attributes: dict[str, Any] = {
        name: None if name in _FILE_ATTRIBUTES or type(value) is type(image.im) else value
        for name, value in vars(image).items()
        if name not in ("im", "_im")
    }
    if image.format == "MPO":  # The other frames of a camera's JPEG are previews.
        attributes["_fp"] = _in_memory(vars(image).get("_fp"))
    elif attributes.get("_n_frames", 1) is None:
        attributes["_n_frames"] = image.tell() + 1
    for name, file in _ICON_READERS.items():
        if hasattr(attributes.get(name), file):
            attributes[name] = reader = copy.copy(attributes[name])
            setattr(reader, file, _in_memory(getattr(reader, file)))
    if getattr(attributes.get("_exif"), "fp", None) is not None and image.format == "TIFF":
        attributes["_exif"] = copy.copy(attributes["_exif"])
        attributes["_exif"].fp = None
    if getattr(attributes.get("png"), "fp", None) is not None:
        attributes["png"] = None
    return attributes


def take_apart(image: Any) -> tuple[tuple[Any, ...], Any]:
    """The arguments of `rebuild`."""
    can_seek = _is_open(vars(image).get("_fp")) or vars(image).get("_decoder") is not None
    if can_seek and image.format != "MPO" and getattr(image, "is_animated", False):
        raise ValueError("it holds an image file of several frames; return the frames themselves")
    try:
        image.load()
    except ordinary_errors() as error:
        raise UnreadableImage(error) from error
    pixels: Any = np.frombuffer(image.tobytes(), np.uint8)
    if image.mode in _CHANNELS and len(pixels) and type(image).__module__.startswith("PIL."):
        pixels = pixels.reshape(image.height, image.width, _CHANNELS[image.mode])
    palette = None
    if image.palette is not None and image.getpalette() is not None:
        mode = image.im.getpalettemode()
        palette = bytes(image.getpalette(mode)), mode
    return (type(image), image.mode, image.size, palette, _attributes(image)), pixels


def rebuild(description: tuple[Any, ...], pixels: Any) -> Any:
    """Records on disk name this function."""
    from PIL import Image

    kind, mode, size, palette, attributes = description
    plain = Image.new(mode, size, None)
    if len(pixels):
        plain.frombytes(pixels.reshape(-1).data)
    if palette is not None:
        plain.putpalette(*palette)
        plain.load()  # From Pillow 13 on, only this passes the palette to `im`.
    image = plain if kind is Image.Image else kind.__new__(kind)
    vars(image).update(attributes)
    image.im, image.readonly = plain.im, 0
    return image
