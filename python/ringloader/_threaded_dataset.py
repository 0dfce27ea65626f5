"""A dataset whose samples are loaded side by side."""

import math
import operator
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ._cache.shared_state import SharedState
from ._cache.threads import ThreadPool
from ._cache.wrapping import (
    Failed,
    T_co,
    Wrapper,
    apply_to_field,
    attempt,
    check_dataset,
    check_field,
    check_transform,
)
from ._inspect.objects import Snapshot
from ._random import draws, states

_MOST_RANDOM_SHARE = 0.25  # A few random samples are stand-ins for damaged ones.
_LEAST_RECOUNTED = 16  # Fewer loads might give the same samples by chance, if a counter wraps.


def _digest(load: Any) -> object:
    return type(load.error) if type(load) is Failed else Snapshot(load).digest


def _warn(text: str) -> None:
    warnings.warn(f"The dataset in a ThreadedDataset {text}", RuntimeWarning, stacklevel=2)


class ThreadedDataset(Wrapper[T_co]):
    """Loads the samples of a batch on up to `threads` threads, for storage that is slow to answer.

    `transform` then runs on the samples in order, on the calling thread, so random steps belong
    there. With `field`, it gets only that index or key of each sample. A dataset whose loads would
    disturb each other, as by seeking in one file, is loaded in turn, with a warning.
    """

    _state: SharedState | None = None

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], T_co] | None = None,
        *,
        field: Any = None,
        threads: int = 16,
    ) -> None:
        check_dataset("ThreadedDataset", dataset, "__getitem__")
        check_transform("ThreadedDataset", transform)
        check_field("ThreadedDataset", field)
        if isinstance(threads, bool) or not hasattr(threads, "__index__"):
            raise TypeError(f"threads must be an integer, not {threads!r}")
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self.dataset = dataset
        self.transform = transform
        self.field = field
        self.threads = operator.index(threads)
        self._pool = ThreadPool()
        self._watching = True  # For draws from the global generators.

    def _walked(self) -> dict[str, object]:
        hidden = ("threads", "_pool", "_state", "_watching", "_had_transform")
        return {name: value for name, value in vars(self).items() if name not in hidden}

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> T_co:
        return self._transformed(self.dataset[index])

    def _transformed(self, sample: Any) -> T_co:
        return apply_to_field(self.transform, sample, self.field)  # type: ignore[no-any-return]

    def _outcomes(self, keys: list[Any]) -> Iterator[Any]:
        loads = self._load_side_by_side(keys) if min(len(keys), self.threads) > 1 else None
        for load in loads or (attempt(self.dataset.__getitem__, key) for key in keys):
            yield load if type(load) is Failed else attempt(self._transformed, load)

    def _load_side_by_side(self, keys: list[Any]) -> list[Any] | None:
        """None if they have to be loaded in turn. The dataset then stands where it stood."""
        if self._pool.pid != os.getpid():
            self._pool, self._state = ThreadPool(), None
        state = self._state
        if state is None or state.dataset is not self.dataset:
            state = self._state = SharedState(self.dataset)
        if state.hazard is not None:
            return None
        if state.begin_batch():
            if state.awaits_cursor:
                return None
            loads = self._load_watched(state, keys)
            if state.hazard is None:
                return loads
        _warn(f"{state.hazard}. Threads would mix its samples up, so they are loaded in turn.")
        return None

    def _load_watched(
        self, state: SharedState, keys: list[Any], is_repeat: bool = False
    ) -> list[Any] | None:
        """It gives samples only if no load can have seen what another has changed."""
        drawn, watch = states.capture(), draws.Watch() if self._watching else None
        may_go_on = state.check_first_use if state.awaits_first_use else None
        loads = self._pool.map(state.load, keys, self.threads, may_go_on)
        good = {at: keys[at] for at, load in enumerate(loads) if type(load) is not Failed}
        if state.hazard is None:
            state.end_batch(list(good.values()), len(keys))
        if state.hazard is None and watch is not None and watch.stop().drawn:
            state.hazard = self._judge_draws(watch, loads, good)
        file = state.files.written_by_several(state.folders)
        if state.hazard is None and file is None and not state.changed:
            return self._without_misses(keys, loads) if state.may_miss_items else loads
        digests = [] if state.hazard else list(map(_digest, loads))
        state.undo()
        states.restore(drawn)
        if state.hazard is None and file is not None:
            # A file that is only fetched on first use is complete by now.
            if not is_repeat and state.begin_batch():
                again = self._load_watched(state, keys, is_repeat=True)
                if again and digests == list(map(_digest, again)):
                    state.folders.add(file)
                return again
            state.hazard = state.hazard or f"writes a part of each sample to {file}"
        elif state.hazard is None:
            if again := self._load_again(state, keys, digests, drawn):
                return again
            state.undo()
            states.restore(drawn)
        return None

    def _load_again(
        self, state: SharedState, keys: list[Any], digests: list[object], drawn: states.States
    ) -> list[Any] | None:
        """For a batch that has changed variables, and has been undone. None on a hazard."""
        only_counts = all(one.is_counter for one in state.changed)
        if only_counts and (loads := self._recount(state, keys, digests, drawn)):
            return loads
        if not state.has_changed_again():
            loads = [attempt(self.dataset.__getitem__, key) for key in keys]
            if digests == list(map(_digest, loads)):
                return loads
        state.blame(state.changed[0].holder, state.changed[0].name)
        return None

    def _recount(
        self, state: SharedState, keys: list[Any], digests: list[object], drawn: states.States
    ) -> list[Any] | None:
        """Counters do no harm if other counts, in another order, give the same samples."""
        for step in range(math.ceil(_LEAST_RECOUNTED / len(keys)), 0, -1):
            for one in state.changed:
                one.add(step)
            loads = self._pool.map(self.dataset.__getitem__, keys[::-1], self.threads)[::-1]
            is_same = digests == list(map(_digest, loads))
            if step > 1 or not is_same:
                state.undo()
                states.restore(drawn)
            if not is_same:
                return None
        for one in state.changed:
            one.add(-1)
            state.counters.add(one.name)
        return loads

    def _without_misses(self, keys: list[Any], loads: list[Any]) -> list[Any]:
        """A load that may have failed while another was editing a memo is done again alone."""
        return [
            attempt(self.dataset.__getitem__, key)
            if type(load) is Failed and isinstance(load.error, (KeyError, RuntimeError))
            else load
            for key, load in zip(keys, loads, strict=True)
        ]

    def _judge_draws(
        self, watch: draws.Watch, loads: list[Any], good: dict[int, Any]
    ) -> str | None:
        """The hazard, if the draws make the samples. They may only delay a retry."""
        self._watching = False
        generators = watch.drawn - watch.drawn_by_others() if watch.had_company else watch.drawn
        if not generators:
            return None
        before = [_digest(loads[at]) for at in good]
        drawn = states.capture()
        again = self._pool.map(self.dataset.__getitem__, list(good.values()), self.threads)
        states.restore(drawn)
        differing = sum(_digest(new) != old for old, new in zip(before, again, strict=True))
        finding = draws.describe(generators)
        if differing > _MOST_RANDOM_SHARE * len(good):
            self._watching = True  # A forked worker has to find it again.
            return f"{finding}, which is a step for `transform`"
        _warn(
            f"{finding}. Threads draw in no fixed order, so the run cannot be repeated. That step "
            "belongs in `transform`."
        )
        return None
