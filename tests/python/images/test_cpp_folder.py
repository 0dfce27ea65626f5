"""The C++ ImageFolder gives torchvision's classes, order and pixels for the same seed."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

torchvision = pytest.importorskip("torchvision")
T = torchvision.transforms

BUILT = Path(__file__).parents[3] / "build" / "release" / "tests" / "write_images"
PROGRAM = Path(os.environ.get("RINGLOADER_WRITE_IMAGES", BUILT))
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="./dev test builds it, with libtorch")

NORMALIZE = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
# tests/torch/write_images.cpp has the same.
RECIPES = {
    "training": [T.RandomResizedCrop(48), T.RandomHorizontalFlip(), T.ToTensor(), NORMALIZE],
    "validation": [T.Resize(56), T.CenterCrop(48), T.ToTensor(), NORMALIZE],
    "bytes": [
        T.CenterCrop((61, 90)),
        T.RandomCrop((50, 70), 4, padding_mode="reflect"),
        T.PILToTensor(),
    ],
    "colours": [
        T.RandomResizedCrop((20, 30), (0.9, 1.0), (0.9, 1.1), T.InterpolationMode.BICUBIC),
        T.ColorJitter(0.4, 1.2, 0.3, 0.2),
        T.RandomGrayscale(0.3),
        T.RandomVerticalFlip(),
        T.ToTensor(),
    ],
    "grey": [T.Resize((31, 17)), T.Grayscale(), T.ToTensor(), T.Normalize([0.5], [0.25])],
}
FILES = {
    "Zebra/b.JPG": ("RGB", 120, 75, {}),
    "ant/10.jpg": ("RGB", 75, 121, {"subsampling": 0}),
    "ant/9.jpeg": ("L", 64, 64, {}),
    "ant/a b/é.jpg": ("RGB", 99, 70, {"progressive": True}),
    "ant/a/deep/x.jpg": ("CMYK", 83, 58, {}),
    "ant/a-b/cut.jpg": ("RGB", 90, 90, {}),
    "ant/z.jpg": ("RGB", 300, 33, {"subsampling": 1}),
    "émeu/small.jpg": ("RGB", 13, 40, {}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, output = tmp_path_factory.mktemp("photos"), tmp_path_factory.mktemp("written")
    random = np.random.default_rng(0)
    for name, (mode, width, height, options) in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        noise = random.bytes(width * height * len(mode))
        Image.frombytes(mode, (width, height), noise).save(root / name, "JPEG", **options)
    os.truncate(root / "ant/a-b/cut.jpg", 2000)
    (root / "ant/notes.txt").touch()
    (root / "linked").symlink_to(root / "Zebra")
    done = subprocess.run(
        [PROGRAM, root, output], capture_output=True, encoding="utf-8", timeout=300, check=True
    )
    return root, output, done


def test_classes_and_order_are_torchvisions(folder):
    root, _, done = folder
    theirs = torchvision.datasets.ImageFolder(root)
    listed = [f"{path}\t{target}\t{theirs.classes[target]}" for path, target in theirs.samples]
    assert done.stdout.splitlines() == listed


def test_a_damaged_file_is_named(folder):
    root, _, done = folder
    assert f"cannot load {root / 'ant/a-b/cut.jpg'}: Premature end" in done.stderr


@pytest.mark.parametrize("name", RECIPES)
def test_pixels_are_torchvisions(folder, name):
    if int(Image.__version__.split(".")[0]) > 12:
        pytest.skip("Pillow 13 orders the passes of a resize in another way")
    root, output, _ = folder
    theirs = torchvision.datasets.ImageFolder(root, T.Compose(RECIPES[name]))
    whole = [index for index, (path, _) in enumerate(theirs.samples) if "cut.jpg" not in path]
    torch.manual_seed(3)
    expected = torch.stack([theirs[index][0] for index in whole * 8]).numpy()
    for file in (name, f"{name}.cached"):
        ours = np.fromfile(output / file, expected.dtype).reshape(expected.shape)
        np.testing.assert_array_equal(ours, expected)
