"""How long the walk over a dataset's objects takes, on datasets as large as real ones."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from torch.utils.data import ConcatDataset

import meter
from ringloader._inspect.objects import Snapshot


def image_folder(folder: Path, paths: int) -> Any:
    from torchvision import datasets, transforms

    (folder / "class").mkdir(exist_ok=True)
    (folder / "class" / "0.jpg").touch()
    steps = [transforms.RandomResizedCrop(224), transforms.ToTensor(), transforms.Normalize(0, 1)]
    found = datasets.ImageFolder(folder, transforms.Compose(steps))
    found.samples[:] = [
        (f"/data/imagenet/train/n{index // 1300:08}/n_{index}.JPEG", index // 1300)
        for index in range(paths)
    ]
    found.targets = [target for _, target in found.samples]
    return found


def text(folder: Path) -> Any:
    """A million rows on disk, and a tokenizer with a vocabulary of BERT's size."""
    import datasets
    import tokenizers
    import transformers

    rows = {"text": [f"word{index % 30_000} " * 20 for index in range(1_000_000)]}
    datasets.Dataset.from_dict(rows).save_to_disk(folder)
    words = {f"word{index}": index for index in range(30_000)}
    pieces = tokenizers.Tokenizer(tokenizers.models.WordPiece(words, unk_token="word0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces)
    return datasets.load_from_disk(folder).with_transform(lambda batch: tokenizer(batch["text"]))


def memory_map(folder: Path) -> Any:
    (path := folder / "sparse").touch()
    os.truncate(path, 2 * psutil.virtual_memory().total)
    return np.memmap(path, mode="r")


DATASETS: dict[str, Callable[[Path], Any]] = {
    "ImageFolder of 1.3 million paths": lambda folder: image_folder(folder, 1_300_000),
    "Hugging Face dataset and tokenizer": text,
    "array of 2 GB": lambda _: np.ones(2 * 10**9, np.uint8),
    "memory map of twice the memory": memory_map,
    "ConcatDataset of 1,000 parts": lambda folder: ConcatDataset(
        [image_folder(folder, 100) for _ in range(1000)]
    ),
}


def cases() -> list[tuple[str, str]]:
    return [("walk", name) for name in DATASETS]


def run(_: str, name: str) -> meter.Figures:
    with tempfile.TemporaryDirectory() as folder:
        dataset = DATASETS[name](Path(folder))
        times = []
        for _round in range(3):
            start = time.perf_counter()
            snapshot = Snapshot(dataset)
            times.append(1e3 * (time.perf_counter() - start))
        return {"digest, ms": times, "unread parts": [len(snapshot.unread)]}
