"""An epoch goes on with another number of ranks, or another batch size."""

import collections
import contextlib
import itertools
import json
import random
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler

from resumable import Plain, Rewinding, as_stream, resumed, stateful, through_json
from stored import write_states
from support import Calls, identity, linux_only, seed_everything

pytestmark = pytest.mark.filterwarnings("error:The (sampler|dataset) did not")


def job(length, ranks, size, state=None, epoch=0, workers=0, **options):
    """One loader for each rank."""
    loaders = []
    for rank in range(ranks):
        sampler = DistributedSampler(range(length), ranks, rank, **options)
        sampler.set_epoch(epoch)
        batching = {"batch_size": size, "sampler": sampler}
        if size == 3:
            batching = {"batch_sampler": BatchSampler(sampler, size, False)}
        loaders += [stateful(range(length), num_workers=workers, collate_fn=identity, **batching)]
        loaders[-1].load_state_dict(state or {})
    return loaders


def steps(loaders, count=None):
    """The samples of each step. It fails unless all ranks have as many batches."""
    batches = [list(itertools.islice(iter(loader), count)) for loader in loaders]
    return [sorted(itertools.chain(*step)) for step in zip(*batches, strict=True)]


@pytest.mark.parametrize("seed", range(40))
def test_each_sample_comes_once_over_several_changes_in_one_epoch(seed):
    pick = random.Random(seed).choice
    length, drop_last, sizes = pick([5, 41, 48]), pick([False, True]), pick([[3], [1, 2, 4]])
    seen, state, most_ranks = [], None, 1
    for count in [pick([0, 1, 2, 3]), pick([0, 1, 2]), pick([0, 1]), None]:
        ranks, workers = pick([1, 2, 3, 4, 7]), int(seed < 3)
        epoch = 0 if state else 2  # The state has to supply it.
        loaders = job(length, ranks, pick(sizes), state, epoch, workers, drop_last=drop_last)
        new = list(itertools.chain(*steps(loaders, count)))
        seen, most_ranks = seen + new, max(most_ranks, ranks)
        state = through_json(pick(loaders).state_dict())
        if state["position"]["finished"]:
            break
    whole = job(length, 1, 1, epoch=2)[0]
    order = list(whole.sampler)
    assert abs(len(seen) - length) < most_ranks
    assert sorted(seen) == sorted(itertools.islice(itertools.cycle(order), len(seen)))
    for loader in loaders:
        loader.sampler.set_epoch(3) if loader.batch_size else None
        assert list(loader) == list(loader.batch_sampler)


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4), (2, 1), (1, 4)])
@pytest.mark.parametrize("cut", [0, 2, 5])
def test_with_the_same_global_batch_each_step_has_the_same_samples(before, after, cut):
    whole = steps(job(40, before, 8 // before))
    steps(first := job(40, before, 8 // before), cut)
    assert steps(job(40, after, 8 // after, first[-1].state_dict())) == whole[cut:]


def test_a_state_from_the_end_of_an_epoch_goes_on_with_the_next():
    steps(first := job(41, 2, 4))
    assert steps(job(41, 3, 2, first[0].state_dict(), epoch=1)) == steps(job(41, 3, 2, epoch=1))


def test_another_order_is_reported():
    steps(first := job(40, 2, 2), 3)
    with pytest.warns(RuntimeWarning, match="The sampler did not repeat"):
        steps(job(40, 4, 2, first[0].state_dict(), seed=1))


def test_ranks_that_join_one_rank_do_not_share_its_draws():
    def make(rank, ranks):
        sampler = DistributedSampler(range(8), ranks, rank)
        options = {"seed_per_batch": True, "num_workers": 0, "collate_fn": identity}
        return stateful(Calls(lambda _: random.random(), 8), sampler=sampler, **options)

    next(iter(alone := make(0, 1)))
    one, other = (resumed(lambda rank=rank: make(rank, 2), alone.state_dict()) for rank in (0, 1))
    assert next(iter(one)) != next(iter(other))


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_goes_on_with_other_sizes(version):
    state, batches = write_states.read(version)["shuffle", 2, "middle"]
    loader = stateful(write_states.SETUPS["shuffle"]()[0], shuffle=True, batch_size=None)
    loader.load_state_dict(state)
    assert list(loader) == list(itertools.chain(*batches))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["shuffle", "generator", "replacement"])
@pytest.mark.parametrize("cuts", [(0, 1), (2, 2), (7, 1)])
def test_one_process_goes_on_with_another_batch_size(kind, workers, cuts):
    def make(size):
        generator = None if kind == "shuffle" else torch.Generator().manual_seed(5)
        sampler = RandomSampler(range(70), kind == "replacement", generator=generator)
        options = {"num_workers": workers, "collate_fn": identity, "generator": generator}
        return stateful(range(70), batch_size=size, sampler=sampler, **options)

    seed_everything()
    loader = make(8)
    expected = [list(itertools.chain(*loader)) for _ in range(2)]
    seen, state = [], {}
    for size, count in [(8, cuts[0]), (3, cuts[1]), (3, 1), (5, None)]:
        seed_everything(99 if state else 0)
        (loader := make(size)).load_state_dict(state)
        seen += itertools.chain(*itertools.islice(iter(loader), count))
        state = through_json(loader.state_dict())
    assert [seen, list(itertools.chain(*loader))] == expected


def test_a_sampler_with_an_order_of_its_own_needs_the_same_batch_size():
    state = stateful(range(7), sampler=Rewinding(), batch_size=2).state_dict()
    with pytest.raises(ValueError, match="batch_size=2"):
        stateful(range(7), sampler=Rewinding(), batch_size=3).load_state_dict(state)


class Shard(IterableDataset):
    def __init__(self, world_size):
        self.world_size = world_size

    def __iter__(self):
        return iter(range(0, 8, self.world_size))


@pytest.mark.parametrize("is_told", [False, True])
def test_a_streams_state_from_another_number_of_ranks_is_refused(is_told, monkeypatch):
    def make(ranks):
        monkeypatch.setenv("WORLD_SIZE", "4" if is_told else str(ranks))
        return stateful(Shard(ranks) if is_told else as_stream(Plain), num_workers=0)

    next(iter(loader := make(2)))
    with pytest.raises(ValueError, match=r"2 ranks.*now 1"):
        make(1).load_state_dict(loader.state_dict())


NODE = """
    import json, os, sys, time
    from pathlib import Path
    import torch.distributed as dist

    folder, node = Path(sys.argv[1]), os.environ["NODE"]
    if os.environ["WORLD_SIZE"] == "1" and not (folder / "may die").exists():
        time.sleep(600)  # The agent starts it again once the other node has joined.
    sys.path.insert(0, sys.argv[2])
    from train_elastic import train

    dist.init_process_group("gloo")
    for step, (epoch, numbers) in enumerate(train(folder, 2)):
        with (folder / f"{node}.log").open("a") as log:
            print(json.dumps([epoch, dist.get_world_size(), numbers]), file=log)
        if step == 4 and dist.get_world_size() == 2:
            dist.barrier()
            if node == "second":
                (folder / "may die").touch()
                time.sleep(600)
"""


def kill_tree(agent):
    if agent.poll() is None:
        root = psutil.Process(agent.pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        agent.wait()


@linux_only
def test_the_example_goes_on_under_torchrun_when_one_of_two_nodes_is_killed(
    script, environment, tmp_path
):
    pytest.importorskip("sklearn")
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    python, program = script(NODE)
    command = [python, "-m", "torch.distributed.run", "--nnodes=1:2", "--nproc-per-node=1"]
    command += ["--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}"]
    command += ["--local-addr=127.0.0.1"]
    arguments = [program, tmp_path, Path(__file__).parents[3] / "examples"]
    output = tmp_path / "output"
    with contextlib.ExitStack() as stack:
        log, agents = stack.enter_context(output.open("w")), []
        for node in ("first", "second"):
            timing = f"--rdzv-conf=is_host={node == 'first'},last_call_timeout=1"
            variables = {**environment, "NODE": node, "GLOO_SOCKET_IFNAME": "lo"}
            options = {"env": variables, "stdout": log, "stderr": log}
            agents.append(subprocess.Popen([*command, timing, *arguments], **options))
            stack.callback(kill_tree, agents[-1])
        while not (tmp_path / "may die").exists():
            assert [agent.poll() for agent in agents] == [None, None], output.read_text()
            time.sleep(0.1)
        kill_tree(agents[1])
        assert agents[0].wait() == 0, output.read_text()
    assert "did not repeat" not in output.read_text()
    lines = "".join((tmp_path / f"{node}.log").read_text() for node in ("first", "second"))
    records = [json.loads(line) for line in lines.splitlines()]
    assert collections.Counter(ranks for _, ranks, _ in records) == {2: 10, 1: 24 + 29}
    for epoch in range(2):
        seen = [number for one, _, numbers in records if one == epoch for number in numbers]
        assert sorted(seen) == list(range(1797))
