"""Small Lightning runs that record their batches, and a sweep that resumes from each checkpoint."""

import contextlib
import functools
import importlib.metadata
import logging
import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils.data import IterableDataset

from ringloader import StatefulDataLoader


class Stream(IterableDataset):
    """It has no length, and each rank has its own samples."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        return iter(range(100 * rank, 100 * rank + self.length))


class Tape(Stream):
    """Its state is the rank's own next sample, and goes on from one epoch to the next."""

    next = None

    def __iter__(self):
        self.next = self.next or next(super().__iter__())
        while True:
            self.next += 1
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return 100 * index + torch.randint(100, ()).item()


def shuffled(length=8, **options):
    return StatefulDataLoader(range(length), 2, shuffle=True, **options)


def stream(length=6, **options):
    return StatefulDataLoader(Stream(length), 2, **options)


def noisy_validation(**options):
    return torch.utils.data.DataLoader(Noisy(), 4, **options)


def kept_validation():
    return noisy_validation(num_workers=1, persistent_workers=True)


def two_shuffled(_):
    return [shuffled(8), shuffled(4)]


def two_streams(_):
    return [stream(4), stream(10)]


class Case(NamedTuple):
    loaders: Callable  # It is given the epoch.
    options: dict | None = None  # Of the Trainer.
    mode: str | None = None  # Of the CombinedLoader.
    validates: Callable | None = None  # It gives the validation loader.
    draws: bool = False  # Whether each step draws from torch's generator, as dropout does.


WORKERS = {"num_workers": 1}
CASES = {
    "shuffled": Case(lambda _: shuffled()),
    "max_steps": Case(lambda _: shuffled(), {"max_epochs": -1, "max_steps": 10}),
    "stream": Case(lambda _: stream()),
    "accumulation": Case(lambda _: shuffled(10), {"accumulate_grad_batches": 2}),
    "stream_accumulation": Case(lambda _: stream(10), {"accumulate_grad_batches": 2}),
    "limit": Case(lambda _: shuffled(16), {"limit_train_batches": 3}),
    "share": Case(lambda _: shuffled(16), {"limit_train_batches": 0.5}),
    "tape": Case(lambda _: StatefulDataLoader(Tape(1), 2), {"limit_train_batches": 3}),
    "endless": Case(lambda _: stream(10**12), {"limit_train_batches": 3}),
    "generator": Case(lambda _: shuffled(generator=torch.Generator().manual_seed(1))),
    "dropout": Case(lambda _: StatefulDataLoader(Noisy(), 2, shuffle=True), draws=True),
    "validation": Case(lambda _: shuffled(), validates=noisy_validation),
    "validations": Case(lambda _: shuffled(), {"val_check_interval": 2}, None, noisy_validation),
    "stream_validation": Case(lambda _: stream(), validates=noisy_validation),
    "validation_workers": Case(lambda _: shuffled(6), validates=kept_validation),
    "reloaded": Case(
        lambda epoch: shuffled(4 + 4 * epoch), {"reload_dataloaders_every_n_epochs": 1}
    ),
    "reloaded_rarely": Case(lambda _: shuffled(4), {"reload_dataloaders_every_n_epochs": 2}),
    "workers": Case(lambda _: shuffled(4, persistent_workers=True, **WORKERS)),
    "stream_workers": Case(lambda _: stream(4, **WORKERS)),
    **{
        f"{loaders.__name__}_{mode}": Case(loaders, mode=mode)
        for loaders in (two_shuffled, two_streams)
        for mode in ("max_size_cycle", "max_size", "min_size")
    },
}


@contextlib.contextmanager
def entry_points_read_once(package):
    """Each Trainer would read those of all installed packages, which takes longer than its run."""
    connector = importlib.import_module(f"{package}.trainer.connectors.callback_connector")
    registry = importlib.import_module(connector._load_external_callbacks.__module__)
    cached = functools.cache(importlib.metadata.entry_points)
    with (
        mock.patch.object(importlib.metadata, "entry_points", cached),
        mock.patch.object(registry, "entry_points", cached, create=True),
    ):
        yield


class Stopped(Exception):
    pass


class Outcome(NamedTuple):
    seen: list  # The epoch, the index and the samples of each batch.
    weight: float
    due: dict  # For each checkpoint, how many of the batches seen are not due again.


def fit(package, case, folder, resume=None, moments=(), fails_at=None, warns=False, **options):
    """Saves a checkpoint in each hook that `moments` names, and one if the run fails."""
    lightning = importlib.import_module(package)
    case, seen, due, stepped = CASES[case], [], {}, [0]

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))

        def train_dataloader(self):
            loaders = case.loaders(self.current_epoch)
            return lightning.utilities.CombinedLoader(loaders, case.mode) if case.mode else loaders

        def training_step(self, batch, index):
            if len(seen) == fails_at:
                raise Stopped
            parts = [
                part.tolist() for part in (batch if case.mode else [batch]) if part is not None
            ]
            seen.append((self.current_epoch, index, parts))
            if case.draws:
                torch.rand(1)
            return (self.weight - sum(map(sum, parts))).square()

        def on_before_optimizer_step(self, optimizer):
            stepped[0] = len(seen)

        def validation_step(self, batch):
            pass

        def val_dataloader(self):
            return case.validates()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def saving(hook):
        def save(self, trainer, *_, **__):
            if not trainer.sanity_checking:
                path = folder / f"{hook}-{len(due)}.ckpt"
                trainer.save_checkpoint(path)
                due[path] = stepped[0]

        return save

    hooks = {hook: saving(hook) for hook in [*moments, "on_exception"]}
    quiet = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
    options = {"max_epochs": 3, **dict.fromkeys(quiet, False), **(case.options or {}), **options}
    torch.manual_seed(1 if resume else 0)
    for name in (package, "lightning.fabric", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[type("Saver", (lightning.Callback,), hooks)()],
        limit_val_batches=1.0 if case.validates else 0,
        **options,
    )
    model = Model()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("ignore" if warns else "error", RuntimeWarning)
        try:
            trainer.fit(model, ckpt_path=resume)
        except Stopped:
            assert fails_at is not None
    return Outcome(seen, model.weight.item(), due)


USUAL_MOMENTS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
ALL_MOMENTS = (
    *USUAL_MOMENTS,
    *["on_train_start", "on_train_batch_start", "on_validation_batch_start", "on_train_end"],
)


def sweep(package, case, folder, moments=USUAL_MOMENTS, stride=1, **options):
    """Resumes from each checkpoint of a run, and from a checkpoint of each resumed run. `stride`
    thins out the second resumes and the exceptions."""

    def check(path, done, name, moments=()):
        rest = fit(package, case, folder / name, path, moments, **options)
        assert rest.seen == whole.seen[done:], (case, path, rest.seen, whole.seen[done:])
        assert rest.weight == whole.weight, (case, path)
        return rest

    whole = fit(package, case, folder, moments=moments, **options)
    assert len(whole.due) > 3
    for number, (path, done) in enumerate(whole.due.items()):
        is_twice = number % stride == 0
        rest = check(path, done, path.stem, USUAL_MOMENTS if is_twice else ())
        for second, more in list(rest.due.items())[number // stride % 3 :][:1]:
            check(second, done + more, "second")
    for step in range(0, len(whole.seen), stride):
        failed = fit(package, case, folder / f"failed-{step}", fails_at=step, **options)
        [(path, done)] = failed.due.items()
        check(path, done, "recovered")
