"""Each framework's real package, on the ring and on torch's loader."""

import contextlib
import gc
import itertools
import multiprocessing
import socket

import psutil
import pytest
import torch

import ringloader
from ringloader._workers.runner import EpochRunner
from support import (
    Calls,
    Stream,
    assert_same,
    identity,
    linux_only,
    ours,
    seed_everything,
    side_by_side,
    theirs,
    two_epochs,
)

# The frameworks' own advice is of no interest, but ringloader's warnings are RuntimeWarnings.
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.filterwarnings("ignore", "error::RuntimeWarning"),
]


@pytest.fixture
def delivered(monkeypatch):
    """Gets an entry for each batch that comes through the ring, whoever built the loader."""
    entries, original = [], EpochRunner.fill

    def counted(self):
        original(self)
        if not self.ready[0].exhausted:
            entries.append(None)

    monkeypatch.setattr(EpochRunner, "fill", counted)
    return entries


@pytest.fixture
def check_patch(delivered):
    def check(work):
        results = []
        for context in (contextlib.nullcontext, ringloader.patch):
            assert not delivered
            seed_everything()
            with context():
                results.append(work())
        assert delivered
        assert_same(*results)

    return check


def regression(index):
    features = torch.rand(4) + index / 10
    return features, features.sum(0, keepdim=True)


def lightning_model():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return (self.linear(batch[0]) - batch[1]).square().mean()

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def predict_step(self, batch):
            return self.linear(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Model()


def lightning_run(kind, **settings):
    import lightning

    seed_everything()
    model = lightning_model()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet, **settings)
    loaders = [kind(Calls(regression, 16), batch_size=4, shuffle=mix) for mix in (True, False)]
    trainer.fit(model, *loaders)
    scores = trainer.validate(model, loaders[1], verbose=False)
    return dict(model.state_dict()), scores, trainer.predict(model, loaders[1])


def test_lightning_fits_validates_and_predicts(delivered):
    pytest.importorskip("lightning")
    assert_same(lightning_run(ours), lightning_run(theirs))
    assert len(delivered) >= 4 * 6


def test_fabric(delivered):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
    side_by_side(lambda kind: fabric.setup_dataloaders(kind(Calls(regression, 8), shuffle=True)))
    assert len(delivered) == 16
    wrapper = fabric.setup_dataloaders(ours(range(3)))
    assert len(list(wrapper)) == ringloader.stats(wrapper).batches


@linux_only
def test_lightning_with_two_ranks(run, environment):
    pytest.importorskip("lightning")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    done = run("""
        import sys
        from test_frameworks import *
        original, rings = EpochRunner.start, []
        EpochRunner.start = lambda *arguments: rings.append(original(*arguments))
        results = [lightning_run(kind, devices=2, strategy="ddp") for kind in (ours, theirs)]
        assert_same(*results)
        assert len(rings) >= 6 and len(results[0][2]) == 2
        sys.stdout.write("<same>")
    """)
    assert done.stdout.count("<same>") == 2


def test_accelerate(check_patch):
    accelerate = pytest.importorskip("accelerate")

    def work():
        loader = theirs(Calls(regression, 10), batch_size=3, shuffle=True)
        prepared = accelerate.Accelerator(cpu=True).prepare(loader)
        return list(prepared), list(prepared)

    check_patch(work)


def prepare(loader):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(loader)


def test_keywords_survive_accelerates_prepare():
    def epochs(wrap, **options):
        seed_everything()
        loader = wrap(ours(Calls(regression, 8), shuffle=True, seed_per_batch=True, **options))
        return two_epochs(loader), ringloader.stats(loader).batches

    with ringloader.patch():
        assert_same(epochs(prepare), epochs(identity, num_workers=1))
        fragile = prepare(ours(Calls(lambda n: 1 // n, 4), batch_size=2, max_bad_samples=1))
        with pytest.warns(RuntimeWarning, match="index 0 is left out"):
            assert [len(batch) for batch in fragile] == [1, 2]
            assert ringloader.profile(fragile, batches=1).batches == 1


@pytest.mark.parametrize("seedable", [False, True])
@pytest.mark.parametrize("stop", [0, 2, 4, 5])  # An epoch has four batches.
def test_a_prepared_stateful_loader_saves_and_resumes(tmp_path, stop, seedable):
    accelerate = pytest.importorskip("accelerate")

    def start():
        seed_everything()
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=seedable)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        options = {"batch_size": 2, "shuffle": True, "seed_per_batch": True}
        loader = ours(Calls(regression, 8), kind=ringloader.StatefulDataLoader, **options)
        prepared = accelerator.prepare(loader)
        return accelerator, (batch for _ in range(3) for batch in prepared)

    with ringloader.patch():
        accelerator, batches = start()
        list(itertools.islice(batches, stop))
        accelerator.save_state(tmp_path)
        expected = list(itertools.islice(batches, 6))
        accelerator, batches = start()
        accelerator.load_state(tmp_path)
        assert_same(list(itertools.islice(batches, 6)), expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_prepared_stateful_loader_resumes_a_stream(workers):
    def make():
        seed_everything()
        kind = ringloader.StatefulDataLoader
        return prepare(ours(Stream(6, 6), kind=kind, batch_size=2, num_workers=workers))

    with ringloader.patch():
        first = make()
        batches = iter(first)
        next(batches)
        state = first.state_dict()
        expected = [batch[0] for batch in batches]
        second = make()
        second.load_state_dict(state)
        assert_same([batch[0] for batch in second], expected)


def test_skip_first_batches_takes_over_a_loaded_state():
    accelerate = pytest.importorskip("accelerate")

    def make():
        return prepare(ours(range(6), kind=ringloader.StatefulDataLoader, num_workers=0))

    with ringloader.patch():
        list(itertools.islice(first := make(), 2))
        (second := make()).load_state_dict(first.state_dict())
        assert torch.cat(list(accelerate.skip_first_batches(second, 2))).tolist() == [2, 3, 4, 5]
        assert torch.cat(list(second)).tolist() == list(range(6))


def test_use_stateful_dataloader_still_loads_torchdatas_states():
    accelerate = pytest.importorskip("accelerate")
    pytest.importorskip("torchdata")

    def make(kind):
        config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        return accelerator.prepare(kind(range(6), num_workers=0))

    list(itertools.islice(first := make(theirs), 2))
    with ringloader.patch():
        (second := make(ours)).load_state_dict(first.state_dict())
        assert torch.cat(list(second)).tolist() == [2, 3, 4, 5]


def mask_some(rows):
    labels = torch.tensor([row["input_ids"] for row in rows])
    masked = torch.rand(labels.shape) < 0.5
    return {"input_ids": labels.masked_fill(masked, 0), "labels": labels.masked_fill(~masked, -100)}


def masked_model_weights(folder, checkpoint=None, **settings):
    transformers = pytest.importorskip("transformers")
    seed_everything()
    rows = [{"input_ids": row} for row in torch.randint(1, 20, (16, 6)).tolist()]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=20, intermediate_size=8, **sizes)
    )
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, num_train_epochs=3, save_steps=2, **quiet, **settings
    )
    trainer = transformers.Trainer(model, arguments, mask_some, rows)
    trainer.train(checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dataloader_num_workers": 2},
        {"dataloader_num_workers": 2, "dataloader_persistent_workers": True},
    ],
)
def test_the_trainer_resumes_to_the_same_weights(tmp_path, settings):
    with ringloader.patch(seed_per_batch=True):
        whole = masked_model_weights(tmp_path, **settings)
        for checkpoint in (6, 4):  # Inside the second epoch, and at the end of the first.
            assert torch.equal(masked_model_weights(tmp_path, checkpoint, **settings), whole)


def test_the_trainer_does_not_without_seed_per_batch(tmp_path):
    whole = masked_model_weights(tmp_path, dataloader_num_workers=1)
    assert not torch.equal(masked_model_weights(tmp_path, 6, dataloader_num_workers=1), whole)


def trainer_in(folder):
    transformers = pytest.importorskip("transformers")
    datasets = pytest.importorskip("datasets")
    rows = {"input_ids": torch.randint(20, (16, 5)).tolist(), "labels": [0, 1] * 8}
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=20, intermediate_size=8, **sizes)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=2,
        dataloader_num_workers=2,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict(rows)
    model = transformers.BertForSequenceClassification(config)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)


def test_the_hugging_face_trainer(check_patch, tmp_path):
    def work():
        trainer = trainer_in(tmp_path)
        trainer.train()
        return dict(trainer.model.state_dict()), trainer.evaluate()["eval_loss"]

    check_patch(work)


@linux_only
def test_fifty_evaluations_leave_memory_and_processes_flat(delivered, tmp_path, request):
    default = multiprocessing.get_start_method()
    request.addfinalizer(lambda: multiprocessing.set_start_method(default, force=True))
    multiprocessing.set_start_method("fork", force=True)  # Each evaluation has new workers.
    me, trainer = psutil.Process(), trainer_in(tmp_path)

    def census(evaluations):
        for _ in range(evaluations):
            trainer.evaluate()
        gc.collect()
        return len(me.children()), me.num_fds(), me.memory_info().rss

    with ringloader.patch():
        before, after = census(5), census(50)
    assert len(delivered) == 2 * 55
    assert after[0] <= before[0]
    assert after[1] <= before[1] + 16  # The last workers may still be leaving.
    assert after[2] - before[2] < 16 * 2**20


def encode(rows):
    transformers = pytest.importorskip("transformers")
    return transformers.BatchEncoding(torch.utils.data.default_collate(rows))


def test_hugging_face_datasets_and_batch_encodings(check_patch):
    datasets = pytest.importorskip("datasets")

    def work():
        data = datasets.Dataset.from_dict({"x": [[n, n] for n in range(12)]}).with_format("torch")
        stream = data.to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=4)
        loaders = [theirs(source, batch_size=2, collate_fn=encode) for source in (data, stream)]
        return [list(loader) for loader in loaders]

    check_patch(work)


def test_monai(check_patch):
    monai = pytest.importorskip("monai")

    def work():
        volumes = [
            monai.data.MetaTensor(torch.rand(1, 20, 20, 20), meta={"n": n}) for n in range(6)
        ]
        noise = monai.transforms.RandGaussianNoise(prob=1).set_random_state(1)
        loader = monai.data.DataLoader(monai.data.Dataset(volumes, noise), 2, batch_size=2)
        return [(batch, batch.meta["n"], batch.affine) for batch in loader]

    check_patch(work)


def test_monais_threads_stay_with_torch():
    monai = pytest.importorskip("monai")
    context = monai.data.thread_buffer._ProcessThreadContext()
    loader = ours([torch.ones(1)] * 4, multiprocessing_context=context, device="meta")
    with pytest.MonkeyPatch.context() as restore:  # A worker that is a thread changes these.
        restore.setattr(torch.utils.data._utils.worker, "_worker_info", None)
        restore.setattr(torch.utils.data._utils.signal_handling, "_set_worker_signal_handlers", int)
        assert [batch.is_meta for batch in loader] == [True] * 4
    assert loader.stats().batches == 0


def test_pyg(check_patch):
    geometric = pytest.importorskip("torch_geometric")

    def work():
        graphs = [
            geometric.data.Data(torch.rand(n, 900), torch.randint(n, (2, 7))) for n in range(2, 10)
        ]
        loader = geometric.loader.DataLoader(graphs, batch_size=3, shuffle=True, num_workers=2)
        return [(batch.to_dict(), batch[0].x) for batch in loader]

    check_patch(work)


def test_fastai(check_patch):
    load = pytest.importorskip("fastai.data.load")
    samples = [regression(index) for index in range(10)]
    check_patch(
        lambda: list(
            load.DataLoader(samples, bs=3, num_workers=2, shuffle=True, after_item=identity)
        )
    )


def check_diagnosis(wrapper, batches):
    with ringloader.patch():
        list(wrapper)
    assert ringloader.stats(wrapper).batches == batches
    assert len(ringloader.compare(wrapper, [0], batches=2).trials) == 1
    return [step.name for step in ringloader.profile(wrapper).steps]


def test_timm(check_patch):
    data = pytest.importorskip("timm.data")
    fake = pytest.importorskip("torchvision").datasets.FakeData

    def make():
        options = {"is_training": True, "num_workers": 2, "device": torch.device("cpu")}
        return data.create_loader(fake(12, (3, 40, 40)), (3, 32, 32), 4, **options)

    check_patch(lambda: list(make()))
    assert "RandomResizedCropAndInterpolation" in check_diagnosis(make(), 3)


def test_webdataset(check_patch, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    shards = [str(tmp_path / f"{shard}.tar") for shard in range(2)]
    for shard in shards:
        with open(shard, "wb") as file, webdataset.TarWriter(file) as writer:
            for number in range(4):
                writer.write({"__key__": str(number), "cls": number})

    def make():
        samples = webdataset.WebDataset(shards, shardshuffle=False).decode().to_tuple("cls")
        return webdataset.WebLoader(samples.batched(2), batch_size=None, num_workers=2).unbatched()

    check_patch(lambda: list(make()))
    assert "tar_file_iterator" in check_diagnosis(make(), 4)


@pytest.mark.parametrize("workers", [0, 1])
def test_fastais_loader_has_stats_and_needs_no_workers(workers):
    load = pytest.importorskip("fastai.data.load")
    loader = load.DataLoader(list(range(4)), bs=2, num_workers=workers)
    with ringloader.patch(seed_per_batch=True, max_bad_samples=1):
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert ringloader.stats(loader).batches == 2
