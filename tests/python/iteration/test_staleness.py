"""The warning that persistent workers hold an old value is never false, and never raises."""

import pathlib
import random
import warnings
import weakref

import pytest
import torch

import ringloader
from support import QUICK, START_METHODS, ours


class Settings(dict):
    __slots__ = ()
    __getattr__ = dict.get


class Touchy:
    def __getattribute__(self, name):
        raise SystemError(name)

    def __repr__(self):
        raise SystemError


class Flip:
    """Keeps its last draw, as the transforms of MONAI and albumentations do."""

    def __init__(self):
        self.strength, self._do_transform, self.params, self.angle = 1, True, {}, 0.0

    def __call__(self, in_worker):
        self._do_transform, self.angle = in_worker, random.random()
        self.params = {} if in_worker else {"flipped": True}


class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.file, self.transforms, self.cache, self.dropped = None, [Flip()], {}, None
        self.root, self.names, self.weights = pathlib.Path("a"), list(range(100)), torch.ones(3)
        self._epoch, self.state = 0, {"size": 1, "reads": 0}

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "dropped"}

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.file = self.file or object()
        self.cache[index] = self.dropped = index
        self.state["reads"] += 1
        self.transforms[0](torch.utils.data.get_worker_info() is not None)
        return index


def warnings_after(change, dataset=None, method=QUICK):
    dataset = dataset or Photos()
    options = {"persistent_workers": True, "multiprocessing_context": method, "num_workers": 1}
    with ours(dataset, batch_size=None, **options) as loader:
        list(loader)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                change(dataset)
                assert list(loader) == [0, 1, 2, 3]
    return [str(item.message).split()[0] for item in caught if "refresh" in str(item.message)]


@pytest.mark.parametrize("method", START_METHODS[:2])
def test_looking_at_a_sample_or_setting_equal_values_does_not_warn(method):
    def change(dataset):
        dataset[0]
        dataset.root, dataset.names = pathlib.Path("a"), list(range(100))
        dataset.transforms = [Flip()]

    assert warnings_after(change, method=method) == []


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("dataset._epoch", lambda dataset: setattr(dataset, "_epoch", 1)),
        ("dataset.root", lambda dataset: setattr(dataset, "root", pathlib.Path("b"))),
        ("dataset.names", lambda dataset: dataset.names.reverse()),
        ("dataset.state['size']", lambda dataset: dataset.state.update(size=2)),
        (
            "dataset.transforms[0].strength",
            lambda dataset: vars(dataset.transforms[0]).update(strength=2),
        ),
    ],
)
def test_a_real_change_among_scratch_warns_once(path, change):
    assert warnings_after(lambda dataset: (dataset[0], change(dataset))) == [path]


@pytest.mark.skipif(QUICK != "fork", reason="spawned workers see in-place edits")
def test_an_edit_of_a_tensor_warns_unless_it_is_shared():
    assert warnings_after(lambda dataset: dataset.weights.add_(1)) == ["dataset.weights"]
    dataset = Photos()
    dataset.weights.share_memory_()
    assert warnings_after(lambda dataset: dataset.weights.add_(1), dataset) == []


@pytest.mark.skipif(QUICK != "fork", reason="these cannot be pickled")
def test_no_attribute_stops_the_check():
    dataset = Photos()
    dataset.odd = [torch.nn.LazyLinear(2), Settings(), weakref.proxy(Flip()), {Touchy(): Touchy()}]
    dataset.more = Touchy(), torch.eye(2).to_sparse(), torch.empty(1, device="meta"), float("nan")
    assert warnings_after(lambda dataset: setattr(dataset, "_epoch", 1), dataset) == [
        "dataset._epoch"
    ]


@pytest.mark.parametrize("wrapper", ["CachedDataset", "ThreadedDataset"])
def test_a_new_transform_of_one_of_our_own_datasets_is_a_change(wrapper):
    with ours(getattr(ringloader, wrapper)(range(4), abs), persistent_workers=True) as loader:
        list(loader)
        loader.dataset.transform = float
        with pytest.warns(UserWarning, match=r"dataset\.transform has changed"):
            list(loader)
