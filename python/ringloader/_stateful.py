"""A DataLoader that resumes in mid-epoch."""

import contextlib
import copy
import traceback
from collections.abc import Sized
from typing import Any

from torch.utils.data import IterableDataset

from . import _seeds
from ._iteration.facade import LocalIterator, RingIterator
from ._iteration.options import Options
from ._iteration.sources import starts_processes
from ._iteration.state import LoaderState
from ._iteration.track import Progress, Tracker
from ._loader import DataLoader, T_co, inherit_signature

FORMAT_VERSION = 1


def _in_lightnings_fit_loop() -> bool:
    """That loop ends an epoch by counting batches, and takes whatever it resumes for the next."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.endswith(".loops.fit_loop") and "lightning" in name for name in modules)


class StatefulDataLoader(DataLoader[T_co]):
    """A `DataLoader` with `state_dict()` and `load_state_dict()`, as torchdata's has.

    Args:
        snapshot_every_n_steps: Each worker asks an iterable dataset for its state after this many
            of its batches. A resume reads again what came after the last one.
    """

    snapshot_every_n_steps: int | None = 1
    _progress: Progress | None = None
    _loaded: dict[str, Any] | None = None
    _begun: Any = None  # An iterator that state_dict() had to make, and that the next iter() gives.

    def __init__(self, *args: Any, snapshot_every_n_steps: int | None = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if snapshot_every_n_steps is not None and snapshot_every_n_steps < 0:
            raise ValueError("snapshot_every_n_steps should be non-negative")
        if not getattr(self, "in_order", True):
            raise ValueError("StatefulDataLoader needs in_order=True: a position is a batch count")
        self.snapshot_every_n_steps = snapshot_every_n_steps

    def __iter__(self) -> Any:
        iterator, self._begun = self._begun, None
        if iterator is None:
            iterator = self._resumed() if self._loaded is not None else super().__iter__()
        self._progress = iterator.tracker.progress
        return iterator

    def _get_iterator(self, resume: dict[str, Any] | None = None) -> Any:
        is_local = self._worker_count() == 0
        tracker = Tracker(self, isinstance(self.dataset, IterableDataset), is_local, resume)
        if is_local:
            return LocalIterator(self, Options.of, tracker)
        self.check_worker_number_rationality()
        return RingIterator(self, Options.of, tracker)

    def _worker_count(self) -> int:
        return self.num_workers if self.num_workers > 0 and starts_processes(self) else 0

    def _resumed(self) -> Any:
        assert self._loaded is not None
        kept, position = LoaderState.of(self), self._loaded["position"]
        kept.seeds.run_seed, kept.seeds.epochs = self._loaded["run_seed"], self._loaded["epoch"]
        with _seeds.preserved():  # The run has already paid for this epoch's seeds.
            iterator = self._get_iterator(position)
            self._loaded = None
            self._iterator = iterator if self.persistent_workers else None
            if not position["finished"]:
                return iterator
            for _ in iterator:  # Nothing is left, but samplers and datasets see their pass end.
                pass
        return super().__iter__()

    def _shape(self) -> dict[str, Any]:
        """What a state and a loader must agree on."""
        shape = {"batch_size": self.batch_size, "drop_last": self.drop_last}
        if isinstance(self.dataset, IterableDataset):
            return {"dataset": "iterable", "num_workers": self._worker_count(), **shape}
        sampler = self.sampler if self.batch_size is not None else self._index_sampler
        return {
            "dataset": "map-style",
            "len(dataset)": len(self.dataset) if isinstance(self.dataset, Sized) else None,
            "sampler": type(sampler).__name__,
            "num_replicas": getattr(sampler, "num_replicas", None),
            "seed_per_batch": self.seed_per_batch,
            **shape,
        }

    def state_dict(self) -> dict[str, Any]:
        """The position of the latest iterator: just after the last batch that it has yielded."""
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        if self._progress is None:
            self._begun = iter(self)
        assert self._progress is not None
        kept = LoaderState.of(self)
        state = {
            "ringloader_format": FORMAT_VERSION,
            "shape": self._shape(),
            "run_seed": kept.seeds.run_seed,
            "epoch": kept.seeds.epochs - 1,
            "position": self._progress.state(),
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Has the next `iter()` go on from that position. An empty dict starts afresh."""
        if state_dict != {}:
            self._check(state_dict)
        self._loaded = copy.deepcopy(state_dict) or None
        self._iterator = self._begun = self._progress = None
        if self._loaded is not None and _in_lightnings_fit_loop():
            position = self._loaded["position"]
            with contextlib.suppress(TypeError):  # Without a length it does ask past the end.
                position["finished"] |= position["batches"] == len(self)

    def _check(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or "ringloader_format" not in state:
            raise ValueError("this is not a state_dict() of ringloader's StatefulDataLoader")
        if state["ringloader_format"] != FORMAT_VERSION:
            raise ValueError(
                f"this state is in format {state['ringloader_format']}, and this release of "
                f"ringloader reads format {FORMAT_VERSION}: upgrade ringloader"
            )
        if missing := {"shape", "run_seed", "epoch", "position"} - state.keys():
            raise ValueError(f"this state is incomplete: it lacks {', '.join(sorted(missing))}")
        for name, value in self._shape().items():
            if (saved := state["shape"].get(name)) != value:
                raise ValueError(
                    f"this state does not fit the loader: it was saved with {name}={saved!r}, "
                    f"and the loader has {name}={value!r}"
                )

    def close(self) -> None:
        super().close()
        if self._begun is not None:
            self._begun = self._progress = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_progress": None, "_begun": None}


inherit_signature(StatefulDataLoader)
