"""A state that leaves something out, or belongs to another pass or split, gives no wrong batch."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, random_split

from resumable import Buckets, Rewinding, RewindsOnFirstUse, resumed, stateful
from ringloader._resume import replay
from support import QUICK, identity, seed_everything

pytestmark = pytest.mark.filterwarnings("error:The (sampler|dataset) did not")
LENGTH = 24


class Rows(RewindsOnFirstUse):
    """Its state is exact."""

    reads = 0

    def order(self):
        return list(range(LENGTH))

    def __iter__(self):
        for item in super().__iter__():
            self.reads += 1
            yield item


class Buffered(Rows):
    """Its state leaves out its shuffle buffer."""

    def generator(self):
        return random.Random(0)

    def __iter__(self):
        buffer, generator = [], self.generator()
        for item in super().__iter__():
            buffer.append(item)
            if len(buffer) > 5:
                yield buffer.pop(generator.randrange(6))
        yield from buffer


class BufferedByGlobal(Buffered):
    def generator(self):
        return random


class KnowsItsShard(Rows):
    def state_dict(self):
        return {"at": self.at // 8 * 8}


class KnowsNoPosition(Rows):
    def state_dict(self):
        return {"at": 0}


class BufferedByPrivate(Buffered):
    def __init__(self):
        self.private = random.Random(0)

    def generator(self):
        return self.private


class Mixed:
    """Most batches come from a part whose state is exact."""

    def __init__(self):
        self.parts = [Rows(), Buffered()]

    order = Rows.order

    def __iter__(self):
        self.parts[0].order = self.order
        exact, lossy = map(iter, self.parts)
        for item in exact:
            yield item
            if self.parts[0].at % 4 == 0:
                yield next(lossy)

    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, state):
        for part, one in zip(self.parts, state, strict=True):
            part.at = part.start = one["at"]


class Timed(Buffered):
    clock = itertools.count()

    def state_dict(self):
        return {"at": self.at, "time": next(self.clock)}


LOSSY = [
    Buffered,
    BufferedByGlobal,
    BufferedByPrivate,
    KnowsItsShard,
    KnowsNoPosition,
    Mixed,
    Timed,
]


def loader_of(source, is_stream, arguments=(), **options):
    options = {"batch_size": 2, "num_workers": 0, "collate_fn": identity, **options}
    if not is_stream:
        return stateful(range(LENGTH), sampler=source(), **options)
    return stateful(type("Stream", (source, IterableDataset), {})(*arguments), **options)


def check_cuts(make, cuts, before=lambda loader: None):
    seed_everything()
    before(loader := make())
    iterator, states, batches = iter(loader), [], []
    states.append(loader.state_dict())
    for batch in iterator:
        batches.append(batch)
        states.append(loader.state_dict())
    for cut in cuts:
        seed_everything(min(cut, 1))  # Until a loader has drawn from `random`, the script's counts.
        again = resumed(make, states[min(cut, len(batches))])
        got = list(itertools.islice(iter(again), 1))
        rest = list(resumed(make, again.state_dict())) if got else []
        assert got + rest == batches[cut:], cut


FORKS = pytest.mark.skipif(QUICK != "fork", reason="its classes cannot be pickled")


@pytest.mark.parametrize("source", LOSSY)
@pytest.mark.parametrize("every", [1, 3, None])
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_state_that_leaves_something_out_is_replayed(source, every, is_stream):
    check_cuts(lambda: loader_of(source, is_stream, snapshot_every_n_steps=every), range(13))


@FORKS
@pytest.mark.parametrize("source", [Buffered, BufferedByGlobal])
def test_so_it_is_in_a_later_epoch_of_persistent_workers(source):
    check_cuts(lambda: loader_of(source, True, num_workers=1, persistent_workers=True), [5], list)


@pytest.mark.parametrize("source", [Rows, Buffered, Mixed])
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=FORKS)])
def test_so_it_is_from_the_state_of_another_rank(source, workers, monkeypatch):
    def make(rank):
        monkeypatch.setenv("RANK", str(rank))
        loader = loader_of(source, True, num_workers=workers)
        loader.dataset.order = lambda: range(rank, 2 * LENGTH, 2)
        return loader

    list(itertools.islice(first := make(0), 4))
    state = first.state_dict()
    assert list(resumed(lambda: make(1), state)) == list(make(1))[4:]


class Noisy(Rows):
    def __iter__(self):
        return ((item, random.SystemRandom().random()) for item in super().__iter__())


@pytest.mark.parametrize(("source", "most_reads"), [(Rows, 2), (Noisy, 4)])
def test_an_exact_state_is_not_replayed_from_the_start(source, most_reads):
    list(itertools.islice(first := loader_of(source, True), 8))
    iterator = iter(second := resumed(lambda: loader_of(source, True), first.state_dict()))
    assert second.dataset.reads <= most_reads
    assert len(list(iterator)) == 4


class BufferedAtRandom(Buffered):
    generator = random.SystemRandom


def test_a_lost_buffer_that_no_replay_refills_is_reported():
    list(itertools.islice(first := loader_of(BufferedAtRandom, True, batch_size=6), 3))
    with pytest.warns(RuntimeWarning, match="The dataset did not repeat"):
        list(resumed(lambda: loader_of(BufferedAtRandom, True, batch_size=6), first.state_dict()))


@pytest.mark.parametrize("source", [Rows, Buffered])
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_state_that_the_loop_edits_is_exact_or_reported(source, is_stream):
    class Steered(source):
        step = 0

        def __iter__(self):
            return ((item + self.step) % LENGTH for item in super().__iter__())

        def state_dict(self):
            return {"at": self.at, "step": self.step}

        def load_state_dict(self, state):
            self.start, self.step = state["at"], state["step"]

    iterator = iter(first := loader_of(Steered, is_stream))
    for _ in range(4):
        next(iterator)
        (first.dataset if is_stream else first.sampler).step += 1
    second = resumed(lambda: loader_of(Steered, is_stream), first.state_dict())
    if source is Rows:
        assert list(second) == list(iterator)
    else:
        with pytest.warns(RuntimeWarning, match="did not repeat"):
            list(second)


class ShuffledByPrivate(Rows):
    def __init__(self):
        self.private = random.Random(0)

    def order(self):
        return self.private.sample(range(LENGTH), LENGTH)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("cut", [1, 4])
def test_an_order_from_a_generator_that_the_state_lacks_is_reported(is_stream, cut):
    check_cuts(lambda: loader_of(ShuffledByPrivate, is_stream), [cut])
    first = loader_of(ShuffledByPrivate, is_stream)
    for batches in (None, None, None, None, cut):
        list(itertools.islice(first, batches))
    with pytest.warns(RuntimeWarning, match="did not repeat"):
        list(resumed(lambda: loader_of(ShuffledByPrivate, is_stream), first.state_dict()))


class Augmented(Rows):
    """Its order and its noise come from these generators, which its state lacks."""

    def __init__(self, order, noise):
        self.private, self.names = random.Random(), (order, noise)

    def __iter__(self):
        local = random.Random() if "local" in self.names else None
        generators = {"private": self.private, "local": local, "global": random}
        self.at, self.start = self.start, 0
        items = list(range(LENGTH))
        if self.names[0]:
            generators[self.names[0]].shuffle(items)
        for item in items[self.at :]:
            self.at += 1
            yield item, [generators[self.names[1]].random() for _ in range(1 + item % 3)]


@pytest.mark.parametrize("cut", [1, 4])
@pytest.mark.parametrize(
    ("order", "noise", "workers"),
    [
        ("private", "private", 0),
        ("private", "global", 0),
        ("local", "local", 0),
        pytest.param("private", "private", 1, marks=FORKS),
    ],
)
def test_so_it_is_behind_noise(order, noise, workers, cut):
    def make():
        return loader_of(Augmented, True, num_workers=workers, arguments=(order, noise))

    list(itertools.islice(first := make(), cut))
    with pytest.warns(RuntimeWarning, match="did not repeat"):
        list(resumed(make, first.state_dict()))


@pytest.mark.parametrize("cut", [1, 4, 11, 12])
def test_noise_alone_raises_no_alarm(cut):
    def make():
        return loader_of(Augmented, True, arguments=(None, "private"))

    list(itertools.islice(first := make(), cut))
    rest = [item for batch in resumed(make, first.state_dict()) for item, _ in batch]
    assert rest == list(range(2 * cut, LENGTH))


class Sharded(Rows):
    def order(self):
        return range(1000)

    def state_dict(self):
        return divmod(self.at, 100)

    def load_state_dict(self, state):
        self.start = 100 * state[0] + state[1]


def test_the_trial_of_an_exact_state_is_short():
    list(itertools.islice(first := loader_of(Sharded, True), 425))
    iterator = iter(second := resumed(lambda: loader_of(Sharded, True), first.state_dict()))
    assert second.dataset.reads < 200
    assert next(iterator) == [850, 851]


def test_what_the_loop_has_set_in_a_sampler_stays():
    first = stateful(range(7), sampler=Rewinding(), batch_size=None, num_workers=0)
    next(iterator := iter(first))
    first.sampler.note = "kept"
    next(iterator)
    second = stateful(range(7), sampler=Rewinding(), batch_size=None, num_workers=0)
    second.load_state_dict(first.state_dict())
    assert (list(second), second.sampler.note) == (list(iterator), "kept")


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_shuffled_hugging_face_stream_keeps_its_buffer(options, is_mixed):
    datasets = pytest.importorskip("datasets")

    def make():
        rows = datasets.Dataset.from_dict({"id": range(32)}).to_iterable_dataset(4)
        stream = rows.shuffle(seed=0, buffer_size=6)
        stream = datasets.interleave_datasets([stream, rows]) if is_mixed else stream
        return stateful(stream, batch_size=None, **options)

    check_cuts(make, [0, 12], lambda loader: list(itertools.islice(loader, 3)))
    check_cuts(make, [12], list)


def test_a_long_replay_shows_its_progress(monkeypatch, capfd):
    list(itertools.islice(first := loader_of(Buffered, True), 8))
    list(resumed(lambda: loader_of(Buffered, True), first.state_dict()))
    assert capfd.readouterr().err == ""
    monkeypatch.setattr(replay, "_QUIET_SECONDS", 0)
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Later tests fork.
    list(resumed(lambda: loader_of(Buffered, True), first.state_dict()))
    assert "replaying the dataset" in capfd.readouterr().err


class CountsItsPasses(Rows):
    """Each pass has another order, and begins only with its first item."""

    passes, is_resuming = 0, False

    def order(self):
        self.passes, self.is_resuming = self.passes + (not self.is_resuming), False
        return random.Random(self.passes).sample(range(LENGTH), LENGTH)

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        self.start, self.passes = state["at"], state["passes"]
        self.is_resuming = self.passes > 0


class GoesOn(Rewinding):
    def __iter__(self):
        while self.at < LENGTH:
            self.at += 1
            yield self.at - 1
        self.at = 0


class GoesOnBuffered(Rows):
    def __iter__(self):
        while self.at < LENGTH:
            self.at += 4
            yield from range(self.at - 4, self.at)
        self.at = 0

    def load_state_dict(self, state):
        self.at = state["at"]


class KeepsItsLoadedState(Rows):
    def __iter__(self):
        self.at = self.start
        while self.at < LENGTH:
            self.at += 1
            yield self.at - 1


AFTER_BREAK = [Rows, CountsItsPasses, GoesOn, Buffered, GoesOnBuffered, KeepsItsLoadedState]


@pytest.mark.parametrize("source", AFTER_BREAK)
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    ("workers", "left_after"), [(0, 1), (0, 6), (0, 12), pytest.param(1, 1, marks=FORKS)]
)
def test_a_state_is_right_before_the_first_batch_after_a_break(
    source, is_stream, workers, left_after
):
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    check_cuts(
        lambda: loader_of(source, is_stream, **options),
        [0, 1],
        lambda loader: list(itertools.islice(loader, left_after)),
    )


@pytest.mark.parametrize("sampler", [Rows, Rewinding])
def test_so_it_is_for_a_sampler_inside_a_batch_sampler(sampler):
    def make():
        batches = Buckets(sampler(), 2, False)
        return stateful(range(LENGTH), batch_sampler=batches, num_workers=0, collate_fn=identity)

    check_cuts(make, [0, 1], lambda loader: next(iter(loader)))


class OneList:
    def __init__(self, keys):
        self.keys = keys

    def __iter__(self):
        for index in range(6):
            self.keys[:] = [index]
            yield self.keys


@pytest.mark.parametrize("keys", [[0], np.zeros(1, int)])
def test_a_batch_sampler_may_fill_one_list_again(keys):
    def make():
        return stateful(range(6), batch_sampler=OneList(keys), num_workers=1, collate_fn=identity)

    check_cuts(make, [2])


class Transformed(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize(
    "wrap", [identity, Transformed, lambda part: ConcatDataset([range(2), part])]
)
def test_another_split_is_refused_and_another_folder_is_not(wrap):
    def make(seed, folder):
        paths = [f"{folder}/{index}.png" for index in range(40)]
        part, _ = random_split(paths, [30, 10], torch.Generator().manual_seed(seed))
        return stateful(wrap(part), batch_size=None, shuffle=True, num_workers=0)

    next(iterator := iter(first := make(0, "old")))
    state = first.state_dict()
    with pytest.raises(ValueError, match="random_split"):
        make(1, "old").load_state_dict(state)
    rest = [str(one).replace("old", "new") for one in iterator]
    assert list(map(str, resumed(lambda: make(0, "new"), state))) == rest


@pytest.mark.frameworks
def test_another_split_of_a_hugging_face_dataset_is_refused():
    rows = pytest.importorskip("datasets").Dataset.from_dict({"id": range(40)})
    first, same, other = (stateful(rows.train_test_split(seed=seed)["train"]) for seed in (0, 0, 1))
    same.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="other indices"):
        other.load_state_dict(first.state_dict())


def test_each_rank_may_have_a_subset_of_its_own(monkeypatch):
    def make(rank):
        monkeypatch.setenv("RANK", str(rank))
        return stateful(Subset(range(8), range(rank, 8, 2)), batch_size=None, num_workers=0)

    next(iter(first := make(0)))
    state = first.state_dict()
    assert list(resumed(lambda: make(1), state)) == [3, 5, 7]
