"""Writes `lightning_<argument>.pt.xz` with the ringloader that is on the path. Never run it again
for an old release: the files stand for what users have on their disks.

Each entry is a checkpoint, the batches that were due, and those that the release resumed it to.
"""

import io
import lzma
import sys
import tempfile
from pathlib import Path

import torch

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent), str(HERE.parent / "frameworks")]

from lightning_runs import USUAL_MOMENTS, fit  # noqa: E402

CASES = ("shuffled", "max_steps", "limit", "generator", "two_shuffled_max_size_cycle")


def entries(folder):
    for case in CASES:
        whole = fit("lightning.pytorch", case, folder / case, moments=USUAL_MOMENTS)
        for path, done in list(whole.due.items())[1:7]:
            resumed = fit("lightning.pytorch", case, folder, path, max_epochs=3).seen
            yield case, path.read_bytes(), whole.seen[done:], resumed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.save(list(entries(Path(folder))), data := io.BytesIO())
    (HERE / f"lightning_{sys.argv[1]}.pt.xz").write_bytes(lzma.compress(data.getvalue()))
