"""`ringloader cache`."""

import datetime
import os
import sys

from tabulate import tabulate
from tqdm import tqdm

from .. import _core


def _size(count: int) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def show_or_clear(directory: str, clear: bool) -> None:
    if not os.path.isdir(directory):
        sys.exit(f"ringloader cache: no such directory: {directory}")
    found = _core.list_cache_directory(directory)
    total = f"{sum(row[2] for row in found)} records, {_size(sum(row[3] for row in found))}"
    if clear:
        try:
            _core.clear_cache_directory(directory)
        except OSError as error:
            sys.exit(f"ringloader cache: {error.strerror}")
        print(f"Deleted {total}.")
        return
    rows = [
        (
            title.decode(errors="replace") or "(damaged)",
            digest[:12],
            records,
            _size(size),
            f"{datetime.datetime.fromtimestamp(used / 1e9):%Y-%m-%d %H:%M}" if used else "",
        )
        for digest, title, records, size, used in reversed(found)
    ]
    if rows:
        headers = "dataset", "digest", "records", "size", "last used"
        print(tabulate(rows, headers, disable_numparse=[1]), end="\n\n")
    print(f"{directory} holds {total}.")
