"""Reads, compares and restores random generators of every kind, global and private.

A state is bytes. Saved loader states hold them, so their layouts must never change.
"""

import array
import contextlib
import ctypes
import json
import pickle
import random
import struct
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.random  # NumPy would import it on first use, which is anew in every forked worker.

States = dict[str, tuple[Any, bytes]]  # Generators and their states, by name.
PackedStates = dict[str, bytes]  # The states alone, which can be stored or sent.

_PYTHON_WORDS = struct.Struct("<625I")
_PYTHON_TAIL = struct.Struct("<?d")  # Whether there is a spare normal deviate, and its value.
_NUMPY_TAIL = struct.Struct("<iid")  # The position among the words, and then the same.
_NUMPY_WORDS = 4 * 624
_NO_SPARE = bytes(12)
_KINDS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)


def global_generators() -> dict[str, Any]:
    """Torch's is among them once torch has been imported."""
    torch = sys.modules.get("torch")
    found = {"torch": torch.default_generator} if torch else {}
    return found | {"numpy": np.random.mtrand._rand, "python": vars(random)["_inst"]}


def device_generators() -> dict[str, Any]:
    """The default generators of the GPUs, if this process uses them. A forked worker cannot."""
    torch = sys.modules.get("torch")
    found = torch.cuda.default_generators if torch and torch.cuda.is_initialized() else ()
    return {str(generator.device): generator for generator in found}


def can_read(value: Any) -> bool:
    """Whether it is a generator whose state this process can read."""
    torch, kind = sys.modules.get("torch"), type(value)
    if torch and issubclass(kind, torch.Generator):
        return value.device.type in ("cpu", *(["cuda"] if device_generators() else []))
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def readable(generators: Mapping[str, Any]) -> dict[str, Any]:
    """It leaves out, for one, the CUDA generators that a forked worker has inherited."""
    return {name: generator for name, generator in generators.items() if can_read(generator)}


def _as_json(state: Mapping[str, Any]) -> bytes:
    return json.dumps(state, default=lambda value: value.tolist()).encode()


def state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        _, words, spare = random.Random.getstate(generator)
        return _PYTHON_WORDS.pack(*words) + _PYTHON_TAIL.pack(spare is not None, spare or 0)
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
        if state["bit_generator"] != "MT19937":
            return _as_json(state)
        tail = _NUMPY_TAIL.pack(state["state"]["pos"], state["has_gauss"], state["gauss"])
        return bytes(state["state"]["key"].tobytes() + tail)
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        # Spawning a child is a draw too, although it cannot be undone.
        children = getattr(getattr(generator, "seed_seq", None), "n_children_spawned", 0)
        return _as_json({**generator.state, "children": children})
    return bytes(generator.get_state().numpy())


def state_with_seed(generator: Any) -> bytes:
    """For comparing only. NumPy's `spawn()` goes by the seed sequence, which cannot be set."""
    bits = (
        generator.bit_generator if issubclass(type(generator), np.random.Generator) else generator
    )
    seed = (
        getattr(bits, "seed_seq", None) if issubclass(type(bits), np.random.BitGenerator) else None
    )
    return state_of(generator) + pickle.dumps(seed)


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, random.Random):
        has_spare, spare = _PYTHON_TAIL.unpack(state[-_PYTHON_TAIL.size :])
        words = tuple(array.array("I", state[: -_PYTHON_TAIL.size]))
        random.Random.setstate(generator, (3, words, spare if has_spare else None))
    elif isinstance(generator, np.random.RandomState):
        if state.startswith(b'{"bit_generator"'):
            generator.set_state(json.loads(state))
        else:
            key = array.array("I", state[:_NUMPY_WORDS]).tolist()
            generator.set_state(("MT19937", key, *_NUMPY_TAIL.unpack(state[_NUMPY_WORDS:])))
    elif isinstance(generator, (np.random.Generator, np.random.BitGenerator)):
        bits: Any = getattr(generator, "bit_generator", generator)
        bits.state = {key: one for key, one in json.loads(state).items() if key != "children"}
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _is_in(generator: Any, state: bytes) -> bool:
    """NumPy and Python take long to give a state, so this looks at their memory first. Without a
    spare deviate, each draw moves the words."""
    if type(generator) is np.random.RandomState and state.endswith(_NO_SPARE):
        bits = generator._bit_generator
        if type(bits) is np.random.MT19937:
            return state.startswith(ctypes.string_at(bits.ctypes.state_address, _NUMPY_WORDS + 4))
    if type(generator) is random.Random and vars(generator)["gauss_next"] is None:
        memory = ctypes.string_at(id(generator) + object.__basicsize__, _PYTHON_WORDS.size)
        if state == memory[4:] + memory[:4] + bytes(_PYTHON_TAIL.size):  # The position is first.
            return True
    return state_of(generator) == state


def capture(generators: Mapping[str, Any] | None = None) -> States:
    """By default, of the global generators."""
    named = global_generators() if generators is None else generators
    return {name: (generator, state_of(generator)) for name, generator in named.items()}


def restore(states: States) -> None:
    for generator, state in states.values():
        set_state(generator, state)


def changed(states: States) -> list[str]:
    """The names of those that have been drawn from, or seeded anew."""
    return [name for name, (generator, state) in states.items() if not _is_in(generator, state)]


@contextlib.contextmanager
def preserved(generators: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Leaves the generators as they were."""
    states = capture(generators)
    try:
        yield
    finally:
        restore(states)


def pack(generators: Mapping[str, Any] | None = None) -> PackedStates:
    """By default, of the global generators."""
    return {name: state for name, (_, state) in capture(generators).items()}


def pack_again(generators: Mapping[str, Any], earlier: PackedStates) -> PackedStates:
    """As `pack`, but quicker where NumPy's generator is still in its `earlier` state."""
    return {
        name: earlier[name] if name == "numpy" and _is_in(one, earlier[name]) else state_of(one)
        for name, one in generators.items()
    }


def unpack(packed: PackedStates, generators: Mapping[str, Any] | None = None) -> None:
    """Sets those of the generators that have a state in `packed`."""
    named = global_generators() if generators is None else generators
    restore({name: (named[name], packed[name]) for name in named if name in packed})


def continue_from(saved: PackedStates) -> None:
    """Sets the global generators, but `torch.initial_seed()` stays this worker's own."""
    from .. import _torch

    unpack(saved | {"torch": _torch.with_initial_seed_of(pack()["torch"], saved["torch"])})
