"""Resuming under Lightning's Trainer. `./dev test-lightning` runs the whole sweep."""

import configparser
import importlib
import io
import lzma
import os
import pickle
import re
from pathlib import Path

import lightning_runs
import pytest
import torch
from lightning_runs import ALL_MOMENTS, CASES, USUAL_MOMENTS, Case, fit, shuffled, sweep

import ringloader
from support import linux_only

ROOT = Path(__file__).parents[3]
STORED = Path(__file__).parents[1] / "stored"
IS_WHOLE = bool(os.environ.get("RINGLOADER_LIGHTNING_SWEEP"))
PACKAGE = os.environ.get("RINGLOADER_LIGHTNING_SWEEP") or "lightning.pytorch"
FEW = ["max_steps", "stream_accumulation", "validation", "reloaded", "two_streams_max_size_cycle"]

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module", autouse=True)
def lightning():
    module = pytest.importorskip(PACKAGE)
    with lightning_runs.entry_points_read_once(PACKAGE):
        yield module


@pytest.mark.parametrize("case", CASES if IS_WHOLE else FEW)
def test_a_run_resumes_from_every_step(case, tmp_path):
    sweep(PACKAGE, case, tmp_path, *((ALL_MOMENTS, 3) if IS_WHOLE else (USUAL_MOMENTS, 5)))


@pytest.mark.parametrize("case", ["validation", "validation_workers"])
def test_a_validation_draws_as_in_the_whole_run(case, tmp_path):
    moments = ["on_validation_batch_end", "on_train_epoch_end"]
    whole = fit(PACKAGE, case, tmp_path, moments=moments)
    for path, done in list(whole.due.items())[:3]:
        assert fit(PACKAGE, case, tmp_path, path).seen == whole.seen[done:]


@pytest.fixture
def two_ranks(script, run, environment, tmp_path):
    environment.update(GLOO_SOCKET_IFNAME="lo")

    def two_ranks(call):
        python, program = script(f"""
            from test_lightning import *
            with lightning_runs.entry_points_read_once(PACKAGE):
                folder = Path({str(tmp_path)!r})
                {call}
            torch.distributed.destroy_process_group()
        """)
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        return run([python, *launch, "--nproc-per-node=2", program])

    return two_ranks


DDP = {"devices": 2, "strategy": "ddp"}


def on_two_ranks(folder):
    for case in CASES if IS_WHOLE else ["tape"]:
        sweep(PACKAGE, case, folder / case, USUAL_MOMENTS, 5, **DDP)
    whole = fit(PACKAGE, "shuffled", folder / "whole", moments=USUAL_MOMENTS, **DDP)
    torch.save(whole, folder / f"whole{torch.distributed.get_rank()}.pt")
    check_collecting()


def check_collecting():
    from ringloader._frameworks.lightning import ranks

    rank, large = torch.distributed.get_rank(), bytes(range(256)) * 40_000
    assert ranks.collect((rank, large), "large", rank, 2)[-1] == (1, large)
    if rank == 0:  # As after an exception on this rank alone.
        ranks.PATIENCE = 0.1
        with pytest.warns(RuntimeWarning, match="rank 0 alone"):
            assert ranks.collect("own", "alone", 0, 2) == ["own"]


@linux_only
@pytest.mark.timeout(1200)
def test_two_ranks_resume_from_their_own_states_and_one_rank_from_theirs(two_ranks, tmp_path):
    two_ranks("on_two_ranks(folder)")
    wholes = [torch.load(tmp_path / f"whole{rank}.pt", weights_only=False) for rank in (0, 1)]
    sampler = torch.utils.data.DistributedSampler(range(8), 1, 0)
    CASES["alone"] = Case(lambda _: ringloader.StatefulDataLoader(range(8), 2, sampler=sampler))
    try:
        rest = fit(PACKAGE, "alone", tmp_path, next(iter(wholes[0].due)), max_epochs=1).seen
    finally:
        del CASES["alone"]
    assert [index for _, index, _ in rest] == [2, 3]
    due = [sample for whole in wholes for sample in whole.seen[1][2][0]]
    assert sorted(sample for _, _, [samples] in rest for sample in samples) == sorted(due)


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_end"])
def test_a_run_that_stopped_in_an_epoch_goes_on_with_the_rest(tmp_path, hook):
    whole = fit(PACKAGE, "max_steps", tmp_path)
    *_, last = fit(PACKAGE, "max_steps", tmp_path, moments=[hook], max_steps=6).due
    assert fit(PACKAGE, "max_steps", tmp_path, last).seen == whole.seen[6:]


def test_other_data_is_refused_in_an_epoch_and_taken_up_after_it(tmp_path, monkeypatch):
    inside, *_, after = fit(PACKAGE, "shuffled", tmp_path, moments=USUAL_MOMENTS, max_epochs=1).due
    monkeypatch.setitem(CASES, "shuffled", Case(lambda _: shuffled(12)))
    with pytest.raises(ValueError, match="does not fit"):
        fit(PACKAGE, "shuffled", tmp_path, inside)
    with pytest.raises(RuntimeWarning, match="without its state"):
        fit(PACKAGE, "shuffled", tmp_path, after)
    assert len(fit(PACKAGE, "shuffled", tmp_path, after, warns=True).seen) == 2 * 6


@pytest.mark.filterwarnings("ignore", "error::RuntimeWarning")
def test_the_tuner_leaves_the_run_as_it_is_with_torchs_loader(lightning, tmp_path):
    boring = importlib.import_module(f"{PACKAGE}.demos.boring_classes")

    def seen_with(kind):
        seen = []

        class Model(boring.BoringModel):
            lr, batch_size = 0.1, 2

            def train_dataloader(self):
                return kind(torch.arange(8.0)[:, None].repeat(1, 32), batch_size=self.batch_size)

            def on_train_batch_start(self, batch, index):
                seen.append((self.current_epoch, index, batch[:, 0].tolist()))

        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(
            max_epochs=2, accelerator="cpu", limit_val_batches=0, default_root_dir=tmp_path, **quiet
        )
        tuner, model = importlib.import_module(f"{PACKAGE}.tuner").Tuner(trainer), Model()
        tuner.scale_batch_size(model, max_trials=1)
        tuner.lr_find(model, num_training=3)
        trainer.fit(model)
        return seen

    assert seen_with(ringloader.StatefulDataLoader) == seen_with(torch.utils.data.DataLoader)


class Extended(ringloader.StatefulDataLoader):
    def __iter__(self):
        yield from super().__iter__()

    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class Wrapper:
    def __init__(self, loader):
        self.loader = loader
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __iter__(self):
        return iter(self.loader)


def beside_torchdatas(_):
    foreign = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    return [foreign(range(6), 2), shuffled(6), torch.utils.data.DataLoader([7] * 3)]


@pytest.mark.parametrize(
    "case",
    [
        Case(lambda _: Extended(range(6), 2, True)),
        Case(lambda _: Wrapper(shuffled(6))),
        Case(beside_torchdatas, mode="max_size_cycle"),
    ],
    ids=["subclass", "wrapper", "foreign"],
)
def test_other_classes_of_loaders_resume(tmp_path, monkeypatch, case):
    monkeypatch.setitem(CASES, "other", case)
    whole = fit(PACKAGE, "other", tmp_path, moments=USUAL_MOMENTS, max_epochs=2)
    for path, done in whole.due.items():
        assert fit(PACKAGE, "other", tmp_path, path, max_epochs=2).seen == whole.seen[done:]


def samples(seen):
    return [parts for _, _, parts in seen]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_the_checkpoints_of_each_release_resume(tmp_path, release):
    """Those of 0.1.0 do not hold the generator of later shuffles."""
    data = lzma.decompress((STORED / f"lightning_{release}.pt.xz").read_bytes())
    for case, checkpoint, due, released in torch.load(io.BytesIO(data))[:: 1 if IS_WHOLE else 3]:
        (path := tmp_path / "stored.ckpt").write_bytes(checkpoint)
        seen = fit(PACKAGE, case, tmp_path, path).seen
        assert [batch[:2] for batch in seen] == [batch[:2] for batch in due]
        rest = sum(epoch == due[0][0] and index >= due[0][1] > 0 for epoch, index, _ in due)
        assert samples(seen[:rest]) == samples(released[:rest])
        if samples(released) == samples(due) or (release != "0.1.0" and not CASES[case].mode):
            assert seen == due


def test_a_checkpoint_of_a_later_format_is_refused(tmp_path):
    path, *_ = fit(PACKAGE, "shuffled", tmp_path, moments=USUAL_MOMENTS, max_epochs=1).due
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["ringloader"]["format"] += 1
    torch.save(checkpoint, path)
    with pytest.raises(ValueError, match="upgrade ringloader"):
        fit(PACKAGE, "shuffled", tmp_path, path)


def test_the_callback_can_be_pickled(lightning):
    """The strategies that spawn send it to each rank."""
    callbacks = lightning.Trainer(logger=False, accelerator="cpu").callbacks
    ours = next(one for one in callbacks if type(one).__module__.startswith("ringloader"))
    assert isinstance(ours, lightning.Callback)
    assert type(pickle.loads(pickle.dumps(ours))) is type(ours)


def test_a_run_without_our_loaders_imports_only_the_callback(run, tmp_path):
    done = run(f"""
        import sys, torch, {PACKAGE} as lightning
        from {PACKAGE}.demos.boring_classes import BoringModel
        options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer = lightning.Trainer(max_steps=1, accelerator="cpu", **options)
        trainer.fit(BoringModel())
        trainer.save_checkpoint({str(tmp_path / "plain.ckpt")!r})
        print(*sorted(name for name in sys.modules if name.startswith("ringloader")))
    """)
    imported = done.stdout.splitlines()[-1]
    assert imported == "ringloader ringloader._frameworks ringloader._frameworks.lightning"
    assert "ringloader" not in torch.load(tmp_path / "plain.ckpt")


@pytest.mark.skipif(not (ROOT / "pyproject.toml").is_file(), reason="it needs the checkout")
def test_a_checkout_has_the_entry_points_of_the_package():
    checkout = configparser.ConfigParser()
    checkout.read(ROOT / "python" / "ringloader_checkout-0.dist-info" / "entry_points.txt")
    project = (ROOT / "pyproject.toml").read_text()
    declared = re.findall(r'entry-points\."(.+)"\]\nringloader = "(.+)"', project)
    assert len(declared) == 2
    assert [(group, checkout[group]["ringloader"]) for group in checkout.sections()] == declared
