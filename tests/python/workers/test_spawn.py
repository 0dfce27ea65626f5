"""Spawned workers are kept, and each epoch finds them as fresh ones would be."""

import multiprocessing
import os
import sys
import threading
import warnings

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import TensorDataset

from support import (
    START_METHODS,
    Calls,
    Stream,
    assert_same,
    draws,
    eventually,
    linux_only,
    noisy,
    ours,
    pid,
    seed_everything,
    side_by_side,
    theirs,
)


def spawned(dataset, **options):
    return ours(dataset, **{"multiprocessing_context": "spawn", "batch_size": None, **options})


@pytest.mark.parametrize("method", [method for method in START_METHODS if method != "fork"])
def test_workers_are_kept_until_close(method):
    with spawned(Calls(pid, 4), multiprocessing_context=method) as loader:
        pids = set(loader)
        next(iter(loader))
        assert set(loader) == pids
    assert not any(map(psutil.pid_exists, pids))


def test_a_setting_brings_back_real_restarts(monkeypatch):
    monkeypatch.setenv("RINGLOADER_RESTART_WORKERS", "1")
    loader = spawned(Calls(pid, 1), num_workers=1)
    assert set(loader) != set(loader)


def test_an_iterable_gives_torchs_batches():
    side_by_side(lambda kind: kind(Stream(5, 2), batch_size=2, multiprocessing_context="spawn"))


class Surroundings(torch.utils.data.Dataset):
    value, reads = 1, 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.reads += 1
        return self.value, self.reads, os.environ.get("A_TEST_VALUE"), os.getcwd()


def test_each_epoch_sees_the_dataset_environment_and_directory_as_they_are(monkeypatch, tmp_path):
    loader = spawned(Surroundings())
    monkeypatch.setenv("A_TEST_VALUE", "set")
    assert list(loader) == [[1, 1, "set", os.getcwd()]] * 2
    loader.dataset.value, loader.collate_fn = 2, list
    monkeypatch.delenv("A_TEST_VALUE")
    monkeypatch.chdir(tmp_path)
    assert list(loader) == [[2, 1, None, os.getcwd()]] * 2


def test_a_loader_for_each_evaluation_does_not_pile_up_workers():
    dataset = Calls(pid, 2)
    loaders = [spawned(dataset) for _ in range(20)]
    assert len({pid for loader in loaders for pid in loader}) == 2


def test_idle_workers_are_bounded(run):
    run("""
        from support import *
        if __name__ == "__main__":
            options = dict(num_workers=1, multiprocessing_context="spawn")
            loaders = [ours(Calls(pid, 1), **options) for _ in range(3)]
            assert len({int(batch) for loader in loaders for batch in loader}) == 3
            assert eventually(lambda: len(multiprocessing.active_children()) == 2)
    """)


opened = None


class LazilyOpened(Calls):
    def __getitem__(self, index):
        global opened
        opened = opened or self.function
        return opened


def test_one_dataset_never_sees_what_another_left_in_a_worker():
    for name in ("training", "validation"):
        assert list(spawned(LazilyOpened(name, 1), num_workers=1)) == [name]


@linux_only  # Torch cannot spawn a lambda.
def test_a_lambda_draws_from_the_workers_own_generators():
    from random import randint

    from numpy.random import rand

    dataset = Calls(lambda index: (randint(0, 999), rand()), 4)
    methods = {ours: "spawn", theirs: "fork"}
    side_by_side(lambda kind: kind(dataset, multiprocessing_context=methods[kind]))


class Counted(Calls):
    pickled = 0

    def __getstate__(self):
        Counted.pickled += 1
        return vars(self)


def test_the_dataset_is_serialised_once():
    assert len(list(spawned(Counted(pid, 4)))) == 4
    assert Counted.pickled == 1


hoard = []


class Hoarder(TensorDataset):
    def __getitem__(self, index):
        hoard.append(self.tensors[0])
        return [float(tensor[-1]) for tensor in hoard]


def test_a_worker_that_holds_on_to_the_datasets_memory_is_restarted():
    with spawned(Hoarder(torch.zeros(1)), num_workers=1) as loader:
        for value, seen in enumerate([[0], [1], [2]]):
            loader.dataset.tensors[0].fill_(value)
            assert list(loader) == [seen]


def test_arrays_of_every_kind_reach_the_workers(tmp_path):
    mapped = np.memmap(tmp_path / "file", np.int32, "w+", shape=(3,))
    items = [np.array(["a", "bc"]), np.ones((3, 2)).T, np.array([{}]), mapped, torch.eye(2)[1]]
    assert_same(list(spawned(items, collate_fn=lambda item: item)), items)


class Synchronised(torch.utils.data.Dataset):
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self.lock, self.queue = context.Lock(), context.Queue()
        self.count, self.raw = context.Value("i"), context.RawArray("i", 4)
        self.shared = torch.zeros(4).share_memory_()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with self.lock:
            self.count.value += 1
        self.raw[index] += 1
        self.shared[index] += 1
        self.queue.put(index)
        return os.getpid()


def test_locks_values_queues_and_shared_tensors_stay_shared():
    dataset = Synchronised()
    loader = spawned(dataset)
    pids = set(loader)
    assert set(loader) == pids
    assert (dataset.count.value, list(dataset.raw), dataset.shared.sum()) == (8, [2] * 4, 8)
    assert sum(dataset.queue.get(timeout=60) for _ in range(8)) == 12
    workers = [psutil.Process(pid) for pid in pids]
    del loader, dataset  # The idle workers would keep all that alive.
    assert eventually(lambda: all(not w.is_running() or w.status() == "zombie" for w in workers))


@linux_only
def test_thousands_of_shared_tensors_draw_a_warning(run):
    done = run("""
        import resource
        from support import *
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
        if __name__ == "__main__":
            items = [torch.ones(1).share_memory_() for _ in range(1000)]
            loader = ours(items, batch_size=500, num_workers=1, multiprocessing_context="spawn")
            assert sum(batch.sum() for batch in loader) == 1000
    """)
    assert "ringloader.SharedList" in done.stderr


def test_lambdas_closures_and_local_classes_work():
    class Local:
        def __init__(self, value):
            self.value = value

    offset = 10
    batches = list(spawned(Calls(lambda index: Local(index + offset), 3)))
    assert [(type(batch), batch.value) for batch in batches] == [(Local, 10 + n) for n in range(3)]


NOTEBOOK = """
import collections, ringloader
Item = collections.namedtuple("Item", "value")
class Trouble(Exception): pass
class Items:
    def __len__(self): return 2
    def __getitem__(self, index):
        if index: raise Trouble
        return Item(scale)
for scale in (1, 2):
    iterator = iter(ringloader.DataLoader(Items(), num_workers=1, multiprocessing_context="spawn"))
    batch = next(iterator)
    assert type(batch) is Item and batch.value == scale
    try: next(iterator)
    except Trouble: print("caught")
"""


def test_classes_defined_in_a_notebook_work(run):
    assert run([sys.executable, "-c", NOTEBOOK]).stdout.split() == ["caught"] * 2


def test_a_scripts_own_classes_go_by_name_unless_they_are_under_its_guard(run):
    done = run("""
        import ringloader
        class Items(list):
            def __getitem__(self, index):
                return __name__
        if __name__ == "__main__":
            def shout(name):
                return name.upper()
            options = dict(num_workers=1, batch_size=None, multiprocessing_context="spawn")
            print(*ringloader.DataLoader(Items([0]), collate_fn=lambda x: shout(x), **options))
    """)
    assert (done.stdout, done.stderr) == ("__MP_MAIN__\n", "")


def test_what_cannot_be_sent_is_named():
    dataset = Calls(pid, 2)
    dataset.parts = {"guard": threading.Lock()}
    with pytest.raises(TypeError, match=r"cannot send dataset\.parts\['guard'\].*lock"):
        iter(spawned(dataset))


class Unloadable(Calls):
    def __setstate__(self, state):
        raise FileNotFoundError("no such index")


def test_a_dataset_that_fails_to_unpickle_is_named():
    with pytest.raises(FileNotFoundError, match=r"(?s)unpickling the dataset.*no such index"):
        list(spawned(Unloadable(pid, 1), num_workers=1))


@pytest.mark.parametrize(
    ("guard", "cause"),
    [
        ("True", 'under `if __name__ == "__main__":`'),
        ("__name__ == '__main__' or 1 / 0", "It was starting. A spawned worker imports"),
    ],
)
def test_a_worker_that_cannot_import_the_script_is_explained(run, guard, cause):
    program = f"""
        import ringloader
        if {guard}:
            list(ringloader.DataLoader([1], num_workers=1, multiprocessing_context="spawn"))
    """
    assert cause in run(program, check=False).stderr.splitlines()[-1]


initialised = False


def only_once(worker):
    global initialised
    assert not initialised
    initialised = True


def test_a_worker_init_fn_that_cannot_run_twice_gets_a_real_restart():
    options = {"num_workers": 1, "worker_init_fn": only_once, "multiprocessing_context": "spawn"}
    side_by_side(lambda kind: kind(Calls(noisy, 3), **options))


class Scaled(Calls):
    scale = None

    def __getitem__(self, index):
        return self.scale[0] * index, draws()


@pytest.mark.parametrize("seed_per_batch", [False, True])
@pytest.mark.parametrize("method", START_METHODS[:2])
def test_a_change_warns_once_and_refresh_sends_it(method, seed_per_batch):
    def four_epochs(change):
        seed_everything()
        dataset = Scaled(None, 4)
        dataset.scale = [1]
        options = {"persistent_workers": True, "shuffle": True, "seed_per_batch": seed_per_batch}
        with spawned(dataset, multiprocessing_context=method, num_workers=1, **options) as loader:
            return [change(loader, epoch) or list(loader) for epoch in range(4)]

    def change(loader, epoch):
        loader.dataset.scale[0] = epoch + 1
        if epoch == 3:
            loader.refresh()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        unchanged = four_epochs(lambda loader, epoch: None)
        changed = four_epochs(change)
    (warning,) = [str(item.message) for item in caught if "refresh" in str(item.message)]
    assert "dataset.scale[0] has changed" in warning
    assert changed[:3] == unchanged[:3]
    assert changed[3] == [[4 * value, noise] for value, noise in unchanged[3]]


@linux_only
def test_workers_share_one_copy_through_one_descriptor_and_epochs_reuse_it(run):
    run("""
        import psutil, resource
        from support import *

        def segments():
            maps = [process.memory_maps(grouped=False) for process in (me, *me.children())]
            return sum(m.pss for one in maps for m in one if "memfd" in m.path)

        def inode():
            return max((os.stat(path).st_size, os.stat(path).st_ino) for path in
                       (f"/proc/self/fd/{fd}" for fd in range(128)) if os.path.exists(path)
                       and "memfd" in os.readlink(path) and os.stat(path).st_size < 2**28)

        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
            me = psutil.Process()
            items = [torch.full((2000,), float(index)) for index in range(20_000)]
            options = dict(batch_size=100, multiprocessing_context="spawn")
            loader = ours(items, num_workers=3, **options)
            inodes = set()
            for _ in range(3):
                for count, batch in enumerate(loader):
                    assert batch[0, 0] == 100 * count
                    if count == 190:
                        assert 1 < segments() / 160e6 < 1.1
                        inodes.add(inode())
            assert len(inodes) == 1
    """)
