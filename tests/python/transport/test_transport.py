"""The transport and the worker loop with NumPy alone, so that they can run under Wine too."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest

from ringloader import SharedList, _core
from ringloader._workers.reaper import reaper
from ringloader._workers.restarts import ReuseKey
from ringloader._workers.runner import EpochPlan, EpochRunner, PipelineOptions
from ringloader._workers.spawned import SpawnedGroup

SPAWN = multiprocessing.get_context("spawn")


class NumpyJob:
    def __init__(self, rows, mishaps=None):
        self.rows, self.mishaps = rows, mishaps or {}

    def start(self, loop, start, setup):
        self.setup = setup[start.index]

    def begin_epoch(self, argument):
        self.epoch = argument

    def load(self, number, request, seeds):
        self.mishaps.get(number, int)()
        rows = np.stack([self.rows[index] for index in request])
        return {"rows": rows, "from": (self.setup, self.epoch, os.getpid()), "odd": 1j}

    def owned_objects(self):
        return [self]

    def note(self):
        return None

    def stop(self):
        pass


ROWS = np.arange(40 * 5000).reshape(40, 5000)
REQUESTS = [[index, index + 1] for index in range(0, 40, 2)]
KEY = ReuseKey(NumpyJob, None, None)  # So that the tests share their workers.


def begun(job, history=None, epoch=0, persistent=False, any_worker=False, **plan):
    history = history or _core.LoaderHistory()
    runner = EpochRunner(2, 0, _core.SeedPlan(), history, persistent=persistent, reusable=True)
    group = SpawnedGroup(job, "ab", SPAWN, history, KEY)
    runner.start(group, lambda: PipelineOptions(2, 4, any_worker=any_worker))
    runner.begin_epoch(EpochPlan(iter(REQUESTS), [epoch] * 2, **plan))
    return runner


def take(runner):
    runner.fill()
    delivery = runner.ready.pop()
    if delivery.error is not None:
        raise delivery.error.exception()
    return delivery.batch


def rest_of(runner):
    return list(iter(lambda: take(runner), None))


def processes_of(runner):
    return [one.process for one in runner.group.processes.values()]


def rows_of(batches):
    return np.concatenate([batch["rows"] for batch in batches])


def test_kept_workers_serve_several_epochs_and_batches_stay_intact():
    history = _core.LoaderHistory()
    epochs = [rest_of(begun(NumpyJob(ROWS + epoch), history, epoch)) for epoch in range(3)]
    for epoch, batches in enumerate(epochs):
        assert (rows_of(batches) == ROWS + epoch).all()
        assert [batch["from"][:2] for batch in batches[:2]] == [("a", epoch), ("b", epoch)]
    assert len({batch["from"][2] for batches in epochs for batch in batches}) == 2
    assert history.stats()["batches"] == 60


def test_persistent_workers_drop_an_abandoned_epoch():
    runner = begun(NumpyJob(ROWS), persistent=True)
    take(runner)
    runner.drain()
    runner.begin_epoch(EpochPlan(iter(REQUESTS[5:]), [1, 1]))
    assert (rows_of(rest_of(runner)) == ROWS[10:]).all()


def test_an_exception_from_a_lambda_arrives_in_its_place():
    runner = begun(NumpyJob(ROWS, {0: lambda: 1 / 0}))
    with pytest.raises(ZeroDivisionError):
        take(runner)
    assert (rows_of(rest_of(runner)) == ROWS[2:]).all()


def test_a_shared_list_reaches_workers_and_pickles():
    shared = SharedList(ROWS)
    assert (rows_of(rest_of(begun(NumpyJob(shared)))) == ROWS).all()
    assert (np.stack(pickle.loads(pickle.dumps(shared))) == ROWS).all()


def test_a_crash_is_an_error_that_names_the_samples():
    code, cause = (-0x3FFFFFFB, "access violation") if sys.platform == "win32" else (5, "code 5")
    with pytest.raises(RuntimeError, match=rf"worker 1 .*{cause}.*samples \[6, 7\]"):
        rest_of(begun(NumpyJob(ROWS, {3: lambda: os._exit(code)})))


def test_a_killed_worker_is_replaced():
    runner = begun(NumpyJob(ROWS), max_restarts=1, any_worker=True)
    batches = [take(runner), take(runner)]
    processes_of(runner)[0].kill()
    processes_of(runner)[0].join()
    with pytest.warns(RuntimeWarning, match="A new worker redoes"):
        batches += rest_of(runner)
    assert (rows_of(batches) == ROWS).all()


def test_a_time_out_shows_the_stack_and_a_shutdown_ends_the_stuck_worker():
    def dawdle():
        time.sleep(1000)

    runner = begun(NumpyJob(ROWS, {0: dawdle}), timeout=0.5)
    message = ""
    while "in dawdle" not in message:
        with pytest.raises(RuntimeError, match="timed out") as caught:
            take(runner)
        message = str(caught.value)
    runner.close()
    reaper().stop(runner.group.processes.values())
    assert not any(process.is_alive() for process in processes_of(runner))


PARENT = f"""
import sys, time
sys.path.insert(0, {os.path.dirname(__file__)!r})
from test_transport import *
runner = begun(NumpyJob(ROWS, {{2: lambda: time.sleep(1000)}}))
take(runner), take(runner)
assert "torch" not in sys.modules
print("running", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_no_worker_outlives_its_parent(killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", PARENT], text=True, **pipes) as parent:
        assert parent.stdout.readline() == "running\n"
        if killed:
            parent.kill()
        # On Linux the workers hold the pipe too, so this ends only when they have.
        assert parent.communicate(timeout=120)[0] == ""
    assert killed or parent.returncode == 0
