"""Jobs whose time is the dataset's own. Each is a step that always gives the same sample, and a
random step. A job writes its files into `folder`, and has `scale` times its usual samples."""

import functools
import io
import itertools
import pydoc_data.topics
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset


class Mapped(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any], items: Any) -> None:
        self.function, self.items = function, items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.function(self.items[index])


class SlowJob(NamedTuple):
    source: Mapped
    augment: Callable[[Any], Any]
    batch_size: int


def repeated(paths: list[Path], count: int) -> list[Path]:
    """A few files stand for many, since they would all come from the page cache anyway."""
    return list(itertools.islice(itertools.cycle(paths), count))


def write_jpegs(folder: Path, size: tuple[int, int]) -> list[Path]:
    from sklearn.datasets import load_sample_images

    paths = [folder / f"{number}.jpg" for number in range(2)]
    for path, pixels in zip(paths, load_sample_images().images, strict=True):
        Image.fromarray(pixels).resize(size).save(path, quality=90)
    return paths


def image_augmentation(side: int) -> Callable[[Image.Image], torch.Tensor]:
    from torchvision import transforms

    steps = [transforms.RandomCrop(side), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize(0.45, 0.225)])


def photos(folder: Path, scale: int) -> SlowJob:
    """Decodes a JPEG of 1000x750 and resizes it to 256. Then crops, flips and normalises."""
    from torchvision.transforms import Resize

    paths, resize = repeated(write_jpegs(folder, (1000, 750)), 128 * scale), Resize(256)
    source = Mapped(lambda path: resize(Image.open(path).convert("RGB")), paths)
    return SlowJob(source, image_augmentation(224), 16)


def read_scan(path: Path) -> np.ndarray:
    with np.load(path) as file:
        voxels = np.clip(file["voxels"], -150, 250).astype(np.float32)
    return (voxels - voxels.mean()) / voxels.std()


def cut_patch(voxels: Any) -> Any:
    x, y, z = torch.randint(len(voxels) - 64, (3,)).tolist()
    return np.asarray(voxels)[None, x : x + 64, y : y + 64, z : z + 64].copy()  # MONAI has tensors.


def scans(folder: Path, scale: int) -> SlowJob:
    """Inflates and normalises a made-up volume of 160 cubed. Then cuts a patch of 64 cubed."""
    voxels = np.random.default_rng(0).normal(50, 80, (160,) * 3).astype(np.int16)
    np.savez_compressed(folder / "scan.npz", voxels=voxels)
    return SlowJob(Mapped(read_scan, [folder / "scan.npz"] * 20 * scale), cut_patch, 2)


def read_spectrogram(resample: Any, filters: torch.Tensor, path: Path) -> torch.Tensor:
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    sound = torch.from_numpy(resample(samples.astype(np.float32) / 2**15, 160, 441))
    spectrum = torch.stft(sound, 400, 160, window=torch.hann_window(400), return_complex=True)
    return torch.log(filters @ spectrum.abs().square() + 1e-10)


def mask_bands(spectrogram: torch.Tensor) -> torch.Tensor:
    band, frame = int(torch.randint(64, ())), int(torch.randint(450, ()))
    spectrogram[band : band + 16] = spectrogram[:, frame : frame + 50] = 0
    return spectrogram


def speech(folder: Path, scale: int) -> SlowJob:
    """Resamples five seconds of noise and takes a log spectrogram. Then masks it in place."""
    from scipy.signal import resample_poly

    with wave.open(str(folder / "clip.wav"), "wb") as file:
        file.setparams((1, 2, 44_100, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(0).normal(0, 2000, 220_500).astype("<i2").tobytes())
    read = functools.partial(read_spectrogram, resample_poly, torch.rand(80, 201))
    return SlowJob(Mapped(read, [folder / "clip.wav"] * 192 * scale), mask_bands, 32)


def mask_tokens(tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"input_ids": tokens.masked_fill(torch.rand(len(tokens)) < 0.15, 1), "labels": tokens}


def text(folder: Path, scale: int) -> SlowJob:
    """Tokenizes 2,000 characters of Python's manual into 512 word pieces. Then masks 15%."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

    manual = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = ["[PAD]", "[MASK]", "[UNK]"]
    trainer = trainers.WordPieceTrainer(
        vocab_size=4000, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator([manual], trainer)
    tokenizer.enable_truncation(512)
    tokenizer.enable_padding(length=512)
    starts = np.random.default_rng(0).integers(len(manual) - 2000, size=1024 * scale)
    passages = [manual[start : start + 2000] for start in starts]
    source = Mapped(lambda passage: torch.tensor(tokenizer.encode(passage).ids), passages)
    return SlowJob(source, mask_tokens, 32)


def download(path: Path) -> Image.Image:
    time.sleep(0.03)  # A stand-in for an object store's time to the first byte.
    return Image.open(io.BytesIO(path.read_bytes())).convert("RGB")


def remote(folder: Path, scale: int) -> SlowJob:
    """Waits 30 ms for each small JPEG. Then crops, flips and normalises."""
    paths = repeated(write_jpegs(folder, (96, 72)), 64 * scale)
    return SlowJob(Mapped(download, paths), image_augmentation(64), 16)


JOBS = {job.__name__: job for job in (photos, scans, speech, text, remote)}
