"""What needs CUDA and a process of its own: exits, forks and process-wide state."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

import support
from support import linux_only

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture
def run(tmp_path):
    """Runs `body` as a program, which must succeed in silence."""

    def run(body, definitions=""):
        main = textwrap.indent(textwrap.dedent(body), "    ")
        program = tmp_path / "program.py"
        program.write_text(
            f"import torch, warnings, ringloader\n{textwrap.dedent(definitions)}\n"
            f"if __name__ == '__main__':{main}"
        )
        path = filter(None, [os.path.dirname(support.__file__), os.getenv("PYTHONPATH")])
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
        command = [sys.executable, "-W", "ignore:This DataLoader will create", program]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout

    return run


@pytest.mark.kernels
@pytest.mark.parametrize("ending", ["", "del moved, pinned"])
def test_an_exit_with_copies_queued_is_silent(run, route, ending):
    run(f"""
        rows = torch.ones(99, 2**18)
        moved = iter(ringloader.DataLoader(rows, num_workers=1, device="cuda"))
        pinned = iter(ringloader.DataLoader(rows, num_workers=1, pin_memory=True))
        for _ in range(9):
            torch.cuda._sleep(200_000_000)
            next(moved), next(pinned).cuda(non_blocking=True)
        {ending}
    """)


@pytest.mark.kernels
def test_the_default_device_may_be_cuda(run):
    run("""
        rows = list(torch.arange(6.0).repeat(9999, 1).T.clone())
        torch.set_default_device("cuda")
        for kind in (ringloader.DataLoader, ringloader.StatefulDataLoader):
            for options in ({}, {"seed_per_batch": True}, {"device": "cuda"}, {"pin_memory": True}):
                for workers in (0, 1):
                    options.update(num_workers=workers, generator=torch.Generator("cuda"))
                    loader = kind(rows, 2, shuffle=True, **options)
                    if kind is ringloader.StatefulDataLoader:
                        next(iter(loader))
                        loader.load_state_dict(loader.state_dict())
                        assert len(list(loader)) == 2
                    assert sorted(torch.cat(list(loader))[:, -1].tolist()) == list(range(6))
    """)


@linux_only
def test_forked_workers_and_their_checks_leave_what_is_on_the_device_alone(run):
    run(
        """
        warnings.filterwarnings("ignore", ".*prefetch_next_epoch")  # It cannot watch the device.
        options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
        wrappers = ringloader.CachedDataset, ringloader.ThreadedDataset
        for kind in (ringloader.DataLoader, ringloader.StatefulDataLoader):
            for dataset in (HoldsAModel(), *(wrap(HoldsAModel()) for wrap in wrappers)):
                for extra in ({}, {"seed_per_batch": True, "prefetch_next_epoch": True}):
                    loader = kind(dataset, 2, pin_memory=True, **options, **extra)
                    for _ in range(3):
                        assert torch.cat(list(loader)).tolist() == list(range(6))
                        getattr(loader, "state_dict", dict)()
        """,
        """
        class HoldsAModel:
            def __init__(self):
                self.model = torch.nn.Linear(3, 3).cuda()
                self.table, self.generator = torch.ones(3).cuda(), torch.Generator("cuda")
            def __len__(self):
                return 6
            def __getitem__(self, index):
                return index
        """,
    )


@pytest.mark.kernels
@pytest.mark.parametrize("generator", ["None", "torch.Generator('cuda')"])
def test_the_cache_does_not_freeze_draws_on_the_device(run, generator):
    run(
        f"""
        cached = ringloader.CachedDataset(Noise({generator}))
        try:
            first, second = ([cached[index].item() for index in range(6)] for _ in "ab")
        except RuntimeError as error:
            assert "random" in str(error), error
        else:
            assert first != second
        """,
        """
        class Noise:
            def __init__(self, generator):
                self.generator = generator
            def __len__(self):
                return 6
            def __getitem__(self, index):
                return torch.rand((), device="cuda", generator=self.generator).cpu()
        """,
    )


def test_spawned_workers_that_used_the_device_end_with_their_epoch(run):
    run(
        """
        from support import eventually, is_gone, ours
        loader = ours(OnTheDevice(), num_workers=1, multiprocessing_context="spawn")
        for _ in range(2):
            (pid,) = {batch.item() for batch in loader}
            assert eventually(lambda: is_gone(pid))
        """,
        """
        import os
        class OnTheDevice:
            def __len__(self):
                return 2
            def __getitem__(self, index):
                return torch.tensor(os.getpid(), device="cuda").item()
        """,
    )


@pytest.mark.kernels
@linux_only
def test_spawned_workers_send_tensors_that_are_on_the_device(run):
    """Torch may warn, as a process ends, that others still hold its tensors."""
    run("""
        import os
        os.dup2(1, 2)
        values = torch.arange(6.0, device="cuda")
        loader = ringloader.DataLoader(values, 2, num_workers=1, multiprocessing_context="spawn")
        for _ in range(2):
            assert [item for batch in loader for item in batch.tolist()] == values.tolist()
            values += 1
            torch.cuda.synchronize()
    """)
