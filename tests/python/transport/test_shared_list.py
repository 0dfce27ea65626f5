import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from ringloader import SharedList
from support import ON_LOOPBACK, START_METHODS, TORCHRUN, assert_same, identity, linux_only, ours

STORED = Path(__file__).parents[1] / "stored"


def items():
    return [torch.arange(6).reshape(2, 3), np.ones(5000), {"a": (1, "b")}, None, {1, 2}, 1j]


def test_it_is_an_immutable_sequence():
    shared = SharedList(iter(items()))
    assert_same(list(shared), items())
    assert_same([shared[-1], shared[np.int64(2)], shared[1:4:2]], [1j, items()[2], items()[1:4:2]])
    assert (len(shared), list(SharedList())) == (6, [])
    with pytest.raises(IndexError, match="6 items"):
        shared[6]
    with pytest.raises(TypeError):
        shared[0] = 1


def test_an_edit_changes_nothing_for_anyone_else():
    source = torch.zeros(10_000).share_memory_()
    shared = SharedList([source])
    source += 1
    shared[0].add_(1)
    assert not shared[0].any()


def test_an_item_that_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match="item 1"):
        SharedList([0, lambda: 0])


@pytest.mark.parametrize("method", START_METHODS)
def test_it_is_a_dataset(method):
    options = {"batch_size": None, "collate_fn": identity, "multiprocessing_context": method}
    assert_same(list(ours(SharedList(items()), num_workers=1, **options)), items())


def test_pickle_and_deepcopy_give_the_contents():
    shared = SharedList(items())
    assert_same(list(pickle.loads(pickle.dumps(shared))), items())
    assert_same(list(copy.deepcopy(shared)), items())


def test_a_pickle_of_format_1_opens():
    assert_same(list(pickle.loads((STORED / "shared_list_1.pickle").read_bytes())), items())


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("ringloader._shared_list.FORMAT_VERSION", 99)
        stored = pickle.dumps(SharedList([1]))
    with pytest.raises(pickle.UnpicklingError, match="format 99"):
        pickle.loads(stored)


@linux_only
def test_reading_it_does_not_grow_a_workers_memory(run):
    run("""
        import psutil
        from support import *
        strings = ringloader.SharedList(f"{index:0100}" for index in range(500_000))

        def private_memory(samples):
            info = psutil.Process().memory_info()
            return info.rss - info.shared

        sizes = list(ours(strings, batch_size=5000, num_workers=1, collate_fn=private_memory))
        assert sizes[-1] - sizes[5] < 2e6, sizes  # The strings take 50 MB.
    """)


@linux_only
def test_two_spawned_ranks_with_workers_share_it_under_a_low_descriptor_limit(run):
    run("""
        import resource
        from support import *

        def rank(number, shared):
            options = dict(batch_size=500, collate_fn=torch.cat, multiprocessing_context="spawn")
            loader = ours(shared, sampler=range(number, 20_000, 2), **options)
            expected = sum(index * (1 + index % 7) for index in range(number, 20_000, 2))
            assert sum(int(batch.sum()) for batch in loader) == expected

        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            tensors = (torch.full((1 + index % 7,), index) for index in range(20_000))
            torch.multiprocessing.spawn(rank, (ringloader.SharedList(tensors),), nprocs=2)
    """)


@linux_only
def test_under_torchrun_one_rank_builds_it(run, environment):
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    example = Path(__file__).parents[3] / "examples" / "train_distributed.py"
    output = run([*TORCHRUN, *ON_LOOPBACK, str(example)]).stdout
    assert output.count("reads the dataset") == 1
    assert float(output.split()[-1]) > 0.9


def test_per_machine_needs_a_process_group_only_where_there_are_ranks(monkeypatch):
    assert list(SharedList.per_machine(lambda: [1, 2])) == [1, 2]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        SharedList.per_machine(list)
