"""Binds the engine's supervisor to a group of workers. It needs no torch."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._transport.errors import Failure, describe_samples
from .group import WorkerGroup
from .main import BadSample
from .reaper import reaper

CLOSED_MESSAGE = "the DataLoader was closed before its epoch ended"


class Delivery(NamedTuple):
    """What takes one place in an epoch: a batch, an error, or the end of one worker's stream."""

    number: int
    batch: Any = None
    error: Exception | Failure | None = None
    note: bytes | None = None  # What `Job.note` gave.
    exhausted: bool = False
    bad_samples: Sequence[BadSample] | None = None
    findings: Any = None  # Those of a `WithFindings`.


class EpochPlan(NamedTuple):
    requests: Iterator[Any]
    arguments: list[Any]  # For each worker's `Job.begin_epoch`.
    seeds: _core.BatchSeeds | None = None
    max_restarts: int = 0
    timeout: float | None = None
    first_number: int = 0  # A resumed epoch starts at a later batch and worker.
    first_worker: int = 0
    guesses: Iterator[Any] | None = None  # At the next epoch's requests, which get `next_seeds`.
    next_seeds: _core.BatchSeeds | None = None

    @property
    def sampler_ends_for_good(self) -> bool:
        """An iterator of the user's own class could go on after it has stopped."""
        return type(self.requests).__module__ in ("builtins", "itertools")


class PipelineOptions(NamedTuple):
    workers: int
    window: int  # The most batches in flight.
    in_order: bool = True
    any_worker: bool = False
    pinning: Any = None


class EpochRunner:
    """The supervisor's front end. Dropping it ends the epoch, and that runs no Python code."""

    group: WorkerGroup
    pipeline_options: Callable[[], PipelineOptions]
    describe = staticmethod(describe_samples)

    def __init__(
        self,
        workers: int,
        base_seed: int,
        seeds: _core.SeedPlan,
        history: _core.LoaderHistory,
        *,
        persistent: bool,
        reusable: bool,
    ) -> None:
        self.supervisor = _core.Supervisor(
            workers, base_seed, persistent, reusable, seeds, history, Delivery
        )
        self.ready: list[Delivery] = []  # The caller removes each as it hands it on.
        self.requests: Iterator[Any] = iter(())
        self.guesses: Iterator[Any] | None = None
        reaper().runners.add(self)

    def start(self, group: WorkerGroup, options: Callable[[], PipelineOptions]) -> None:
        self.group, self.pipeline_options = group, options
        self.supervisor.start(self)

    def reconfigure(self, options: Callable[[], PipelineOptions]) -> None:
        self.pipeline_options = options
        self.supervisor.reconfigure(self)

    def drain(self) -> None:
        self.ready.clear()
        self._check(self.supervisor.drain(self))

    def hand_over(self) -> None:
        self.ready.clear()
        self._check(self.supervisor.hand_over(self))

    def inspect(self, question: object) -> list[Any]:
        """What each worker's `Job.inspect` answers."""
        self.supervisor.broadcast(_core.Inspect(), [question] * len(self.group.processes))
        return self.answers()

    def begin_epoch(self, plan: EpochPlan) -> bool | None:
        """Returns whether the batches that were loaded ahead were right, if there were any."""
        self.ready.clear()
        self.requests, self.guesses = plan.requests, plan.guesses
        return self.supervisor.begin_epoch(self, plan)

    def answers(self) -> list[Any]:
        """Waits for each worker's answer to the last message, such as the start of the epoch."""
        self._check(self.supervisor.await_answers(self))
        return self.supervisor.answers()

    def fill(self) -> None:
        """Waits until `ready` holds the next delivery, and advances the sampler for it."""
        if (event := self.supervisor.fill(self, self.ready)) is not None:
            self._check(event)

    def look_ahead(self) -> None:
        """Appends the delivery after that one, if it needs no waiting."""
        self.supervisor.look_ahead(self.ready)

    def close(self, as_end: bool = False) -> None:
        """Stops the workers, and does not wait for them. With `as_end`, `fill` then reports the
        end of the epoch instead of an error."""
        if self.supervisor.running:
            self.ready.clear()
            self.supervisor.close(_core.EventKind.END if as_end else _core.EventKind.CLOSED)

    @staticmethod
    def warn(text: str) -> None:
        warnings.warn(text, RuntimeWarning, stacklevel=5)

    def _check(self, event: _core.Event) -> None:
        if event.kind == _core.EventKind.READY:
            return
        if event.kind == _core.EventKind.END:
            self.group.end_epoch()
            raise StopIteration
        if event.kind == _core.EventKind.DEATH:
            raise RuntimeError(event.message + self.group.processes[event.worker].explain_death())
        if event.kind == _core.EventKind.TIMEOUT:
            raise RuntimeError(event.message + self.group.processes[event.worker].describe_stack())
        if reaper().exiting and threading.current_thread().daemon:
            threading.Event().wait()  # A traceback at exit would only be noise.
        raise RuntimeError(CLOSED_MESSAGE)
