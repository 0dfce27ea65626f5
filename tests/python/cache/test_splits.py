"""Caches of several splits of one dataset, whose loads change what they share."""

import functools
import pathlib

import pytest

from ringloader import CachedDataset

Subset = pytest.importorskip("torch.utils.data").Subset
pytestmark = pytest.mark.filterwarnings("error:CachedDataset")


def read_shard(number):
    return pathlib.Path(str(number)).read_text().split()


class CurrentShard:
    number, suffix = None, ""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.shard(index // 2)[index % 2] + self.suffix

    def shard(self, number):
        if number != self.number:
            self.number, self.rows = number, read_shard(number)
        return self.rows


class LatestShards(CurrentShard):
    def __init__(self):
        self.shard = functools.lru_cache(2)(read_shard)


@pytest.fixture(params=[CurrentShard, LatestShards])
def make(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(8):
        pathlib.Path(str(number)).write_text(f"a{number} b{number}")
    return request.param


def splits(dataset, **options):
    """Shard 3 is in both, and the second begins with it."""
    return [CachedDataset(Subset(dataset, one), **options) for one in (range(7), range(7, 16))]


def epoch(caches):
    return [cached[index] for cached in caches for index in range(len(cached))]


def plain(dataset):
    return [dataset[index] for index in range(16)]


def test_the_loads_of_one_split_leave_the_others_records(make):
    caches = splits(dataset := make())
    for _ in range(3):
        assert epoch(caches) == plain(make())
    assert [cached.cache_info().misses for cached in caches] == [7, 9]
    dataset.suffix = "!"
    assert epoch(caches) == [sample + "!" for sample in plain(make())]


def test_an_edit_between_the_loads_of_two_splits_is_noticed(make):
    train, validation = caches = splits(dataset := make())
    expected = epoch(caches)
    epoch([train])
    dataset.suffix = "!"
    assert epoch([validation]) == [sample + "!" for sample in expected[7:]]
    assert epoch([train]) == [sample + "!" for sample in expected[:7]]


def test_a_file_that_the_other_split_has_read_counts_in_the_next_run(make):
    epoch(splits(make(), directory="cache"))
    pathlib.Path("3").write_text("new rows")
    assert epoch(splits(make(), directory="cache")[::-1])[0] == "rows"


@functools.lru_cache(2)
def latest_shards(number):
    return read_shard(number)


class Part:
    def __init__(self, shards):
        self.shards = shards

    def __len__(self):
        return len(self.shards)

    def __getitem__(self, index):
        return latest_shards(self.shards[index])


def test_two_datasets_may_share_a_function_that_remembers(make):
    latest_shards.cache_clear()
    caches = [CachedDataset(Part(range(4))), CachedDataset(Part(range(4, 8)))]
    for _ in range(3):
        assert epoch(caches) == list(map(read_shard, range(8)))
    assert [cached.cache_info().misses for cached in caches] == [4, 4]


def test_what_only_the_other_dataset_changes_is_an_input():
    state = {"text": "first"}

    class Writing(CurrentShard):
        def __getitem__(self, index):
            state["text"] = f"after {index}"
            return index

    class Reading(CurrentShard):
        def __getitem__(self, index):
            return state["text"]

    writing, reading = Writing(), Reading()
    writing.state = reading.state = state
    writing, reading = CachedDataset(writing), CachedDataset(reading)
    assert [reading[0], writing[3], reading[0]] == ["first", 3, "after 3"]


def test_an_index_that_comes_again_after_the_other_splits_load_hides_no_edit(make):
    dataset = make()
    first, second = (CachedDataset(Subset(dataset, range(16)), directory=one) for one in "ab")
    for cached, index in [(second, 5), (first, 2), (first, 2), (second, 5), (first, 7), (first, 6)]:
        cached[index]
        second.clear() if cached is second else None
    first[4]
    pathlib.Path("3").write_text("new rows")
    dataset.number = None
    getattr(dataset.shard, "cache_clear", tuple)()
    assert first[6] == "new"


def test_a_dataset_that_has_been_closed_is_not_in_the_way(make):
    caches = [CachedDataset(Part(range(4))), CachedDataset(closed := Part(range(4, 8)))]
    expected = epoch(caches)
    latest_shards.cache_clear()
    closed.shards = None
    assert epoch(caches[:1]) == expected[:4]
