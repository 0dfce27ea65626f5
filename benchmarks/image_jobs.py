"""The usual image recipes, as torchvision's users write them, and as its peers' users do."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC = v2.InterpolationMode.BICUBIC
JOBS = ["imagenet", "imagenet_v2", "validation", "own_class", "jitter", "cifar", "cached"]


def write_photos(root: Path, count: int = 768) -> None:
    """Parts of scikit-learn's two photographs, of ImageNet's usual 500x375 pixels and 85 KB."""
    photos, files = load_sample_images().images, [io.BytesIO() for _ in range(64)]
    for index, file in enumerate(files):
        top, left = index % 50, 2 * index
        part = photos[index % 2][top : top + 375, left : left + 500]
        Image.fromarray(part).save(file, "JPEG", quality=96)
    for index in range(count):
        (root / str(index % 8)).mkdir(exist_ok=True)
        (root / str(index % 8) / f"{index}.jpg").write_bytes(files[index % 64].getvalue())


class OwnClass(Dataset[Any]):
    """Its samples are `steps(read(item))`, with a label."""

    def __init__(self, items: Any, read: Callable[[Any], Any], steps: Callable[[Any], Any]) -> None:
        self.items, self.read, self.steps = items, read, steps

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.steps(self.read(self.items[index])), index % 8


def items_of(job: str, root: Path) -> Any:
    if job == "cifar":
        return np.random.default_rng(0).integers(256, size=(10_240, 32, 32, 3), dtype=np.uint8)
    return [path for path, _ in ImageFolder(root).samples]


def augmentation(job: str, family: Any) -> list[Any]:
    if job == "validation":
        return [family.Resize(256), family.CenterCrop(224)]
    if job == "cifar":
        return [family.RandomCrop(32, padding=4), family.RandomHorizontalFlip()]
    crop = family.RandomResizedCrop(
        224, **{"interpolation": BICUBIC} if job == "imagenet_v2" else {}
    )
    jitter = [family.ColorJitter(0.4, 0.4, 0.4)] * (job == "jitter")
    return [crop, family.RandomHorizontalFlip(), *jitter]


def v2_floats() -> list[Any]:
    return [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def on_pillow(job: str, root: Path) -> Any:
    steps = v1.Compose([*augmentation(job, v1), v1.ToTensor(), v1.Normalize(MEAN, STD)])
    if job == "imagenet_v2":
        steps = v2.Compose([*augmentation(job, v2), v2.PILToTensor(), *v2_floats()])
    if job == "cifar":
        return OwnClass(items_of(job, root), Image.fromarray, steps)
    if job == "own_class":
        return OwnClass(items_of(job, root), lambda path: Image.open(path).convert("RGB"), steps)
    return ImageFolder(root, steps)


def on_tensors(job: str, root: Path) -> Any:
    def read(item: Any) -> torch.Tensor:
        if job == "cifar":
            return torch.from_numpy(item).permute(2, 0, 1)
        return decode_jpeg(read_file(item), ImageReadMode.RGB)

    return OwnClass(items_of(job, root), read, v2.Compose([*augmentation(job, v2), *v2_floats()]))


def on_opencv(job: str, root: Path) -> Any:
    import albumentations as alb
    import cv2

    cv2.setNumThreads(0)
    interpolation = cv2.INTER_CUBIC if job == "imagenet_v2" else cv2.INTER_LINEAR
    steps = [alb.RandomResizedCrop((224, 224), interpolation=interpolation), alb.HorizontalFlip()]
    if job == "validation":
        steps = [alb.SmallestMaxSize(256), alb.CenterCrop(224, 224)]
    elif job == "cifar":
        steps = [alb.Pad(4), alb.RandomCrop(32, 32), alb.HorizontalFlip()]
    elif job == "jitter":
        steps.append(alb.ColorJitter(0.4, 0.4, 0.4, 0, p=1))
    compose = alb.Compose([*steps, alb.Normalize(MEAN, STD), alb.ToTensorV2()])
    read = np.asarray if job == "cifar" else lambda path: cv2.imread(path, cv2.IMREAD_COLOR_RGB)
    return OwnClass(items_of(job, root), read, lambda image: compose(image=image)["image"])


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """The left, top, width and height that RandomResizedCrop takes."""
    like = torch.empty(1, height, width, device="meta")
    top, left, height, width = v1.RandomResizedCrop.get_params(like, (0.08, 1), (3 / 4, 4 / 3))
    return left, top, width, height


def on_ffmpeg(job: str, root: Path) -> Any:
    """SPDL's own decoder, with FFmpeg's filters for the crop, the resize and the flip."""
    import spdl.io

    def read(path: str) -> torch.Tensor:
        packets = spdl.io.demux_image(path)
        filters = "scale=-1:256:flags=bilinear,crop=224:224"
        if job != "validation":
            left, top, width, height = random_box(packets.codec.width, packets.codec.height)
            flags = "bicubic" if job == "imagenet_v2" else "bilinear"
            filters = f"crop={width}:{height}:{left}:{top},scale=224:224:flags={flags}"
            filters += ",hflip" * int(torch.randint(2, ()))
        frame = spdl.io.decode_packets(packets, filter_desc=f"{filters},format=rgb24")
        return spdl.io.to_torch(spdl.io.convert_frames(frame)).permute(2, 0, 1)

    return OwnClass(items_of(job, root), read, v2.Compose(v2_floats()))
