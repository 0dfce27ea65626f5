"""Reads the JPEGs of torchvision's `ImageFolder`, so that only what the steps keep is decoded."""

import io
import sys
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageFile, JpegImagePlugin

from .. import _core
from .._signals import IgnoringErrors
from .checks import DIFFERS, Checks
from .findings import DECODING, Findings
from .library import LibraryCode, Place
from .pending import Undecodable
from .plan import Plan
from .rows import Rows
from .seam import FOLDERS

# All the names in the code of the loaders that do no more than Image.open(file).convert("RGB").
_NAMES_IN_LOADERS = {"open", "Image", "convert", "pil_loader", "accimage_loader"}
_NAMES_IN_LOADERS |= {"torchvision", "get_image_backend"}
_READING_METHODS = ("__init__", "_open", "load", "load_prepare", "load_read", "load_end", "convert")


class JpegFile:
    """A `Source` whose pixels have not been decoded."""

    def __init__(self, data: bytes, jpeg: _core.Jpeg, load_plainly: Callable[[], Any]) -> None:
        self._data, self.jpeg, self.load_plainly = data, jpeg, load_plainly
        self._header: Any = None

    def header(self) -> Any:
        if self._header is None:
            self._header = Image.open(io.BytesIO(self._data))
        return self._header

    @property
    def info(self) -> dict[Any, Any]:
        return dict(self.header().info)

    def to_image(self) -> Any:
        raise Undecodable


class Folders:
    """What is known of how folders are read."""

    def __init__(self, findings: Findings, checks: Checks) -> None:
        self._findings, self._checks = findings, checks
        self._objection: tuple[LibraryCode, str | None] | None = None

    def is_stock(self, folder: Any, library: LibraryCode) -> bool:
        """Whether its loader does no more than `Image.open(file).convert("RGB")`."""
        module = sys.modules[FOLDERS]
        if self._objection is None or self._objection[0] is not library:
            self._objection = library, self._objection_to_code(module, library)
        objection = self._objection[1]
        if folder.loader is not module.default_loader and folder.loader is not module.pil_loader:
            objection = "the dataset has a loader of its own"
        elif sys.modules["torchvision"].get_image_backend() != "PIL":
            objection = "torchvision's image backend is not Pillow"
        elif Image.OPEN["JPEG"][0] is not JpegImagePlugin.jpeg_factory:
            objection = "the program has registered another plugin for JPEG"
        if objection:
            self._findings.note(DECODING, objection)
        return objection is None

    @staticmethod
    def _objection_to_code(module: Any, library: LibraryCode) -> str | None:
        loaders = ("default_loader", "pil_loader")
        places: list[Place] = [(vars(module), name) for name in (*loaders, "open")]
        places += [(module.DatasetFolder, "__getitem__"), (vars(JpegImagePlugin), "jpeg_factory")]
        for kind in (JpegImagePlugin.JpegImageFile, ImageFile.ImageFile):
            places += [(kind, name) for name in _READING_METHODS]
        if replaced := library.find_replaced(places):
            return replaced
        names = {name for loader in loaders for name in vars(module)[loader].__code__.co_names}
        return None if names <= _NAMES_IN_LOADERS else "this torchvision has another loader"

    def load(self, path: Any, loader: Callable[[Any], Any], plan: Plan) -> Any:
        """A JpegFile, or else what the loader gives."""
        is_same = self._checks.result("decoder")
        if type(path) is not str or not path.lower().endswith((".jpg", ".jpeg")):
            return loader(path)
        if _core.jpeg_library() is None:
            reason = "libjpeg-turbo is missing, so Pillow decodes"
        elif is_same is False:
            reason = f"{DIFFERS}, so Pillow decodes"
        elif plan.first is None:
            reason = "the first step needs a PIL image, so Pillow decodes"
        elif is_same and not plan.first.is_trusted:
            return loader(path)
        elif (file := self._open(path, loader)) is None:
            reason = "a file is progressive, damaged or unusual, so Pillow decodes it"
        elif is_same is None:
            image = loader(path)
            self._checks.try_decoder(file.jpeg, image)
            return image
        else:
            self._findings.note(DECODING)
            return file
        self._findings.note(DECODING, reason)
        return loader(path)

    @staticmethod
    def _open(path: str, loader: Callable[[Any], Any]) -> JpegFile | None:
        with open(path, "rb") as stream:
            data = stream.read()
        jpeg, limit = _core.Jpeg.open(data), Image.MAX_IMAGE_PIXELS
        if jpeg is None or (limit is not None and jpeg.width * jpeg.height > limit):
            return None
        file = JpegFile(data, jpeg, lambda: loader(path))
        if not jpeg.has_metadata:
            return file
        with IgnoringErrors():  # Pillow may warn of the metadata, or refuse the file for it.
            return file if file.header().format == "JPEG" else None
        return None


class FolderView:
    """Stands for a folder in torchvision's own `__getitem__`, with another loader and transform."""

    def __init__(
        self,
        folder: Any,
        folders: Folders,
        plan_for: Callable[[Any], Plan | None],
        rows: Rows | None,
    ) -> None:
        self._folder, self._folders, self._plan_for, self._rows = folder, folders, plan_for, rows
        self._loader = folder.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._folder, name)

    def __getitem__(self, index: Any) -> Any:
        folder = self._folder
        plan = self._plan_for(folder.transform) if folder.loader is self._loader else None
        if plan is None:
            return folder[index]
        self._plan = plan
        return type(folder).__getitem__(self, index)

    def loader(self, path: Any) -> Any:
        return self._folders.load(path, self._loader, self._plan)

    def transform(self, value: Any) -> Any:
        first = self._plan.first
        begin = first.from_file if first and type(value) is JpegFile else None
        return self._plan.apply(value, self._rows, begin)
