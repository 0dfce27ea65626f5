"""Runs a job that measures, in workers of its own, on a copy of a user's loader."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from .._iteration.iterators import RingIterator
from .._iteration.loader_state import LoaderState
from .._iteration.options import Options
from .._job.job import TorchJob
from .copies import rebuild
from .isolation import undisturbed


class _ProbeIterator(RingIterator):
    def _make_job(self, loader: "Probe") -> TorchJob:
        return loader.make_job(**vars(super()._make_job(loader)))


class Probe(DataLoader[Any]):
    """No patch has a say in it. Its workers serve each of its epochs."""

    make_job: Callable[..., TorchJob]  # It is given the fields of the loader's own job.
    options: Options
    _iterator: Any

    def __iter__(self) -> Any:
        if self._iterator is None:
            self._iterator = _ProbeIterator(self, lambda probe: probe.options)
        else:
            self._iterator._reset(self)
        return self._iterator


@contextlib.contextmanager
def probing(
    loader: Any, make_job: Callable[..., TorchJob], workers: int, bad_samples: int, **keywords: Any
) -> Iterator[Probe]:
    """`keywords` replace the loader's arguments. It and the random state are left as they were."""
    with undisturbed(loader):
        probe = rebuild(loader, Probe, workers, True, pin_memory=False, in_order=True, **keywords)
        probe.make_job, probe.options = make_job, Options(max_bad_samples=bad_samples)
        with contextlib.closing(LoaderState.of(probe)):
            yield probe
