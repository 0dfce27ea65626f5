"""The drop-in DataLoader."""

import inspect
import sys
from typing import Any, TypeVar

import torch
import torch.utils.data
from torch.utils.data import RandomSampler

import ringloader  # It imports `Stats` only when something evaluates that annotation.

from ._iteration.iterators import LocalIterator, RingIterator, ThreadedIterator
from ._iteration.loader_state import LoaderState
from ._iteration.options import Options, mark_as_own_shuffle
from ._iteration.sources import starts_processes
from ._iteration.torch_warnings import call_as_torch

T_co = TypeVar("T_co", covariant=True)
Self = TypeVar("Self", bound="DataLoader[Any]")


def inherit_signature(cls: type) -> None:
    """Shows the base class's arguments in `cls.__init__`, which passes them on as they come.
    Frameworks that rebuild a loader read its signature."""
    init = vars(cls)["__init__"]
    own = inspect.signature(init).parameters.values()
    base = inspect.signature(cls.__mro__[1].__init__)  # type: ignore[misc]
    added = [parameter for parameter in own if parameter.kind is parameter.KEYWORD_ONLY]
    init.__signature__ = base.replace(parameters=[*base.parameters.values(), *added])


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader`, with its workers on a shared-memory ring.

    It takes all of torch's arguments and gives torch's batches. These keywords are its own:

    Args:
        device: Yield batches that are already on this device.
        seed_per_batch: Seed torch, NumPy and `random` for each batch, so that batches are the same
            for any `num_workers`. For map-style datasets.
        max_worker_restarts: In each epoch, replace up to this many dead workers and redo their
            batches. For map-style datasets.
        prefetch_next_epoch: Load the next epoch's first batches while this one ends. For
            persistent workers and map-style datasets.
        max_bad_samples: In each epoch, leave up to this many samples that raise out of their
            batches, each with a warning. For map-style datasets.
    """

    device: torch.device | str | int | None = None
    seed_per_batch: bool = False
    max_worker_restarts: int = 0
    prefetch_next_epoch: bool = False
    max_bad_samples: int = 0

    def __init__(
        self,
        *args: Any,
        device: torch.device | str | int | None = None,
        seed_per_batch: bool = False,
        max_worker_restarts: int = 0,
        prefetch_next_epoch: bool = False,
        max_bad_samples: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if device is not None:  # A subclass may have a `device` of its own.
            self.device = device
        self.seed_per_batch = seed_per_batch
        self.max_worker_restarts = max_worker_restarts
        self.prefetch_next_epoch = prefetch_next_epoch
        self.max_bad_samples = max_bad_samples
        passed = [*args, *kwargs.values()]
        if type(self.sampler) is RandomSampler and not any(self.sampler is one for one in passed):
            mark_as_own_shuffle(self.sampler)
        Options.of(self)

    def _get_iterator(self) -> Any:
        if version := sys.modules.get("ringloader._cache.version"):  # A cache may be in use.
            version.expect_changes()
        if self.num_workers > 0 and starts_processes(self):
            call_as_torch(self.check_worker_number_rationality)
            return RingIterator(self, Options.of)
        options = Options.of(self)
        # Threads share the global generators, so they cannot seed their own batches. And torch's
        # iterator, which runs them, leaves out no sample.
        if self.num_workers == 0 or options.seed_per_batch or options.max_bad_samples:
            return LocalIterator(self, Options.of)
        return (
            super()._get_iterator() if options.device is None else ThreadedIterator(self, options)
        )

    # The functions of these names call the next three methods with stock loaders too.

    def stats(self) -> "ringloader.Stats":
        """What this loader has delivered so far, and where the time went."""
        from ._diagnosis import measure

        state, description = LoaderState.of(self), measure.describe(self)
        has_threads = self.num_workers and description.left_alone
        if not (has_threads or isinstance(self, DataLoader) or state.seeds.epochs):
            left_alone = (
                "No batch of this loader has come through the ring. A stock loader has to be "
                "iterated under ringloader.patch() or `ringloader run`, with torch's own iterator."
            )
            description = description._replace(left_alone=left_alone)
        return measure.stats_of(state, description)

    def refresh(self) -> None:
        """Has persistent workers start the next epoch with the dataset as it is then."""
        LoaderState.of(self).wants_refresh = True
        if not isinstance(getattr(self, "_iterator", None), RingIterator):
            self._iterator = None  # Torch's own workers can only be replaced.

    def close(self) -> None:
        """Ends this loader's workers and waits for them, for a second at most.

        Batches stay valid, and the next `iter()` starts new workers.
        """
        LoaderState.of(self).close()
        self._iterator = None

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_ringloader": None}


inherit_signature(DataLoader)


def options_of(loader: Any) -> Options:
    return Options.of(loader) if isinstance(loader, DataLoader) else Options.of_stock(loader)
