"""Notices draws from the generators, and changes none of them."""

import threading
import time
from collections.abc import Mapping
from typing import Any

from . import states

LOADING_THREAD = "ringloader-load"
# These threads draw on nobody's behalf but the caller's.
_HARMLESS_THREADS = (LOADING_THREAD, "QueueFeederThread")
_OWNERS = {"torch": "torch's", "numpy": "NumPy's", "python": "Python's"}
_last_states: states.States = {}


def _global_states() -> states.States:
    """To see that NumPy's or Python's state still holds is far quicker than to read it."""
    global _last_states
    generators = states.global_generators() | states.device_generators()
    known = {name: one for name, one in _last_states.items() if name in ("numpy", "python")}
    for name in states.changed(known):
        del known[name]
    unknown = {name: one for name, one in generators.items() if name not in known}
    found = _last_states = known | states.capture(unknown)
    return found


def has_company() -> bool:
    this = threading.current_thread()
    return threading.active_count() > 1 and any(
        thread is not this and thread.name not in _HARMLESS_THREADS
        for thread in threading.enumerate()
    )


class Watch:
    """Watches the global generators and these private ones, from its creation until `stop`."""

    def __init__(self, private: Mapping[str, Any] | None = None) -> None:
        self.drawn: set[str] = set()
        self.had_company = has_company()  # If so, a draw may have been another thread's.
        self.seconds = 0.0
        self._private = private
        self._before = _global_states() | states.capture(states.readable(private or {}))
        self._start = time.perf_counter()

    def stop(self) -> "Watch":
        self.seconds = time.perf_counter() - self._start
        self.drawn = set(states.changed(self._before))
        for name, generator in states.device_generators().items():
            if name not in self._before and generator.get_offset():  # CUDA has just started.
                self.drawn.add(name)
        if self.drawn:
            self.had_company |= has_company()
        return self

    def drawn_by_others(self) -> set[str]:
        """Which generators change while this thread rests, for longer than the watch lasted."""
        rest = Watch(self._private)
        time.sleep(min(1.0, 2 * self.seconds + 0.02))
        return rest.stop().drawn


def describe(generators: set[str]) -> str:
    owners = sorted(_OWNERS[name] for name in generators & _OWNERS.keys())
    named = [f"{' and '.join(owners)} global random generator"] if owners else []
    named += [f"the random generator {name}" for name in sorted(generators - _OWNERS.keys())]
    return f"draws from {' and '.join(named)}"
