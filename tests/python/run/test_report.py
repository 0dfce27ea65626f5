"""The report of `ringloader run`: its flags, its occasions and its file."""

import json
import re
import signal
import sys

import pytest

from support import linux_only

RUN = [sys.executable, "-m", "ringloader", "run"]
pytestmark = linux_only

# Each case is a forked child, which reports for itself. That spares an import of torch for each.
ENDINGS = """
    import ctypes, multiprocessing, os, signal, sys, time
    from signal import SIG_DFL, SIG_IGN, SIGTERM
    from torch.utils.data import DataLoader

    def reraise(*_):
        signal.signal(SIGTERM, SIG_DFL)
        os.kill(os.getpid(), SIGTERM)

    def stuck():
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        if (parent := os.getpid()) and os.fork() == 0:
            time.sleep(0.3)
            os.kill(parent, SIGTERM)
            os._exit(0)
        libc.pthread_mutex_lock(mutex)

    def case(size, handler, is_early, end=lambda: os.kill(os.getpid(), SIGTERM)):
        if is_early:
            signal.signal(SIGTERM, handler)
        list(DataLoader(range(12), size))
        assert signal.signal(SIGTERM, handler) is (handler if is_early else SIG_DFL)
        assert signal.getsignal(SIGTERM) is handler
        end()
        os._exit(9)

    assert signal.getsignal(SIGTERM) is SIG_DFL
    for arguments in [
        (1, SIG_DFL, False),
        (2, lambda *_: sys.exit(7), True),
        (3, lambda *_: os._exit(8), False),
        (4, reraise, False),
        (5, SIG_DFL, False, stuck),
        (6, SIG_IGN, True),
    ]:
        child = multiprocessing.get_context("fork").Process(target=case, args=arguments)
        child.start()
        child.join()
        print(child.exitcode, flush=True)
    list(DataLoader(range(12), 12, num_workers=1, multiprocessing_context="fork"))
    os.kill(os.getpid(), SIGTERM)
    print("not reached")
"""


def test_sigterm_gets_one_report_and_the_scripts_own_ending(run, script):
    done = run([*RUN, "--stats", script(ENDINGS)[1]], check=False)
    assert done.stdout.split() == ["-15", "7", "8", "-15", "-15", "9"], done.stderr
    assert done.returncode == -signal.SIGTERM
    assert re.findall(r"batch_size=(\d+)", done.stderr) == ["1", "2", "3", "4", "5", "12"]


ONE_WORKER = """
    import os, signal
    from torch.utils.data import DataLoader

    for handler in signal.SIG_DFL, lambda *_: None, signal.SIG_DFL:
        batches = iter(DataLoader(range(99), num_workers=1, multiprocessing_context="fork"))
        next(batches)
        signal.signal(signal.SIGTERM, handler)
        os.kill(batches._workers[0].pid, signal.SIGTERM)
        try:
            print(len(list(batches)))
        except RuntimeError as error:
            print("SIGTERM" in str(error))
"""


def test_sigterm_ends_a_worker_unless_the_script_itself_handles_it(run, script):
    assert run([*RUN, "--stats", script(ONE_WORKER)[1]]).stdout.split() == ["True", "98", "True"]


STREAM = """
    from torch.utils.data import DataLoader, IterableDataset

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(3))

    loader = DataLoader(Stream())
    list(loader), list(loader)
"""


def test_a_stream_without_a_length_is_reported_over_several_epochs(run, script):
    assert "num_workers=0): 6 batches" in run([*RUN, "--stats", script(STREAM)[1]]).stderr


RANKS = """
    import multiprocessing, os, sys, time
    from torch.utils.data import DataLoader

    def rank(number):
        os.environ["RANK"] = str(number)
        for _ in DataLoader(range(4), 2):
            while open(sys.argv[1]).read().count(f'"rank": {number}') < 10:
                time.sleep(0.01)

    os.chdir("/")
    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=[n]) for n in range(4)]
    [one.start() for one in ranks]
    [one.join() for one in ranks]
"""


def test_many_ranks_append_whole_lines_as_they_run(run, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "stats.jsonl"
    path.write_text('{"occasion": "an earlier run"}\n')
    flags = ["--stats-every", "0.01", "--stats-json", path.name]
    done = run([*RUN, *flags, script(RANKS)[1], str(path)])
    _, *reports = map(json.loads, path.read_text().splitlines())
    last = [one for one in reports if one["occasion"] == "exit"]
    assert sorted(one["rank"] for one in last) == [0, 1, 2, 3] and len(reports) >= 44
    assert all(one["loaders"][0]["batches"] == 2 and one["loaders"][0]["verdict"] for one in last)
    assert done.stderr.count("ringloader, rank 3: ") >= 11


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--stats-every", "0"], "positive number of seconds"),
        (["--stats-every", "nan"], "positive number of seconds"),
        (["--stats-json", "no/such/folder/stats"], "cannot write to"),
        (["--num-workers", "-1"], "num_workers should be"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_script_starts(run, flags, complaint):
    done = run([*RUN, *flags, "-m", "this"], check=False)
    assert (done.returncode, done.stdout) == (2, "") and complaint in done.stderr


TRAINER = """
    import hashlib, sys, time
    import torch, transformers

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return {"x": read_row(index), "labels": torch.ones(1)}

    def read_row(index):
        time.sleep(0.01)
        return torch.full((4,), index / 64)

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            output = super().forward(torch.nn.functional.dropout(x))
            return {"loss": torch.nn.functional.mse_loss(output, labels)}

    torch.multiprocessing.set_start_method("fork")
    torch.manual_seed(0)
    model = Model(4, 1)
    transformers.Trainer(model, transformers.TrainingArguments(sys.argv[1]), None, Rows()).train()
    print("weights", hashlib.sha1(model.weight.detach().cpu().numpy()).hexdigest())
"""


def test_an_unchanged_trainer_is_diagnosed_profiled_and_tuned(run, script, tmp_path):
    pytest.importorskip("transformers")

    def train(*flags):
        done = run([*RUN, "--stats", *flags, script(TRAINER)[1], str(tmp_path)])
        return re.search(r"weights (\w+)", done.stdout)[1], done.stderr

    weights, report = train()
    assert "num_workers=0): 24 batches" in report and "ringloader." not in report
    workers = re.search(r"Try --num-workers (\d+)", report)[1]
    tuned, report = train("--profile", "--num-workers", "2")
    assert int(workers) > 0 and "num_workers=2): 24 batches" in report
    assert re.search(r"samples in \d+ batches: read_row \d+%", report)
    assert tuned == weights
