"""Random sequences of what a program can do to a loader, against a model. They are seeded."""

import _thread
import contextlib
import gc
import multiprocessing
import os
import random
import sys
import threading
import time
import warnings

import psutil
import pytest
import torch

from ringloader._workers.reaper import reaper
from support import Calls, eventually, is_large, kill_and_wait, large, linux_only, ours

LENGTH = 7


def sample(index):
    time.sleep(0.001)
    return index, large(index), random.random(), torch.rand(1, dtype=torch.float64).item()


class Model:
    """Each step acts on the loader, and checks what comes of it."""

    def __init__(self, chance):
        self.chance = chance
        self.persistent = chance.random() < 0.7
        self.restarts = chance.choice([0, 100])
        self.loader = ours(
            Calls(sample, LENGTH),
            batch_size=None,
            persistent_workers=self.persistent,
            max_worker_restarts=self.restarts,
            seed_per_batch=chance.random() < 0.3,
            prefetch_next_epoch=self.persistent and chance.random() < 0.5,
        )
        self.iterator, self.position = None, 0
        self.failure = None  # What the iterator has raised, or is to raise.
        self.death_is_due = self.was_interrupted = False
        self.kills = 0  # Three could be taken for the fault of one batch.
        self.draws, self.held = [], []

    def iter(self):
        self.iterator = None
        if self.death_is_due and self.persistent:
            with pytest.raises(RuntimeError, match="exited unexpectedly"):
                iter(self.loader)
        self.iterator, self.position, self.failure = iter(self.loader), 0, None
        self.death_is_due, self.kills = False, 0

    def next(self):
        if self.iterator is None:
            return
        if self.failure:
            with pytest.raises(RuntimeError, match=self.failure):
                if self.was_interrupted:  # The batch that was being handed over then comes first.
                    self.check(next(self.iterator))
                # A thread gathers such batches, and those that it has may come before the death.
                while self.death_is_due and self.loader.seed_per_batch:
                    self.check(next(self.iterator))
                next(self.iterator)
            self.death_is_due = False
        else:
            self.check(next(self.iterator, None))
        self.was_interrupted = False

    def check(self, batch):
        if self.position == LENGTH:
            assert batch is None
            return
        index, tensor, *draws = batch
        assert index == self.position
        self.position += 1
        self.draws += draws
        self.held.append((tensor, index))

    def finish(self):
        for _ in range(LENGTH + 1):
            self.next()

    def leave(self):
        self.iterator = None

    def refresh(self):
        self.loader.refresh()

    def close(self):
        self.loader.close()
        if self.failure is None or self.death_is_due:
            has_ended = self.position == LENGTH and not self.persistent
            self.failure = None if has_ended else "closed"
        self.death_is_due = False

    def kill(self):
        # Workers that serve one epoch leave by themselves once its last tasks have gone out.
        may_be_leaving = not self.persistent and self.position >= LENGTH - 4
        if self.iterator is None or self.failure or may_be_leaving or self.kills == 2:
            return
        self.kills += 1
        kill_and_wait(self.chance.choice(self.iterator._workers))
        if not self.restarts:
            self.failure, self.death_is_due = "exited unexpectedly", True

    def interrupt(self):
        if self.iterator is None or self.failure:
            return
        batches = []
        timer = threading.Timer(self.chance.random() / 300, _thread.interrupt_main)
        with contextlib.suppress(KeyboardInterrupt):
            timer.start()
            batches.extend(self.iterator)
            while True:
                time.sleep(0.001)
        eventually(timer.finished.is_set)
        self.was_interrupted = True
        for batch in batches:
            self.check(batch)


def census():
    gc.collect()
    reaper().join_stopping()
    me = psutil.Process()
    shared = [
        os.readlink(path)
        for path in (f"/proc/self/fd/{fd}" for fd in range(256))
        if os.path.exists(path)
    ]
    descriptors = me.num_fds() - sum("memfd" in target for target in shared)
    return len(multiprocessing.active_children()), descriptors, ours([]).stats().ring_bytes_in_use


def run_sequence(seed):
    chance = random.Random(seed)
    model = Model(chance)
    weights = {
        "iter": 4,
        "next": 8,
        "finish": 2,
        "leave": 1,
        "refresh": 2,
        "close": 1,
        "kill": 2,
        "interrupt": 2,
    }
    steps = chance.choices(list(weights), list(weights.values()), k=30)
    for done, step in enumerate(steps, 1):
        try:
            getattr(model, step)()
        except BaseException as error:
            raise AssertionError(f"seed {seed} fails at the end of {steps[:done]}") from error
    model.loader.close()
    assert len(set(model.draws)) == len(model.draws), seed
    assert all(is_large(*item) for item in model.held), seed


def interrupt_again(unraisable):
    """Python drops an interrupt that lands in a finalizer."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, _thread.interrupt_main).start()
    sys.__unraisablehook__(unraisable)


def run_sequences(count):
    sys.unraisablehook = interrupt_again
    warnings.simplefilter("ignore")
    run_sequence(-1)
    before = census()
    for seed in range(count):
        run_sequence(seed)
    eventually(lambda: all(now <= then for now, then in zip(census(), before, strict=True)))
    assert before[0] == before[2] == 0


@linux_only
def test_any_sequence_gives_right_batches_and_new_draws_and_leaves_nothing(run):
    run(f"""
        from test_sequences import run_sequences
        run_sequences({int(os.environ.get("RINGLOADER_SOAK_SEQUENCES", 40))})
    """)
