"""Real training jobs, killed in mid-run and started again."""

import json
import os
import signal
import socket

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from resumable import stateful
from support import linux_only, seed_everything

pytestmark = linux_only
SAMPLES, EPOCHS = 16, 3


def log_batch(folder, rank, batch):
    with (folder / f"rank{rank}.log").open("a") as log:
        log.write(f"{batch.tolist()}\n")


def read_log(folder, rank):
    return [json.loads(line) for line in (folder / f"rank{rank}.log").read_text().splitlines()]


def die_together():
    if dist.is_initialized():
        dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def lightning_job(folder, devices, kill_at):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            if self.global_step == kill_at:
                die_together()
            log_batch(folder, self.global_rank, batch)
            return (self.weight * batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    lightning.seed_everything(0)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, every_n_train_steps=1, save_last=True, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        callbacks=[saver],
        accelerator="cpu",
        devices=devices,
        strategy="ddp_fork" if devices > 1 else "auto",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = stateful(range(SAMPLES), batch_size=2, shuffle=True, num_workers=1)
    trainer.fit(Model(), loader, ckpt_path="last")


def lightning_jobs(folder, devices, kills):
    """Each job is a forked process, since importing Lightning takes longer than all of them."""
    import lightning  # noqa: F401

    for name, kill_at in [("whole", None), *(("killed", step) for step in [*kills, None])]:
        (folder / name).mkdir(exist_ok=True)
        if (child := os.fork()) == 0:
            lightning_job(folder / name, devices, kill_at)
            os._exit(0)
        assert (os.waitpid(child, 0)[1] == 0) == (kill_at is None)


@pytest.mark.frameworks
@pytest.mark.parametrize(("devices", "kills"), [(1, [3, 16]), (2, [2, 8])])
def test_lightning_jobs_resume_in_an_epoch_and_at_its_end(
    run, environment, tmp_path, devices, kills
):
    pytest.importorskip("lightning")
    environment.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    done = run(f"""
        from pathlib import Path
        from test_resume_jobs import *
        lightning_jobs(Path({str(tmp_path)!r}), {devices}, {kills})
    """)
    assert "did not repeat" not in done.stderr
    for rank in range(devices):
        whole = read_log(tmp_path / "whole", rank)
        assert len(whole) == EPOCHS * SAMPLES // 2 // devices
        assert read_log(tmp_path / "killed", rank) == whole


def torchrun_job(folder, kill_at):
    """The recipe of docs/resume.md."""
    dist.init_process_group("gloo")
    seed_everything()
    rank, sampler = dist.get_rank(), DistributedSampler(range(SAMPLES))
    loader = stateful(range(SAMPLES), batch_size=2, sampler=sampler, num_workers=1)
    path, first_epoch = folder / f"loader{rank}.pt", 0
    if path.exists():
        first_epoch, state = torch.load(path, weights_only=True)
        loader.load_state_dict(state)
    for epoch in range(first_epoch, EPOCHS):
        sampler.set_epoch(epoch)
        for batch in loader:
            log_batch(folder, rank, batch)
            torch.save((epoch, loader.state_dict()), path)
            if len(read_log(folder, rank)) == kill_at:
                die_together()
    dist.destroy_process_group()


@pytest.fixture
def torchrun(script, run, environment):
    """Runs a program as two ranks."""
    environment.update(GLOO_SOCKET_IFNAME="lo")

    def torchrun(source):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        python, program = script(source)
        return run([python, "-m", "torch.distributed.run", *options, program], check=False)

    return torchrun


def test_a_torchrun_job_resumes(torchrun, tmp_path):
    program = f"""
        from pathlib import Path
        from test_resume_jobs import *
        torchrun_job(Path({str(tmp_path)!r}), kill_at=6)
    """
    for is_killed in (True, False):
        done = torchrun(program)
        assert (done.returncode != 0) == is_killed, done.stderr
    assert "did not repeat" not in done.stderr
    for rank in range(2):
        sampler, expected = DistributedSampler(range(SAMPLES), 2, rank), []
        for epoch in range(EPOCHS):
            sampler.set_epoch(epoch)
            expected += torch.tensor(list(sampler)).view(-1, 2).tolist()
        assert read_log(tmp_path, rank) == expected


def accelerate_job(dispatches):
    """A dispatcher loads on rank 0, for all ranks."""
    import accelerate

    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatches)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    first, second = (
        accelerator.prepare(stateful(range(SAMPLES), batch_size=2, num_workers=1)) for _ in range(2)
    )
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    rest = [batch.tolist() for batch in batches]
    second.load_state_dict(state)
    assert [batch.tolist() for batch in second] == rest
    assert len(rest) == 3


@pytest.mark.frameworks
def test_two_ranks_resume_under_accelerate(torchrun):
    pytest.importorskip("accelerate")
    done = torchrun("""
        import ringloader
        from test_resume_jobs import *
        ringloader.patch()
        accelerate_job(dispatches=False)
        accelerate_job(dispatches=True)
        dist.destroy_process_group()
    """)
    assert done.returncode == 0, done.stderr
    assert "did not repeat" not in done.stderr
