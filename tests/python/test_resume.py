import io
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import ringloader
from support import Calls, assert_same, noisy, ours, seed_everything, side_by_side, theirs

pytestmark = pytest.mark.filterwarnings("error:The sampler did not")
STORED = Path(__file__).with_name("stored")
SETUPS = [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def stateful(dataset, **options):
    return ours(dataset, kind=ringloader.StatefulDataLoader, **options)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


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


class Rewinding:
    """Its state is a position that goes back to 0 at the end of a pass."""

    def __init__(self):
        self.at = self.passes = 0

    def items(self, count, first=0):
        while self.at < count:
            self.at += 1
            yield np.int64(first + (self.at + self.passes) % count)
        self.at, self.passes = 0, self.passes + 1

    def __iter__(self):
        return self.items(7)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Countdown:
    """Its iterator has the state."""

    class Iterator:
        left = 7

        def __iter__(self):
            return self

        def __next__(self):
            if self.left == 0:
                raise StopIteration
            self.left -= 1
            return self.left

        def state_dict(self):
            return {"left": self.left}

        def load_state_dict(self, state):
            self.left = state["left"]

    def __iter__(self):
        return self.Iterator()


class NumpyShuffle:
    def __iter__(self):
        np.random.seed(int(torch.randint(1000, ())))
        return iter(np.random.permutation(7))


@pytest.mark.parametrize("setup", SETUPS[:2])
@pytest.mark.parametrize("sampler", [Rewinding, Countdown, NumpyShuffle])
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


class RewindingStream(Rewinding, torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        return self.items(5 + 3 * worker, 100 * worker)


class ShuffledStream(torch.utils.data.IterableDataset):
    """It has no state, so it is replayed."""

    def __iter__(self):
        return iter(torch.randperm(5).tolist())


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("every", [1, 2])
def test_a_stream_with_state_resumes(setup, every):
    check_every_cut(
        lambda: stateful(RewindingStream(), batch_size=2, snapshot_every_n_steps=every, **setup)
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


class Urn(torch.utils.data.IterableDataset):
    def __iter__(self):
        left = list(range(12))
        while left:
            yield left.pop(random.randrange(len(left)))


def collate_with_noise(samples):
    return samples, random.random()


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_replay_makes_the_draws_of_collate_fn_too(batch_size):
    check_every_cut(lambda: stateful(Urn(), batch_size=batch_size, collate_fn=collate_with_noise))


def test_persistent_workers_that_resume_after_each_epoch_repeat_none():
    epochs, state = [], {}
    for _ in range(3):
        loader = stateful(Urn(), batch_size=None, num_workers=1, persistent_workers=True)
        loader.load_state_dict(state)
        epochs.append(tuple(loader))
        state = loader.state_dict()
    assert len(set(epochs)) == 3


class RewindsOnFirstUse(torch.utils.data.IterableDataset):
    at = start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < 5:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


def test_a_stream_that_rewinds_on_first_use_resumes_between_snapshots():
    options = {"num_workers": 1, "persistent_workers": True, "snapshot_every_n_steps": 4}
    check_every_cut(lambda: stateful(RewindsOnFirstUse(), **options))


@pytest.mark.frameworks
@pytest.mark.parametrize("setup", SETUPS[:2])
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


def test_spawned_workers_resume():
    options = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": "spawn"}
    dataset = RewindingStream()
    check_every_cut(lambda: stateful(dataset, **options))


class PrivateShuffle:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def __iter__(self):
        return iter(self.random.sample(range(100), 100))


@pytest.mark.parametrize("setup", SETUPS[:2])
def test_a_sampler_that_cannot_be_replayed_is_reported(setup):
    loader, resumed = (stateful(range(100), sampler=PrivateShuffle(n), **setup) for n in (1, 2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(RuntimeWarning, match="did not repeat its order"):
        list(resumed)


def test_indices_that_one_rank_has_drawn_are_refused_by_another():
    loaders = [stateful(range(7), sampler=Rewinding()) for _ in range(2)]
    for rank, loader in enumerate(loaders):
        loader.sampler.rank = rank
    next(iter(loaders[0]))
    loaders[1].load_state_dict(loaders[0].state_dict())
    with pytest.raises(ValueError, match="indices that rank 0 had drawn"):
        iter(loaders[1])


def interrupted_at_two(index):
    if index == 2:
        raise KeyboardInterrupt
    return index


def test_a_batch_that_ctrl_c_cut_short_comes_after_the_resume():
    loader = stateful(Calls(interrupted_at_two, 4), batch_size=None, num_workers=0)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    resumed = stateful(range(4), batch_size=None, num_workers=0)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [2, 3]


def only_from_six(index):
    assert index >= 6
    return index


def test_no_skipped_sample_is_loaded():
    loader = stateful(range(9), batch_size=None)
    assert list(itertools.islice(loader, 6)) == list(range(6))
    resumed = stateful(Calls(only_from_six, 9), batch_size=None)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [6, 7, 8]


def stored_loader():
    return stateful(Calls(noisy, 10), batch_size=2, shuffle=True, seed_per_batch=True)


def test_a_state_of_format_1_resumes_in_this_new_process():
    stored = torch.load(STORED / "loader_state_1.pt", weights_only=True)
    loader = stored_loader()
    loader.load_state_dict(stored["state"])
    assert_same(list(loader), stored["rest"])


@pytest.mark.parametrize(
    ("dataset", "options", "reason"),
    [
        (range(9), {}, r"len\(dataset\)=8"),
        (range(8), {"batch_size": 2}, "batch_size=1"),
        (range(8), {"shuffle": True}, "sampler='SequentialSampler'"),
        (range(8), {"sampler": DistributedSampler(range(8), 2, 0)}, "sampler="),
        (ShuffledStream(), {}, "dataset='map-style'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(dataset, options, reason):
    state = stateful(range(8), num_workers=0).state_dict()
    with pytest.raises(ValueError, match=reason):
        stateful(dataset, **options).load_state_dict(state)


def test_other_formats_and_other_numbers_of_streams_are_refused():
    state = stateful(ShuffledStream()).state_dict()
    loader = stateful(ShuffledStream(), num_workers=1)
    for wrong, reason in [
        (state, "num_workers=2"),
        ({**state, "ringloader_format": 3}, "upgrade"),
        ({"_snapshot": 1}, "not a state_dict"),
    ]:
        with pytest.raises(ValueError, match=reason):
            loader.load_state_dict(wrong)


def test_the_plain_loader_offers_no_state():
    assert not hasattr(ringloader.DataLoader, "state_dict")
