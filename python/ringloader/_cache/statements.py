"""Cuts bytecode into statements, and says which variables each one reads and stores."""

import dis
import enum
import functools
import sys
import types
from typing import NamedTuple

from .item_uses import ItemUses
from .values import ALL, ITEM, KEY, Key, Value, joined

LOCAL = " in "  # It stands between the names of a local variable and its function.

_LISTING = {"append", "appendleft", "extend", "extendleft", "insert", "sort", "reverse"}
_STORING = {"add", "update", "setdefault", "write", "put", *_LISTING}
_REMOVING = {"pop", "popleft", "popitem", "clear", "remove", "discard", "move_to_end"}
_LOGGING = {"print", "debug", "info", "warning", "warn", "error", "exception", "log"}
_IDLE_CALLS = {"sleep", "next", "flush", "set_postfix", "set_description", *_LOGGING}
_IDLE_STEPS = {"NOP", "RESUME", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "TO_BOOL", "NOT_TAKEN"}
_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX")
_ENTERS = ("BEFORE_WITH", "SETUP_WITH", "LOAD_SPECIAL")
_USES = ("FOR_ITER", "LIST_APPEND", "SET_ADD", "MAP_ADD", "YIELD_VALUE")


class Effect(enum.Enum):
    USE = enum.auto()  # What it reads may reach a sample.
    SET = enum.auto()
    SET_ITEM = enum.auto()
    EDIT = enum.auto()
    TEST = enum.auto()  # It jumps, if need be whatever it reads.
    NONE = enum.auto()  # It raises, logs, waits, or removes an item.


class Statement(NamedTuple):
    effect: Effect
    reads: frozenset[str]
    target: tuple[str, ...]  # The names that lead to what it stores, or calls for an effect.
    end: int  # The offset of the next instruction.
    skips_to: int


_UNKNOWN, _NULL = Value(), Value()


def _second(arguments: list[Value]) -> object:
    return arguments[1].constant if len(arguments) > 1 else None


@functools.lru_cache(1024)
def instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


class Statements:
    """Runs the instructions once from top to bottom, with a stack of what each value came from."""

    def __init__(self, code: types.CodeType) -> None:
        self.all: list[Statement] = []
        self.asked: set[str] = set()  # Containers that are asked whether they have an item.
        self.listed: set[str] = set()  # Containers whose items are put in an order, or edited.
        self.indexed: set[str] = set()  # Those that are read in another way than by `index in`.
        self.overwritten: set[str] = set()  # Those in which every call stores at the same place.
        self.accumulated: set[str] = set()  # Variables that an operator such as `+=` changes.
        self.set_in_locals: set[str] = set()  # The keys and attributes of local objects.
        self.set_in_shared: set[str] = set()  # Those of other objects.
        self.pruned: set[str] = set()  # Containers from which items are removed.
        self.taken: set[str] = set()  # Those that give the item that they remove.
        self._keys: dict[frozenset[str], set[str]] = {}  # The containers that each key is used in.
        self._code = code
        self._stack: list[Value] = []
        self._locals: dict[str, Value] = {}
        if code.co_name == "__getitem__" and code.co_argcount > 1:
            self._locals[code.co_varnames[1]] = Value(is_index=True)
        self._arriving: dict[int, list[Value]] = {}  # The stack that a jump brings to an offset.
        steps = instructions(code)
        self.items = ItemUses(code, steps)
        ends = [*(one.offset for one in steps[1:]), len(code.co_code)]
        self._returns = [
            end for one, end in zip(steps, ends, strict=True) if "RETURN" in one.opname
        ]
        for step, self._end in zip(steps, ends, strict=True):
            self._arrive(step.offset)
            if step.opname not in _IDLE_STEPS:
                self._run(step)

    @property
    def parallel(self) -> set[str]:
        """The containers that are used with the same key as one that is asked."""
        groups = (names for key, names in self._keys.items() if key and names & self.asked)
        return {name for names in groups for name in names - self.asked}

    def _pop(self, count: int = 1) -> list[Value]:
        """A handler of exceptions starts with values that nothing here has pushed."""
        return [self._stack.pop() if self._stack else _UNKNOWN for _ in range(count)][::-1]

    def _emit(
        self, effect: Effect, reads: frozenset[str], target: tuple[str, ...] = (), skips_to: int = 0
    ) -> None:
        self.all.append(Statement(effect, reads, target, self._end, skips_to))

    def _arrive(self, offset: int) -> None:
        if not (other := self._arriving.pop(offset, None)):
            return
        if not self._stack:
            self._stack = other
        elif self._stack[-1] is not other[-1]:
            self._stack[-1] = joined([self._stack[-1], other[-1]])

    def _run(self, step: dis.Instruction) -> None:
        name = step.opname
        growth = dis.stack_effect(step.opcode, step.arg, jump=False)
        if "_FAST" in name and not name.startswith("DELETE"):  # It may stand for two instructions.
            names = step.argval if type(step.argval) is tuple else [step.argval]
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            for verb, local in zip(verbs, names, strict=True):
                self._load_local(local) if verb == "LOAD" else self._store_local(local)
        elif name in _CALLS:
            counted_earlier = step.argval if sys.version_info[:2] == (3, 11) else 0
            self._call(self._pop(1 - growth + (counted_earlier if name == "CALL" else 0)))
        elif "JUMP" in name:
            self._jump(step, growth)
        elif not (self._load(step, growth) or self._store(step) or self._shuffle(step)):
            if name.startswith("INPLACE_") or (name == "BINARY_OP" and step.argrepr.endswith("=")):
                for value in self._stack[-2:-1]:
                    self._operate_in_place(value)
            self._compute(name, growth)

    def _operate_in_place(self, value: Value) -> None:
        if value.owner and not value.is_item:
            self.accumulated.add(value.path[-1])
        self.items.rewrite(
            value, self._end, is_stored=self._next_name().startswith(("SWAP", "ROT_"))
        )

    def _next_name(self) -> str:
        return dis.opname[self._code.co_code[self._end]]

    def _store_item(self, container: Value, item: Value) -> None:
        later = (offset for offset in self._arriving if offset >= self._end)
        self.items.store(container, item, min(later, default=len(self._code.co_code)), self._stack)

    def _named(self, value: Value) -> Value:
        return value._replace(objects=value.objects or frozenset([self._end]))

    def _compute(self, name: str, growth: int) -> None:
        if name.startswith(("RETURN", "RAISE", "RERAISE")):
            reads = joined(self._pop(len(self._stack))).reads
            self._emit(Effect.USE if name.startswith("RETURN") else Effect.NONE, reads)
        elif name in _USES:
            self._emit(Effect.USE, joined(values := self._pop(max(1, -growth))).reads)
            item = values[0].part(Key.OTHER, _UNKNOWN) if name == "FOR_ITER" else _UNKNOWN
            self._stack += [item] * (growth + max(1, -growth))
        elif name == "GET_ITER":
            [items] = self._pop()
            self._stack.append(joined([items])._replace(objects=items.objects, route=items.route))
        elif name == "POP_TOP":
            self._drop(*self._pop())
        elif name == "CONTAINS_OP":
            key, container = self._pop(2)
            self.asked.update(container.path[-1:])
            self.indexed.update(() if key.is_index else container.path[-1:])
            self._stack.append(Value(self._item(container, key).reads))
        elif name == "IS_OP":
            self._stack.append(Value(frozenset().union(*map(self._compared, self._pop(2)))))
        elif name in _ENTERS:
            self._stack += [self._named(joined(self._pop()))._replace(is_manager=True)] * 2
        elif growth == 1 and name in ("BUILD_LIST", "BUILD_MAP"):
            is_comprehension = self._next_name() == "SWAP"
            self._stack.append(Value(is_empty=not is_comprehension))
        elif growth == 1 and not name.startswith("UNPACK"):
            self._stack.append(_NULL if name == "PUSH_NULL" else _UNKNOWN)
        elif name == "UNPACK_SEQUENCE":
            [row] = self._pop()
            self._stack += [row.part(at, joined([row])) for at in range(growth, -1, -1)]
        elif name == "BINARY_SLICE":
            values = self._pop(3)
            self._stack.append(values[0].part(Key.SLICE, joined(values)))
        else:
            values = self._pop(max(1, 1 - growth))
            held = [value.objects for value in values if name.startswith("BUILD_")]
            result = joined(values)._replace(holds=frozenset().union(*held))
            self._stack += [result] * max(1, 1 + growth)

    def _compared(self, value: Value) -> frozenset[str]:
        """A comparison with None reads no contents."""
        self.asked.update(value.path[-1:] if value.is_item else ())
        return value.reads

    def _jump(self, step: dis.Instruction, growth: int) -> None:
        name, stack = step.opname, self._stack[:]
        if "IF" in name:
            tested = self._pop(max(1, -growth))[0]
            reads = self._compared(tested) if "NONE" in name else tested.used()
            self._emit(Effect.TEST, reads, skips_to=self._block_end(step.argval))
            stack = stack if "OR_POP" in name else self._stack[:]
        else:
            self._emit(Effect.TEST, frozenset(), skips_to=step.argval)
            self._stack = []
        self._arriving[step.argval] = stack

    def _block_end(self, target: int) -> int:
        """The compiler may end a block with a copy of the `return` that follows it."""
        end = next((one for one in self._returns if one > target), None)
        if end is None or target not in self._returns:
            return target
        start, code = 2 * target - end, self._code.co_code
        return start if start > self._end and code[start:target] == code[target:end] else target

    def _shuffle(self, step: dis.Instruction) -> bool:
        name, count = step.opname, step.arg or 0
        if name == "COPY":
            first, *rest = self._pop(count)
            self._stack += [self._named(first), *rest, self._named(first)]
        elif name == "SWAP":
            first, *middle, last = self._pop(count)
            self._stack += [last, *middle, first]
        elif name.startswith("DUP_TOP"):
            self._stack += [*map(self._named, self._pop(2 if "TWO" in name else 1))] * 2
        elif name.startswith("ROT_"):
            *rest, last = self._pop({"TWO": 2, "THREE": 3, "FOUR": 4}.get(name[4:], count))
            self._stack += [last, *rest]
        else:
            return False
        return True

    def _local(self, name: str) -> str:
        return f"{name}{LOCAL}{self._code.co_name}"

    def _load_local(self, name: str) -> None:
        value = self._locals.get(name, _UNKNOWN)
        value = value._replace(reads=frozenset([self._local(name)]), callee=None)
        is_self = name in ("self", "cls") and name not in self._locals
        self._stack.append(Value(is_shared=True) if is_self else value)

    def _store_local(self, name: str) -> None:
        [value] = self._pop()
        self._locals[name] = self._named(value)._replace(
            constant=..., is_manager=False, is_empty=False
        )
        self._emit(Effect.SET, value.reads, (self._local(name),))

    def _load(self, step: dis.Instruction, growth: int) -> bool:
        name, argument = step.opname, step.argval
        if name in ("LOAD_GLOBAL", "LOAD_DEREF"):
            value, growth = Value(is_shared=True), growth - 1
            value = value if argument == "self" else value.member(argument)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            value = self._pop()[0].member(argument)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            value, growth = Value(constant=argument), 0
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and step.argrepr == "[]"):
            value, growth = self._item(*self._pop(2)), 0
            self.indexed.update(value.path[-1:])
            self.items.read(value, self._stack, hides_miss=False)
            self.asked.update(value.path[-1:] if "KeyError" in self._code.co_names else ())
        else:
            return False
        self._stack += [*[_NULL] * growth, value]
        return True

    def _item(self, container: Value, key: Value) -> Value:
        if type(key.constant) is str and not container.is_item:
            return container._replace(reads=container.used(KEY)).member(key.constant)
        self._keys.setdefault(key.used(), set()).update(container.path[-1:])
        reads = key.used() | container.used(ITEM if key.constant is ... else ALL)
        item = Value(reads, container.path, container.is_shared, is_item=True)
        container = self.items.open(container, self._end)
        if type(key.constant) in (int, str):
            return container.part(key.constant, item)
        return container.part(Key.INDEX if key.is_index else Key.OTHER, item)

    def _store(self, step: dis.Instruction) -> bool:
        name = step.opname
        if name in ("STORE_GLOBAL", "STORE_DEREF"):
            self._emit(Effect.SET, self._pop()[0].used(), (step.argval,))
        elif name == "STORE_ATTR":
            value, owner = self._pop(2)
            self.items.change(owner, self._end)
            self._change(Effect.SET, owner.member(step.argval), value.used())
        elif name == "STORE_SUBSCR":
            value, container, key = self._pop(3)
            self._note_place(container, key)
            self._store_item(container, value)
            if "len" in value.reads and container.reads <= value.reads:  # It numbers its keys.
                self.listed.update(container.path[-1:])
            item = self._item(container, key)
            effect = Effect.SET_ITEM if item.is_item else Effect.SET
            self._change(effect, item, value.used() | key.used())
        elif name == "STORE_SLICE":
            values = self._pop(4)
            self._note_place(values[1], joined(values[2:]))
            self._emit(Effect.USE, joined(values).reads)
        elif name == "DELETE_SUBSCR":
            self.pruned.update(self._pop(2)[0].path[-1:])
            self._emit(Effect.NONE, frozenset())
        else:
            return False
        return True

    def _note_place(self, container: Value, key: Value) -> None:
        self.items.change(container, self._end)
        if container.is_shared and not (container.is_item or key.used()):
            self.overwritten.update(container.path[-1:])

    def _change(self, effect: Effect, target: Value, reads: frozenset[str]) -> None:
        """An object in a local variable may be, or become, a part of the sample."""
        self._emit(effect, reads, target.path)
        if effect is Effect.SET:
            (self.set_in_shared if target.is_shared else self.set_in_locals).update(
                target.path[-1:]
            )
        if not target.is_shared:
            self._emit(Effect.USE, reads - set(target.path))

    def _call(self, values: list[Value]) -> None:
        callee, *arguments = [value for value in values if value is not _NULL] or [_UNKNOWN]
        is_exit = not callee.path and [one.constant for one in arguments] == [None] * 3
        if is_exit or callee.is_manager:
            self._stack.append(Value(joined(values).reads))  # It enters or leaves a `with` block.
            return
        method = "".join(callee.path[-1:])
        receiver = callee.owner or Value(callee.reads)
        edited = receiver.path[-1:]
        if method in _LISTING or (receiver.is_item and method in _STORING | _REMOVING):
            self.listed.update(edited)
        self.pruned.update(edited if method in _REMOVING else ())
        self.taken.update(edited if method in ("pop", "popleft") else ())
        always_grows = method in _LISTING and Key.INDEX in receiver.route and not self._arriving
        if always_grows or (method.endswith("_") and not method.startswith("_")):  # As `div_`.
            self.items.rewrite(receiver, self._end)
        elif method in _STORING:
            self.items.change(receiver, self._end)
        if method in ("get", "setdefault") and arguments and receiver.path:
            self.asked.update(edited)
            self.indexed.update(edited)
            result = self._item(receiver, arguments[0])
            result = result._replace(reads=result.reads | joined(arguments[1:]).reads)
            if method == "setdefault":
                self._emit(Effect.SET_ITEM, joined(arguments).reads, receiver.path)
                self._store_item(receiver, arguments[-1])
            else:
                self.items.read(result, self._stack, hides_miss=True)
        elif method in ("getattr", "hasattr") and type(name := _second(arguments)) is str:
            result = arguments[0].member(name)
            result = result._replace(reads=result.reads | joined(arguments[2:]).reads)
            result = result if method == "getattr" else Value(result.reads)
        elif method in ("append", "appendleft", "extend", "add"):  # These give no item back.
            result = joined([Value(callee.reads), *arguments])
        else:
            result = joined([Value(callee.reads), receiver, *arguments])
        self.items.call(method, self._stack)
        if method == "copy" and receiver.route and not arguments:
            result = result._replace(route=(*receiver.route, Key.COPY))
        elif method == "from_numpy" and arguments:
            result = result._replace(objects=arguments[0].objects, route=arguments[0].route)
        self._stack.append(result._replace(callee=callee, arguments=tuple(arguments)))

    def _drop(self, value: Value) -> None:
        callee = value.callee
        method = "".join(callee.path[-1:]) if callee else ""
        if callee is None or method in _IDLE_CALLS or method in _REMOVING:
            self._emit(Effect.NONE, value.reads)
        elif method in _STORING and (target := callee.owner) and target.path:
            self._change(Effect.EDIT, target, value.reads - {target.path[-1] + ALL})
        else:
            owner = callee.owner or _UNKNOWN
            for one in (owner, *value.arguments):
                self.items.change(one, self._end)
            is_variable = owner.is_shared and not owner.is_item
            self._emit(Effect.USE, value.reads, owner.path if is_variable else ())
