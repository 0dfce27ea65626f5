"""Notices draws from the global generators, and from the private ones that steps hold."""

import random
from types import FrameType
from typing import Any

import numpy as np
import torch

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_MOST_WATCHED = 64


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        words = generator.bit_generator.state
    else:
        words = generator.get_state(legacy=False)
    return [
        part.tobytes() if isinstance(part, np.ndarray) else part
        for value in words.values()
        for part in (value.values() if isinstance(value, dict) else [value])
    ]


class Generators:
    def __init__(self) -> None:
        # The two modules' functions are methods of their global generators.
        functions: list[Any] = [random.getstate, np.random.get_state]
        found = [torch.default_generator, *(function.__self__ for function in functions)]
        self._states = {one: _state(one) for one in found}

    def watch_those_of(self, frame: FrameType) -> None:
        """Those among a call's arguments, the globals that it names, and its attributes."""
        names, owner = frame.f_code.co_names, frame.f_locals.get("self")
        found = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
        for holder in (owner, *type(owner).__mro__):
            found += getattr(holder, "__dict__", {}).values()
        for one in found:
            is_generator = issubclass(type(one), _KINDS) and type(one) is not random.SystemRandom
            if is_generator and one not in self._states and len(self._states) < _MOST_WATCHED:
                self._states[one] = _state(one)

    def have_changed(self) -> bool:
        """Since the last call."""
        before, self._states = self._states, {one: _state(one) for one in self._states}
        return before != self._states
