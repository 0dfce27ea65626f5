"""The iterator of a loader that has no worker processes, where it has options of ours to honour."""

from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe, _DatasetKind
from torch.utils.data import dataloader as stock
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.graph_settings import apply_sharding

from .. import _core, _seeds
from .options import Options
from .place import mover_to
from .state import LoaderState


class LocalIterator(stock._SingleProcessDataLoaderIter):
    """Loads in the calling process."""

    _base_seed: int

    def __init__(self, loader: Any, options: Options) -> None:
        stock._BaseDataLoaderIter.__init__(self, loader)
        if self._timeout != 0 and self._num_workers == 0:
            raise AssertionError("timeout needs num_workers > 0")
        self._profile_name = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
        self._options = options
        self._state = LoaderState.of(loader)
        self._mover = mover_to(options.device)
        if options.seed_per_batch:  # The shuffle must be the one that workers would get.
            self._sampler_iter = iter(self._index_sampler)
        if isinstance(self._dataset, (IterDataPipe, MapDataPipe)):
            apply_sharding(self._dataset, self._world_size, self._rank)
        self._begin_epoch()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self.__init__(loader, self._options)  # type: ignore[misc]

    def _begin_epoch(self) -> None:
        self._seed = self._state.next_epoch_seed(self._base_seed)
        self._number = 0
        self._dataset_fetcher = _DatasetKind.create_fetcher(
            self._dataset_kind,
            self._source(),
            self._auto_collation,
            self._collate_fn,
            self._drop_last,
        )

    def _source(self) -> Any:
        return self._dataset

    def _next_data(self) -> Any:
        request = next(self._sampler_iter)
        self._number += 1
        if self._options.seed_per_batch:
            with _seeds.preserved():
                _seeds.seed_batch(_core.derive_seed(self._seed, self._number - 1))
                batch = self._dataset_fetcher.fetch(request)
        else:
            batch = self._dataset_fetcher.fetch(request)
        if self._pin_memory:
            batch = pin_memory(batch, self._pin_memory_device)
        return batch if self._mover is None else self._mover.receive(self._mover.send(batch))


class ThreadedIterator(stock._MultiProcessingDataLoaderIter):
    """Torch's iterator, on a context of threads, with its batches moved to a device."""

    def __init__(self, loader: Any, options: Options) -> None:
        super().__init__(loader)
        self._mover = mover_to(options.device)

    def _next_data(self) -> Any:
        batch = super()._next_data()  # type: ignore[no-untyped-call]
        return batch if self._mover is None else self._mover.receive(self._mover.send(batch))
