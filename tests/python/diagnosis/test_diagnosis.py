import dataclasses
import os
import time

import pytest
import torch

import ringloader
from ringloader import _compare
from support import Calls, Stream, draws, large, linux_only, ours, seed_everything, theirs


def slow_at_five(index):
    time.sleep(0.5 if index == 5 else 0)
    return large(index)


def test_stats_count_batches_and_name_the_slowest():
    loader = ours(Calls(slow_at_five, 8), batch_size=2)
    assert (loader.stats().batches, loader.stats().bytes) == (0, 0)
    batches = list(loader)
    stats = loader.stats()
    assert stats.batches == 4
    assert 320_000 <= stats.bytes < 321_000
    assert stats.slowest[0][1] == [4, 5]
    assert stats.fetch_seconds >= stats.slowest[0][0] - stats.collate_seconds >= 0.4
    assert stats.ring_bytes >= stats.ring_bytes_in_use >= sum(batch.nbytes for batch in batches)
    assert "[4, 5]" in str(stats)


def test_stats_book_the_loops_own_time():
    loader = ours(range(3))
    for _ in loader:
        time.sleep(0.05)
    assert loader.stats().compute_seconds >= 0.1


@pytest.mark.parametrize(
    ("figures", "said"),
    [
        ({"compute_seconds": 99}, "keeps up"),
        ({}, "in the dataset, and there are cores to spare: try num_workers=4"),
        ({"cores": 1}, "cores are saturated"),
        ({"cpu_seconds": 0.1}, "wait for storage"),
        ({"collate_seconds": 4}, "in collating"),
        ({"send_seconds": 4}, "Sending batches"),
        ({"idle_seconds": 4}, "mostly idle"),
    ],
)
def test_the_verdict_follows_the_figures(figures, said):
    seconds = {"wait_seconds": 2, "compute_seconds": 1, "fetch_seconds": 3, "cpu_seconds": 3}
    usual = {"batches": 9, "epochs": 1, "worker_batches": (9,), "cores": 8, **seconds}
    assert said in dataclasses.replace(ours([]).stats(), **usual | figures).verdict


# These build each problem so large that no load on the machine can pass for another cause.
def verdict_after(loader, epochs=1, step=0):
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step)
    return loader.stats().verdict


def compute(index):
    until = time.process_time() + 0.03
    while time.process_time() < until:
        pass
    return index


def wait(index):
    time.sleep(0.02)
    return index


@linux_only
def test_the_verdict_on_saturated_cores():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        verdict = verdict_after(ours(Calls(compute, 30), num_workers=3))
    finally:
        os.sched_setaffinity(0, cores)
    assert "more workers cannot help" in verdict and "CachedDataset" in verdict


@linux_only  # Elsewhere, the start of the workers would outweigh the problem.
def test_the_verdict_on_slow_storage():
    verdict = verdict_after(ours(Calls(wait, 96), batch_size=4))
    assert "storage" in verdict and "ThreadedDataset" in verdict and "num_workers=" in verdict


class OneShard(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(wait, range(0 if torch.utils.data.get_worker_info().id else 8))


def test_the_verdict_on_too_few_shards():
    loader = ours(OneShard())
    assert "too few shards: 1 of 2 workers" in verdict_after(loader)
    assert loader.stats().worker_batches == (8, 0)


def test_a_break_does_not_pass_for_uneven_shards():
    stats = dataclasses.replace(ours(Stream()).stats(), batches=5, epochs=1, wait_seconds=1)
    assert "too few shards" not in dataclasses.replace(stats, worker_batches=(2, 1, 1, 1)).verdict
    assert "too few shards" in dataclasses.replace(stats, worker_batches=(8, 4, 4, 4)).verdict


class SlowToOpen(Calls):
    opened = False

    def __getitem__(self, index):
        time.sleep(0 if self.opened else 0.4)
        self.opened = True
        return index


@pytest.mark.parametrize("workers", [1, 2])
def test_the_verdict_on_a_slow_start_blames_no_sample(workers):
    loader = ours(SlowToOpen(None, 16), batch_size=2, num_workers=workers)
    assert "persistent_workers=True" in verdict_after(loader, epochs=2)
    assert min(loader.stats().first_fetch_seconds) >= 0.4


@linux_only
def test_the_verdict_on_persistent_workers_that_wait_for_each_first_batch():
    loader = ours(Calls(wait, 40), batch_size=10, persistent_workers=True)
    assert "Set prefetch_next_epoch=True" in verdict_after(loader, epochs=5, step=0.15)


@linux_only
@pytest.mark.parametrize(
    ("wrap", "named"),
    [
        (lambda data: data, "index 5 "),
        (lambda data: torch.utils.data.Subset(data, range(40)), "index 5 "),
        (lambda data: ringloader.CachedDataset(data, check=False), "index 5 "),
        (ringloader.ThreadedDataset, "indices [4, 5, 6, 7]"),
    ],
)
def test_the_verdict_on_one_slow_sample(wrap, named):
    assert named in verdict_after(ours(wrap(Calls(slow_at_five, 40)), batch_size=4))


@linux_only
def test_the_verdict_on_a_slow_collate_fn():
    assert "collate_fn takes" in verdict_after(ours(range(60), collate_fn=wait))


def test_the_verdict_says_why_nothing_was_measured():
    assert "patch()" in ringloader.stats(theirs(range(2), num_workers=0)).verdict
    assert "patch()" in ringloader.stats(theirs(range(2))).verdict
    assert "No batch has come" in ours(range(2)).stats().verdict


class Wrapper:
    def __init__(self, *inner):
        self.stages = [*inner, len]

    def __iter__(self):
        return iter(self.stages[0])


def test_stats_look_through_wrappers():
    wrapper = Wrapper(Wrapper(ours(range(3))))
    list(wrapper)
    assert ringloader.stats(wrapper).batches == 3


@pytest.mark.parametrize("name", ["stats", "profile", "compare", "refresh", "close"])
def test_anything_else_is_a_type_error(name):
    for wrong in (None, [ours([])], Stream(1), Wrapper([]), Wrapper(ours([]), ours([]))):
        with pytest.raises(TypeError, match=rf"{name}\(\) needs"):
            getattr(ringloader, name)(wrong)


def test_a_notebook_gets_tables_in_which_the_users_text_stays_text():
    stats = dataclasses.replace(ours([]).stats(), bad_samples=(("<b>", "OSError: <script> $1$"),))
    assert "<table>" in stats._repr_html_() and "&lt;script&gt;" in stats._repr_html_()
    assert "<b>" not in stats._repr_html_() and "$1$" not in stats._repr_html_()
    assert "<td" in comparison_of((90, 110), (300, 310))._repr_html_()


def test_next_shows_in_the_profiler_under_torchs_name():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(ours(range(3)))
    names = [event.name for event in profile.events()]
    assert names.count("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__") == 4


def test_compare_times_each_setting_and_leaves_the_random_state(capsys):
    seed_everything()
    comparison = ringloader.compare(ours(Calls(large, 8), shuffle=True), [0, 1])
    after = draws()
    seed_everything()
    assert draws() == after
    assert [trial[:3] for trial in comparison.trials] == [
        ("torch", 0, False),
        *((name, 1, keep) for name in ("torch", "ringloader") for keep in (False, True)),
    ]
    output = capsys.readouterr()
    assert f"num_workers={comparison.best.num_workers}" in output.out
    assert "5/5" in output.err


class OpensOnFirstUse(Calls):
    opened = False

    def __getitem__(self, index):
        self.opened = True
        return index


def test_compare_does_not_run_a_workers_dataset_in_this_process():
    dataset = OpensOnFirstUse(None, 4)
    assert len(ringloader.compare(ours(dataset), [0]).trials) == 1
    assert not dataset.opened


class OnlyInOneProcess(OpensOnFirstUse):
    def __getitem__(self, index):
        assert os.getpid() == self.function
        return super().__getitem__(index)


def test_compare_times_a_copy_of_a_dataset_that_no_worker_can_read():
    dataset = OnlyInOneProcess(os.getpid(), 4)
    assert len(ringloader.compare(ours(dataset, num_workers=0), [0]).trials) == 1
    assert not dataset.opened


def test_compare_leaves_out_what_torch_cannot_run(capsys):
    loader = ours(range(4), collate_fn=lambda samples: samples, multiprocessing_context="spawn")
    assert [trial.loader for trial in ringloader.compare(loader, [1]).trials] == ["ringloader"] * 2
    assert "left out" in capsys.readouterr().err


def test_compare_takes_an_iterable():
    assert len(ringloader.compare(ours(Stream(4, 4), batch_size=2), [2], batches=3).trials) == 4


def comparison_of(*spreads):
    settings = [("torch", 1, False), ("ringloader", 1, False), ("ringloader", 2, False)]
    pairs = zip(settings, spreads, strict=False)
    trials = [_compare.Trial(*setting, sum(spread) / 2, 0.1) for setting, spread in pairs]
    return ringloader.Comparison(trials, spreads)


def test_compare_shows_the_spread_and_names_no_winner_from_noise():
    noisy = comparison_of((80, 120), (100, 140), (110, 170))
    assert "+/-20%" in str(noisy) and "no clear winner" in str(noisy)
    assert noisy.best.num_workers == 1 and "DataLoader" not in str(noisy)
    clear = comparison_of((99, 101), (119, 121), (139, 141))
    assert "ringloader.DataLoader(..., num_workers=2)" in str(clear)


@pytest.mark.parametrize(("helps_up_to", "tried"), [(1, 2), (16, 32), (999, 64)])
def test_compare_goes_past_the_cores_while_that_helps(monkeypatch, helps_up_to, tried):
    def made_up_timing(loader, setting, *limits):
        return [min(max(setting[1], 0.5), helps_up_to)] * 3, 0.1

    monkeypatch.setattr(_compare, "usable_cores", lambda: 1)
    monkeypatch.setattr(_compare, "_time_setting", made_up_timing)
    comparison = ringloader.compare(ours(range(4), num_workers=1))
    assert comparison.trials[-1].num_workers == tried
    assert comparison.best.num_workers == min(helps_up_to, 64)


def test_compare_leaves_the_sampler_as_it_was():
    class Counting(torch.utils.data.RandomSampler):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    sampler = Counting(range(8), generator=torch.Generator().manual_seed(0))
    before = sampler.generator.get_state()
    ringloader.compare(Wrapper(ours(range(8), sampler=sampler, num_workers=0)), [0], batches=2)
    assert torch.equal(sampler.generator.get_state(), before) and sampler.passes == 0
