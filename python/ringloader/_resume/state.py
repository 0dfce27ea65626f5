"""The state of a `StatefulDataLoader`, and the plain containers in which it is stored.

Each class here is stored as a dict of its fields. Whatever varies in length is stored as a tuple,
which `torch.distributed.checkpoint` takes for one value, so its keys never depend on the position.
It refuses a checkpoint that lacks a key, so a new format may add fields only inside those tuples.
"""

import copy
import pickle
import types
import typing
from typing import Any, NamedTuple, NewType

from .._random.states import PackedStates
from . import generators
from .checksum import digest
from .generators import NO_STATES

FORMAT = 3

# What the user's `state_dict()` methods gave. It is held as a pickle, which no later step can
# change, and is stored as the values themselves.
Pickled = NewType("Pickled", bytes)


def pickled(*values: object) -> Pickled:
    return Pickled(pickle.dumps(values, pickle.HIGHEST_PROTOCOL))


def unpickled(states: Pickled | None) -> list[Any]:
    return [] if states is None else list(pickle.loads(states))


class RestorePoint(NamedTuple):
    """A point in a pass from which a replay can start."""

    count: int = 0  # type: ignore[assignment]  # As in `Mark`, like the next two.
    errors: int = 0
    digest: int = 0
    states: Pickled | None = None  # Of the source, its iterator, and the samplers that it wraps.
    generators: PackedStates = NO_STATES  # The generators that the source draws from as it goes.
    is_left_over: bool = False  # The states may still be those of a pass that a `break` has left.

    def digest_of_states(self) -> int:
        return digest(unpickled(self.states))


class Mark(NamedTuple):
    """A position in one pass over a sampler or a stream."""

    begun: bool = False  # Whether `iter()` has been called on it.
    count: int = 0  # type: ignore[assignment]  # The items that it has given, and its exceptions.
    errors: int = 0  # Those exceptions.
    digest: int | None = 0  # A checksum of the items. Format 1 had none.
    last_key: int | None = None  # What format 1 had in its place.
    draws: int = 0  # A checksum of the generators that the items have drawn from, as they are.
    ended: bool = False
    epochs: tuple[int, ...] = ()  # The `epoch` of each sampler that has `set_epoch()`.
    at_iter: PackedStates = NO_STATES  # The generators that `iter()` drew from, as before it.
    at_first: PackedStates = NO_STATES  # Those that the items drew from, as before the first.
    # The first counts, and the others serve to check it. The name is that of the stored key.
    snapshots: tuple[RestorePoint, ...] = ()

    @property
    def restore_point(self) -> RestorePoint:
        return self.snapshots[0] if self.snapshots else RestorePoint()


class SamplerPosition(NamedTuple):
    cursor: Mark = Mark()
    ahead: int = 0  # How many batches of keys had been drawn beyond the cursor.
    pending: tuple[Any, ...] = ()  # Batches of keys that come first. Only format 1 stored any.


class Position(NamedTuple):
    """How far the loop has come in one epoch."""

    started: bool = False  # False before the loader's first `iter()`.
    finished: bool = False  # The loop has seen the end of the epoch.
    batches: int = 0  # Those handed to the loop, and the exceptions raised in their place.
    base_seed: int = 0  # The workers' seeds follow from it.
    shared_seed: int | None = None  # What a DataPipe shuffles by.
    new_workers: bool = True  # False if persistent workers have served an earlier epoch.
    seeds_by_keys: bool = False  # Whether `seed_per_batch` mixes a batch's keys into its seed.
    next_worker: int = 0  # Whose stream gives the next batch.
    sampler: SamplerPosition = SamplerPosition()  # For a map-style dataset.
    datasets: tuple[Pickled | None, ...] = ()  # Its own state, if it has one, in each worker.
    streams: tuple[Mark, ...] = ()  # For an iterable dataset: the position of each worker.


class Scope(NamedTuple):
    """The samples among which a position counts. It is stored beside the dataset's kind."""

    ranks: int | None = None  # How many share a stream.
    split: int | None = None  # A checksum of the indices of a `Subset`.
    skipped: int = 0  # Those of this epoch that all ranks gave before the job's sizes changed.


class ResumeState(NamedTuple):
    shape: dict[str, Any]  # The settings that a loader must share to take this state.
    rank: int | None  # Of the process that saved it.
    run_seed: int | None  # The first epoch's base seed, from which `seed_per_batch` derives.
    epoch: int  # How many epochs came before this one.
    generation: int  # How often workers have been given new seeds.
    generators: PackedStates  # What the loader draws from in the loop's process, as they are now.
    position: Position
    scope: Scope = Scope()


def damaged(field: str, problem: str) -> ValueError:
    return ValueError(f"this state is damaged: {field} {problem}")


def incomplete(*fields: str) -> ValueError:
    return ValueError(f"this state is incomplete: it lacks {', '.join(fields)}")


def misfit(problem: str) -> ValueError:
    return ValueError(f"this state does not fit the loader: {problem}")


def _fields_of(kind: Any) -> dict[str, Any]:
    return kind.__annotations__ if hasattr(kind, "_fields") else {}


def _without_none(kind: Any) -> Any:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind)[0] if is_union else kind


def store(state: ResumeState) -> dict[str, Any]:
    stored = _store(ResumeState, state)
    stored["shape"]["dataset"] = (state.shape["dataset"], stored.pop("scope"))
    return {"ringloader_format": FORMAT, **stored}


def _store(kind: Any, value: Any) -> Any:
    kind = _without_none(kind)
    if value is None:
        return None
    if fields := _fields_of(kind):
        return {name: _store(field, getattr(value, name)) for name, field in fields.items()}
    if kind is Pickled:
        return pickle.loads(value)
    if kind == PackedStates:
        return tuple((name, generators.to_text(state)) for name, state in sorted(value.items()))
    if typing.get_origin(kind) is tuple:
        return tuple(_store(typing.get_args(kind)[0], item) for item in value)
    return copy.deepcopy(value)


def format_of(stored: Any) -> int:
    if not isinstance(stored, dict) or "ringloader_format" not in stored:
        raise ValueError(
            "this is not a state_dict() of ringloader's StatefulDataLoader: it lacks "
            "ringloader_format"
        )
    version = stored["ringloader_format"]
    if type(version) is not int or version < 1:
        raise damaged("ringloader_format", f"should be 1 to {FORMAT}, not {version!r:.60}")
    if version > FORMAT:
        raise ValueError(
            f"this state has ringloader_format {version}, and this release of ringloader reads "
            f"formats up to {FORMAT}: upgrade ringloader"
        )
    return version


def parse(stored: dict[str, Any]) -> ResumeState:
    """Raises a ValueError that names the first field that is missing, unknown or malformed."""
    fields = {name: value for name, value in stored.items() if name != "ringloader_format"}
    state: ResumeState = _parse(ResumeState, {**fields, "scope": Scope()._asdict()}, "")
    if stored["ringloader_format"] == 2:
        return state
    pair = state.shape.get("dataset")
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise damaged("shape.dataset", f"should be a kind and a scope, not {pair!r:.60}")
    scope = _parse(Scope, pair[1], "shape.dataset[1]")
    return state._replace(shape={**state.shape, "dataset": pair[0]}, scope=scope)


def _parse(kind: Any, value: Any, path: str) -> Any:
    if kind is Any or (value is None and kind is not _without_none(kind)):
        return copy.deepcopy(value)
    kind = _without_none(kind)
    if fields := _fields_of(kind):
        return _parse_record(kind, fields, value, path)
    if kind in (int, bool):
        if type(value) is not kind or not 0 <= value < 2**64:
            wanted = "True or False" if kind is bool else "a non-negative int"
            raise damaged(path, f"should be {wanted}, not {value!r:.60}")
        return value
    if kind == dict[str, Any]:
        return dict(expect(dict, value, path))
    items = expect(tuple, value, path)
    if kind is Pickled:
        return pickled(*items)
    if kind == PackedStates:
        try:
            return {name: generators.from_text(name, text) for name, text in items}
        except Exception as error:
            raise damaged(path, "does not hold the states of generators") from error
    item_kind = typing.get_args(kind)[0]
    return tuple(_parse(item_kind, item, f"{path}[{index}]") for index, item in enumerate(items))


def _parse_record(kind: Any, fields: dict[str, Any], value: Any, path: str) -> Any:
    prefix = path and f"{path}."
    if kind is RestorePoint:  # Format 2 lacks this field.
        value = {"is_left_over": False, **expect(dict, value, path)}
    if missing := fields.keys() - expect(dict, value, path).keys():
        raise incomplete(*(prefix + name for name in sorted(missing)))
    for name in value.keys() - fields.keys():
        raise damaged(f"{prefix}{name}", f"is not a field of format {FORMAT}")
    return kind(*(_parse(field, value[name], prefix + name) for name, field in fields.items()))


def expect(kind: type, value: Any, path: str) -> Any:
    """JSON turns tuples into lists, so a list passes for one."""
    if not isinstance(value, (tuple, list) if kind is tuple else kind):
        raise damaged(path, f"should be a {kind.__name__}, not {value!r:.60}")
    return value
