"""Idle workers give way when new ones need their memory. These workers import NumPy alone."""

import multiprocessing
import os

import psutil
import pytest

from ringloader import _core
from ringloader._workers.idle import IdlePool
from ringloader._workers.reaper import reaper
from ringloader._workers.restarts import ReuseKey
from ringloader._workers.runner import EpochPlan, EpochRunner, PipelineOptions
from ringloader._workers.spawned import SpawnedGroup


class PidJob:
    def load(self, number, request, seeds):
        return os.getpid()

    def owned_objects(self):
        return []

    def start(self, *arguments):
        pass

    begin_epoch = note = stop = start


def worker_of_an_epoch(key):
    history = _core.LoaderHistory()
    runner = EpochRunner(1, 0, _core.SeedPlan(), history, persistent=False, reusable=True)
    group = SpawnedGroup(PidJob(), None, multiprocessing.get_context("spawn"), history, key)
    runner.start(group, lambda: PipelineOptions(1, 2))
    runner.begin_epoch(EpochPlan(iter([0]), [None]))
    runner.fill()
    return runner.ready.pop().batch


def test_the_private_memory_of_a_process_follows_what_it_allocates():
    before = _core.private_memory(os.getpid())
    block = b"x" * 2**27
    assert _core.private_memory(os.getpid()) - before > len(block) / 2
    assert 0 < _core.spare_private_memory() < 2**50


@pytest.mark.parametrize("is_short", [False, True])
def test_idle_workers_give_way_to_new_ones_only_if_memory_is_short(is_short, monkeypatch):
    reaper().stop(IdlePool.members())
    training, validation = ReuseKey(PidJob, None, None), ReuseKey(PidJob, len, None)
    first = psutil.Process(worker_of_an_epoch(training))
    spare = _core.private_memory(first.pid) * (1 if is_short else 10)
    monkeypatch.setattr(_core, "spare_private_memory", lambda: spare)
    assert worker_of_an_epoch(training) == first.pid
    assert worker_of_an_epoch(validation) != first.pid
    assert first.is_running() != is_short
