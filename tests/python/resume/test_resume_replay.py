"""A replay that differs is reported, and one that does not raises no alarm."""

import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset

from resumable import KEYS, Buckets, Crop, Echo, Rewinding, Urn, as_stream, resumed, stateful
from ringloader._resume.checksum import digest
from support import assert_same, identity, seed_everything, two_epochs

pytestmark = pytest.mark.filterwarnings("error:The (sampler|dataset) did not")


def state_after(loader, batches, step=lambda: None):
    for _ in itertools.islice(loader, batches):
        step()
    return loader.state_dict()


class PrivateShuffle:
    def __init__(self, key=int, seed=None):
        self.key, self.random = key, random.Random(seed)

    def __iter__(self):
        return map(self.key, self.random.sample(range(10_000), 8))


class PrivateStream(PrivateShuffle, IterableDataset):
    pass


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("what", ["sampler", "dataset"])
def test_other_keys_and_samples_of_any_type_are_reported(key, what):
    def make():
        options = {"batch_size": 2, "num_workers": 0, "collate_fn": identity}
        if what == "dataset":
            return stateful(PrivateStream(KEYS[key]), **options)
        return stateful(Echo(), sampler=PrivateShuffle(KEYS[key]), **options)

    with pytest.warns(RuntimeWarning, match=f"The {what} did not repeat"):
        list(resumed(make, state_after(make(), 2)))


def test_a_later_epoch_of_persistent_workers_with_a_private_generator_is_reported():
    def make():
        return stateful(PrivateStream(seed=1), num_workers=1, persistent_workers=True)

    list(loader := make())
    with pytest.warns(RuntimeWarning, match="The dataset did not repeat"):
        list(resumed(make, state_after(loader, 2)))


def test_a_sampler_that_would_start_over_is_reported_between_epochs():
    def make():
        return stateful(Echo(), sampler=PrivateShuffle(seed=1), num_workers=0)

    list(loader := make())
    with pytest.warns(RuntimeWarning, match="later epochs will differ"):
        list(resumed(make, state_after(loader, None)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: stateful(as_stream(Urn), num_workers=0),
        lambda: stateful(Echo(), sampler=Urn(), num_workers=0),
    ],
)
def test_the_loops_draws_between_those_of_a_source_are_reported(make):
    seed_everything()
    state = state_after(make(), 5, random.random)
    with pytest.warns(RuntimeWarning, match="did not repeat"):
        list(resumed(make, state))


class Server(IterableDataset):
    def __init__(self, length=20, fails_at=None):
        self.length, self.fails_at = length, fails_at

    def __iter__(self):
        for sample in range(self.length):
            if sample == self.fails_at:
                raise OSError("the server is busy")
            yield sample


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("changed", "reason"), [(Server(fails_at=5), "server is busy"), (Server(5), "ended after 5")]
)
def test_a_replay_that_raises_or_ends_early_is_an_error(changed, reason, workers):
    state = state_after(stateful(Server(), num_workers=workers), 10)
    loader = resumed(lambda: stateful(changed, num_workers=workers), state)
    with pytest.raises(RuntimeError, match=f"cannot resume.*{reason}"):
        list(loader)
    assert (
        len(list(resumed(lambda: stateful(Server(), num_workers=workers), loader.state_dict())))
        == 10
    )


def test_a_sampler_that_is_a_generator_is_replayed_with_its_draws():
    def make():
        return stateful(Echo(), sampler=iter(Urn()), batch_size=None, num_workers=0)

    seed_everything()
    expected = list(make())
    seed_everything()
    state = state_after(make(), 3)
    assert list(resumed(make, state)) == expected[3:]


def distributed(rank, workers, seed=0, kind=DistributedSampler):
    sampler = kind(range(40), 2, rank, seed=seed)
    return stateful(range(40), batch_size=2, sampler=sampler, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("has_state", [False, pytest.param(True, marks=pytest.mark.frameworks)])
def test_rank_1_resumes_from_the_state_of_rank_0_without_a_warning(workers, has_state):
    kind = DistributedSampler
    if has_state:
        module = pytest.importorskip("torchdata.stateful_dataloader.sampler")
        kind = module.StatefulDistributedSampler
    state = state_after(distributed(0, workers, kind=kind), 3)
    got = list(resumed(lambda: distributed(1, workers, kind=kind), state))
    assert_same(got, list(distributed(1, 0))[3:])


def test_rank_1_still_notices_another_seed():
    with pytest.warns(RuntimeWarning, match="did not repeat"):
        list(resumed(lambda: distributed(1, 0, seed=5), state_after(distributed(0, 0), 3)))


class MadeAtOnce(Buckets):
    def __init__(self, *args):
        super().__init__(*args)
        self.batches = list(super().__iter__())

    def __iter__(self):
        return iter(self.batches)


def test_so_it_does_inside_a_batch_sampler():
    def make(rank, seed=0, kind=Buckets):
        batches = kind(DistributedSampler(range(40), 2, rank, seed=seed), 2, False)
        return stateful(range(40), batch_sampler=batches, num_workers=0)

    for kind in (MadeAtOnce, Buckets):
        state = state_after(make(0, kind=kind), 3)
        got = list(resumed(lambda kind=kind: make(1, kind=kind), state))
        assert_same(got, list(make(1))[3:])
    with pytest.warns(RuntimeWarning, match="did not repeat"):
        list(resumed(lambda: make(1, seed=5), state))


def test_ranks_with_their_own_generators_do_not_go_on_with_one_order():
    def make(rank):
        generator = torch.Generator().manual_seed(rank)
        loader = stateful(range(40), shuffle=True, generator=generator, num_workers=0)
        loader.sampler.rank = rank
        return loader

    state = state_after(make(0), 3)
    first, second = (resumed(lambda rank=rank: make(rank), state) for rank in range(2))
    with pytest.warns(RuntimeWarning, match="did not repeat"):
        _, next_epoch = two_epochs(second)
    assert next_epoch != two_epochs(first)[1]


class Shard(IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return iter(range(self.rank, 12, 2))


def test_rank_1_resumes_its_own_shard_of_a_stream():
    state = state_after(stateful(Shard(0), batch_size=None, num_workers=1), 2)
    loader = resumed(lambda: stateful(Shard(1), batch_size=None, num_workers=1), state)
    assert list(loader) == [5, 7, 9, 11]


def test_indices_that_one_rank_has_drawn_are_refused_by_another():
    loaders = [stateful(range(7), sampler=Rewinding()) for _ in range(2)]
    for rank, loader in enumerate(loaders):
        loader.sampler.rank = rank
    loaders[1].load_state_dict(state_after(loaders[0], 1))
    with pytest.raises(ValueError, match="indices that rank 0 had drawn"):
        iter(loaders[1])


def cycle(number):
    node = types.SimpleNamespace(number=number)
    node.next = node
    return node


@pytest.mark.parametrize(
    "make",
    [
        *KEYS.values(),
        cycle,
        lambda number: {"text": bytes([number]), "tags": {str(number), "a"}},
        lambda number: torch.full((3, 4), number, dtype=torch.bfloat16).T[::2],
        lambda number: torch.eye(3).mul(number).to_sparse(),
        lambda number: np.array([Crop(number), None]),
        lambda number: [(one for one in ()), range(number)],
        lambda number: pytest.importorskip("PIL.Image").new("L", (2, 2), number),
    ],
)
def test_a_checksum_follows_the_contents_and_not_the_address(make):
    one, same, other = make(1), make(1), make(2)
    assert digest(one) == digest(same) != digest(other)
