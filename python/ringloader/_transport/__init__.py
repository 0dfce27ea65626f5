"""How values, errors and handles cross between processes. It needs no torch."""

import types

from .. import _core
from . import pickling


def _import_torch() -> types.ModuleType:
    from .. import _torch

    return _torch


_core.set_callbacks(pickling.dumps, pickling.loads, _import_torch)
