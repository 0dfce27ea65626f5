"""Runs epochs of a job on a crew. It needs no torch."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from .. import _core
from .._transport.errors import describe_samples
from . import main
from .group import Crew
from .process import Hand, staff


class Pinning(Protocol):
    cuda_device: int | None

    def allocate(self, sizes: list[int], on_pin_thread: bool) -> list[Any]: ...


@dataclass(frozen=True)
class FeedOptions:
    context: Any
    prefetch: int = 2
    persistent: bool = False
    in_order: bool = True
    any_worker: bool = False
    max_restarts: int = 0
    timeout: float = 0


class Feed:
    """The workers of one iterator, and the engine's pipeline over them."""

    def __init__(
        self,
        job: main.Job,
        setups: list[Any],
        options: FeedOptions,
        history: _core.LoaderHistory,
        pinning: Callable[[], Pinning] | None = None,
        respawn_setup: Callable[[Any], Any] = lambda setup: setup,
    ) -> None:
        """There is a worker for each of `setups`. `pinning` is called once they have started, and
        `respawn_setup` gives the setup of a worker that replaces a crashed one."""
        self.closed = False
        self.ran_out = False  # The epoch has delivered all its batches.
        self._pid = os.getpid()
        self._options = options
        self._timeout = options.timeout or math.inf
        self._setups = list(setups)
        self._respawn_setup = respawn_setup
        self._requests: Iterator[Any] = iter(())
        self._epochs: list[Any] = []
        self._ended = False
        self._death: str | None = None

        self._crew = _make_crew(job, options, history)
        try:
            self._crew.hire(self._setups)
            pinner = pinning() if pinning else None
            self.pipeline = _core.Pipeline(
                [hand.worker for hand in self._crew.hands],
                history,
                options.prefetch * len(setups),
                options.in_order,
                options.any_worker,
                options.max_restarts,
                pinner.allocate if pinner else None,
                pinner.cuda_device if pinner else None,
            )
        except BaseException:
            self._crew.release(keep=False)
            raise
        self.processes = [hand.process for hand in self._crew.hands]
        staff().users.add(self)

    @property
    def usable(self) -> bool:
        """Whether it can run another epoch in this process."""
        return not self.closed and self._pid == os.getpid()

    def drain(self) -> None:
        """Lets an abandoned epoch's batches finish, and drops them. They are not cancelled: in
        torch they advance the workers' random state."""
        self.pipeline.abandon_epoch()
        while not self.pipeline.finished():
            try:
                self.pipeline.next(self._requests, self._timeout)
            except (_core.WorkerDied, _core.TimedOut, _core.Closed) as signal:
                self._handle(signal)
            except Exception:  # That batch's own error, or the end.
                continue

    def catch_up(self) -> bool:
        return self._crew.catch_up()

    def hand_over(self) -> list[Any]:
        """Each drained worker's `Job.hand_over()`. None for one that does not answer."""
        self.pipeline.close()  # Or its pin thread might take the ring of an answer's bell.
        for hand in self._crew.hands:
            hand.worker.await_idle(self._timeout)
            hand.worker.take_answer()
            hand.worker.control(("hand_over",))
        return [
            hand.worker.take_answer() if hand.worker.await_idle(self._timeout) else None
            for hand in self._crew.hands
        ]

    def begin_epoch(
        self,
        requests: Iterator[Any],
        epochs: list[Any],
        first_number: int = 0,
        first_worker: int = 0,
    ) -> None:
        """`epochs` holds each worker's argument for `Job.begin_epoch`."""
        self._requests, self._epochs, self.ran_out = requests, epochs, False
        for hand, epoch in zip(self._crew.hands, epochs, strict=True):
            hand.worker.control(("begin_epoch", epoch))
        self.pipeline.begin_epoch(requests, first_number, first_worker)

    def next(self) -> Any:
        while True:
            try:
                batch = self.pipeline.next(self._requests, self._timeout)
            except StopIteration:
                self._end_if_finished()
                raise
            except (_core.TaskFailed, _core.WorkerDied, _core.TimedOut, _core.Closed) as raised:
                signal = raised.with_traceback(None)
            else:
                self._end_if_finished()
                return batch
            self._handle(signal)

    def take_ready(self) -> list[Any]:
        """A list of the next batch if it is ready. Call `refill` when the loop gets it."""
        try:
            return self.pipeline.take_ready()
        except _core.TaskFailed as signal:
            raise signal.args[0].exception() from None

    def refill(self) -> None:
        self.pipeline.refill(self._requests)
        self._end_if_finished()

    def _end_if_finished(self) -> None:
        """Some frameworks never ask past the last batch, so that is when the workers go."""
        self.ran_out = self.pipeline.finished()
        if self.ran_out and not self._options.persistent:
            self.close(as_end=True)

    def _handle(self, signal: Exception) -> None:
        """Raises what the signal means, unless it is a death that can be made good."""
        if isinstance(signal, _core.TaskFailed):
            raise signal.args[0].exception()
        if isinstance(signal, _core.Closed):
            self._raise_closed()
        incident, request = self.pipeline.incident()
        hand, samples = self._crew.hands[incident.index], describe_samples(request)
        if isinstance(signal, _core.TimedOut):
            waiting = incident.describe_timeout(str(self._options.timeout), samples)
            raise RuntimeError(waiting + _whereabouts(hand)) from None

        index, code = incident.index, hand.exit_code()
        if code != main.EXIT_FOR_RESTART or hand.jobs < 2:
            message = incident.describe_death(code, samples)
            if not (hand.worker.joined or code < 0) or not self.pipeline.spend_restart():
                self._death = message + _why_it_never_started(hand, code)
                self.close()
                raise RuntimeError(self._death) from None
            warnings.warn(
                f"{message} A new worker redoes its batches.", RuntimeWarning, stacklevel=4
            )
            self._setups[index] = self._respawn_setup(self._setups[index])
        successor = self._crew.replace(index, self._setups[index])
        successor.worker.control(("begin_epoch", self._epochs[index]))
        self.processes[index] = successor.process
        self.pipeline.replace(index, successor.worker)

    def _raise_closed(self) -> NoReturn:
        if self._ended:
            raise StopIteration from None
        if staff().exiting and threading.current_thread().daemon:
            threading.Event().wait()  # A traceback at exit would only be noise.
        raise RuntimeError(
            self._death or "the DataLoader was closed before its epoch ended"
        ) from None

    def close(self, as_end: bool = False, keep: bool | None = None) -> None:
        """Lets the workers go, and does not wait for them. With `as_end`, `next` then reports the
        end of the epoch instead of an error. `keep` says whether spawned workers may stay."""
        if not self.usable:
            return
        self.closed, self._ended = True, as_end
        self.pipeline.close()
        self._crew.release(keep=as_end and not self._options.persistent if keep is None else keep)

    def __del__(self) -> None:
        if hasattr(self, "pipeline"):
            self.close(as_end=True)


def _make_crew(job: main.Job, options: FeedOptions, history: _core.LoaderHistory) -> Crew:
    if options.context.get_start_method() == "fork":
        return Crew(job, options.context, history)
    from .spawned import SpawnedCrew

    return SpawnedCrew(job, options.context, history, options.persistent)


def _whereabouts(hand: Hand) -> str:
    if not hand.worker.joined:
        return ""
    if stack := hand.worker.read_stack().decode(errors="replace"):
        return f" Its Python stack (most recent call last):\n{stack}"
    return " Its Python stack cannot be read: it is stopped, or in native code that holds the GIL."


def _why_it_never_started(hand: Hand, code: int) -> str:
    if hand.worker.joined or code < 0:
        return ""
    if code != main.EXIT_UNGUARDED_MAIN:
        return " A spawned worker imports the main script first; its traceback is on stderr."
    return (
        " A spawned worker imports the main script, and this one starts a DataLoader on import. "
        'Put that code under `if __name__ == "__main__":`.'
    )
