"""`ringloader run`, and what it sets up in each Python of the job. It imports torch late."""

import functools
from typing import Any

import wrapt

from .. import _patch, _settings
from .flags import read_flags


def _note_iterator(iterator: object, loader: Any) -> None:
    from .report import Report

    Report.of_this_process().note(iterator, loader)


@functools.cache
def patch_for_run() -> None:
    """Has the patch applied once torch is imported, with the flags of `ringloader run`."""
    flags = read_flags()
    _settings.is_under_run = True
    observer = _note_iterator if flags.reports or flags.profile else None
    wrapt.register_post_import_hook(lambda _: _patch.apply(flags.settings, observer), "torch")
