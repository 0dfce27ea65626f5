"""Notices draws from the global generators, and from the private ones that steps hold."""

from collections import defaultdict
from types import FrameType
from typing import Any

from .._inspect.objects import Kind, Part, walk
from .._random import states


def _with_owners(part: Part | None, steps: int = 2) -> list[Part]:
    return [] if part is None or steps < 0 else [part, *_with_owners(part.parent, steps - 1)]


class StepGenerators:
    """A dataset may have thousands, so each is watched only once a step that holds it has begun.
    A step holds a generator if that is at most two attributes or items away."""

    def __init__(self, job: object) -> None:
        self._always = states.global_generators()
        self._held = defaultdict[int, dict[str, Any]](dict)  # By the id of an owner.
        for part in walk(job):
            if part.kind is Kind.GENERATOR and states.can_read(part.value):
                for one in _with_owners(part):
                    held = self._always if one.is_global else self._held[id(one.value)]
                    held[part.path] = part.value
        self.begin_batch()

    def begin_batch(self) -> None:
        self._states = states.capture(self._always)

    def watch_those_of(self, frame: FrameType) -> None:
        """Watches the generators that a call's arguments are, or hold."""
        for value in frame.f_locals.values():
            itself = {str(id(value)): value} if states.can_read(value) else {}
            held = self._held.get(id(value), itself)
            new = held.keys() - self._states.keys()
            self._states |= states.capture({name: held[name] for name in new})

    def have_changed(self) -> bool:
        """Whether any has been drawn from since the last call."""
        drawn = {name: self._states[name][0] for name in states.changed(self._states)}
        self._states |= states.capture(drawn)
        return bool(drawn)
