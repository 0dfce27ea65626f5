"""Weighs a cache against the memory and the disk that there are."""

import contextlib
import os
import shutil
import tempfile

from .. import _core
from .._inspect import launcher


def _disk_room() -> tuple[int, str]:
    """The most room that a cache has in one of the usual places, and that place."""
    rooms = [(0, "")]
    for find in (os.getcwd, tempfile.gettempdir):
        with contextlib.suppress(OSError):
            if os.access(folder := find(), os.W_OK):
                rooms.append((shutil.disk_usage(folder).free // 2, folder))
    return max(rooms, key=lambda room: room[0])


def find_room(size: int) -> tuple[str | None, str]:
    """The cache that would hold `size` bytes, if any, and a sentence on why it is not the plain
    one. By default a cache takes up to half of what is free."""
    name = "ringloader.CachedDataset" + ".per_machine" * (launcher.ranks_on_this_machine() > 1)
    memory = _core.available_memory() // 2
    if size <= memory:
        return name, ""
    disk, folder = _disk_room()
    need, in_memory, on_disk = map(_core.format_size, (size, memory, disk))
    lack = f"A cache would take about {need}, and memory has room for {in_memory}"
    if size <= disk:
        return f"{name}(..., directory=...)", f"{lack}, but the disk of {folder} for {on_disk}."
    return None, f"{lack} and the disk for {on_disk}, so it would not fit."
