"""Follows a fit loop, and knows at any time from which moment a resume has to go on.

The loaders' own states are often past that moment. Lightning reads one batch ahead if it knows no
length, a batch whose step has raised is due again, and so are the batches whose gradients have only
been accumulated. So the loaders are bookmarked before they are read. A validation that is cut off
is due again, so they are bookmarked before it too.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import _torch
from ..._random.states import PackedStates, global_generators, pack, preserved
from ..._resume.generators import own_generators
from ..._signals import ordinary_errors
from ..._stateful import StatefulDataLoader
from . import has_state, own_loader, ranks
from .moment import FORMAT, Moment, Stage
from .restart import Restart


class _Bookmarks(NamedTuple):
    """All that decides what the loaders give next."""

    states: list[Callable[[], dict[str, Any]] | None]
    cycled: list[bool]
    generators: PackedStates
    validation_workers: list[bool]
    validation_built_in_epoch: int


class _Step(NamedTuple):
    """A point at which the weights hold the gradients of all batches so far."""

    batches: int
    loaders: _Bookmarks  # From before any batch that Lightning has read ahead.
    now: _Bookmarks


def _bookmark(loader: Any) -> Callable[[], dict[str, Any]]:
    """A state that cannot be taken fails only the checkpoint that needs it."""
    try:
        if getattr(loader.state_dict, "__func__", None) is StatefulDataLoader.state_dict:
            return StatefulDataLoader._bookmark(loader.state_dict.__self__)
        state = loader.state_dict()  # A subclass or a wrapper may add to it.
        return lambda: state
    except ordinary_errors() as error:
        failure = error

    def fail() -> dict[str, Any]:
        raise failure

    return fail


def _without_replay(state: dict[str, Any]) -> dict[str, Any]:
    """Lightning never asks past an epoch's last batch. A stream that has no state of its own need
    not be read again to get there."""
    position = state.get("position", {}) if "ringloader_format" in state else {}
    streams = position.get("streams")
    if not streams or any(mark["snapshots"] for mark in streams):
        return state
    return {**state, "position": {**position, "finished": True}}


class Progress:
    """It sees each `iter()` and `next()` of the loop's `CombinedLoader`, and each validation,
    until it is released."""

    def __init__(self, loop: Any, restart: Restart | None) -> None:
        self.restart = restart  # Until the loop goes on from it.
        self._loop, self._combined = loop, loop._combined_loader
        self._stock_class: Any = type(self._combined)
        loaders = filter(has_state, self._combined.flattened)
        self._loaders = [None if own_loader(loader) is None else loader for loader in loaders]
        self._val_loop = loop.epoch_loop.val_loop
        self._stock_val_class: Any = type(self._val_loop)
        self._validation_is_due = restart is not None and restart.validation_is_due
        self._before_validation: _Bookmarks | None = None
        self.has_begun = False
        self._begin(loop.epoch_progress.current.processed, 0, False)
        progress = self

        class Followed(self._stock_class):  # type: ignore[misc, name-defined]
            def __iter__(self) -> Any:
                progress._iterate(super().__iter__)
                return self

            def __next__(self) -> Any:
                progress._before_read()
                return super().__next__()

        class Validating(self._stock_val_class):  # type: ignore[misc, name-defined]
            def run(self) -> Any:
                return progress._validate(super().run)

            def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
                if progress._validation_is_due:
                    progress._validation_is_due, progress._before_validation = False, None
                super()._on_evaluation_end(*args, **kwargs)

        self._combined.__class__, self._val_loop.__class__ = Followed, Validating

    def release(self) -> None:
        self._combined.__class__, self.restart = self._stock_class, None
        self._val_loop.__class__ = self._stock_val_class

    def _begin(self, epoch: int, batches: int, began_at_end: bool) -> None:
        self._epoch, self._began_at_end = epoch, began_at_end
        self._batches = batches  # Those that the loop had processed as it last read one.
        self._reads = self._ahead = 0
        self._before_last_read: _Bookmarks | None = None
        self._last_step: _Step | None = None

    def _iterate(self, stock_iter: Callable[[], object]) -> None:
        if self.restart is None or self.has_begun:
            self.restart, self._validation_is_due = None, False
            stock_iter()
            self._begin(self._loop.epoch_progress.current.processed, 0, False)
        else:
            moment = self.restart.iterate(stock_iter)
            self._begin(moment.epoch, moment.batches, moment.stage != "training")
        self.has_begun, self._length = True, Restart.length_of(self._combined)

    def _before_read(self) -> None:
        if not self._reads:
            self._ahead = self._length is None and hasattr(self._loop._data_fetcher, "batches")
        now = self._bookmarks() if self._ahead else None
        if self._reads >= self._ahead:  # Otherwise this is the read ahead within iter().
            processed = self._loop.epoch_loop.batch_progress.current.processed
            if self._last_step is None or (processed > self._batches and self._steps_at(processed)):
                self._last_step = self._step(processed, now or self._bookmarks())
            self._batches, self.restart, self._validation_is_due = processed, None, False
        self._before_last_read = now
        self._reads += 1

    def _validate(self, stock_run: Callable[[], Any]) -> Any:
        """As it restarts, Lightning may repeat a validation whose draws the generators have had."""
        self._validation_is_due |= self.restart is None
        self._before_validation = self._bookmarks()
        with contextlib.nullcontext() if self._validation_is_due else preserved(self._generators()):
            outputs = stock_run()
        self._validation_is_due, self._before_validation = False, None
        return outputs

    def _generators(self) -> dict[str, Any]:
        """A validation loader may share a training loader's own."""
        found = global_generators()
        for index, loader in enumerate(map(own_loader, self._loaders)):
            if loader is not None:
                own = own_generators(loader.generator, _torch.index_sampler(loader))
                found |= {f"{index}.{name}": one for name, one in own.items()}
        return found

    def _bookmarks(self) -> _Bookmarks:
        states = [None if loader is None else _bookmark(loader) for loader in self._loaders]
        cycled = list(getattr(self._combined._iterator, "_consumed", ()))
        val_loaders = getattr(self._val_loop._combined_loader, "flattened", ())
        workers = [getattr(loader, "_iterator", None) is not None for loader in val_loaders]
        built_in_epoch = int(max(self._val_loop._last_val_dl_reload_epoch, 0))
        return _Bookmarks(states, cycled, pack(), workers, built_in_epoch)

    def _steps_at(self, batches: int) -> bool:
        return not batches % self._loop.trainer.accumulate_grad_batches

    def _step(self, batches: int, now: _Bookmarks) -> _Step:
        return _Step(batches, self._before_last_read or now, now)

    def _moment(self) -> Moment:
        loop, epoch_loop = self._loop, self._loop.epoch_loop
        with preserved():
            now = self._before_validation or self._bookmarks()
        counts = epoch_loop.batch_progress.current
        # The loop has processed a batch, and has not yet asked for the next.
        is_between = self._last_step is not None and counts.processed > self._batches
        batches = counts.processed if is_between else self._batches
        at_batch_end = is_between and counts.processed > counts.completed
        is_last = is_between and batches == counts.ready and epoch_loop._num_ready_batches_reached()
        is_last = is_last or self._began_at_end
        # Lightning also ends the epoch in which it stops. A resume goes on with the rest of that.
        has_stopped = loop.trainer.should_stop or 0 <= loop.max_steps <= epoch_loop.global_step
        is_over = loop.epoch_progress.current.processed > self._epoch
        at_batch_end &= not is_over
        validates = self._validation_is_due
        validates |= at_batch_end and bool(epoch_loop._should_check_val_fx(loop._data_fetcher))
        stage: Stage = "trained" if is_last else "training"
        has_ended_epoch = is_over and (is_last or not has_stopped)
        if has_ended_epoch or (is_last and at_batch_end and not validates):
            stage = "ended"
        if stage != "training":
            step = _Step(batches, now, now)
        elif self._last_step is None or (is_between and self._steps_at(batches)):
            step = self._step(batches, now)
        else:
            step, at_batch_end, validates = self._last_step, False, False
        # The loop counts a step after its validation, which a restart in an epoch passes through.
        is_uncounted = at_batch_end and not validates
        states = [None if state is None else state() for state in step.loaders.states]
        if stage != "training":
            states = [state and _without_replay(state) for state in states]
        return Moment(
            epoch=self._epoch,
            batches=step.batches,
            stage=stage,
            length=self._length,
            logged_steps=epoch_loop._batches_that_stepped + is_uncounted,
            built_in_epoch=int(max(loop._last_train_dl_reload_epoch, 0)),
            validation_is_due=validates and stage != "ended",
            states=states,
            cycled=step.loaders.cycled,
            loaders_generators=step.loaders.generators,
            generators=step.now.generators,
            validation_workers=step.now.validation_workers,
            validation_built_in_epoch=step.now.validation_built_in_epoch,
        )

    def store(self) -> dict[str, Any]:
        """Our entry in a checkpoint. Each rank calls this, and that of rank 0 is written."""
        trainer, moment = self._loop.trainer, self._moment()
        place = f"{trainer.global_step}/{moment.epoch}/{moment.batches}"
        moments = ranks.collect(moment._asdict(), place, trainer.global_rank, trainer.world_size)
        return {"format": FORMAT, "world_size": trainer.world_size, "ranks": moments}
