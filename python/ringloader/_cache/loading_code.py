"""Reads in the bytecode what a dataset's loads may do that leaves no trace in its objects."""

import dis
import functools
import re
import types
from collections.abc import Iterable, Iterator

from .flow import Flow
from .statements import instructions

_ENTRIES = ("__getitem__", "__call__", "forward", "__getattr__", "__missing__", "__enter__")
_CURSOR_NAMES = {"execute", "fetchone", "fetchall", "VideoCapture", "grab", "recv", "getresponse"}
_WORDS = {
    "LOAD_ATTR": ".{}",
    "LOAD_METHOD": ".{}",
    "LOAD_GLOBAL": "${}",
    "LOAD_DEREF": "${}",
    "STORE_ATTR": "=.{}",
    "STORE_GLOBAL": "=${}",
    "STORE_DEREF": "=${}",
    "STORE_SUBSCR": "=[]",
    "CONTAINS_OP": "in",
}
_SILENT = ("EXTENDED_ARG", "COPY", "DUP_TOP", "TO_BOOL", "IS_OP", "PUSH_NULL", "PRECALL")
_STORE = re.compile(r"=\$(\w+)|(\S+) (?:=\.(\w+)|'(\w+) =\[\])")
_READ = re.compile(r"(?<!=)[.$'](\w+)\b(?! =\[)")
_TEST = re.compile(r"[.$'](\w+) (?:_ |\S+ in )?\?")
_SEEDING = re.compile(
    r"[.$](random|torch) \.(seed|manual_seed|setstate|set_state|set_rng_state|fork_rng) "
)
_RAW_SEEK = re.compile(r"[.$]lseek (\S+(?: \.\w+)*)")


def _word(step: dis.Instruction) -> str:
    name, value = step.opname, step.argval
    if name in _WORDS:
        return _WORDS[name].format(value)
    if "LOAD_FAST" in name:  # One instruction may stand for two.
        local = value[-1] if type(value) is tuple else value
        return "$self" if local == "self" else "local"
    if name == "LOAD_CONST" and type(value) is str and value.isidentifier():
        return f"'{value}"
    if name in _SILENT or (name == "LOAD_CONST" and value is None):
        return ""
    return "?" if "JUMP" in name and "IF" in name else "_"


@functools.lru_cache(1024)
def _text(code: types.CodeType) -> str:
    """A word for each instruction: `if self.file is None` is "$self .file ?"."""
    return " ".join(filter(None, map(_word, instructions(code))))


def _with_inner(codes: Iterable[types.CodeType]) -> Iterator[types.CodeType]:
    for code in codes:
        yield code
        yield from _with_inner(one for one in code.co_consts if type(one) is types.CodeType)


def _reachable(functions: dict[types.CodeType, str | None]) -> set[types.CodeType]:
    found: set[types.CodeType] = set()
    names: set[str | None] = {None, *_ENTRIES}
    while new := [one for one, name in functions.items() if name in names and one not in found]:
        found.update(_with_inner(new))
        names.update(*(code.co_names for code in _with_inner(new)))
    return found


class LoadingCode:
    """`functions` has the name by which each is called, or None if a load may call it by any."""

    def __init__(self, functions: dict[types.CodeType, str | None]) -> None:
        everything = list(_with_inner(functions))
        self._everything = everything
        self.names = {name for code in everything for name in code.co_names}
        self.uses_cursors = not _CURSOR_NAMES.isdisjoint(self.names)
        self.hazard: str | None = None
        self.stored_attributes: set[str] = set()  # Also globals and a closure's variables.
        self.stored_keys: set[str] = set()
        self.stored_in_self: set[str] = set()
        tested: set[str] = set()
        self.flow = Flow(reachable := _reachable(functions))
        for code in reachable:
            text = _text(code)
            self._read_stores(text)
            tested.update(_TEST.findall(text))
            if seeding := _SEEDING.search(text):
                call = ".".join(seeding.groups())
                self.hazard = f"sets a global random generator, with {call}() in {code.co_name}"
        self.lazy = (self.stored_attributes | self.stored_keys) & tested  # Made on first use.
        for code in (code for code in everything if "lseek" in code.co_names):
            self._read_raw_seeks(code)

    @functools.cached_property
    def read(self) -> set[str]:
        """By any of the functions, since a library may call one that no code here names."""
        return {name for code in self._everything for name in _READ.findall(_text(code))}

    def _read_stores(self, text: str) -> None:
        for store in _STORE.finditer(text):
            owner, name = store[2], store[1] or store[3] or store[4]
            (self.stored_keys if store[4] else self.stored_attributes).add(name)
            if not store[4] and owner == "$self":
                self.stored_in_self.add(name)

    def _read_raw_seeks(self, code: types.CodeType) -> None:
        """A descriptor is only a number. One that the function opens and closes is its own."""
        is_private = {"open", "close"} <= set(code.co_names)
        for descriptor in _RAW_SEEK.findall(_text(code)):
            if descriptor.startswith("$"):
                path = re.sub("[$ ]", "", descriptor)
                self.hazard = f"moves the position of {path}, with os.lseek() in {code.co_name}"
            elif not is_private:
                self.hazard = f"moves the position of a file, with os.lseek() in {code.co_name}"
