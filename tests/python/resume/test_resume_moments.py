"""A state is right whenever it is taken."""

import gc
import itertools
import os
import signal

import pytest
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

from resumable import Rewinding, RewindsOnFirstUse, as_stream, resumed, stateful
from ringloader._resume.requests import SamplerStep
from support import Calls, Preempted, identity, linux_only, preempt

pytestmark = pytest.mark.filterwarnings("error:The (sampler|dataset) did not")


class Counts:
    """It calls `action` as it comes to the number `at`."""

    def __init__(self, at=None, action=None):
        self.at, self.action, self.next = at, action, 0

    def __iter__(self):
        while self.next < 16:
            self.next += 1
            if self.next - 1 == self.at:
                self.action()
            yield self.next - 1


class CountsWithState(Counts):
    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class CountingStream(CountsWithState, IterableDataset):
    pass


def ctrl_c():
    raise KeyboardInterrupt


def counting_loader(source, workers):
    options = {"batch_size": 2, "num_workers": workers, "collate_fn": identity}
    if isinstance(source, IterableDataset):
        return stateful(source, **options)
    return stateful(range(16), sampler=source, **options)


INTERRUPTS = [(ctrl_c, KeyboardInterrupt), (preempt, Preempted)]
KINDS = [(Counts, 0), (Counts, 1), (CountsWithState, 0), (CountsWithState, 1), (CountingStream, 0)]


@pytest.mark.parametrize(("kind", "workers"), KINDS)
@pytest.mark.parametrize(("at", "asks_again"), [(1, False), (9, False), (9, True)])
@pytest.mark.parametrize(("interrupt", "error"), INTERRUPTS)
def test_an_interrupt_in_a_sampler_or_stream_loses_no_sample(
    kind, workers, at, asks_again, interrupt, error
):
    loader, seen = counting_loader(kind(at, interrupt), workers), []
    with pytest.raises(error):
        iterator = iter(loader)
        seen.extend(iterator)
    if asks_again:  # The interrupt has ended the generator, but not the epoch.
        seen.extend(iterator)
    seen += resumed(lambda: counting_loader(kind(), workers), loader.state_dict())
    assert list(itertools.chain(*seen)) == list(range(16))


@pytest.mark.parametrize(("kind", "workers"), KINDS)
def test_a_signal_handler_can_take_a_state(kind, workers):
    saved, seen = [], []
    loader = counting_loader(kind(9, lambda: signal.raise_signal(signal.SIGTERM)), workers)
    before = signal.signal(signal.SIGTERM, lambda *_: saved.append((seen[:], loader.state_dict())))
    try:
        seen.extend(loader)
    finally:
        signal.signal(signal.SIGTERM, before)
    ((earlier, state),) = saved
    assert list(itertools.chain(*seen)) == list(range(16))
    assert earlier + list(resumed(lambda: counting_loader(kind(), workers), state)) == seen


@pytest.mark.parametrize(("interrupt", "error"), INTERRUPTS)
def test_a_batch_that_an_interrupt_cut_short_comes_after_the_resume(interrupt, error):
    options = {"batch_size": None, "num_workers": 0}
    loader = stateful(Calls(lambda index: index == 2 and interrupt(), 4), **options)
    with pytest.raises(error):
        list(loader)
    assert list(resumed(lambda: stateful(range(4), **options), loader.state_dict())) == [2, 3]


class Flawed(IterableDataset):
    def __iter__(self):
        return map(int, ["101", "102", "103"] if get_worker_info().id else ["1", "bad", "3"])


def test_a_state_taken_just_after_a_streams_exception_resumes_past_it():
    def make():
        return stateful(Flawed(), batch_size=None)

    iterator = iter(loader := make())
    assert [next(iterator), next(iterator)] == [1, 101]
    with pytest.raises(ValueError, match="bad"):
        next(iterator)
    assert list(resumed(make, loader.state_dict())) == [102, 3, 103]


def test_a_state_before_the_first_epoch_does_not_defeat_set_epoch():
    sampler = DistributedSampler(range(16), 2, 0)
    loader = stateful(range(16), batch_size=None, sampler=sampler)
    state = loader.state_dict()
    sampler.set_epoch(3)
    assert list(loader) == list(sampler)
    loader.load_state_dict(state)
    assert (list(loader), sampler.epoch) == (list(sampler), 3)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [range(7), as_stream(Rewinding)], ids=["map", "stream"])
def test_close_does_not_move_the_position(dataset, workers):
    loader = stateful(dataset, batch_size=None, num_workers=workers)
    iterator = iter(loader)
    next(iterator)
    state = loader.state_dict()
    loader.close()
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)
    assert loader.state_dict() == state


@linux_only
def test_a_state_is_right_after_a_worker_has_been_replaced(tmp_path):
    def dies_once(index):
        if index == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    def make():
        return stateful(Calls(dies_once, 9), batch_size=None, max_worker_restarts=1)

    with pytest.warns(RuntimeWarning, match="A new worker"):
        seen = list(itertools.islice(loader := make(), 5))
    state = loader.state_dict()
    assert state["generation"] == 1
    assert seen + list(resumed(make, state)) == list(range(9))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_taken_just_after_a_resume_is_the_one_that_was_loaded(workers):
    def make():
        return stateful(as_stream(RewindsOnFirstUse), batch_size=None, num_workers=workers)

    seen = list(itertools.islice(loader := make(), 3))
    iter(loader := resumed(make, loader.state_dict()))
    assert seen + list(resumed(make, loader.state_dict())) == list(range(7))


@pytest.mark.parametrize("kind", [Rewinding, RewindsOnFirstUse])
def test_a_state_is_right_before_a_workers_first_batch_after_a_break(kind):
    def make():
        return stateful(as_stream(kind), batch_size=None, persistent_workers=True)

    list(itertools.islice(loader := make(), 2))
    iterator = iter(loader)
    next(iterator)
    state = loader.state_dict()
    assert list(resumed(make, state)) == list(iterator)


@pytest.mark.parametrize("workers", [0, 1])
def test_past_positions_are_not_kept(workers):
    def draws():
        gc.collect()
        return sum(type(one) is SamplerStep for one in gc.get_objects())

    iterator = iter(stateful(range(1000), num_workers=workers))
    next(iterator)
    before = draws()
    list(itertools.islice(iterator, 500))
    assert draws() < before + 20
