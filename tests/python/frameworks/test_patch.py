import os
import signal
import sys

import psutil
import pytest
import torch

import ringloader
from support import (
    ON_LOOPBACK,
    TORCHRUN,
    Calls,
    Stream,
    assert_same,
    draws,
    linux_only,
    noisy,
    ours,
    seed_everything,
    theirs,
    two_epochs,
)


def test_a_stock_loader_runs_on_the_ring_until_the_patch_is_undone():
    stock = torch.utils.data.DataLoader
    loader = theirs(range(4))
    with ringloader.patch():
        ringloader.patch().undo()
        assert torch.utils.data.DataLoader is stock
        assert len(list(loader)) == len(list(theirs(range(4), num_workers=0)))
    assert len(list(loader)) == 4
    assert ringloader.stats(loader).batches == 4


def seeded_epochs(loader):
    seed_everything()
    return two_epochs(loader), draws()


@pytest.mark.parametrize("workers", [0, 2])
def test_patched_batches_are_torchs(workers):
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    patched, stock = (theirs(Calls(noisy, 9), **options) for _ in range(2))
    with ringloader.patch():
        got = seeded_epochs(patched)
    assert_same(got, seeded_epochs(stock))
    assert ringloader.stats(patched).batches == 18
    assert ringloader.stats(stock).batches == 0


@pytest.mark.parametrize("kind", [ours, theirs])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_patch_sets_seed_per_batch(kind, workers):
    expected = seeded_epochs(ours(Calls(noisy, 6), shuffle=True, seed_per_batch=True))
    with ringloader.patch(seed_per_batch=True), ringloader.patch():
        got = seeded_epochs(kind(Calls(noisy, 6), shuffle=True, num_workers=workers))
    assert_same(got, expected)


def test_the_patchs_seeds_follow_from_the_run_the_samplers_epoch_and_the_indices():
    class Batches(list):
        epoch = 0

    def load(batches, epoch=0, seed=0, passes=1):
        seed_everything(seed)
        sampler = Batches(batches)
        sampler.epoch = epoch
        loader = theirs(Calls(draws_for, 9), batch_sampler=sampler, num_workers=0, collate_fn=list)
        with ringloader.patch(seed_per_batch=True):
            return [list(loader) for _ in range(passes)][-1]

    def draws_for(index):
        return draws()

    first, second = load([[0], [1]])
    assert first != second
    assert load([[1]]) == [second]
    for change in ({"epoch": 1}, {"seed": 1}, {"passes": 2}):
        assert load([[1]], **change) != [second]


def test_batches_that_are_loaded_ahead_get_the_patchs_seeds():
    def epochs(ahead):
        seed_everything()
        sampler = torch.utils.data.DistributedSampler(range(8), num_replicas=1, rank=0)
        loader = theirs(Calls(noisy, 8), sampler=sampler, persistent_workers=True)
        with ringloader.patch(seed_per_batch=True, prefetch_next_epoch=ahead):
            batches = [sampler.set_epoch(epoch) or list(loader) for epoch in range(3)]
        assert ringloader.stats(loader).prefetch_hits == 2 * ahead
        return batches

    assert_same(epochs(True), epochs(False))


def test_the_patch_sets_only_what_fits_a_loader():
    everything = {"max_worker_restarts": 1, "max_bad_samples": 1, "prefetch_next_epoch": True}
    stream, fleeting = theirs(Stream(2, 2)), theirs(range(4))
    kept = theirs(range(8), shuffle=True, persistent_workers=True)
    with ringloader.patch(seed_per_batch=True, **everything):
        for loader in (stream, fleeting, kept):
            two_epochs(loader)
    found = [ringloader.stats(loader) for loader in (stream, fleeting, kept)]
    assert [(one.batches, one.prefetch_hits) for one in found] == [(8, 0), (8, 0), (16, 1)]


@linux_only
def test_the_patch_replaces_a_dead_worker(tmp_path):
    def die_once(index):
        if index == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    loader = theirs(Calls(die_once, 6))
    with ringloader.patch(max_worker_restarts=1), pytest.warns(RuntimeWarning):
        assert [int(batch) for batch in loader] == list(range(6))
    assert ringloader.stats(loader).restarts == 1


@pytest.mark.parametrize("wrong", [{"seed_per_batch": 1}, {"max_bad_samples": -1}])
def test_a_wrong_setting_patches_nothing(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        ringloader.patch(**wrong)
    assert type(iter(theirs([], num_workers=0))).__module__.startswith("torch")


@pytest.mark.filterwarnings("ignore:.*has changed")
def test_refresh_and_close_serve_a_patched_loader():
    dataset = [1, 2]
    loader = theirs(dataset, batch_size=2, persistent_workers=True)
    with ringloader.patch():
        list(loader)
        dataset[0] = 7
        ringloader.refresh(loader)
        assert next(iter(loader)).tolist() == [7, 2]
        workers = [psutil.Process(worker.pid) for worker in loader._iterator._workers]
        ringloader.close(loader)
        assert not any(worker.is_running() for worker in workers)
        assert next(iter(loader)).tolist() == [7, 2]


UNCHANGED = """
    import subprocess, sys
    assert "torch" not in sys.modules or __name__ != "__main__"
    import torch

    class Items(list):
        pass

    def train(rank=None):
        options = dict(num_workers=1, multiprocessing_context="{}")
        loader = torch.utils.data.DataLoader(Items([1, 2]), **options)
        iterator = iter(loader)
        assert [int(batch) for batch in iterator] == [1, 2]
        sys.stdout.write(f"{{type(iterator).__name__}} {{sys.argv[1:]}}\\n")

    if __name__ == "__main__":
        {}
"""
RUN = ["-m", "ringloader", "run"]


def test_run_passes_arguments_and_the_exit_code_and_spawns_workers(run, script):
    _, path = script(UNCHANGED.format("spawn", "train(); sys.exit(4)"))
    done = run([sys.executable, *RUN, path, "--lr", "3", "-h"], check=False)
    assert (done.stdout, done.returncode) == ("RingIterator ['--lr', '3', '-h']\n", 4)


def test_run_gives_the_script_an_absolute_file_as_python_does(run, script, monkeypatch, tmp_path):
    _, path = script("print(__file__)")
    monkeypatch.chdir(tmp_path)
    assert run([sys.executable, *RUN, "program.py"]).stdout == f"{path}\n"


@linux_only
def test_run_reaches_ranks_that_the_script_starts(run, script):
    launch = (
        "subprocess.run([sys.executable, __file__, 'rank']); torch.multiprocessing.spawn(train)"
    )
    _, path = script(UNCHANGED.format("fork", f"train() if sys.argv[1:] else exec({launch!r})"))
    assert run([sys.executable, *RUN, path]).stdout == "RingIterator ['rank']\nRingIterator []\n"


@linux_only
def test_run_works_under_torchrun(run, script):
    _, path = script(UNCHANGED.format("fork", "train()"))
    assert run([*TORCHRUN, *ON_LOOPBACK, *RUN, path]).stdout == "RingIterator []\n" * 2


REPORTED = """
    import sys, torch
    from torch.utils.data import DataLoader, dataloader

    class Photos(list):
        def __getitem__(self, index):
            return 1 // (index - 3)

    class Own(dataloader._MultiProcessingDataLoaderIter):
        pass

    photos = Photos(range(8))
    for _ in range(2):
        for _ in DataLoader(photos, 4, num_workers=1, multiprocessing_context="fork"):
            pass
    list(DataLoader(range(3)))
    list(Own(DataLoader([1], num_workers=1, multiprocessing_context="fork")))
    print(__name__, __spec__.name, sys.argv[1:])
    sys.exit(3)
"""


@linux_only
def test_run_takes_flags_and_a_module_and_reports(run, script, monkeypatch, tmp_path):
    script(REPORTED)
    monkeypatch.chdir(tmp_path)
    flags = ["--stats", "--max-bad-samples", "1", "-m", "program", "--max", "-m", "--stats"]
    done = run([sys.executable, *RUN, *flags], check=False)
    assert (done.stdout, done.returncode) == ("__main__ program ['--max', '-m', '--stats']\n", 3)
    report = done.stderr[done.stderr.index("ringloader: ") :].splitlines()
    assert "(Photos, batch_size=4, num_workers=1): 4 batches, built 2 times, 2 bad" in report[0]
    assert report[1].startswith("  The loader ")
    assert report[2].endswith("num_workers=0): 3 batches") and "no workers" in report[3]
    assert report[4].endswith("left alone") and "__main__.Own" in report[5]


def test_flags_reach_the_pythons_that_the_script_starts(run, script):
    child = "import torch; list(torch.utils.data.DataLoader([]))"
    _, path = script(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])")
    done = run([sys.executable, *RUN, "--stats", path])
    assert "DataLoader(list, batch_size=1, num_workers=0): left alone" in done.stderr
    assert "this process has iterated no DataLoader" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["-m", "no_such.module"], "no module named no_such.module"),
        (["--max-bad-samples", "-1", "-m", "json"], "max_bad_samples should be"),
        (["absent.py"], "no such file"),
    ],
)
def test_run_names_a_wrong_argument(run, arguments, complaint):
    done = run([sys.executable, *RUN, *arguments], check=False)
    assert done.returncode and complaint in done.stderr and "Traceback" not in done.stderr
