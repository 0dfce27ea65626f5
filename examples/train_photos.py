"""Trains a small network on a folder of JPEGs, with the usual ImageNet recipe: with torch's loader,
with ringloader, and with ringloader's cache. All three must end with the same weights."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

import ringloader

STEPS = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def write_photos(root: Path, count: int) -> None:
    """Four classes: the upper and the lower half of each of scikit-learn's two photographs."""
    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    random = np.random.default_rng(0)
    for index in range(count):
        label = index % 4
        left, top = random.integers(400), random.integers(30) + 215 * (label % 2)
        photo = photos[label // 2].resize((500, 375), box=(left, top, left + 240, top + 180))
        (root / str(label)).mkdir(exist_ok=True)
        photo.save(root / str(label) / f"{index}.jpg", quality=95)


def train(name: str, loader_class: type, dataset: object, epochs: int) -> tuple[nn.Module, float]:
    torch.manual_seed(0)
    # It reads one pixel in 14 of each row and column, so that the loader's share of the time shows.
    features = nn.Upsample(16), nn.Conv2d(3, 16, 4, 4), nn.ReLU()
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(256, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    start = time.perf_counter()
    loader = loader_class(dataset, 16, shuffle=True, num_workers=2, persistent_workers=True)
    for epoch in range(1, epochs + 1):
        right = 0
        for images, labels in loader:
            scores = model(images)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            right += int((scores.argmax(1) == labels).sum())
        progress = f"epoch {epoch}/{epochs}  training accuracy {right / len(loader.dataset):6.1%}"
        print(f"\r{name:20}  {progress}", end="", flush=True)
    seconds = time.perf_counter() - start
    print(f"  {seconds:6.2f} s")
    return model, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--photos", type=int, default=256)
    options = parser.parse_args()
    if options.epochs < 1 or options.photos < 4:
        parser.error("it takes at least one epoch and four photos")
    torch.set_num_threads(1)  # The model is too small to gain from more.

    with tempfile.TemporaryDirectory() as root:
        print(f"Writing {options.photos} JPEGs of 500x375 pixels.")
        write_photos(Path(root), options.photos)
        photos = ImageFolder(root, STEPS)
        cached = ringloader.CachedDataset(ImageFolder(root), STEPS, field=0)
        runs = [
            train("torch", torch.utils.data.DataLoader, photos, options.epochs),
            train("ringloader", ringloader.DataLoader, photos, options.epochs),
            train("ringloader, cached", ringloader.DataLoader, cached, options.epochs),
        ]

    models, (stock, plain, with_cache) = zip(*runs, strict=True)
    print(
        f"\nringloader is {stock / plain:.1f}x torch, and {stock / with_cache:.1f}x with its cache."
    )
    print(cached.cache_info())
    for model in models[1:]:
        if not all(map(torch.equal, models[0].parameters(), model.parameters())):
            sys.exit("The final weights differ.")
    print("The final weights are equal, bit for bit.")


if __name__ == "__main__":
    main()
