"""Kills the given train_photos twice, and checks its weights against an uninterrupted run's."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image


def write_photos(root: Path) -> None:
    """Noise, with a tint for each class."""
    random = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (root / name).mkdir(parents=True)
        for number in range(36):
            pixels = random.integers(0, 200, (60, 80, 3), dtype=np.uint8)
            pixels[..., channel] += 40
            Image.fromarray(pixels).save(root / name / f"{number}.jpg")


def train(folder: Path, checkpoint: str, workers: int, kill_after: int | None = None) -> list[str]:
    """The lines that it has printed."""
    command = [sys.argv[1], str(folder / "photos"), str(folder / checkpoint), str(workers)]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            lines.append(line)
            if len(lines) == kill_after:
                process.kill()
                return lines
    if process.returncode != 0:
        sys.exit(f"train_photos exited with {process.returncode}")
    return lines


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    write_photos(folder / "photos")
    whole = train(folder, "whole.pt", workers=2)
    train(folder, "killed.pt", workers=2, kill_after=2)
    train(folder, "killed.pt", workers=0, kill_after=3)
    resumed = train(folder, "killed.pt", workers=3)
print(*resumed, sep="", end="")
if not resumed[0].startswith("resuming") or resumed[-1] != whole[-1]:
    sys.exit(f"The uninterrupted run had these {whole[-1]}")
