"""Deaths, signals and refusals. benchmarks/latencies.py times what is checked here."""

import ctypes
import faulthandler
import functools
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import ringloader
from support import (
    START_METHODS,
    Calls,
    Stream,
    assert_same,
    eventually,
    is_gone,
    large,
    linux_only,
    noisy,
    ours,
    seed_everything,
    two_epochs,
)


def die(how, index):
    if index == 5:
        faulthandler.disable()
        {
            "segfault": lambda: ctypes.memset(0, 0, 1),
            "kill": lambda: psutil.Process().kill(),
            "exit": lambda: os._exit(3),
        }[how]()
    return index


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        pytest.param("segfault", "SIGSEGV", marks=linux_only),
        pytest.param("kill", "SIGKILL.*out-of-memory killer", marks=linux_only),
        ("exit", "exited with code 3"),
    ],
)
@pytest.mark.parametrize("method", START_METHODS)
def test_a_death_names_the_worker_the_cause_and_the_samples(method, how, cause):
    dataset = Calls(functools.partial(die, how), 12)
    iterator = iter(ours(dataset, batch_size=2, multiprocessing_context=method))
    expected = rf"worker 0 \(pid {iterator._workers[0].pid}\).*{cause}.*samples \[4, 5\]"
    for _ in range(2):
        with pytest.raises(RuntimeError, match=expected):
            list(iterator)


def test_a_persistent_loader_starts_anew_after_a_death():
    loader = ours(range(6), batch_size=None, persistent_workers=True)
    assert list(loader) == list(range(6))
    loader._iterator._workers[1].kill()
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)
    assert list(loader) == list(range(6))


def dawdle(index):
    time.sleep(1000)


def test_a_time_out_shows_the_workers_stack():
    with ours(Calls(dawdle, 4), batch_size=2, timeout=0.5) as loader:
        iterator = iter(loader)

        def message():
            with pytest.raises(RuntimeError) as caught:
                next(iterator)
            return str(caught.value)

        assert eventually(lambda: "in dawdle" in message())
        assert f"(pid {iterator._workers[0].pid}), which is loading samples [0, 1]" in message()


STUCK = """
    import ctypes, signal, warnings
    from support import *
    warnings.filterwarnings("ignore", "This DataLoader will create")

    def sample(index):
        if index >= 4 and "{state}" != "idle":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print(flush=True)
            while True:
                (ctypes.PyDLL(None) if "{state}" == "native" else time).sleep(1000)
        return index

    if __name__ == "__main__":
        loader = ours(Calls(sample, 8), num_workers=4, persistent_workers=True,
                      multiprocessing_context="{method}")
        iterator = iter(loader)
        for _ in range(4):
            next(iterator)
        print(*(worker.pid for worker in iterator._workers), end=".\\n", flush=True)
        {then}
"""


@pytest.fixture
def stuck_program(script, environment):
    """Starts a program with four workers, and waits until they are in the given state."""
    started = []

    def start(state, then, method="fork"):
        command = script(STUCK.format(state=state, then=then, method=method))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        program = subprocess.Popen(
            command, env=environment, text=True, start_new_session=True, **pipes
        )
        started.append(program)
        lines = "".join(program.stdout.readline() for _ in range(1 if state == "idle" else 5))
        return program, [int(pid) for pid in lines.replace(".", "").split()]

    yield start
    for program in started:
        program.kill()


@linux_only
@pytest.mark.parametrize(
    ("state", "method"), [("idle", "fork"), ("python", "fork"), ("native", "forkserver")]
)
def test_workers_end_when_their_parent_is_killed(stuck_program, state, method):
    program, workers = stuck_program(state, "input()", method)
    program.kill()
    assert len(workers) == 4
    assert eventually(lambda: all(map(is_gone, workers)))


@linux_only
@pytest.mark.parametrize(
    ("state", "then"),
    [("idle", "input()"), ("native", "input()"), ("python", "input(); loader.close()")],
)
def test_an_exit_is_silent_and_leaves_no_worker(stuck_program, state, then):
    program, workers = stuck_program(state, then)
    assert program.communicate("\n", timeout=30) == ("", "")
    assert program.returncode == 0
    assert all(map(is_gone, workers))


@linux_only
def test_ctrl_c_prints_one_traceback(stuck_program):
    program, workers = stuck_program("python", "next(iterator)")
    assert eventually(lambda: psutil.Process(program.pid).status() == psutil.STATUS_SLEEPING)
    os.killpg(program.pid, signal.SIGINT)
    errors = program.communicate(timeout=30)[1]
    assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == 1
    assert all(map(is_gone, workers))


@linux_only
def test_a_daemon_thread_that_waits_for_a_batch_does_not_disturb_the_exit(run):
    done = run("""
        import threading
        from support import *
        iterator = iter(ours(Calls(lambda index: time.sleep(0.05) or index, 1000)))
        next(iterator)
        threading.Thread(target=lambda: list(iterator), daemon=True).start()
    """)
    assert done.stderr == ""


def test_close_from_another_thread_ends_a_wait():
    loader = ours(Calls(dawdle, 4))
    iterator = iter(loader)
    closer = threading.Timer(0.2, loader.close)
    closer.start()
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)
    closer.join()


class SlowToOpen(int):
    """Unpickling it lets other threads run."""

    def __reduce__(self):
        return open_slowly, (int(self),)


def open_slowly(number):
    time.sleep(0.001)
    return number


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        (ringloader.DataLoader, 2),
        (ringloader.StatefulDataLoader, 2),
        (ringloader.StatefulDataLoader, 0),
    ],
)
def test_threads_that_share_an_iterator_get_each_batch_once(kind, workers, request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    iterator = iter(kind(Calls(SlowToOpen, 600), batch_size=None, num_workers=workers))
    time.sleep(0.3)  # So that each thread finds a batch waiting.
    with ThreadPoolExecutor(4) as pool:
        shares = pool.map(lambda _: [int(batch) for batch in iterator], range(4))
        assert sorted(batch for share in shares for batch in share) == list(range(600))


@linux_only
def test_a_child_forked_while_a_thread_waits_for_a_batch_gets_an_error_and_does_not_hang(run):
    done = run("""
        import signal, threading
        from support import *
        iterator = iter(ours(Calls(lambda index: time.sleep(2), 2), batch_size=None))
        threading.Thread(target=lambda: next(iterator), daemon=True).start()
        time.sleep(0.3)
        if os.fork() == 0:
            signal.alarm(20)
            try:
                next(iterator)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert "belongs to the process that forked this one" in done.stdout


def test_workers_outlive_the_thread_that_started_them():
    loader = ours(range(5), batch_size=None, persistent_workers=True)
    thread = threading.Thread(target=lambda: list(loader))
    thread.start()
    thread.join()
    assert list(loader) == list(range(5))


@linux_only
@pytest.mark.parametrize(
    ("limit", "value", "needed"),
    [
        ("FSIZE", "2**28", r"get \d+ bytes of shared memory"),
        ("AS", "psutil.Process().memory_info().vms + 2**27", r"map \d+ bytes"),
        ("NOFILE", "psutil.Process().num_fds() - 1", "descriptor"),
    ],
)
def test_a_refusal_by_the_os_names_what_was_needed(run, limit, value, needed):
    run(f"""
        import resource, psutil
        from support import *
        dataset = Calls(lambda index: torch.empty(2**27) if index == 9 else large(index), 12)
        iterator = iter(ours(dataset, batch_size=None))
        held = [next(iterator) for _ in range(3)]
        before = resource.getrlimit(resource.RLIMIT_{limit})
        resource.setrlimit(resource.RLIMIT_{limit}, ({value}, before[1]))
        plugs = []
        while "{limit}" == "NOFILE":
            try:
                plugs.append(os.dup(0))
            except OSError:
                break
        held += [next(iterator) for _ in range(6)]
        try:
            next(iterator)
        except OSError as error:
            refusal = error
        resource.setrlimit(resource.RLIMIT_{limit}, before)
        import re
        assert re.search(r"{needed}", str(refusal)), refusal
        assert all(is_large(batch, index) for index, batch in enumerate(held))
        assert is_large(next(iterator), 10)
    """)


def absurd(index):
    import numpy as np

    return np.broadcast_to(np.zeros(1), (2**40,))


def test_an_absurd_batch_is_refused():
    with pytest.raises(OSError, match="limit is 256 GiB"):
        next(iter(ours(Calls(absurd, 1), batch_size=None, collate_fn=tuple_of)))


def tuple_of(value):
    return (value,)


@linux_only
def test_an_idle_loader_is_never_scheduled():
    loader = ours(Calls(large, 100), persistent_workers=True, seed_per_batch=True)
    iterator = iter(loader)
    next(iterator)

    def switches():
        tasks = [f"/proc/{worker.pid}/task" for worker in iterator._workers] + ["/proc/self/task"]
        total = 0
        for path in (f"{folder}/{name}" for folder in tasks for name in os.listdir(folder)):
            with open(f"{path}/status") as file:
                status = file.read()
            if "/self/" not in path or "ringloader" in status.splitlines()[0]:
                total += sum(int(line.split()[1]) for line in status.splitlines() if "ctxt" in line)
        return total

    def is_still():
        before = switches()
        time.sleep(1)
        return switches() == before

    assert eventually(is_still)


@linux_only
def test_nothing_grows_over_many_epochs_and_loaders(run):
    run("""
        import gc, psutil
        from support import *
        me = psutil.Process()

        def census(settled):
            gc.collect()
            settled.close()
            eventually(lambda: not any(
                open(f"/proc/self/task/{thread.id}/comm").read().startswith("ringloader")
                for thread in me.threads()[1:] if os.path.exists(f"/proc/self/task/{thread.id}")
            ))
            return me.num_fds(), me.num_threads(), len(me.children()), me.memory_info().rss

        def exercise(epochs, loaders):
            loader = ours(Calls(large, 4), persistent_workers=True)
            for _ in range(epochs):
                assert sum(1 for _ in loader) == 4
            loader.close()
            for count in range(loaders):
                loader = ours(Calls(large, 8), num_workers=1, persistent_workers=count % 2 == 0)
                next(iter(loader))
            return census(loader)

        *before, memory_before = exercise(500, 20)
        *after, memory_after = exercise(10_000, int(os.environ.get("RINGLOADER_SOAK_LOADERS", 200)))
        assert after == before, (before, after)
        assert memory_after - memory_before < 8 * 2**20, (memory_before, memory_after)
    """)


def epochs_with(**options):
    seed_everything()
    loader = ours(Calls(noisy, 21), batch_size=2, shuffle=True, seed_per_batch=True, **options)
    return two_epochs(loader), noisy(0)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 3, "persistent_workers": True},
        {"multiprocessing_context": "spawn"},
    ],
)
def test_with_seed_per_batch_the_workers_do_not_matter(options):
    assert_same(epochs_with(**options), epochs_with(num_workers=0))


def test_seed_per_batch_repeats_no_draw_and_leaves_the_loops_state_alone():
    epochs, after = epochs_with(num_workers=0)
    values = [value for epoch in epochs for batch in epoch for part in batch[1:] for value in part]
    assert len({float(value) for value in values}) == 2 * 21 * 3
    seed_everything()
    two_epochs(ours(range(21), batch_size=2, shuffle=True, num_workers=0))
    assert noisy(0) == after


def wait_for_the_others(folder, index):
    if index == 0:
        eventually(lambda: len(os.listdir(folder)) == 3)
    (folder / str(index)).touch()
    return index


def test_with_seed_per_batch_no_batch_waits_behind_a_slow_one(tmp_path):
    dataset = Calls(functools.partial(wait_for_the_others, tmp_path), 4)
    assert list(ours(dataset, batch_size=None, seed_per_batch=True)) == [0, 1, 2, 3]


@pytest.mark.parametrize("option", [{"seed_per_batch": True}, {"max_worker_restarts": 1}])
def test_the_new_options_refuse_an_iterable(option):
    with pytest.raises(ValueError, match="needs a map-style dataset"):
        ours(Stream(1, 1), **option)


def die_once(marker, index):
    if index == 5 and marker is not None and not marker.exists():
        marker.touch()
        psutil.Process().kill()
    return noisy(index)


@pytest.mark.parametrize("method", START_METHODS)
def test_an_epoch_with_a_crash_is_the_epoch_without(tmp_path, method):
    def epoch(marker, **options):
        seed_everything()
        dataset = Calls(functools.partial(die_once, marker), 20)
        return list(ours(dataset, batch_size=2, shuffle=True, seed_per_batch=True, **options))

    with pytest.warns(RuntimeWarning, match="A new worker redoes"):
        survived = epoch(tmp_path / "died", max_worker_restarts=1, multiprocessing_context=method)
    assert_same(survived, epoch(None, num_workers=0))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("restarts", "used"), [(1, 1), (100, 2)])
def test_a_batch_that_keeps_killing_workers_raises(restarts, used):
    loader = ours(Calls(functools.partial(die, "exit"), 9), max_worker_restarts=restarts)
    with pytest.raises(RuntimeError, match=r"samples \[5\]"):
        list(loader)
    assert loader.stats().restarts == used


@linux_only
@pytest.mark.parametrize("seed_per_batch", [False, True])
def test_kills_at_random_times_lose_and_repeat_nothing(seed_per_batch):
    chance = random.Random(5)
    options = {"max_worker_restarts": 2, "persistent_workers": True}
    loader = ours(Calls(large, 60), batch_size=4, seed_per_batch=seed_per_batch, **options)
    expected = list(ours(loader.dataset, batch_size=4, num_workers=0))
    assert_same(list(loader), expected)
    for kills in range(1, 31):
        killer = threading.Timer(
            chance.random() / 200, chance.choice(loader._iterator._workers).kill
        )
        killer.start()
        while loader.stats().restarts < kills:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                assert_same(list(loader), expected)
        killer.join()
