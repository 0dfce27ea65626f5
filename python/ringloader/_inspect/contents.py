"""What each kind of object holds. Classes are known by name, so no library has to be imported."""

import collections
import copyreg
import enum
import functools
import gc
import io
import os
import pathlib
import random
import re
import stat
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._random import states
from . import program
from .memory import Memory, file_identity
from .program import attributes, class_name, module_name, of_class

# A name and an object. ".name" and "[key]" extend the owner's path, and others start a new path.
Step = tuple[str, object]


class Kind(enum.Enum):
    DATA = enum.auto()
    CODE = enum.auto()
    GENERATOR = enum.auto()
    FILE = enum.auto()
    SHARED_MEMORY = enum.auto()
    PROXY = enum.auto()  # Its state is in another process.
    UNREADABLE = enum.auto()


class Contents(NamedTuple):
    """What an object holds beside its attributes."""

    state: str | bytes | Callable[[], str | bytes] = ""  # A function, where reading takes time.
    parts: Sequence[Step] = ()
    items: Any = None  # A list, tuple, dict or set.
    memory: Memory | None = None
    kind: Kind = Kind.DATA
    unread: str | None = None  # Why some of it cannot be read.
    has_attributes: bool = True
    libraries: Sequence[str] = ()


class Later(NamedTuple):
    """A part that is no object, such as a file's position."""

    read: Callable[[], str | bytes]


Reader = Callable[[Any], Contents]
_PATHS = (pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_NUMBERS = dict.fromkeys(np.dtype(code).type for code in "lqdf?ihbLQIHBe")
VALUE_TYPES = (*((kind, str) for kind in _PATHS), *((kind, kind.tobytes) for kind in _NUMBERS))
NOTHING = Contents(has_attributes=False)
_PROXY = NOTHING._replace(kind=Kind.PROXY, unread="its state is in another process")


def unreadable(why: str) -> Contents:
    return Contents(kind=Kind.UNREADABLE, unread=why)


def hidden(value: object) -> Contents:
    return unreadable(f"a {class_name(type(value))} does not show its state")


def _container(items: object) -> Contents:
    return Contents("", (), items)


def _spelled(spell: Callable[[Any], str | bytes]) -> Reader:
    return lambda value: Contents(spell(value))


def _members(base: type, *names: str) -> Reader:
    return lambda value: Contents(parts=[(f".{n}", vars(base)[n].__get__(value)) for n in names])


def reduced(value: Any) -> Contents:
    """What a library would pickle."""
    registered = copyreg.dispatch_table.get(type(value))
    reduction: Any = registered(value) if registered else value.__reduce_ex__(4)
    if isinstance(reduction, str):
        return Contents(reduction, has_attributes=False)
    items = [*reduction[:3], *(list(more or ()) for more in reduction[3:5])]
    return Contents(items=items, has_attributes=False)


def _is_special(name: object) -> bool:
    return type(name) is not str or name[:2] == name[-2:] == "__"


def _function(function: types.FunctionType) -> Contents:
    namespace, code = function.__globals__, function.__code__
    module = module_name(namespace.get("__name__"))
    named = Contents(f"{module}.{function.__qualname__}", kind=Kind.CODE, libraries=[module])
    if program.gives_annotations(function):
        return NOTHING
    if program.is_library_global(function, function.__module__, function.__qualname__):
        return named._replace(has_attributes=False, libraries=[function.__module__])
    parts: list[Step] = [(".__defaults__", function.__defaults__)]
    parts.append((".__kwdefaults__", function.__kwdefaults__))
    parts += [(f".{name}", value) for name, value in program.closed_over(function)]
    parts = [part for part in parts if part[1] is not None]
    if not program.is_own_namespace(namespace):
        return named._replace(state=f"{named.state!s} {code.co_firstlineno}", parts=parts)
    read, imported = program.read_code(code), program.imported_names(function)
    names = [name for name in read.names if name != "__name__"]
    if {"globals", "eval", "exec"} & (set(names) - namespace.keys()):
        names = [name for name in list(namespace) if not _is_special(name)]
    parts += [(f"{module}.{name}", namespace[name]) for name in names if name in namespace]
    parts += [(f"os.environ[{name!r}]", os.environ.get(name)) for name in read.variables]
    own = [name for name in imported if program.is_own_module(sys.modules.get(name))]
    parts += [(name, sys.modules[name]) for name in own]
    return Contents(read.text, parts, kind=Kind.CODE, libraries=[*set(imported) - set(own)])


def _class(cls: type) -> Contents:
    name = class_name(cls)
    if not program.is_own_class(cls):
        return Contents(name, kind=Kind.CODE, has_attributes=False, libraries=[name])
    parts: list[Step] = [
        (f"{name}.{key}", value)
        for key, value in of_class(cls, "__dict__").copy().items()
        if (not _is_special(key) and key != "_abc_impl") or _is_method(value)
    ]
    parts += [(f"{name}.__bases__", of_class(cls, "__bases__")), (f"{name}.__class__", type(cls))]
    return Contents(name, parts, kind=Kind.CODE, has_attributes=False)


def _is_method(value: object) -> bool:
    is_wrapped = issubclass(type(value), (classmethod, staticmethod, functools.partialmethod))
    return is_wrapped or callable(value)


def _module(module: types.ModuleType) -> Contents:
    namespace = attributes(module).copy()
    name = module_name(namespace.get("__name__"))
    if not program.is_own_module(module):
        return Contents(name, kind=Kind.CODE, has_attributes=False, libraries=[name])
    parts = [(f"{name}.{key}", value) for key, value in namespace.items() if not _is_special(key)]
    return Contents(name, parts, kind=Kind.CODE, has_attributes=False)


def _builtin(function: Any) -> Contents:
    owner = function.__self__
    is_plain = owner is None or class_name(type(owner)).startswith(
        "pybind11_builtins.pybind11_detail"
    )
    parts = [] if is_plain else [(".__self__", owner)]
    return Contents(function.__name__, parts, kind=Kind.CODE, has_attributes=False)


def _memoized(function: Any) -> Contents:
    own = attributes(function)
    if program.is_library_global(function, own.get("__module__"), own.get("__qualname__")):
        return Contents(f"{own['__module__']}.{own['__qualname__']}", has_attributes=False)
    # A bounded cache holds its keys and results beside a dict of links, and others in a dict.
    is_bounded = (info := function.cache_info()).maxsize is not None
    fixed = (own, wrapped := own.get("__wrapped__"), type(function), type(info))
    held = [one for one in gc.get_referents(function) if not any(one is part for part in fixed)]
    links = [one for one in held if type(one) is dict and is_bounded and _holds_links(one)]
    entries = [one for one in held if not any(one is link for link in links)]
    parts: list[Step] = [(".__wrapped__", wrapped)]
    parts.append((".cache", [info.currsize, *entries]))
    return Contents(parts=parts, kind=Kind.CODE, has_attributes=False)


def _holds_links(cache: dict[Any, Any]) -> bool:
    return class_name(type(next(iter(cache.values()), None))) == "functools._lru_list_elem"


def _array(value: Any) -> Contents:
    array = np.asarray(value)
    dtype = array.dtype
    state = f"{dtype.descr if dtype.names else dtype.str} {array.shape}"
    if dtype.hasobject:
        return Contents(state, items=array.ravel().tolist())
    return Contents(state, memory=Memory.of(array))


def _scalar(value: np.generic) -> Contents:
    return (
        hidden(value)
        if value.dtype.hasobject
        else Contents(value.dtype.str.encode() + value.tobytes())
    )


def _buffer(value: Any) -> Contents:
    with memoryview(value) as view:
        if re.search("[&PzO]|Z(?![fdg])", re.sub(":.*?:", "", view.format)):  # It holds addresses.
            return hidden(value)
        memory = Memory.of(np.frombuffer(view, np.uint8) if view.c_contiguous else np.asarray(view))
        memory = memory._replace(may_be_mapped=type(value) not in (bytes, bytearray))
        return Contents(f"{view.format} {view.shape}", memory=memory)


_name_of = functools.cache(str)  # Torch is slow to spell a dtype.


def _tensor(value: Any) -> Contents:
    torch = program.import_torch()
    with torch.without_overrides():
        device = "cpu" if value.is_cpu else str(value.device)
        state = f"{_name_of(value.dtype)} {device} {value.requires_grad}"
        if device not in ("cpu", "meta"):
            return unreadable(f"it is on {device}")._replace(state=state)
        if not torch.is_plain_memory(value):
            return reduced(value) if class_name(type(value)) == "torch.Tensor" else hidden(value)
        shape, size, storage = tuple(value.shape), value.element_size(), value.untyped_storage()
        state += f" {shape} {value.is_conj()} {value.is_neg()}"
        strides = tuple([size * step for step in value.stride()])
        may_be_mapped = not storage.resizable() or storage.is_shared()
        memory = Memory(
            value.data_ptr(), shape, strides, size, may_be_mapped, torch.edit_count(value)
        )
        return Contents(state, memory=None if device == "meta" else memory)


def _storage(storage: Any) -> Contents:
    if storage.device.type != "cpu":
        return unreadable(f"it is on {storage.device}")
    return Contents(memory=Memory(storage.data_ptr(), (storage.nbytes(),), (1,), 1, True))


def _generator(generator: Any) -> Contents:
    torch, kind = sys.modules.get("torch"), type(generator)
    if any(generator is one for one in states.global_generators().values()):
        return Contents("global", has_attributes=False)
    if torch is not None and issubclass(kind, torch.Generator) and generator.device.type != "cpu":
        return Contents(kind=Kind.GENERATOR, unread=f"it is on {generator.device}")
    if program.is_own_class(kind) and not issubclass(kind, random.Random):
        return hidden(generator)._replace(kind=Kind.GENERATOR)
    return Contents(lambda: states.state_with_seed(generator), kind=Kind.GENERATOR)


def _file(base: Any) -> Reader:
    def read(file: Any) -> Contents:
        if base.closed.__get__(file):
            return Contents("closed", has_attributes=False)
        position = [(".tell()", Later(lambda: str(base.tell(file))))]
        if base in (io.BytesIO, io.StringIO):
            return Contents(lambda: base.getvalue(file), position, kind=Kind.FILE)
        if base is not io.FileIO:
            inner = "buffer" if base is io.TextIOWrapper else "raw"
            below = vars(base)[inner].__get__(file)
            while issubclass(
                type(below), (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
            ):
                below = below.raw
            if type(below) is not io.FileIO:
                return Contents(parts=[(f".{inner}", below)], kind=Kind.FILE)
        if not base.readable(file):  # Nothing that is loaded comes from it.
            return Contents(kind=Kind.FILE, has_attributes=False)
        status = os.fstat(base.fileno(file))
        if not stat.S_ISREG(status.st_mode):
            return _PROXY
        return Contents(file_identity(status), position, kind=Kind.FILE)

    return read


def _picture(pixels: Any) -> Contents:
    blank = sys.modules["PIL.Image"].Image()
    return Contents(lambda: blank._new(pixels).tobytes())


def _tokenizer(tokenizer: Any) -> Contents:
    """Each call sets its truncation and padding, so those are a part of their own."""
    settings = Later(lambda: repr((tokenizer.truncation, tokenizer.padding)))
    parts = [(".truncation_and_padding", settings)]
    return Contents(lambda: tokenizer.to_str().partition('"added_tokens":')[2], parts)


def _arrow_table(table: Any) -> Contents:
    """Hugging Face's wrapper also holds the same data cut into batches."""
    parts = [(f".{name}", one) for name, one in attributes(table).items() if name != "_batches"]
    return Contents(parts=parts, has_attributes=False)


def _each(reader: Reader, names: str) -> dict[str, Reader]:
    return dict.fromkeys(names.split(), reader)


_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
READERS: dict[str, Reader] = {
    **{class_name(base): _spelled(base.__repr__) for base in (bool, float, complex, range)},
    **{class_name(base): _file(base) for base in (*_FILES, io.BytesIO, io.StringIO)},
    "builtins.int": _spelled(hex),
    "builtins.str": _spelled(str.__str__),
    "builtins.type": _class,
    "builtins.module": _module,
    "builtins.function": _function,
    "builtins.code": _spelled(lambda code: program.read_code(code).text),
    "builtins.method": _members(types.MethodType, "__func__", "__self__"),
    "builtins.property": _members(property, "fget", "fset", "fdel"),
    "builtins.classmethod": _members(classmethod, "__func__"),
    "builtins.staticmethod": _members(staticmethod, "__func__"),
    "builtins.mappingproxy": lambda view: Contents(items=gc.get_referents(view)),
    "builtins.cell": lambda cell: Contents(items=gc.get_referents(cell)),
    "_struct.Struct": _spelled(lambda packer: packer.format),
    "builtins.BaseException": _members(BaseException, "args"),
    "functools.partial": _members(functools.partial, "func", "args", "keywords"),
    "functools._lru_cache_wrapper": _memoized,
    "collections.deque": lambda queue: Contents(items=[*collections.deque.__iter__(queue)]),
    "collections.OrderedDict": lambda ordered: _container(
        dict(collections.OrderedDict.items(ordered))
    ),
    "collections.defaultdict": lambda mapping: _members(collections.defaultdict, "default_factory")(
        mapping
    )._replace(items=mapping),
    "weakref.ReferenceType": lambda ref: Contents(parts=[(".referent", weakref.ref.__call__(ref))]),
    "_thread._local": lambda local: Contents(
        items=vars(sys.modules["_thread"]._local)["__getattribute__"](local, "__dict__")
    ),
    "numpy.generic": _scalar,
    "numpy.ndarray": _array,
    "torch.Tensor": _tensor,
    "torch.storage.UntypedStorage": _storage,
    "random.SystemRandom": lambda _: unreadable("it draws from the operating system"),
    "tokenizers.Tokenizer": _tokenizer,
    "datasets.table.Table": _arrow_table,
    "ringloader._inspect.contents.Later": lambda part: Contents(part.read),
    **_each(
        lambda view: Contents(items=list(view)),
        "builtins.dict_keys builtins.dict_values builtins.dict_items",
    ),
    **_each(_picture, "builtins.ImagingCore PIL._imaging.ImagingCore"),
    **_each(_builtin, "builtins.builtin_function_or_method builtins.method-wrapper"),
    **_each(
        _container,
        "builtins.list builtins.tuple builtins.dict builtins.set builtins.frozenset",
    ),
    **_each(
        _buffer,
        """builtins.bytes builtins.bytearray builtins.memoryview mmap.mmap array.array
        _ctypes._CData pyarrow.lib.Buffer ringloader._core.Memory""",
    ),
    **_each(
        _generator,
        """random.Random numpy.random.mtrand.RandomState numpy.random._generator.Generator
        numpy.random.RandomState numpy.random.Generator numpy.random.bit_generator.BitGenerator
        numpy.random.BitGenerator torch._C.Generator""",
    ),
    **_each(
        lambda value: Contents(repr(value), has_attributes=False),
        """builtins.NoneType builtins.ellipsis numpy.dtype torch.dtype torch.device torch.layout
        torch.finfo torch.iinfo
        torch.memory_format itertools.count builtins.getset_descriptor builtins.member_descriptor
        builtins.method_descriptor builtins.wrapper_descriptor builtins.classmethod_descriptor""",
    ),
    **_each(
        hidden,
        """weakref.ProxyType weakref.CallableProxyType builtins.generator _ctypes._Pointer
        _ctypes.CFuncPtr""",
    ),
    **_each(
        lambda _: _PROXY,
        """multiprocessing.managers.BaseProxy multiprocessing.queues.Queue _socket.socket
        multiprocessing.queues.SimpleQueue multiprocessing.connection._ConnectionBase
        multiprocessing.synchronize.Event multiprocessing.synchronize.Semaphore""",
    ),
    # These hold nothing that a sample could be made of.
    **_each(
        lambda _: NOTHING,
        """_thread.lock _thread.RLock threading.Condition threading.Thread logging.Filterer
        logging.LoggerAdapter concurrent.futures._base.Executor multiprocessing.synchronize.SemLock
        _multiprocessing.SemLock loguru._logger.Logger
        multiprocessing.synchronize.Condition multiprocessing.heap.BufferWrapper weakref.finalize
        multiprocessing.context.BaseContext multiprocessing.managers.BaseManager types.UnionType
        types.GenericAlias collections._tuplegetter _collections._tuplegetter _abc._abc_data
        numpy.lib._npyio_impl.BagObj numpy.lib.npyio.BagObj""",
    ),
}
