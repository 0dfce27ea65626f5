"""Decides whether the next epoch is loaded ahead, and whether those batches may be delivered."""

import functools
from collections.abc import Iterator
from typing import Any

from .. import _core
from .._workers.runner import EpochPlan, EpochRunner
from .inputs import Inputs
from .record import PrefetchRecord
from .shared_memory import SharedEdits
from .worker_watch import WorkerReports, WorkerWatch

_MOST_MISSES = 3  # In a row.


class Prefetcher:
    """Guards the guesses of one group of persistent workers, in the parent."""

    def __init__(self, record: PrefetchRecord, job: object) -> None:
        self.reports = WorkerReports()
        self._record, self._job = record, job
        self._misses = 0
        self._awaits_guess = False

    @functools.cached_property
    def _edits(self) -> SharedEdits:
        """It is first needed once the job has been packed, which moves tensors."""
        return SharedEdits(Inputs(self._job))

    def watch_for(self, index: int, worker: _core.Worker) -> WorkerWatch:
        return self.reports.watch_for(index, worker, set(self._edits.pieces))

    def begin_epoch(self, runner: EpochRunner, plan: EpochPlan) -> None:
        # After an interrupt in here, the next call drops the guess.
        has_guessed, self.reports.has_guessed = self.reports.has_guessed, False
        if not (self._is_up_to_date(has_guessed) and has_guessed):
            runner.supervisor.drop_guess()
        if self._awaits_guess:
            self._record.skip("the loop has left an epoch early")
        obstacle = self._edits.obstacle or self.reports.obstacle
        if obstacle and plan.guesses is not None:
            self._record.skip(obstacle)
        guesses = None if obstacle or plan.guesses is None else self._if_safe(plan.guesses)
        self._awaits_guess = guesses is not None
        guessed_right = runner.begin_epoch(plan._replace(guesses=guesses))
        if guessed_right is not None:
            self._misses = 0 if guessed_right else self._misses + 1
        if self._misses >= _MOST_MISSES and self._record.is_on:
            runner.supervisor.drop_guess()
            self._awaits_guess = False
            self._record.give_up(f"a copy of its sampler gave other indices {self._misses} times")

    def _is_up_to_date(self, has_guessed: bool) -> bool:
        if self._edits.obstacle or self.reports.obstacle or not self._record.is_on:
            return False
        name = self._edits.changed_since_prefetch()
        if not has_guessed:
            return True
        reason = f"{name} has changed" if name else next(self.reports.faults(self._edits), None)
        if reason:
            self._record.skip(reason)
        return not reason

    def _if_safe(self, guesses: Iterator[Any]) -> Iterator[Any]:
        """Yields the guesses, unless something has spoken against them by the end of the epoch.

        Shared memory that has changed during the epoch would change again. If the workers write to
        it, the program would also see the writes of batches that it has not asked for.
        """
        self._awaits_guess = False
        if name := self._edits.changed_since_prefetch():
            self._record.skip(f"{name} has changed during an epoch")
            return
        if obstacle := self.reports.workers_obstacle():
            self._record.skip(obstacle)
            return
        for guess in guesses:
            self.reports.has_guessed = True
            yield guess
