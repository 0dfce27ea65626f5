"""This process's place in a job of several ranks. It does not import torch.

The process group is asked first, and then the variables that a launcher such as torchrun sets.
"""

import os
import sys


def number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def has_process_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def rank() -> int | None:
    return sys.modules["torch.distributed"].get_rank() if has_process_group() else number("RANK")


def world_size() -> int:
    if has_process_group():
        return int(sys.modules["torch.distributed"].get_world_size())
    return number("WORLD_SIZE") or 1


def ranks_on_this_machine() -> int:
    return number("LOCAL_WORLD_SIZE") or 1
