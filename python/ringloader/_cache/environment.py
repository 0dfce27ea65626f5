"""What a dataset takes from its process: the environment counts, and the process's id does not."""

import functools
import multiprocessing
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Sequence

from .._inspect import program
from .._inspect.objects import Part, walk

_VARIABLE = re.compile(r"^\w\w+$|(?<=\$)\w+|(?<=\$\{)\w+|(?<=%)\w+(?=%)")
_LONGEST_TEXT, _MOST_ITEMS = 4096, 64
# The settings of libraries that change samples. The walk does not enter a library.
_SWITCHES = (
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", False),
    ("PIL.Image", "MAX_IMAGE_PIXELS", 89_478_485),
    ("torch", "get_default_dtype", "torch.float32"),
)


@functools.lru_cache(4096)
def _names_and_texts(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    inner = [_names_and_texts(one) for one in code.co_consts if type(one) is types.CodeType]
    texts = frozenset(one for one in code.co_consts if type(one) is str)
    return (
        frozenset(code.co_names).union(*(one[0] for one in inner)),
        texts.union(*(one[1] for one in inner)),
    )


def _own_code(parts: Iterable[Part]) -> list[types.CodeType]:
    functions = (part.value for part in parts if type(part.value) is types.FunctionType)
    return [one.__code__ for one in functions if program.is_own_namespace(one.__globals__)]


def _names(codes: Iterable[types.CodeType]) -> set[str]:
    return {name for code in codes for name in _names_and_texts(code)[0]}


def _texts(codes: Iterable[types.CodeType], parts: Iterable[Part]) -> set[str]:
    """The strings in this code and in these parts."""
    texts = {text for code in codes for text in _names_and_texts(code)[1]}
    for value in (part.value for part in parts):
        is_short = type(value) in (list, tuple) and len(value) <= _MOST_ITEMS
        texts.update(one for one in (value if is_short else [value]) if type(one) is str)
    return {text[:_LONGEST_TEXT] for text in texts}


def _switches() -> Iterator[tuple[str, object]]:
    """Those that are not as they start out, so that it makes no difference what is imported."""
    for module, name, default in _SWITCHES:
        value = program.attributes(sys.modules.get(module)).get(name, default)
        value = value() if callable(value) else value
        if str(value) != str(default):
            yield f"{module}.{name}", value


def modules_imported_by_name(parts: Sequence[Part]) -> set[str]:
    """The files of the program's own modules that `import_module` may give, which the walk does
    not see, and of those that they use."""
    codes = [code for code in _own_code(parts) if code.co_name != "__init__"]
    if _names(codes).isdisjoint(("import_module", "__import__")):
        return set()
    words = {word for text in _texts(codes, parts) for word in re.findall(r"\w+", text)}
    named = [one for name, one in sys.modules.copy().items() if name.rpartition(".")[2] in words]
    used = list(walk([*filter(program.is_own_module, named)]))
    modules = (vars(part.value) for part in used if program.is_own_module(part.value))
    files = {code.co_filename for code in _own_code(used)}
    return files | {module.get("__file__") or "" for module in modules}


def with_environment(hashes: dict[str, bytes], parts: Sequence[Part]) -> dict[str, bytes]:
    """The walk sees a variable only where the function that looks it up also spells its name. Here,
    any function or attribute may."""
    codes = _own_code(parts)
    names, variables = _names(codes), set()
    hashes = hashes | {name: str(value).encode() for name, value in _switches()}
    if names & {"environ", "getenv", "expandvars"}:
        variables = {one for text in _texts(codes, parts) for one in _VARIABLE.findall(text)}
    if "expanduser" in _names(code for code in codes if code.co_name != "__init__"):
        variables |= {"HOME", "USERPROFILE"}
    for name in filter(os.environ.__contains__, variables):
        hashes.setdefault(f"os.environ[{name!r}]", os.fsencode(os.environ[name]))
    if "getpid" in names:  # That is how a dataset knows that it has to open its files again.
        ids = os.getpid(), getattr(multiprocessing.parent_process(), "pid", None)
        for part in parts:
            if type(part.value) is int and part.value in ids and "pid" in part.pattern.lower():
                hashes.pop(part.pattern, None)
    return hashes
