"""What only a real CUDA device can show. `./dev test-gpu` runs these."""

import collections
import gc
import itertools
import time

import psutil
import pytest
import torch

import ringloader
from support import eventually, linux_only, ours

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

# About 10 ms of a GPU's time, in which a worker can refill a slot many times over.
DELAY_CYCLES = 20_000_000
# About 10 s, which is far longer than anything that a test does meanwhile.
LONG_CYCLES = 1000 * DELAY_CYCLES


class Filled(torch.utils.data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.full((2**18,), float(index)), index


def pinned(**options):
    return ringloader.DataLoader(Filled(), num_workers=2, pin_memory=True, **options)


def all_right(tensors):
    torch.cuda.synchronize()
    return all(bool((tensor == index).all()) for index, tensor in enumerate(tensors))


def test_every_tensor_is_pinned(route):
    loader = pinned()
    assert all(tensor.is_pinned() for batch in loader for tensor in batch)
    assert loader.stats().pin_route == route


def race(loader, stream, part=slice(None)):
    """Drops each batch while its copy is still queued behind other work."""
    copies = []
    for values, _ in loader:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)
            copies.append(values[0, part].to("cuda", non_blocking=True))
    return all_right(copies)


@pytest.mark.parametrize("where", ["default stream", "side stream", "interior slice"])
def test_a_queued_copy_reads_its_own_batch(route, where):
    loader = pinned()
    stream = torch.cuda.Stream() if where == "side stream" else torch.cuda.current_stream()
    assert race(loader, stream, slice(1001, -1001) if where == "interior slice" else slice(None))
    assert loader.stats().pin_route == route


def test_batches_on_the_device_are_safe_on_the_callers_stream(route):
    means = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for values, label in pinned(device="cuda"):
            assert values.is_cuda and label.is_cuda
            torch.cuda._sleep(DELAY_CYCLES)
            means.append(values.double().mean())
    assert all_right(means)


@linux_only
def test_workers_fork_after_the_ring_is_registered(route):
    loader = pinned(multiprocessing_context="fork")
    held = next(iter(loader))[0]
    assert race(loader, torch.cuda.current_stream())
    assert all_right([held.cuda()])


@linux_only
def test_a_forked_worker_reads_the_pinned_batches_of_its_parent(route):
    held = [values for values, _ in itertools.islice(pinned(), 3)]
    assert all_right(list(ours(held, num_workers=1)))


def ring_bytes():
    """The registered chunks are those that are mapped twice."""
    with open("/proc/self/maps") as lines:
        rows = [line.split() for line in lines if "memfd:ringloader" in line]
    sizes = collections.defaultdict(list)
    for span, _, _, _, inode, *_ in rows:
        start, end = (int(address, 16) for address in span.split("-"))
        sizes[inode].append(end - start)
    return sum(mapped[0] for mapped in sizes.values() if len(mapped) > 1)


@pytest.fixture
def direct(monkeypatch):
    """The direct route, and a ring that earlier tests have left."""
    monkeypatch.setenv("RINGLOADER_PIN", "direct")
    eventually(lambda: ring_bytes() == 0)


def start_a_long_kernel():
    """As a pending NCCL receive is. Returns the event of its end."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG_CYCLES)
        return torch.cuda.current_stream().record_event()


@linux_only
def test_a_long_kernel_neither_stalls_the_loop_nor_grows_the_ring(direct):
    ended = start_a_long_kernel()
    for values, label in pinned():
        assert torch.equal(
            values.to("cuda", non_blocking=True).cpu(), label.float().expand_as(values)
        )
    assert 0 < ring_bytes() < 100 * 2**20
    assert not ended.query()
    ended.synchronize()


@linux_only
def test_a_closed_loader_gives_the_ring_back_and_holds_up_no_copy(direct):
    with pinned() as loader:
        held = list(itertools.islice(loader, 9))
        ended = start_a_long_kernel()
    del held
    for _ in range(20):
        time.sleep(0.1)
        assert torch.ones(1).cuda().item() == 1
    assert not ended.query()
    assert eventually(lambda: ring_bytes() == 0)


@linux_only
@pytest.mark.parametrize("dropped", ["before", "during"])
def test_a_capture_survives_the_time_at_which_the_ring_is_given_back(direct, dropped):
    loader, graph = pinned(), torch.cuda.CUDAGraph()
    held = list(loader)
    static = held[3][0].to("cuda", non_blocking=True)
    if dropped == "before":
        held.clear()
    with torch.cuda.graph(graph):
        held.clear()
        doubled = static * 2
        time.sleep(3.5)  # The guard's own thread takes over.
        doubled += 1
    graph.replay()
    assert doubled.unique().tolist() == [7]
    assert eventually(lambda: ring_bytes() == 0)


def test_a_graph_is_captured_in_mid_epoch(route):
    static = torch.zeros(1, 2**18, device="cuda")
    graph, results = torch.cuda.CUDAGraph(), []
    for values, label in pinned(prefetch_factor=20):
        static.copy_(values, non_blocking=True)
        if label == 1:  # While the pin thread is still registering or allocating.
            with torch.cuda.graph(graph):
                del values
                doubled = static * 2
        if label >= 1:
            graph.replay()
        results.append(doubled / 2 if label >= 1 else static.clone())
    assert all_right(results)


def test_many_loaders_leave_nothing_behind(route):
    def census(loaders):
        for _ in range(loaders):
            with pinned(persistent_workers=True) as loader:
                assert all_right([next(iter(loader))[0].to("cuda", non_blocking=True)])
        gc.collect()
        me = psutil.Process()
        return len(me.children()), me.num_threads(), loader.stats().ring_bytes

    before, after = census(5), census(40)
    assert after[0] == before[0]
    assert after[1] <= before[1] + 1
    assert after[2] <= before[2] + 2**25
