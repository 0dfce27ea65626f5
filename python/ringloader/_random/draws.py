"""Notices draws from the global generators, and changes none of them."""

import random
import sys
import threading
import time

import numpy.random

from .. import _core

LOADING_THREAD = "ringloader-load"
# These threads draw on nobody's behalf but the caller's.
_HARMLESS_THREADS = (LOADING_THREAD, "QueueFeederThread")
_MT19937_BYTES = 4 * (624 + 1)  # Its words, and its position among them.


class _NumpyState:
    """get_state() takes longer than the rest of a miss. As long as the generator's own words are
    the same, only a spare normal draw can have gone, so without one the last answer still holds."""

    def __init__(self) -> None:
        self._last: tuple[bytes, int] = b"", 1

    def __call__(self) -> object:
        bits = numpy.random.mtrand._rand._bit_generator
        if type(bits) is not numpy.random.MT19937:
            return repr(numpy.random.get_state(legacy=False))
        words = bytes(_core.memory_at(bits.ctypes.state_address, _MT19937_BYTES))
        last = self._last
        if words != last[0] or last[1]:
            last = self._last = words, numpy.random.get_state(legacy=False)["has_gauss"]
        return last


_numpy_state = _NumpyState()


def _states() -> dict[str, object]:
    states = {"Python's": random.getstate(), "NumPy's": _numpy_state()}
    if torch := sys.modules.get("torch"):
        states["torch's"] = torch.get_rng_state().numpy().tobytes()
    return states


def _has_company() -> bool:
    this = threading.current_thread()
    return threading.active_count() > 1 and any(
        thread is not this and thread.name not in _HARMLESS_THREADS
        for thread in threading.enumerate()
    )


class Watch:
    """Watches the generators from its creation until `stop`."""

    def __init__(self) -> None:
        self.drawn: set[str] = set()
        self.had_company = _has_company()  # If so, a draw may have been another thread's.
        self.seconds = 0.0
        self._before = _states()
        self._start = time.perf_counter()

    def stop(self) -> "Watch":
        self.seconds = time.perf_counter() - self._start
        after = _states()
        self.drawn = {name for name, state in self._before.items() if after[name] != state}
        if self.drawn:
            self.had_company |= _has_company()
        return self

    def drawn_by_others(self) -> set[str]:
        """Which generators change while this thread rests, for longer than the watch lasted."""
        rest = Watch()
        time.sleep(min(1.0, 2 * self.seconds + 0.02))
        return rest.stop().drawn


def describe(generators: set[str]) -> str:
    return f"draws from {' and '.join(sorted(generators))} global random generator"
