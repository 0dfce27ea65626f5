"""Wrote cache_1/ and cache_2/, whose records have the first checksum and the second. Run it only to
add a directory of a later format."""

import sys

import numpy as np
import torch
from PIL import Image

from ringloader import _core
from ringloader._cache import samples as encoding  # noqa: F401  (It sets the engine's callbacks.)

DIGEST = "0123456789abcdef" * 2


def samples():
    grid = np.arange(600, dtype=np.float32).reshape(20, 30)
    tensor = torch.arange(12, dtype=torch.int16)
    photo = Image.fromarray(np.arange(36, dtype=np.uint8).reshape(3, 4, 3))
    tagged = torch.ones(2, dtype=torch.bfloat16)
    tagged.spacing = 2
    return {
        0: {"plain": [None, True, 1, 2.5, "text", b"bytes", (1, 2)], "ids": [1, 2, 3]},
        1: (tensor, tensor[3:], tensor.reshape(3, 4).T, grid[::-1, ::10]),
        2: (photo, photo.convert("P"), 7),
        5000: [tagged, np.array(["a", "bc"]), np.uint8(3), grid[0].view(np.recarray), photo],
    }


def described(value):
    if isinstance(value, dict):
        return described(list(value.items()))
    if isinstance(value, (list, tuple)):
        return type(value), [described(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.stride(), value.storage_offset(), value.tolist(), vars(value)
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.strides, value.tolist()
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.convert("RGB").tobytes()
    return type(value), value


if __name__ == "__main__":
    store = _core.DiskStore(sys.argv[1], DIGEST, "Stored", None, 0)
    for index, sample in samples().items():
        assert store.write(index, _core.EncodedSample(sample), b"", [])
