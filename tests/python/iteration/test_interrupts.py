"""No death or signal is swallowed, and nothing waits for ever."""

import _thread
import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import ringloader
from support import Calls, Preempted, eventually, is_gone, kill_and_wait, linux_only, ours, preempt


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.count()


@pytest.mark.parametrize("in_order", [False, True])
def test_a_death_is_reported_before_any_further_batch(in_order):
    iterator = iter(ours(Endless(), prefetch_factor=8, in_order=in_order))
    next(iterator)
    kill_and_wait(iterator._workers[1])
    with pytest.raises(RuntimeError, match=r"worker 1 .* exited unexpectedly"):
        next(iterator)


@pytest.mark.parametrize("refresh", [False, True])
def test_a_death_between_epochs_is_reported(refresh):
    loader = ours(range(1), persistent_workers=True)
    list(loader)
    kill_and_wait(loader._iterator._workers[1])  # It would get no batch.
    if refresh:
        loader.refresh()
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)
    assert len(list(loader)) == 1


@contextlib.contextmanager
def preempted_soon(target_thread=None):
    def handler(*_):
        raise Preempted

    def send():
        signal.pthread_kill(target_thread or threading.get_ident(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, handler)
    timer = threading.Timer(0.3, send)
    try:
        with pytest.raises(Preempted):
            timer.start()
            yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)


def wait_for_file(path, index):
    while index and not path.exists():
        time.sleep(0.01)
    return index


@linux_only
@pytest.mark.parametrize("thread", [threading.main_thread().ident, None], ids=["main", "other"])
def test_a_handlers_exception_leaves_next_and_iter_and_loses_nothing(tmp_path, thread):
    dataset = Calls(functools.partial(wait_for_file, tmp_path / "go"), 4)
    with ours(dataset, batch_size=None, persistent_workers=True) as loader:
        iterator = iter(loader)
        assert next(iterator) == 0
        with preempted_soon(thread):
            next(iterator)
        with preempted_soon(thread):
            iter(loader)
        (tmp_path / "go").touch()
        assert list(loader) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [ringloader.DataLoader, ringloader.StatefulDataLoader])
def test_a_notebooks_interrupt_during_the_wait_loses_no_batch(tmp_path, kind):
    def interrupt():
        _thread.interrupt_main()  # This sets a flag, and ends no wait.
        (tmp_path / "go").touch()

    dataset = Calls(functools.partial(wait_for_file, tmp_path / "go"), 8)
    iterator, seen = iter(ours(dataset, kind=kind, num_workers=1)), []
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, interrupt).start()
        seen.extend(iterator)
    assert torch.cat([*seen, *iterator]).tolist() == list(range(8))


def test_a_handlers_exception_is_no_bad_sample():
    dataset = Calls(lambda index: preempt() if index == 1 else index, 4)
    loader = ours(dataset, batch_size=2, num_workers=0, max_bad_samples=4)
    with pytest.raises(Preempted):
        list(loader)
    assert not loader.stats().bad_samples


preemptions = []


def preempt_once(value):
    if preemptions and preemptions.pop():
        preempt()
    return value


class PreemptsItsUnpickling(int):
    def __reduce__(self):
        return preempt_once, (int(self),)


def test_a_handlers_exception_while_a_batch_is_unpickled_loses_no_batch():
    iterator = iter(ours(Calls(PreemptsItsUnpickling, 3), batch_size=None, num_workers=1))
    preemptions.append(True)
    with pytest.raises(Preempted):
        next(iterator)
    assert list(iterator) == [0, 1, 2]


class PreemptsItsPickling:
    def __reduce__(self):
        preempt()


@pytest.mark.parametrize("check", [False, True])
def test_a_handlers_exception_leaves_the_cache(check):
    with pytest.raises(Preempted):
        ringloader.CachedDataset([PreemptsItsPickling()], check=check)[0]


@linux_only
def test_ctrl_c_during_a_fork_is_not_swallowed(run):
    done = run("""
        import _thread
        from support import *

        once = iter([_thread.interrupt_main])
        os.register_at_fork(after_in_parent=lambda: [next(once, int)(), time.sleep(0)])
        loader = ours(range(3), persistent_workers=True)
        with pytest.raises(KeyboardInterrupt):
            list(loader)
        assert len(list(loader)) == 3
    """)
    assert "Exception ignored" not in done.stderr


class Stuck(Calls):
    is_stuck = True

    def __getitem__(self, index):
        time.sleep(1000 if self.is_stuck and index else 0)
        return index


def test_refresh_replaces_a_worker_that_is_stuck():
    with ours(Stuck(None, 2), batch_size=None, persistent_workers=True) as loader:
        assert next(iter(loader)) == 0
        stuck = loader._iterator._workers[1]
        loader.dataset.is_stuck = False
        loader.refresh()
        assert list(loader) == [0, 1]
        assert not stuck.is_alive()


def interrupted_at_call(number, action):
    """Python runs signal handlers as a call begins or returns. This raises at one such point in
    ringloader's code, and returns whether there were that many."""
    calls = itertools.count()

    def interrupt(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("ringloader")
        in_parent = os.getpid() == parent
        if event in ("call", "c_return") and is_ours and in_parent and next(calls) == number:
            raise KeyboardInterrupt

    parent = os.getpid()
    sys.setprofile(interrupt)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(calls) <= number, "the interrupt was swallowed"
    return False


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}])
def test_ctrl_c_at_any_point_of_next_loses_and_repeats_no_batch(options):
    for number in itertools.count():
        with ours(range(3), batch_size=None, num_workers=1, **options) as loader:
            iterator, seen = iter(loader), []
            hit = interrupted_at_call(number, functools.partial(seen.extend, iterator))
            assert seen + list(iterator) == [0, 1, 2]
        assert not iterator._workers[0].is_alive()
        if not hit:
            break
    assert number > 10


@linux_only
@pytest.mark.parametrize("persistent_workers", [False, True])
def test_ctrl_c_at_any_point_of_iter_leaves_the_loader_usable(persistent_workers):
    before = set(multiprocessing.active_children())
    options = {"batch_size": None, "num_workers": 1, "persistent_workers": persistent_workers}
    with ours(range(3), **options) as loader:
        for number in itertools.count(0, 3):
            loader.refresh()
            hit = interrupted_at_call(number, loader.__iter__)
            assert list(loader) == [0, 1, 2]
            if not hit:
                break
    assert number > 10
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_ctrl_c_at_any_point_of_a_replacement_loses_no_batch():
    options = {"batch_size": None, "num_workers": 1, "max_worker_restarts": 1}
    for number in itertools.count(0, 2):
        with ours(range(5), **options) as loader:
            iterator, seen = iter(loader), []
            kill_and_wait(iterator._workers[0])
            hit = interrupted_at_call(
                number, functools.partial(seen.extend, itertools.islice(iterator, 1))
            )
            assert seen + list(iterator) == list(range(5))
        if not hit:
            break
    assert number > 10


SCHEDULED = """
    import signal, sys, warnings
    from support import *
    warnings.simplefilter("ignore")

    def slow(index):
        time.sleep(0.02)
        return os.getpid()

    if __name__ == "__main__":
        asked, method = [], sys.argv[1]
        iterator = iter(ours(Calls(slow, 10_000), num_workers=1, multiprocessing_context=method))
        worker = int(next(iterator))
        for name in sys.argv[2:]:  # After the workers have started, as under Lightning.
            signal.signal(getattr(signal, name), lambda *_: asked.append(True))
        print(worker, flush=True)
        for _ in iterator:
            if len(asked) == len(sys.argv[2:]) > 0:
                break
        print("saved after", len([next(iterator) for _ in range(8)]))
        iterator._workers[0].terminate()
        iterator._workers[0].join()
"""


@linux_only
@pytest.mark.parametrize(
    ("method", "handled"), [("fork", ["SIGTERM"]), ("spawn", ["SIGTERM", "SIGUSR1"]), ("fork", [])]
)
def test_workers_outlive_a_signal_to_the_job_if_the_script_does(
    script, environment, method, handled
):
    command = [*script(SCHEDULED), method, *handled]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=environment, **options) as program:
        worker = int(program.stdout.readline())
        for name in handled or ["SIGTERM"]:
            os.killpg(program.pid, getattr(signal, name))
        assert program.communicate(timeout=60)[0] == ("saved after 8\n" if handled else "")
    assert eventually(lambda: is_gone(worker))


def test_an_unfinished_iterator_without_workers_raises_after_close():
    with ours(range(4), num_workers=0) as loader:
        iterator = iter(loader)
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)


def test_persistent_workers_follow_options_that_change_between_epochs():
    with ours(range(4), batch_size=4, persistent_workers=True) as loader:
        list(loader)
        workers = loader._iterator._workers
        loader.device, loader.seed_per_batch = "meta", True
        assert [batch.is_meta for batch in loader] == [True]
        assert loader._iterator._workers == workers
