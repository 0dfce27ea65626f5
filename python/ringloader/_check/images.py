"""Loads JPEGs by the usual training recipe, and says which of its steps run natively here."""

import importlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.utils.data

from .. import _core
from .._images.findings import describe_steps
from .._loader import DataLoader
from .outcome import Failed, Skipped

_PICTURES = 16


def _folder_of_jpegs(root: str) -> Any:
    try:
        vision, image = map(importlib.import_module, ("torchvision", "PIL.Image"))
    except ModuleNotFoundError as error:
        raise Skipped(f"{error.name} is not installed") from error
    Path(root, "noise").mkdir()
    for index in range(_PICTURES):
        pixels = np.random.default_rng(index).integers(256, size=(90, 120, 3), dtype=np.uint8)
        image.fromarray(pixels).save(Path(root, "noise", f"{index}.jpg"))
    steps = vision.transforms
    recipe = [steps.RandomResizedCrop(64), steps.RandomHorizontalFlip(), steps.ColorJitter(0.4)]
    recipe += [steps.ToTensor(), steps.Normalize([0.45] * 3, [0.225] * 3)]
    return vision.datasets.ImageFolder(root, steps.Compose(recipe))


def _pictures_from(loader: Any) -> torch.Tensor:
    torch.manual_seed(0)
    return torch.cat([pictures for pictures, _ in loader])


def check_images() -> str:
    with tempfile.TemporaryDirectory() as root:
        dataset = _folder_of_jpegs(root)
        ours, theirs = DataLoader[Any](dataset, 4), torch.utils.data.DataLoader(dataset, 4)
        if not torch.equal(_pictures_from(ours), _pictures_from(theirs)):
            raise Failed("the pictures differ from torch's")
    native, others = describe_steps(ours.stats().image_steps)
    library = _core.jpeg_library()
    decoder = f"the libjpeg of {Path(library).name}" if library else "no libjpeg-turbo"
    lines = [f"the pictures are torch's, with {_core.image_kernels()} kernels and {decoder}"]
    lines += [f"native: {names}" for names in native] + [f"not native: {why}" for why in others]
    return "\n".join(lines)
