"""Pickles a PIL image whole. Pillow's own way loses its format, its attributes, and the alpha of
its palette."""

import copy
from typing import Any

import numpy as np

# The pixels, and what ties an image to the file that it was read from.
_PIXEL_ATTRIBUTES = ("im", "_im", "pyaccess")
_FILE_ATTRIBUTES = ("fp", "_fp", "map", "_decoder")


class UnreadableImage(Exception):
    """Carries the error of decoding an image, which is the dataset's and must pass through. Pillow
    may raise it only once, and then hand out what it has decoded so far."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def reduce_image(image: Any) -> tuple[Any, ...]:
    if getattr(image, "is_animated", False) and getattr(image, "_fp", None) is not None:
        raise ValueError("it holds an image file of several frames; return the frames themselves")
    try:
        image.load()
    except Exception as error:
        raise UnreadableImage(error) from error
    pixels = np.frombuffer(image.tobytes(), np.uint8)
    palette = None
    if image.palette is not None and image.getpalette() is not None:
        mode = image.im.getpalettemode()
        palette = bytes(image.getpalette(mode)), mode
    attributes: dict[str, Any] = {
        name: None if name in _FILE_ATTRIBUTES else value
        for name, value in vars(image).items()
        if name not in _PIXEL_ATTRIBUTES
    }
    if getattr(attributes.get("_exif"), "fp", None) is not None and image.format == "TIFF":
        attributes["_exif"] = copy.copy(attributes["_exif"])
        attributes["_exif"].fp = None
    return _rebuild, (type(image), image.mode, image.size, pixels, palette, attributes)


def _rebuild(
    kind: Any,
    mode: str,
    size: tuple[int, int],
    pixels: Any,
    palette: tuple[bytes, str] | None,
    attributes: dict[str, Any],
) -> Any:
    from PIL import Image

    plain = Image.new(mode, size, None)
    if len(pixels):
        plain.frombytes(pixels.data)
    if palette is not None:
        plain.putpalette(*palette)
        plain.load()  # From Pillow 13 on, only this passes the palette to `im`.
    image = plain if kind is Image.Image else kind.__new__(kind)
    vars(image).update(attributes)
    image.im, image.readonly = plain.im, 0
    return image
