"""How values, errors and handles cross between processes. It needs no torch."""

from .. import _core
from .._inspect.program import import_torch
from . import pickling

_core.set_callbacks(pickling.dumps, pickling.loads, import_torch)
