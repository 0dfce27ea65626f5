"""Tells which items of a container loads cannot share, or cannot load twice."""

import types
from collections.abc import Iterable
from typing import Any

from .._inspect import program
from .._signals import IgnoringErrors
from .flow import Flow
from .holders import has
from .statements import Rewrite, instructions
from .tables import SCALARS

OPENED_IMAGE = ("PIL.ImageFile.ImageFile",)  # Pillow decodes it in place, on first use.
BUFFERS = ("builtins.bytearray", "numpy.ndarray", "torch.Tensor")


def finishes_itself(item: Any, flow: Flow) -> bool:
    """Whether its first use changes it, as with a shard that then reads its rows."""
    if type(item) is tuple:
        return any(finishes_itself(one, flow) for one in item[:8])
    if has(item, OPENED_IMAGE):
        return "load" not in flow.live
    return program.is_own_class(type(item)) and not flow.changing.isdisjoint(_fields(item))


def may_be_unfinished(item: Any, memo: str, flow: Flow) -> bool:
    """Whether a load may have found it in the memo while another was still working on it."""
    return (memo in flow.refined and type(item) not in SCALARS) or finishes_itself(item, flow)


def _fields(item: Any) -> Iterable[str]:
    return [*program.attributes(item), *getattr(type(item), "__slots__", ())]


def numbers_its_keys(table: Any) -> bool:
    """Whether it gives each key that it lacks the next number, as a growing vocabulary does."""
    if not (isinstance(table, dict) and has(table, ["__missing__"])):
        return False
    make = getattr(table, "default_factory", None)
    if type(make) is types.FunctionType:
        is_constant = not any("CALL" in step.opname for step in instructions(make.__code__))
    else:
        is_constant = isinstance(make, type) or has(table, ["collections.Counter"])
    return not is_constant and type(next(reversed(dict.values(table)), None)) is int


def is_rewritten(table: Any, rewrite: Rewrite) -> bool:
    """Whether each load changes a row of the table for good. One row stands for all."""
    if rewrite.is_stored and len(rewrite.route) > 1:
        return True
    with IgnoringErrors():
        part = table
        for key in rewrite.route:
            if isinstance(part, dict):
                part = dict.get(part, next(iter(part)) if key is ... else key)
            elif isinstance(part, (list, tuple)) and type(key) is not str:
                part = part[0 if key is ... else key]
            elif has(part, BUFFERS):
                return bool(part.ndim > 1 or rewrite.is_stored)
            else:
                part = program.attributes(part).get(key) if type(key) is str else None
        return has(part, BUFFERS) or type(part) is list
    return False
