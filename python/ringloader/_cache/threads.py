"""Threads that load samples. Those of concurrent.futures would delay an exit, and are lost in a
fork."""

import contextlib
import contextvars
import functools
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from .. import _core
from .._random.draws import LOADING_THREAD
from .wrapping import Failed, attempt, first_error_ends_batch

_Task = tuple[Future[Any], contextvars.Context, Callable[[Any], Any], Any]
_Mode = Callable[[], contextlib.AbstractContextManager[Any]]
_SECONDS_AFTER_AN_ERROR = 2
_HEAD_START_SECONDS = 0.5
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")

# A cache learns by it which sample a file was opened for. The outermost batch counts.
place_in_batch: contextvars.ContextVar[int] = contextvars.ContextVar("place_in_batch")


def _torch_modes() -> list[_Mode]:
    """Torch's settings for this thread, where they are not those of a new thread."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    modes: list[_Mode] = []
    if torch.is_inference_mode_enabled():
        modes.append(torch.inference_mode)
    if modes or not torch.is_grad_enabled():
        modes.append(functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()))
    caches = torch.is_autocast_cache_enabled()
    for kind in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
        dtype = torch.get_autocast_dtype(kind)
        modes.append(functools.partial(torch.autocast, kind, dtype, cache_enabled=caches))
    # The get_default_device() of torch 2.6 overlooks `with torch.device(...)`.
    if (device := torch.empty(0).device).type != "cpu":
        modes.append(functools.partial(torch.device, device))
    if torch.cuda.is_initialized():
        modes.append(functools.partial(torch.cuda.stream, torch.cuda.current_stream()))
    return modes


def _load_in(modes: list[_Mode], load: Callable[[Any], Any], key: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode())
        return load(key)


def _run(task: _Task) -> None:
    future, context, load, key = task
    if future.set_running_or_notify_cancel():
        _core.SourceWatch.work_on(context[place_in_batch])
        try:
            future.set_result(context.run(attempt, load, key))
        except BaseException as error:
            future.set_exception(error)


def _raise_if_stuck_behind_an_error(futures: list[Future[Any]]) -> None:
    """The other loads get some time, since they may show that the threads have caused the error."""
    results = (future.result() for future in futures)
    failed = next((result for result in results if type(result) is Failed), None)
    if failed is not None and wait(futures, _SECONDS_AFTER_AN_ERROR).not_done:
        raise failed.error


def _serve(tasks: "queue.SimpleQueue[_Task | None]") -> None:
    while (task := tasks.get()) is not None:
        _run(task)
        del task  # An idle thread must keep neither the dataset nor a sample alive.
    tasks.put(None)  # For the next thread.


class ThreadPool:
    """Its threads start as they are needed, and end when it is dropped. A copy has none yet."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._started = 0
        self._starting = threading.Lock()
        weakref.finalize(self, self._tasks.put, None).atexit = False  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadPool, ()

    def map(
        self,
        load: Callable[[Any], Any],
        keys: Sequence[Any],
        threads: int,
        may_go_on: Callable[[], bool] | None = None,
    ) -> list[Any]:
        """Each key's sample or `Failed`. They load in the caller's context and torch's modes. With
        `may_go_on`, the first has a head start, after which that function can call off the rest."""
        if modes := _torch_modes():
            load = functools.partial(_load_in, modes, load)
        futures: list[Future[Any]] = [Future() for _ in keys]
        try:
            for place, (future, key) in enumerate(zip(futures, keys, strict=True)):
                context = contextvars.copy_context()
                context.run(place_in_batch.set, place_in_batch.get(place))
                self._tasks.put((future, context, load, key))
                if may_go_on is not None and future is futures[0]:
                    self._start(1)
                    if wait([future], _HEAD_START_SECONDS).done and not may_go_on():
                        return []
            self._start(min(threads, len(keys)))
            if first_error_ends_batch.get():
                _raise_if_stuck_behind_an_error(futures)
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _start(self, count: int) -> None:
        with self._starting:
            while self._started < count:
                threading.Thread(None, _serve, LOADING_THREAD, (self._tasks,), daemon=True).start()
                self._started += 1
