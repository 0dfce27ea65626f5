"""Tells which items of a container loads cannot share, or cannot load twice."""

import collections
import itertools
import types
from typing import Any

from .._inspect import program
from .._signals import IgnoringErrors
from .flow import Flow
from .holders import has
from .item_uses import Rewrite
from .tables import SCALARS
from .values import Key

OPENED_IMAGE = ("PIL.ImageFile.ImageFile",)  # Pillow decodes it in place, on first use.
BUFFERS = ("builtins.bytearray", "numpy.ndarray", "torch.Tensor")
_NUMBERING = {"len", "__len__", "next", "__next__"}
_MOST_FIELDS = 8  # A longer container holds rows.


def finishes_itself(item: Any, flow: Flow) -> bool:
    """Whether its first use changes it, as with a shard that then reads its rows."""
    if type(item) in (tuple, list, dict):
        fields = itertools.islice(item.values() if type(item) is dict else item, _MOST_FIELDS)
        return any(_is_lazy(one, flow) for one in fields)
    return _is_lazy(item, flow)


def _is_lazy(item: Any, flow: Flow) -> bool:
    if has(item, OPENED_IMAGE):
        return "load" not in flow.live
    if not program.is_own_class(type(item)):
        return False
    fields = program.attributes(item)
    has_lock = any(has(one, ["acquire"]) for one in fields.values())
    return not (
        has_lock or flow.changing.isdisjoint([*fields, *getattr(type(item), "__slots__", ())])
    )


def may_be_unfinished(item: Any, memo: str, flow: Flow) -> bool:
    """Whether a load may have found it in the memo while another was still working on it."""
    return (memo in flow.refined and type(item) not in SCALARS) or finishes_itself(item, flow)


def numbers_its_keys(table: Any) -> bool:
    """Whether it gives each key that it lacks the next number, as a growing vocabulary does."""
    if isinstance(table, collections.defaultdict):
        make = table.default_factory
    else:
        make = getattr(type(table), "__missing__", None)
    if type(make) is types.FunctionType:
        return not _NUMBERING.isdisjoint(make.__code__.co_names)
    return getattr(make, "__name__", None) in _NUMBERING


def is_rewritten(table: Any, rewrite: Rewrite) -> bool:
    """Whether each load changes a row of the table for good. One row stands for all."""
    part, route = table, rewrite.route
    if Key.COPY in route[-1:]:
        return False
    with IgnoringErrors():
        for at, key in enumerate(route):
            if has(part, BUFFERS):
                return _reaches_array(part, route[at:], rewrite.is_stored)
            if key is Key.COPY:
                part = part if type(part) in (dict, list) else None
            elif type(part) is dict:
                part = part[next(iter(part)) if type(key) is Key else key]
            elif isinstance(part, (list, tuple)) and type(key) is not str and key is not Key.SLICE:
                part = part[0 if type(key) is Key else key]
            else:
                part = program.attributes(part)[key]
        is_cell = rewrite.is_stored and len(route) > 1 and route[-2] is not Key.COPY
        return is_cell or has(part, BUFFERS) or type(part) is list
    return False


def _reaches_array(array: Any, route: tuple[Any, ...], is_stored: bool) -> bool:
    """Any other key may be a mask, which gives a copy. So does an index for each axis."""
    views = route[:-1] if is_stored else route
    indices = [key for key in views if key is not Key.SLICE]
    return len(indices) < array.ndim and all(
        key is Key.INDEX or type(key) is int for key in indices
    )
