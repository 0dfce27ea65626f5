import copy
import gc
import pickle
import random
import threading
import traceback

import pytest
import torch

from ringloader import CachedDataset, ThreadedDataset
from support import Calls, eventually, identity, noisy, ours, side_by_side, theirs


def loading_threads():
    return {thread for thread in threading.enumerate() if thread.name == "ringloader-load"}


def meeting(count, length):
    """A dataset whose samples load only while `count` of them do."""
    barrier = threading.Barrier(count, timeout=60)
    return Calls(lambda index: (barrier.wait(), index)[1], length)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("error:The dataset in a ThreadedDataset")
def test_batches_and_draws_are_torchs_also_in_forks_of_a_used_dataset(workers):
    threaded = ThreadedDataset(Calls(identity, 20), noisy, threads=3)
    threaded.transform = None
    assert threaded.__getitems__([1, 2, 3]) == [1, 2, 3]
    threaded.transform = noisy
    datasets = {ours: threaded, theirs: Calls(noisy, 20)}
    side_by_side(lambda kind: kind(datasets[kind], batch_size=6, shuffle=True, num_workers=workers))


def test_samples_load_side_by_side_and_are_transformed_in_order_by_the_caller():
    seen = []
    threaded = ThreadedDataset(
        meeting(4, 8), lambda index: seen.append((index, threading.get_ident()))
    )
    threaded.__getitems__([7, 1, 5, 3])
    assert seen == [(index, threading.get_ident()) for index in (7, 1, 5, 3)]


def test_a_cache_loads_a_batchs_misses_together():
    cached = CachedDataset(ThreadedDataset(meeting(3, 9)), check=False)
    assert cached.__getitems__([0, 1, 2]) == [0, 1, 2]
    assert cached.__getitems__([4, 1, 5, 2, 6]) == [4, 1, 5, 2, 6]


def fail_at_5_and_6(index):
    return {5: {}, 6: []}[index][index] if index in (5, 6) else index


def test_the_first_error_arrives_at_its_batch_with_its_traceback():
    batches = iter(ours(ThreadedDataset(Calls(fail_at_5_and_6, 12)), batch_size=4, num_workers=0))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(KeyError) as raised:
        next(batches)
    assert "fail_at_5_and_6" in "".join(traceback.format_exception(raised.value))
    assert next(batches).tolist() == [8, 9, 10, 11]


@pytest.mark.parametrize("draw", [lambda _: random.random(), torch.rand])
def test_a_draw_in_a_thread_warns_once(draw):
    threaded = ThreadedDataset(Calls(draw, 9))
    with pytest.warns(RuntimeWarning, match="global random generator.*`transform`") as caught:
        for _ in range(3):
            threaded.__getitems__([1, 2])
    assert len(caught) == 1


def test_threads_start_on_first_use_and_end_with_the_dataset():
    before = loading_threads()
    threaded = ThreadedDataset({"a": 1, "b": 2}, threads=3)
    assert loading_threads() <= before
    assert threaded.__getitems__("abab") == [1, 2, 1, 2]
    assert len(loading_threads() - before) == 3
    for other in pickle.loads(pickle.dumps(threaded)), copy.deepcopy(threaded):
        assert other.__getitems__("ba") == [2, 1]
    del threaded, other
    gc.collect()
    eventually(lambda: loading_threads() <= before)


@pytest.mark.parametrize(("threads", "error"), [(0, ValueError), (2.5, TypeError)])
def test_a_bad_number_of_threads_is_named(threads, error):
    with pytest.raises(error, match="threads"):
        ThreadedDataset([], threads=threads)
