"""Sets a fit loop, which has loaded a checkpoint, and its loaders to that checkpoint's moment.

Lightning's counters depend on the hook in which the checkpoint was saved, and each of its versions
reads them in another way. So they are replaced by one of the two forms that all versions read
alike: between two batches, or between two epochs.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ..._random.states import unpack
from ..._stateful import StatefulDataLoader
from . import has_state, own_loader
from .moment import Moment, from_counters, parse

_COUNTERS = ("ready", "started", "processed", "completed")


def _set(tracker: Any, begun: int, finished: int) -> None:
    for name, count in zip(_COUNTERS, (begun, begun, finished, finished), strict=True):
        setattr(tracker, name, count)


def _rest_of_epoch(loader: Any, has_more: bool) -> Iterator[Any]:
    """`iter()` would begin a new epoch where a loader has seen the end of its own."""
    own, rest = own_loader(loader), None
    if own is not None and (not has_more or own._bookmark()()["position"]["finished"]):
        rest = own._resume_now()
    return iter(loader) if rest is None else rest


class Restart:
    """Making one resumes the loaders. The loop then calls `iterate` as its first `iter()`."""

    def __init__(self, loop: Any, moment: Moment) -> None:
        self._loop, self._moment = loop, moment
        self.validation_is_due, self._is_finished = moment.validation_is_due, False
        self._start_validation_workers()
        self._rests = self._resume(loop._combined_loader.flattened)

    @classmethod
    def if_due(cls, loop: Any, stored: dict[str, Any] | None) -> "Restart | None":
        lightnings = loop._combined_loader_states_to_load
        if stored is not None:
            moment = parse(stored, loop.trainer.global_rank, loop.trainer.world_size)
        elif lightnings:
            moment = from_counters(loop)
        else:
            return None
        loop._combined_loader_states_to_load = []
        states = [own or lightnings[index] for index, own in enumerate(moment.states)]
        return cls(loop, moment._replace(states=states))

    @staticmethod
    def length_of(combined: Any) -> int | None:
        try:
            return len(combined)
        except TypeError:
            return None

    def iterate(self, stock_iter: Callable[[], object]) -> Moment:
        """Gives the `CombinedLoader` the iterator that it had at the moment. Where the epoch has
        ended, the loop then begins the next one as it does in any run."""
        combined, moment = self._loop._combined_loader, self._moment
        loaders, has_more = combined.flattened, moment.stage == "training"
        rests, self._rests = self._rests, []
        unpack(moment.loaders_generators)
        combined._flattened = rests if has_more else [() for _ in loaders]
        try:
            stock_iter()
        finally:
            combined._flattened = loaders
        combined._iterator.iterables = loaders
        if consumed := list(moment.cycled) if has_more else [True] * len(loaders):
            combined._iterator._consumed = consumed
        self._moment = moment._replace(batches=self._batches_behind(combined))
        self._set_counters()
        return self._moment

    def _start_validation_workers(self) -> None:
        """They draw their seeds as they start, from the generator that shuffles later epochs. So
        they start before it is set."""
        trainer, val_loop = self._loop.trainer, self._loop.epoch_loop.val_loop
        if not any(self._moment.validation_workers):
            return
        trainer.validating = True
        val_loop.setup_data()
        trainer.training = True
        val_loop._last_val_dl_reload_epoch = self._moment.validation_built_in_epoch
        loaders = getattr(val_loop._combined_loader, "flattened", ())
        for loader, has_workers in zip(loaders, self._moment.validation_workers, strict=False):
            if has_workers:
                iter(loader)

    def _resume(self, loaders: list[Any]) -> list[Iterator[Any]]:
        states = list(self._moment.states)
        if len(states) != (count := sum(map(has_state, loaders))):
            raise RuntimeError(
                f"the checkpoint holds the states of {len(states)} training loaders, and this run "
                f"has {count} with a state"
            )
        return [self._resume_one(one, states.pop(0) if has_state(one) else None) for one in loaders]

    def _resume_one(self, loader: Any, state: dict[str, Any] | None) -> Iterator[Any]:
        loop, moment = self._loop, self._moment
        has_more = moment.stage == "training"
        sys.modules[type(loop).__module__]._set_sampler_epoch(loader, moment.epoch)
        unpack(moment.loaders_generators)  # The loader before it may have drawn.
        try:
            if state is not None:
                loader.load_state_dict(state)
            return _rest_of_epoch(loader, has_more)
        except ValueError as error:
            if (has_more and moment.batches) or (own := own_loader(loader)) is None:
                raise
            # Between epochs, a run may go on with other data.
            StatefulDataLoader.load_state_dict(own, {})
            every = loop.trainer.reload_dataloaders_every_n_epochs
            if not 0 < every <= moment.epoch + 1 - moment.built_in_epoch:
                text = f"A StatefulDataLoader begins the next epoch without its state: {error}"
                warnings.warn(text, RuntimeWarning, stacklevel=2)
            return iter(loader if has_more else ())

    def _batches_behind(self, combined: Any) -> int:
        """On another number of ranks, or with another batch size, the epoch has another length."""
        moment, length = self._moment, self.length_of(combined)
        if moment.stage != "training" or length is None or moment.length == length:
            return moment.batches
        for loader in combined.flattened:
            if (own := own_loader(loader)) is not None and self.length_of(loader) == length:
                left = own._batches_left()
                return moment.batches if left is None else max(length - int(left), 0)
        return moment.batches

    def _set_counters(self) -> None:
        loop, epoch_loop, moment = self._loop, self._loop.epoch_loop, self._moment
        finished = moment.epoch + (moment.stage == "ended")
        in_epoch = moment.stage != "ended" and bool(moment.epoch or moment.batches)
        _set(loop.epoch_progress.total, finished + in_epoch, finished)
        _set(loop.epoch_progress.current, finished + in_epoch, finished)
        progress = epoch_loop.batch_progress
        total = progress.total.processed - progress.current.processed + moment.batches
        _set(progress.total, total, total)
        _set(progress.current, moment.batches, moment.batches)
        progress.is_last_batch = moment.stage == "trained"
        epoch_loop._batches_that_stepped = moment.logged_steps
        if self.validation_is_due:  # Lightning runs it only if it seems to have been cut off.
            validated = epoch_loop.val_loop.batch_progress
            _set(validated.total, validated.total.completed + 1, validated.total.completed)
            _set(validated.current, 0, 0)
            validated.is_last_batch = False
        for one in (loop, epoch_loop, epoch_loop.val_loop):
            one._restarting = one._loaded_from_state_dict = one._resuming_from_checkpoint = in_epoch

    def finish(self) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        loop, moment = self._loop, self._moment
        # Loaders that are built again in the middle of the epoch would lose their position.
        earliest = moment.epoch + 1 - loop.trainer.reload_dataloaders_every_n_epochs
        loop._last_train_dl_reload_epoch = max(moment.built_in_epoch, min(earliest, moment.epoch))
        unpack(moment.generators)
        if self.validation_is_due:  # The loop has read the counter.
            validated = loop.epoch_loop.val_loop.batch_progress.total
            _set(validated, validated.completed, validated.completed)
