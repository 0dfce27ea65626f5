"""A batch is never overwritten while anything can read it, and holds no more than itself."""

import gc
import io
import os
import queue
import threading
import weakref

import pytest
import torch
from torch.utils.data import default_collate

from support import Calls, eventually, is_large, large, linux_only, ours, side_by_side


def after_sharing(tensor):
    array = tensor.numpy()
    tensor.share_memory_()
    return tensor, array


HOLDS = {
    "view": (lambda batch: batch[0, 5:], lambda held: held),
    "numpy": (lambda batch: batch.numpy(), lambda held: held),
    "dlpack": (torch.to_dlpack, torch.from_dlpack),
    "storage": (lambda batch: batch.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "share_memory_": (after_sharing, lambda held: held[1]),
}


@pytest.mark.parametrize("way", HOLDS)
def test_a_batch_stays_intact_while_it_is_held(way):
    hold, read = HOLDS[way]
    loader = ours(Calls(large, 40))
    held = [hold(batch) for batch in loader]
    gc.collect()
    for batch in loader:
        batch.zero_()
    loader.close()
    assert all(is_large(read(item), index) for index, item in enumerate(held))


def test_gradients_are_right_for_a_loss_summed_over_an_epoch():
    def gradient(loader):
        weight = torch.ones(10_000, requires_grad=True)
        sum((batch * weight).sum() for batch in loader).backward()
        return weight.grad

    side_by_side(lambda kind: kind(Calls(large, 50)), gradient)


def pair(index):
    return large(index), large(index)


def test_an_edit_of_one_tensor_does_not_disturb_autograd_or_saving_of_another():
    first, second = next(iter(ours(Calls(pair, 1))))
    loss = (first * torch.ones(1, requires_grad=True)).sum()
    second.add_(1)
    loss.backward()
    torch.save(first, file := io.BytesIO())
    assert file.tell() < 1.1 * first.nbytes


class Mixer:
    """A collate_fn that keeps its last batch, and edits it when the next one comes."""

    last = None

    def __call__(self, samples):
        if self.last is not None:
            assert is_large(self.last, samples[0][0] - 1)
            self.last.fill_(-1)
        self.last = default_collate(samples)
        return self.last


def test_a_worker_and_the_loop_cannot_change_each_others_batch():
    loader = ours(Calls(large, 30), num_workers=1, collate_fn=Mixer())
    assert all(is_large(batch, index) for index, batch in enumerate(list(loader)))
    assert len([batch.zero_() for batch in loader]) == 30


def image_and_label(index):
    return torch.full((2**20,), float(index)), torch.full((5000,), index), index


@pytest.mark.parametrize("part", [1, 2])
def test_keeping_one_part_of_each_batch_does_not_keep_the_rest(run, part):
    done = run(f"""
        from support import *
        from test_lifetime import image_and_label
        if __name__ == "__main__":
            loader = ours(Calls(image_and_label, 150))
            kept = [batch[{part}] for batch in loader]
            assert all(is_large(label, index) for index, label in enumerate(kept))
            print(loader.stats().ring_bytes)
    """)
    assert int(done.stdout) < 80 * 2**20  # The images add up to 600 MiB.


class Reusing(Calls):
    """Large samples whose memory the dataset goes on writing, which torch's batches show."""

    def __init__(self, way):
        self.way, self.length, self.memory = way, 6, torch.zeros(20_000)

    def __getitem__(self, index):
        self.memory += 1
        if self.way == "fresh, but uneven":
            fresh = self.memory.clone()
            return {"a": fresh.double() if index % 3 == 2 else fresh, "b": fresh.numpy().copy()}
        if self.way == "fresh, in other containers":
            return (tuple, list)[index % 2]([self.memory.clone(), self.memory.numpy().copy()])
        if self.way == "array":
            return [self.memory.numpy()[:], torch.from_numpy(self.memory.numpy())]
        if self.way == "storage":
            return torch.empty(0).set_(self.memory.untyped_storage()), index
        self.memory, older = self.memory.clone(), self.memory
        older += 100
        return self.memory.detach()


@linux_only  # Under spawn, torch shares that memory between its workers.
@pytest.mark.parametrize(
    "way", ["fresh, but uneven", "fresh, in other containers", "array", "storage", "edited later"]
)
def test_samples_are_moved_to_the_slot_early_only_where_nobody_can_tell(way):
    side_by_side(lambda kind: kind(Reusing(way), batch_size=3), list)


def test_a_batch_may_be_dropped_on_another_thread():
    batches, results = queue.Queue(), []

    def check():
        results.extend(is_large(*item) for item in iter(batches.get, None))

    thread = threading.Thread(target=check)
    thread.start()
    for index, batch in enumerate(ours(Calls(large, 200))):
        batches.put((batch, index))
    batches.put(None)
    thread.join()
    assert results == [True] * 200


@linux_only
def test_a_forked_child_reads_its_inherited_batch_and_runs_loaders_of_its_own(capfd):
    loader = ours(Calls(large, 30), persistent_workers=True)
    iterator = iter(loader)
    held = [next(iterator) for _ in range(3)]
    go, release = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.read(go, 1)
            right = all(is_large(batch, index) for index, batch in enumerate(held))
            with pytest.raises(RuntimeError, match="belongs to the process that forked"):
                next(iterator)
            del held, iterator
            gc.collect()
            right &= all(is_large(batch, index) for index, batch in enumerate(loader))
            loader.close()
            os._exit(0 if right else 1)
        finally:
            os._exit(2)
    del held
    assert all(is_large(batch, index) for index, batch in enumerate(iterator, 3))
    os.write(release, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert all(is_large(batch, index) for index, batch in enumerate(loader))
    assert capfd.readouterr().err == ""


class OwnsItsIterator(Calls):
    def begin(self):
        self.iterator = iter(ours(self, shuffle=True))
        return self.iterator._workers


@linux_only
def test_an_iterator_in_a_cycle_through_its_sampler_is_collected():
    dataset = OwnsItsIterator(large, 100)
    workers, alive = dataset.begin(), weakref.ref(dataset)
    del dataset
    gc.collect()
    assert alive() is None
    assert eventually(lambda: not any(worker.is_alive() for worker in workers))


@linux_only
def test_thousands_of_batches_and_tensors_fit_a_low_descriptor_limit(run):
    run("""
        import resource
        from support import *
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        batches = list(ours(Calls(lambda index: torch.full((2**17,), float(index)), 3000)))
        assert all(is_large(batch, index) for index, batch in enumerate(batches))
        del batches
        wide = ours(Calls(lambda index: [torch.full((3,), index)] * 500, 60), batch_size=2)
        assert [int(batch[499][0, 0]) for batch in list(wide)] == list(range(0, 60, 2))
        assert wide.stats().ring_bytes <= 256 * 2**20
    """)


def mapping_of(tensor):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return line
    return ""


def hundred_megabytes(index):
    return torch.full((25_000_000,), float(index))


@linux_only
def test_large_batches_arrive_in_the_ring_and_not_in_dev_shm():
    with ours(Calls(hundred_megabytes, 3), num_workers=1) as loader:
        for index, batch in enumerate(loader):
            assert is_large(batch, index)
            assert "memfd:ringloader" in mapping_of(batch)


@linux_only
def test_default_collate_inside_a_users_collate_fn_writes_into_the_slot():
    loader = ours(Calls(large, 2), collate_fn=lambda samples: mapping_of(default_collate(samples)))
    assert "memfd:ringloader" in next(iter(loader))


@linux_only
def test_steady_state_opens_maps_and_faults_nothing(run):
    run("""
        import psutil
        from support import *

        def census(processes):
            counts = []
            for process in processes:
                with open(f"/proc/{process.pid}/stat") as file:
                    faults = int(file.read().rpartition(")")[2].split()[7])
                with open(f"/proc/{process.pid}/maps") as file:
                    counts.append((process.num_fds(), file.read().count("memfd"), faults))
            return np.array(counts)

        dataset = Calls(lambda index: torch.full((2**18,), 1.0), 400)
        loader = ours(dataset, batch_size=4, persistent_workers=True)
        for _ in range(3):
            assert sum(1 for _ in loader) == 100
        processes = [psutil.Process(), *psutil.Process().children()]
        before = census(processes)
        assert sum(1 for _ in loader) == 100
        grown = census(processes) - before
        assert not grown[:, :2].any(), grown
        assert grown[:, 2].sum() < 5000, grown  # The samples alone have 100,000 pages.
    """)
