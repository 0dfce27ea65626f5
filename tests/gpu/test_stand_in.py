"""What the stand-in for CUDA can observe of the CUDA build of torch. `./dev test-cuda-mock` runs
these. They prove nothing about a GPU."""

import contextlib
import ctypes
import dataclasses
import subprocess
import sys
import threading

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from ringloader._placement.move import mover_to
from support import Calls, is_large, large, ours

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
    assert cuda.stand_in_violations() == before


@contextlib.contextmanager
def capturing_on(stream):
    handle = ctypes.c_void_p(stream.cuda_stream)
    cuda.stand_in_capture(handle, True)
    with torch.cuda.stream(stream):
        yield
    cuda.stand_in_capture(handle, False)


def is_registered(tensor):
    return bool(cuda.stand_in_is_registered(ctypes.c_void_p(tensor.data_ptr())))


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
        thread = threading.Thread(target=seen.extend, args=[batches])
        thread.start()
        thread.join()
    assert len(seen) == 5 and all_right(seen)


def test_what_an_object_hides_is_safe_on_each_stream_that_reads_it():
    streams, copies = [torch.cuda.Stream(), torch.cuda.Stream()], []
    batches = iter(ours(Calls(large, 30), collate_fn=PassesKeywordsOn, device="cuda"))
    for index in range(30):
        with torch.cuda.stream(streams[index % 2]):
            copies.append(next(batches).rows[0].clone())
    assert all_right(copies)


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
    thread = threading.Thread(target=copies.extend, args=[rest])
    thread.start()
    thread.join()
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
