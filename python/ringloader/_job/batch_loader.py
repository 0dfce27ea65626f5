"""Fetches and collates batches, in the engine where no program can tell that from torch's way."""

import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from .. import _core, _torch
from .._cache.wrapping import Wrapper, wrappers_above_threads
from .._images.seam import TRANSFORMS, Seam
from .._stock import is_stock, is_torchs, under_subsets
from .._workers.main import Cancelled, PartialBatch
from .failures import Failures, blame, load_alone
from .stream import StreamReader

_LONGEST_SUMMARY = 500
_UNEQUAL_LENGTHS = ("each element in list of batch should be of equal size",)


def loads_one_by_one(dataset: Any) -> bool:
    """Whether a batch is `dataset[key]` for each key, either for want of a `__getitems__` or
    because that is all it does. Samples can then be timed, and fail, one by one."""
    if not (method := getattr(dataset, "__getitems__", None)):
        return True
    if isinstance(owner := getattr(method, "__self__", None), Wrapper) and owner is not dataset:
        return True  # A proxy has passed it on, and may have a `__getitem__` of its own.
    if isinstance(owner, Wrapper):
        return owner._loads_one_by_one()
    return is_stock(dataset, Subset) and loads_one_by_one(dataset.dataset)


def _summary(error: Exception) -> str:
    text = traceback.format_exception_only(type(error), error)[0].strip()
    return text if len(text) <= _LONGEST_SUMMARY else f"{text[:_LONGEST_SUMMARY]}..."


def _name_lengths(error: RuntimeError) -> None:
    """Gives torch's complaint about sequences of unequal length a cause that names them."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if error.args != _UNEQUAL_LENGTHS or frame.f_globals.get("__name__") != _torch.COLLATE_MODULE:
        return
    lengths = enumerate(map(len, frame.f_locals.get("batch", ())))
    _, first = next(lengths, (0, 0))
    for place, length in lengths:
        if length != first:
            found = f"length {first} at entry 0 and length {length} at entry {place}"
            error.__cause__ = ValueError(f"the batch has sequences of {found}")
            return


class BatchLoader:
    """Makes batches, in a worker or, with no `loop`, in the calling process. While a worker's is
    open, torch's collate functions write into the slot."""

    skips_bad_samples = False

    def __init__(self, loop: _core.WorkerLoop | None, collate_fn: Callable[[Any], Any]) -> None:
        self._loop = loop
        self._engine = _core.Collator(loop)
        self._collate_fn = collate_fn
        self._end_fetching: Callable[[], object] = bool if loop is None else loop.fetched
        self.images = Seam()
        self._is_default = collate_fn is default_collate and all(
            is_torchs(function, _torch.COLLATE_MODULE)
            for function in (
                collate_fn,
                _torch.collate,
                *dict(_torch.STOCK_COLLATE_FN_MAP).values(),
            )
        )
        if loop is None:
            return
        thread = threading.get_ident()

        def only_on_this_thread(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *given: method(*given) if threading.get_ident() == thread else None

        _torch.divert_shared_storage(only_on_this_thread(loop.claim_storage))
        _torch.attach_descriptor = only_on_this_thread(loop.attach)

    def time_locally(self, history: _core.LoaderHistory, dataset: Any) -> tuple[Any, Any]:
        """Returns what to call in place of `next(requests)`, and with the keys after each batch."""
        next_request, self._end_fetching, end_batch = _core.time_locally(
            self._engine, history, wrappers_above_threads(dataset) is not None
        )
        return next_request, end_batch

    def close(self) -> None:
        if self._loop is not None:
            _torch.divert_shared_storage(None)
            _torch.attach_descriptor = None

    def _engine_may_collate(self) -> bool:
        return self._is_default and _torch.collate_is_unchanged()

    def load(self, dataset: Any, request: Any, batched: bool) -> Any:
        """The batch of a map-style dataset. If `batched`, the request holds several keys."""
        if not batched:
            return self.images.call(self._load_alone, dataset, request)
        kind = type(dataset)
        may_gather = (kind is TensorDataset or kind is Subset) and self._engine_may_collate()
        if may_gather and (batch := self._gather(dataset, request)) is not None:
            return batch
        if self.skips_bad_samples or TRANSFORMS in sys.modules or hasattr(dataset, "__getitems__"):
            return self.images.call(self._load_several, dataset, request)
        # No feature is in use, and each further call would slow a cheap batch down.
        on_error = partial(blame, dataset)
        samples = self._engine.fetch(dataset, request, self._engine_may_collate, on_error)
        if samples is None:
            raise Cancelled
        return self.collate(samples)

    def read(self, reader: StreamReader, request: Any) -> Any:
        """The next batch of a stream. Raises StopIteration."""
        return self.images.call(self._read, reader, request)

    def _read(self, reader: StreamReader, request: Any) -> Any:
        return self.collate(reader.read(request, self._loop.cancelled if self._loop else bool))

    def _load_alone(self, dataset: Any, key: Any) -> Any:
        return self.collate(load_alone(dataset, key, self.skips_bad_samples))

    def _load_several(self, dataset: Any, request: Any) -> Any:
        rows, inner = None, under_subsets(dataset)
        planner = self.images.planner_for(inner)
        if planner and type(request) is list and self._engine_may_collate():
            rows = planner.offer_rows(inner, self._engine, len(request), self._loop is not None)
        # Rows leave nothing to move.
        will_stack = self._engine_may_collate if rows is None else bool
        failures = Failures(dataset, self.skips_bad_samples)
        if not loads_one_by_one(dataset):
            samples = failures.load_together(request)
        elif (samples := self._fetch(dataset, request, will_stack, failures.add)) is None:
            raise Cancelled
        elif failures.found and not samples:
            failures.raise_for_empty_batch()
        if rows is not None:
            rows.finish()
        if not failures.found:
            return self.collate(samples)
        bad_samples = [(key, _summary(error), error) for key, error in failures.found]
        failures.found.clear()  # The errors' tracebacks lead back here.
        return PartialBatch(self.collate(samples), bad_samples)

    def _fetch(
        self,
        dataset: Any,
        keys: Any,
        will_stack: Callable[[], bool],
        on_error: Callable[[Any, Exception], bool],
    ) -> list[Any] | None:
        """A Subset's indices are looked up together, which saves a call for each sample."""
        if type(dataset) is Subset and type(keys) is list and is_stock(dataset, Subset):
            try:
                inner = [dataset.indices[key] for key in keys]
            except (IndexError, TypeError):  # The plain route names the index.
                return self._engine.fetch(dataset, keys, will_stack, on_error)
            pairs = zip(inner, keys, strict=True)  # Each error is further on than the last.

            def on_inner_error(failed: Any, error: Exception) -> bool:
                return on_error(next(key for one, key in pairs if one is failed), error)

            return self._fetch(dataset.dataset, inner, will_stack, on_inner_error)
        if planner := self.images.planner_for(dataset):
            dataset = planner.fetcher_for(dataset)
        return self._engine.fetch(dataset, keys, will_stack, on_error)

    def collate(self, samples: Any) -> Any:
        self._end_fetching()
        try:
            if type(samples) is list and self._engine_may_collate():
                return self._engine.collate(samples, self._collate_fn)
            return self._collate_fn(samples)
        except RuntimeError as error:
            _name_lengths(error)
            raise

    def _gather(self, dataset: Any, indices: Any) -> Any:
        """A whole batch of a TensorDataset, or of a Subset of one. None for any other dataset."""
        if type(indices) is not list:
            return None
        subsets = []
        while is_stock(dataset, Subset):
            subsets.append(dataset.indices)
            dataset = dataset.dataset
        if not is_stock(dataset, TensorDataset) or "__getitem__" in vars(torch.Tensor):
            return None
        for subset in subsets:
            if type(subset) not in (list, range, tuple):
                return None
            try:
                indices = [subset[index] for index in indices]
            except (IndexError, TypeError):  # The plain route names the index.
                return None
        tensors = dataset.tensors
        return (
            self._engine.gather(tuple(tensors), indices) if type(tensors) in (tuple, list) else None
        )
