"""A resumed loader gives the batches that the saved one would have given."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset
from torch.utils.data.datapipes.iter import IterableWrapper

from resumable import (
    KEYS,
    Buckets,
    CountsItsCalls,
    Echo,
    InheritedBatches,
    IteratorWithState,
    KeepsTheGlobalGenerator,
    Keyed,
    OwnIterator,
    Rewinding,
    RewindsOnFirstUse,
    ShufflesThenSkips,
    Urn,
    UrnWithState,
    as_stream,
    collate_with_noise,
    noise,
    stateful,
    through_a_file,
)
from support import (
    Calls,
    assert_same,
    draws,
    identity,
    noisy,
    seed_everything,
    side_by_side,
    theirs,
)

pytestmark = pytest.mark.filterwarnings("error:The (sampler|dataset) did not")
SETUPS = [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def check_every_cut(make, remake=None):
    """Cuts the second epoch at each point, and compares the rest of it, and the third epoch, with
    those of a run that went on. Like a training script, it saves torch's generator too."""
    seed_everything()
    loader, states, batches = make(), [], []

    def save():
        states.append((through_a_file(loader.state_dict()), torch.get_rng_state()))

    list(loader)
    iterator = iter(loader)
    save()
    for batch in iterator:
        batches.append(batch)
        save()
    save()
    following = list(loader)

    for cut, (state, generator) in enumerate(states):
        seed_everything(99)
        resumed = (remake or make)()
        resumed.load_state_dict(state)
        torch.set_rng_state(generator)
        if cut <= len(batches):
            assert_same(list(resumed), batches[cut:])
        assert_same(list(resumed), following)


@pytest.mark.parametrize("setup", SETUPS)
def test_it_gives_torchs_batches(setup):
    def make(kind):
        return (theirs if kind is theirs else stateful)(Calls(noisy, 9), shuffle=True, **setup)

    side_by_side(make)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_shuffle_resumes(setup, own_generator):
    def make():
        generator = torch.Generator().manual_seed(random.getrandbits(9)) if own_generator else None
        return stateful(range(11), batch_size=2, shuffle=True, generator=generator, **setup)

    check_every_cut(make)


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 3)])
def test_with_seed_per_batch_the_rest_is_identical_for_any_workers(before, after):
    options = {"batch_size": 3, "shuffle": True, "seed_per_batch": True}
    check_every_cut(
        lambda: stateful(Calls(noisy, 10), num_workers=before, **options),
        lambda: stateful(Calls(noisy, 10), num_workers=after, **options),
    )


class NumpyShuffle:
    def __iter__(self):
        np.random.seed(int(torch.randint(1000, ())))
        return iter(np.random.permutation(7))


@pytest.mark.parametrize("setup", SETUPS[:2])
@pytest.mark.parametrize("sampler", [Rewinding, IteratorWithState, NumpyShuffle])
def test_samplers_resume(setup, sampler):
    check_every_cut(lambda: stateful(range(7), batch_size=2, sampler=sampler(), **setup))


@pytest.mark.frameworks
def test_torchdatas_distributed_sampler_resumes():
    module = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    check_every_cut(
        lambda: stateful(
            range(20), batch_size=3, sampler=module.StatefulDistributedSampler(range(20), 2, 1)
        )
    )


class ShuffledStream(torch.utils.data.IterableDataset):
    """It has no state, so it is replayed."""

    def __iter__(self):
        return iter(torch.randperm(5).tolist())


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("every", [1, 2])
def test_a_stream_with_state_resumes(setup, every):
    check_every_cut(
        lambda: stateful(as_stream(Rewinding), batch_size=2, snapshot_every_n_steps=every, **setup)
    )


@pytest.mark.parametrize("setup", SETUPS[:2])
def test_a_shuffled_datapipe_resumes(setup):
    def make():
        pipe = IterableWrapper(range(7)).shuffle().sharding_filter()
        return stateful(pipe, batch_size=2, shuffle=True, **setup)

    check_every_cut(make)


class Flaky(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(lambda number: 6 // number, [1, 0, 2, 3])  # noqa: C417


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_goes_on_after_an_exception_and_resumes_past_it(workers):
    loader, resumed = (stateful(Flaky(), batch_size=None, num_workers=workers) for _ in range(2))
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert next(iterator) == 3
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [2]


def test_the_epoch_of_a_distributed_sampler_is_restored():
    loader, resumed = (
        stateful(range(20), batch_size=None, sampler=DistributedSampler(range(20), 2, 0))
        for _ in range(2)
    )
    loader.sampler.set_epoch(3)
    iterator = iter(loader)
    next(iterator)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(iterator)


def test_a_stream_without_state_is_replayed():
    check_every_cut(lambda: stateful(ShuffledStream(), batch_size=2))


@pytest.mark.parametrize("setup", SETUPS[:2])
def test_resuming_twice_in_one_epoch_loses_and_repeats_nothing(setup):
    seen, state = [], {}
    for count in (3, 0, 2, None):
        loader = stateful(range(20), batch_size=2, shuffle=True, **setup)
        loader.load_state_dict(state)
        seen += itertools.islice(loader, count)
        state = loader.state_dict()
    assert sorted(torch.cat(seen).tolist()) == list(range(20))


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_replay_makes_the_draws_of_collate_fn_too(batch_size):
    check_every_cut(
        lambda: stateful(as_stream(Urn), batch_size=batch_size, collate_fn=collate_with_noise)
    )


def test_persistent_workers_that_resume_after_each_epoch_repeat_none():
    epochs, state = [], {}
    for _ in range(3):
        loader = stateful(as_stream(Urn), batch_size=None, num_workers=1, persistent_workers=True)
        loader.load_state_dict(state)
        epochs.append(tuple(loader))
        state = loader.state_dict()
    assert len(set(epochs)) == 3


def test_a_stream_that_rewinds_on_first_use_resumes_between_snapshots():
    options = {"num_workers": 1, "persistent_workers": True, "snapshot_every_n_steps": 4}
    check_every_cut(lambda: stateful(as_stream(RewindsOnFirstUse), **options))


@pytest.mark.frameworks
@pytest.mark.parametrize("setup", SETUPS[::2])
def test_a_hugging_face_stream_resumes(setup):
    datasets = pytest.importorskip("datasets")

    def make():
        rows = datasets.Dataset.from_dict({"x": range(12)}).to_iterable_dataset(num_shards=4)
        return stateful(rows, batch_size=2, **setup)

    loader, resumed = make(), make()
    iterator = iter(loader)
    next(iterator)
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    assert_same(list(resumed), list(iterator))
    assert [len(list(resumed)) for _ in range(2)] == [6, 6]


def test_spawned_workers_resume():
    options = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": "spawn"}
    dataset = as_stream(Rewinding)
    check_every_cut(lambda: stateful(dataset, **options))


def only_from_six(index):
    assert index >= 6
    return index


def test_no_skipped_sample_is_loaded():
    loader = stateful(range(9), batch_size=None)
    assert list(itertools.islice(loader, 6)) == list(range(6))
    resumed = stateful(Calls(only_from_six, 9), batch_size=None)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [6, 7, 8]


def rest_and_resumed(make, batches, epochs_before=0):
    """What the first loader had left of its epoch, and what a resumed one gives."""
    first, second = make(), make()
    for _ in range(epochs_before):
        list(first)
    iterator = iter(first)
    list(itertools.islice(iterator, batches))
    second.load_state_dict(through_a_file(first.state_dict()))
    return list(iterator), list(second)


class StartsFromTheLoadedState(OwnIterator, IterableDataset):
    start = None

    def __iter__(self):
        self.left, self.start = self.start or list(range(7)), None
        return self

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.start = state["left"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "dataset",
    [
        lambda: as_stream(OwnIterator),
        StartsFromTheLoadedState,
        lambda: as_stream(KeepsTheGlobalGenerator),
        lambda: as_stream(UrnWithState),
        lambda: as_stream(ShufflesThenSkips),
        CountsItsCalls,
    ],
)
def test_a_datasets_own_state_is_honoured(dataset, workers):
    rest, got = rest_and_resumed(
        lambda: stateful(dataset(), batch_size=2, num_workers=workers, collate_fn=identity), 2
    )
    assert got == rest != []


@pytest.mark.parametrize("every", [None, 0])
def test_without_snapshots_a_stream_resumes_in_the_epoch_that_it_was_in(every):
    options = {"num_workers": 1, "persistent_workers": True, "snapshot_every_n_steps": every}
    rest, got = rest_and_resumed(
        lambda: stateful(as_stream(Rewinding), batch_size=None, **options), 2, epochs_before=1
    )
    assert got == rest == [4, 5, 6, 0, 1]


@pytest.mark.parametrize("key", KEYS)
def test_keys_that_were_drawn_ahead_come_back_as_they_were_drawn(key):
    rest, got = rest_and_resumed(
        lambda: stateful(Echo(), batch_size=None, sampler=Keyed(key), num_workers=1), 2
    )
    assert got == rest


class ShufflesAsItBegins:
    """Nothing but its state in mid-pass tells its order."""

    left = ()

    def __len__(self):
        return 40

    def __iter__(self):
        self.left = self.left or random.SystemRandom().sample(range(40), 40)
        while self.left:
            yield self.left.pop()

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class SortedBatches(BatchSampler):
    def __iter__(self):
        return map(sorted, super().__iter__())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("kind", [BatchSampler, InheritedBatches, SortedBatches])
def test_a_samplers_state_counts_inside_any_batch_sampler(kind, batches, workers):
    def make():
        sampler = kind(ShufflesAsItBegins(), 4, False)
        return stateful(range(40), batch_sampler=sampler, num_workers=workers)

    assert_same(*rest_and_resumed(make, batches))


def test_a_batch_sampler_that_holds_keys_back_loses_none():
    def make():
        return stateful(range(7), batch_sampler=Buckets(Rewinding(), 2, False), num_workers=0)

    assert_same(*rest_and_resumed(make, 2, epochs_before=1))


@pytest.mark.frameworks
def test_torchdatas_batch_sampler_and_shuffle_resume():
    module = pytest.importorskip("torchdata.stateful_dataloader.sampler")

    def make():
        sampler = module.BatchSampler(module.RandomSampler(range(9)), 2, False)
        return stateful(range(9), batch_sampler=sampler, num_workers=1)

    check_every_cut(make)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("steps", [3, None])
def test_a_seeded_script_goes_on_to_new_shuffles_and_keeps_its_generators(setup, steps):
    def start_script():
        seed_everything()
        return stateful(range(20), batch_size=2, shuffle=True, **setup)

    loader = start_script()
    list(loader)
    iterator = iter(loader)
    list(itertools.islice(iterator, steps))
    state = loader.state_dict()
    expected = [*filter(None, [list(iterator)]), list(loader), list(loader)]
    loader = start_script()
    loader.load_state_dict(state)
    assert_same([list(loader) for _ in expected], expected)
    after = draws()
    seed_everything()
    assert after == draws()


def test_a_script_that_seeds_each_epoch_gets_the_shuffles_of_its_seeds():
    def epoch(loader, number):
        torch.manual_seed(100 + number)
        return list(loader)

    first, second = (stateful(range(20), shuffle=True, num_workers=0) for _ in range(2))
    epoch(first, 0)
    seed_everything()
    second.load_state_dict(first.state_dict())
    assert_same(*([epoch(loader, 1), epoch(loader, 2)] for loader in (second, first)))


class Noise(IterableDataset):
    def __iter__(self):
        return (noise() for _ in range(4))


class NoiseAfterAShuffle(ShufflesThenSkips, IterableDataset):
    def __iter__(self):
        return (noise() for _ in super().__iter__())


@pytest.mark.parametrize(
    "dataset", [Noise, NoiseAfterAShuffle, lambda: Calls(lambda _: noise(), 4)]
)
@pytest.mark.parametrize("refreshes", [False, True])
def test_persistent_workers_repeat_no_draw_over_many_resumes(dataset, refreshes):
    seen, state = [], {}
    for steps in (None, 0, 2, None, 0, None):
        seed_everything()
        loader = stateful(dataset(), batch_size=None, num_workers=1, persistent_workers=True)
        loader.load_state_dict(state)
        if steps == 0:
            seen += loader
            refreshes and loader.refresh()
        seen += itertools.islice(iter(loader), steps)
        state = loader.state_dict()
    assert len(set(seen)) == len(seen)


def test_a_generator_carries_a_streams_later_epochs_over_a_resume():
    def make():
        return stateful(Noise(), num_workers=1, generator=torch.Generator().manual_seed(1))

    loader, again = make(), make()
    list(loader), list(loader)
    again.load_state_dict(loader.state_dict())
    assert_same(list(again), list(loader))


@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_prefetch_next_epoch_may_be_on_in_either_run(before, after):
    def make(ahead):
        options = {"shuffle": True, "persistent_workers": True, "prefetch_next_epoch": ahead}
        return stateful(range(20), batch_size=2, **options)

    first, second = make(before), make(after)
    list(first)
    iterator = iter(first)
    list(itertools.islice(iterator, 8))
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(iterator))
    following = list(second)
    assert sorted(torch.cat(following).tolist()) == list(range(20))
    if before:
        assert_same(following, list(first))
