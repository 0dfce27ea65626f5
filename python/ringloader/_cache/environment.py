"""What a dataset takes from its process: the environment counts, and the process's id does not."""

import functools
import multiprocessing
import os
import re
import types
from collections.abc import Sequence

from .._inspect import program
from .._inspect.objects import Part

_VARIABLE = re.compile(r"^\w\w+$|(?<=\$)\w+|(?<=\$\{)\w+|(?<=%)\w+(?=%)")
_LONGEST_TEXT, _MOST_ITEMS = 4096, 64


@functools.lru_cache(4096)
def _names_and_texts(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    inner = [_names_and_texts(one) for one in code.co_consts if type(one) is types.CodeType]
    texts = frozenset(one for one in code.co_consts if type(one) is str)
    return (
        frozenset(code.co_names).union(*(one[0] for one in inner)),
        texts.union(*(one[1] for one in inner)),
    )


def with_environment(hashes: dict[str, bytes], parts: Sequence[Part]) -> dict[str, bytes]:
    """The walk sees a variable only where the function that looks it up also spells its name. Here,
    any function or attribute may."""
    functions = (part.value for part in parts if type(part.value) is types.FunctionType)
    own = [
        _names_and_texts(function.__code__)
        for function in functions
        if program.is_own_namespace(function.__globals__)
    ]
    names, hashes = {name for names, _ in own for name in names}, dict(hashes)
    if names & {"environ", "getenv", "expandvars"}:
        texts = {text for _, texts in own for text in texts}
        for value in (part.value for part in parts):
            is_short = type(value) in (list, tuple) and len(value) <= _MOST_ITEMS
            texts.update(one for one in (value if is_short else [value]) if type(one) is str)
        found = {one for text in texts for one in _VARIABLE.findall(text[:_LONGEST_TEXT])}
        for name in filter(os.environ.__contains__, found):
            hashes.setdefault(f"os.environ[{name!r}]", os.fsencode(os.environ[name]))
    if "getpid" in names:  # That is how a dataset knows that it has to open its files again.
        ids = os.getpid(), getattr(multiprocessing.parent_process(), "pid", None)
        for part in parts:
            if type(part.value) is int and part.value in ids and "pid" in part.pattern.lower():
                hashes.pop(part.pattern, None)
    return hashes
