"""What the stand-in for CUDA can observe of the CUDA build of torch. `./dev test-cuda-mock` runs
these. They prove nothing about a GPU."""

import contextlib
import ctypes
import dataclasses
import gc
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from ringloader import CachedDataset, patch
from ringloader._check import pinning as pinning_checks
from ringloader._check.outcome import Failed
from ringloader._placement.move import mover_to
from support import Calls, eventually, is_large, large, ours

cuda = ctypes.CDLL(None) if sys.platform == "linux" else None
pytestmark = pytest.mark.skipif(not hasattr(cuda, "stand_in_waits"), reason="it is not preloaded")


@pytest.fixture(autouse=True)
def behave():
    """The device is busy, so a copy reads its source only when something waits for it."""

    def behave(refuses=False, blind=False):
        cuda.stand_in_behave(refuses, blind, False, True)

    behave()
    before = cuda.stand_in_violations()
    yield behave
    cuda.stand_in_behave(False, False, False, False)
    cuda.stand_in_long_kernel(False)
    assert cuda.stand_in_violations() == before


@contextlib.contextmanager
def capturing_on(stream):
    handle = ctypes.c_void_p(stream.cuda_stream)
    cuda.stand_in_capture(handle, True)
    with torch.cuda.stream(stream):
        yield
    cuda.stand_in_capture(handle, False)


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *arguments).result()


def is_registered(tensor):
    return bool(cuda.stand_in_is_registered(ctypes.c_void_p(tensor.data_ptr())))


def registered_bytes():
    return cuda.stand_in_registered_bytes()


@pytest.fixture
def direct(monkeypatch):
    """The direct route, and a ring that earlier tests have left."""
    monkeypatch.setenv("RINGLOADER_PIN", "direct")
    gc.collect()
    eventually(lambda: registered_bytes() == 0)


def all_right(copies):
    cuda.stand_in_synchronize()
    return all(is_large(copy.cpu(), index) for index, copy in enumerate(copies))


def test_the_stand_in_catches_an_unguarded_copy():
    source = large(0).pin_memory()
    copy = source.to("cuda", non_blocking=True)
    source.fill_(1)
    assert not all_right([copy])


@pytest.mark.parametrize("where", ["current stream", "side stream", "other device"])
def test_a_dropped_batch_outlives_its_copy(route, where):
    loader = ours(Calls(large, 60), pin_memory=True)
    device = "cuda:1" if where == "other device" else "cuda"
    with torch.cuda.stream(torch.cuda.Stream() if where == "side stream" else None):
        assert all_right([batch.to(device, non_blocking=True) for batch in loader])
    assert loader.stats().pin_route == route


def test_that_race_is_lost_when_the_guard_sees_nothing(behave, monkeypatch):
    monkeypatch.setenv("RINGLOADER_PIN", "direct")
    behave(blind=True)
    loader = ours(Calls(large, 200), pin_memory=True)
    assert not all_right([batch.to("cuda", non_blocking=True) for batch in loader])


def test_the_check_command_runs_the_race_and_its_control(direct):
    assert "all 100" in pinning_checks.check_race("direct")
    assert "were overwritten" in pinning_checks.check_control()


def test_the_check_command_fails_a_guard_that_sees_nothing(direct, behave):
    behave(blind=True)
    with pytest.raises(Failed, match="overwritten before their copy ran"):
        pinning_checks.check_race("direct")


def test_the_check_command_times_both_routes():
    assert re.match(
        r"torch [\d.]+, staged [\d.]+, direct [\d.]+ GB/s", pinning_checks.time_routes()
    )


def a_mebibyte(index):
    return torch.full((2**18,), float(index))


def test_behind_a_long_kernel_further_batches_are_copied(direct):
    cuda.stand_in_long_kernel(True)
    routes = []
    for index, batch in enumerate(ours(Calls(a_mebibyte, 200), pin_memory=True)):
        assert batch.is_pinned() and is_large(batch, index)
        routes.append(is_registered(batch))
    assert all(routes[:50]) and not any(routes[100:])
    assert registered_bytes() < 100 * 2**20


@pytest.mark.parametrize("state", ["idle", "closed", "deleted"])
@pytest.mark.parametrize("dropped_by", ["the main thread", "another thread"])
def test_batches_dropped_after_the_last_next_are_given_back(direct, state, dropped_by):
    loader = ours(Calls(large, 9), pin_memory=True, persistent_workers=True)
    batches = list(loader)
    copies = [batch.to("cuda", non_blocking=True) for batch in batches]
    if state != "idle":
        loader = loader.close() if state == "closed" else None
    assert registered_bytes() > 0
    batches.clear() if dropped_by == "the main thread" else on_another_thread(batches.clear)
    assert eventually(lambda: registered_bytes() == 0)
    assert all_right(copies)


def test_the_ring_is_given_back_while_the_main_thread_sleeps(direct):
    """As it does between the cells of a notebook."""
    loader = ours(Calls(large, 9), pin_memory=True)
    assert len(list(loader)) == 9
    on_another_thread(eventually, lambda: registered_bytes() == 0)


def test_batches_dropped_in_a_capture_wait_for_its_end(direct):
    with ours(Calls(large, 9), pin_memory=True) as loader:
        batches = list(loader)
    with capturing_on(torch.cuda.Stream()):
        del batches
        time.sleep(0.6)
        assert registered_bytes() > 0
    assert eventually(lambda: registered_bytes() == 0)


def test_closing_a_loader_unregisters_nothing_behind_a_long_kernel(direct):
    loader = ours(Calls(large, 9), pin_memory=True)
    assert len(list(loader)) == 9
    cuda.stand_in_long_kernel(True)
    loader.close()
    assert eventually(cuda.stand_in_waiting_threads) and registered_bytes() > 0
    cuda.stand_in_long_kernel(False)
    assert eventually(lambda: registered_bytes() == 0)


def test_a_forked_worker_reads_the_pinned_batches_of_its_parent(route):
    batches = list(ours(Calls(large, 3), pin_memory=True))
    assert [batch[0, 0, -1].item() for batch in ours(batches, num_workers=1)] == [0, 1, 2]


def labelled(index):
    return {"image": large(index), "label": index, "name": "x", "ids": [index, 1]}


def test_only_the_direct_route_hands_out_the_ring(route):
    for batch in ours(Calls(labelled, 6), pin_memory=True):
        assert is_registered(batch["image"]) == (route == "direct")
        assert batch["label"].is_pinned() and not is_registered(batch["label"])


@dataclasses.dataclass
class Record:
    values: torch.Tensor


class PassesKeywordsOn:
    def __init__(self, rows):
        self.rows = rows

    def to(self, *arguments, **keywords):
        return PassesKeywordsOn([row.to(*arguments, **keywords) for row in self.rows])


def record_of(rows):
    return Record(rows[0])


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("collate", [torch.stack, pack_sequence, PassesKeywordsOn, record_of])
def test_no_copy_to_the_device_blocks_the_loop(route, collate, pin_memory):
    before = cuda.stand_in_waits(), cuda.stand_in_pageable_copies()
    batches = list(ours(Calls(large, 6), collate_fn=collate, device="cuda", pin_memory=pin_memory))
    assert len(batches) == 6
    assert (cuda.stand_in_waits(), cuda.stand_in_pageable_copies()) == before


def test_batches_on_the_device_are_safe_on_the_callers_stream(route):
    with torch.cuda.stream(torch.cuda.Stream()):
        copies = [batch.clone() for batch in ours(Calls(large, 60), device="cuda")]
    assert all_right(copies)


def test_without_workers_the_first_batch_waits_for_the_work_that_made_it():
    def download(_):
        return large(7).to("cuda:1").to("cpu", non_blocking=True)

    with torch.cuda.device(1):  # Nothing has been moved to this one yet.
        (batch,) = ours([0], collate_fn=download, num_workers=0, device="cuda")
        mover_to(batch.device)._stream.synchronize()  # The copy runs as soon as it may.
        assert is_large(batch.cpu(), 7)


def test_a_stream_that_was_once_current_may_be_destroyed():
    handle = ctypes.c_void_p()
    cuda.cudaStreamCreateWithPriority(ctypes.byref(handle), 0, 0)
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        assert all_right(list(ours(Calls(large, 3), device="cuda")))
    cuda.cudaStreamDestroy(handle)
    assert all_right(list(ours(Calls(large, 3), device="cuda")))


def test_a_thread_loads_while_a_stream_that_was_once_current_is_capturing():
    batches, stream = iter(ours(Calls(large, 5), device="cuda")), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        seen = [next(batches)]
    with capturing_on(stream):
        on_another_thread(seen.extend, batches)
    assert len(seen) == 5 and all_right(seen)


def test_what_an_object_hides_is_safe_on_each_stream_that_reads_it():
    streams, copies = [torch.cuda.Stream(), torch.cuda.Stream()], []
    batches = iter(ours(Calls(large, 30), collate_fn=PassesKeywordsOn, device="cuda"))
    for index in range(30):
        with torch.cuda.stream(streams[index % 2]):
            copies.append(next(batches).rows[0].clone())
    assert all_right(copies)


class DrawsOnTheDevice:
    """It moves a generator on as a kernel's launch would."""

    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 4

    def __getitem__(self, index):
        generator = self.generator or torch.cuda.default_generators[0]
        generator.set_offset(generator.get_offset() + 4)
        return generator.get_offset()


@pytest.mark.parametrize("private", [False, True])
def test_the_cache_notices_draws_on_the_device(private):
    torch.cuda.init()
    cached = CachedDataset(DrawsOnTheDevice(torch.Generator("cuda") if private else None))
    with pytest.raises(RuntimeError, match="draws from the random generator"):
        [cached[index] for index in range(4)]


def test_a_refused_registration_gives_pinned_batches_and_one_warning(behave, monkeypatch):
    monkeypatch.setenv("RINGLOADER_PIN", "direct")
    behave(refuses=True)
    rows = [torch.full((2**24,), 0.0), large(1)]  # The first needs a chunk that is not registered.
    with pytest.warns(UserWarning, match="CUDA_ERROR_NOT_SUPPORTED") as caught:
        batches = list(ours(rows, pin_memory=True))
    assert sum("copying" in str(warning.message) for warning in caught) == 1
    assert all(batch.is_pinned() for batch in batches) and all_right(batches)


@pytest.mark.filterwarnings("ignore:ringloader pins batches by copying")
def test_an_iterator_that_moves_to_another_thread_stays_safe(route):
    batches = iter(ours(Calls(large, 60), pin_memory=True))
    copies = [next(batches).to("cuda", non_blocking=True)]
    rest = (batch.to("cuda", non_blocking=True) for batch in batches)
    on_another_thread(copies.extend, rest)
    assert len(copies) == 60 and all_right(copies)


def test_a_rank_opens_no_other_device_and_exits_in_silence_in_mid_epoch(route):
    program = """if True:
        import ctypes, torch, ringloader
        torch.cuda.set_device(1)
        batches = iter(ringloader.DataLoader(torch.ones(99, 9999), num_workers=1, pin_memory=True))
        assert next(batches).is_pinned()
        assert not ctypes.CDLL(None).stand_in_is_active(0)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("kernel_ends", [True, False])
def test_an_exit_waits_for_the_guard_to_leave_the_driver_but_not_for_good(kernel_ends):
    program = f"""if True:
        import atexit, ctypes, os, threading, time, torch, ringloader
        cuda = ctypes.CDLL(None)
        atexit.register(lambda: print(cuda.stand_in_waiting_threads()))
        os.environ["RINGLOADER_PIN"] = "direct"
        cuda.stand_in_long_kernel(True)
        list(ringloader.DataLoader(torch.ones(4, 9999), num_workers=1, pin_memory=True))
        while not cuda.stand_in_waiting_threads():
            time.sleep(0.01)
        if {kernel_ends}:
            ending = threading.Timer(0.3, cuda.stand_in_long_kernel, [False])
            ending.daemon = True
            ending.start()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n" if kernel_ends else "1\n", "")


def stats_of_steps(device_ms, workers, load_seconds=0.05):
    """Each step only queues its work, so the loop spends its time in next()."""
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    loader = ours(Calls(lambda _: time.sleep(load_seconds) or 0, 6), num_workers=workers)
    waits = cuda.stand_in_waits()
    cuda.stand_in_compute(stream, device_ms)
    for _ in loader:
        cuda.stand_in_compute(stream, device_ms)
    assert cuda.stand_in_waits() == waits
    eventually(torch.cuda.current_stream().query)
    return loader.stats()


@pytest.mark.parametrize("workers", [0, 1])
def test_waiting_costs_nothing_while_the_device_is_busy(workers):
    idle, busy = stats_of_steps(0, workers), stats_of_steps(1000, workers, 0.3)
    assert idle.device_busy_seconds == 0 and "holds the loop back" in idle.verdict
    assert busy.device_busy_seconds >= busy.wait_seconds - busy.start_seconds > 1
    assert "the device is still busy" in busy.verdict and "device was busy" in str(busy)
    assert workers or "keeps up" in busy.verdict


def test_only_the_part_of_a_wait_after_the_device_ran_dry_counts():
    stats = stats_of_steps(100, 0, 0.3)
    assert 0.2 < stats.device_busy_seconds < 0.7 and "holds the loop back" in stats.verdict


def test_the_device_is_not_asked_during_a_capture():
    stream = torch.cuda.Stream()
    loader = ours(Calls(lambda _: time.sleep(0.01) or 0, 3), num_workers=0)
    cuda.stand_in_compute(ctypes.c_void_p(stream.cuda_stream), 500)
    with capturing_on(stream):
        list(loader)
    assert loader.stats().device_busy_seconds == 0


def test_a_dataset_of_cuda_tensors_gets_no_workers():
    loader = torch.utils.data.DataLoader(Calls(int, 2))
    loader.dataset.table = torch.ones(3).cuda()
    with patch(num_workers=2), pytest.warns(UserWarning, match="dataset.table is a CUDA tensor"):
        assert len(list(loader)) == 2 and loader.num_workers == 0
