"""Finds out which sample of a batch has failed, and says so in its error."""

import bisect
import dis
import operator
import sys
import types
from collections.abc import Collection
from typing import Any

from torch.utils.data import ConcatDataset, Subset, get_worker_info

from .._cache.wrapping import Failed, Wrapper, fails_singly, outcomes
from .._inspect import program
from .._inspect.objects import Kind, walk
from .._random import states
from .._signals import IgnoringErrors, Interrupts
from .._transport.errors import SampleNote, describe_samples

_MOST_TRIES = 3
_NOT_LOADING = ("__init__", "__setstate__", "set_epoch", "load_state_dict")
_NEVER_A_BATCH = (
    " Its batch has no good sample, and max_bad_samples never leaves out a whole batch."
)


def _add_note(error: Exception, text: str) -> None:
    """A note leaves the error's type and arguments as they are, and every traceback shows it."""
    notes = vars(error).get("__notes__", [])
    vars(error)["__notes__"] = [
        *(one for one in notes if type(one) is not SampleNote),
        SampleNote(text),
    ]
    is_unseen = sys.version_info < (3, 11) and get_worker_info() is None  # 3.10 prints no notes.
    if is_unseen and not notes and [type(one) for one in error.args] == [str]:
        error.args = (f"{error.args[0]}\n{text}",)


def origin_of(dataset: Any, key: Any) -> tuple[Any, Any]:
    """The dataset and the key that `key` leads to. Several keys may lead to one sample."""
    with IgnoringErrors():  # The key itself may be what is wrong.
        while True:
            if type(dataset) is Subset:
                dataset, key = dataset.dataset, dataset.indices[key]
            elif type(dataset) is ConcatDataset:
                place = range(len(dataset))[operator.index(key)]
                part = bisect.bisect_right(dataset.cumulative_sizes, place)
                start = dataset.cumulative_sizes[part - 1] if part else 0
                dataset, key = dataset.datasets[part], place - start
            elif isinstance(dataset, Wrapper) and type(dataset).__module__.startswith(
                "ringloader."
            ):
                dataset = dataset.dataset
            else:
                break
    return dataset, key


def _describe_key(dataset: Any, key: Any) -> str:
    """The index in the dataset under a Subset is the one that leads to a file."""
    inner, inner_key = dataset, key
    while type(inner) is Subset and type(inner_key) is int and 0 <= inner_key < len(inner):
        inner_key = inner.indices[inner_key]
        inner = inner.dataset
        inner_key = inner_key.item() if hasattr(inner_key, "item") else inner_key
    text = f"index {describe_samples(key) or key}"
    if inner is not dataset:
        text += (
            f" (index {describe_samples(inner_key)} of the {type(inner).__name__} in the Subset)"
        )
    return text


def name_sample(error: Exception, dataset: Any, key: Any, more: str = "") -> None:
    _add_note(
        error, f"The dataset raised this for the sample at {_describe_key(dataset, key)}.{more}"
    )


def load_alone(dataset: Any, key: Any, skips: bool) -> Any:
    """A sample that is a batch by itself."""
    try:
        return dataset[key]
    except Exception as error:
        if get_worker_info() is not None or error not in Interrupts(watch_timers=False):
            name_sample(error, dataset, key, _NEVER_A_BATCH if skips else "")
        raise


def blame(dataset: Any, key: Any, error: Exception) -> bool:
    """Names the sample in its error, and returns False: the batch does not go on."""
    return Failures(dataset, skips=False).add(key, error)


def _generators_if_stateless(dataset: Any) -> dict[str, Any] | None:
    """The dataset's private generators. None if loading might change more than those."""
    generators = {}
    for part in walk(dataset):
        value = part.value
        if part.kind is Kind.GENERATOR and states.can_read(value):
            generators[part.path] = value
        elif part.kind is Kind.FILE:
            return None
        elif type(value) is types.FunctionType and program.is_own_namespace(value.__globals__):
            steps = () if value.__name__ in _NOT_LOADING else dis.get_instructions(value)
            if any(step.opname in ("STORE_ATTR", "STORE_GLOBAL") for step in steps):
                return None
    return generators


class Failures:
    """The samples of one batch that have raised. With `skips`, the batch goes on without them."""

    def __init__(self, dataset: Any, skips: bool) -> None:
        self.dataset = dataset
        self.skips = skips
        self.found: list[tuple[Any, Exception]] = []
        self._interrupts = Interrupts(watch_timers=skips and get_worker_info() is None)

    def _is_interrupt(self, error: Exception) -> bool:
        """In a worker, every signal handler is the dataset's own."""
        return get_worker_info() is None and error in self._interrupts

    def add(self, key: Any, error: Exception) -> bool:
        """Returns whether to go on."""
        if self._is_interrupt(error):
            return False
        name_sample(error, self.dataset, key)
        if self.skips:
            self.found.append((key, error))
        return self.skips

    def raise_for_empty_batch(self) -> None:
        key, error = self.found[0]
        name_sample(error, self.dataset, key, _NEVER_A_BATCH)
        self.found.clear()
        try:
            raise error
        finally:
            del error  # Or the error and this frame would keep each other.

    def load_together(self, request: Any, tries: int = _MOST_TRIES) -> Any:
        """Where `__getitems__` does not say which key has failed, each is then tried alone."""
        judged, loaded = False, []
        try:
            if not (isinstance(request, Collection) and fails_singly(self.dataset)):
                return self.dataset.__getitems__(request)
            for key, outcome in zip(request, outcomes(self.dataset, list(request)), strict=True):
                judged = True
                if type(outcome) is not Failed:
                    loaded.append(outcome)
                elif not self.add(key, outcome.error):
                    raise outcome.error
            if judged and not loaded:
                self.raise_for_empty_batch()
            return loaded
        except Exception as error:
            if judged or self._is_interrupt(error):
                raise
            keys = list(request) if isinstance(request, Collection) else []
            failed = {0: error} if len(keys) == 1 else self._try_alone(keys)
            if not (self.skips and keys):
                self._blame(error, keys, failed)
                raise
        for place, failure in failed.items():
            self.add(keys[place], failure)
        good = [key for place, key in enumerate(keys) if place not in failed]
        if not good:
            self.raise_for_empty_batch()
        tries -= not failed  # If no key fails alone, the failure may have been a passing one.
        self.skips = tries > 1
        return self.load_together(good, tries)

    def _blame(self, error: Exception, keys: list[Any], failed: dict[int, Exception]) -> None:
        for place, failure in failed.items():
            if type(failure) is type(error):
                return name_sample(error, self.dataset, keys[place])
        return _add_note(error, f"The dataset raised this for indices {describe_samples(keys)}.")

    def _try_alone(self, keys: list[Any]) -> dict[int, Exception]:
        failed: dict[int, Exception] = {}
        # A loop that catches the error must get torch's batches after it.
        private = {} if self.skips else _generators_if_stateless(self.dataset)
        if private is None:
            return failed
        with states.preserved(states.global_generators() | private):
            for place, key in enumerate(keys):
                try:
                    self.dataset.__getitems__([key])
                except Exception as error:
                    if self._is_interrupt(error):
                        raise
                    failed[place] = error
                    if not self.skips:
                        break
        return failed
