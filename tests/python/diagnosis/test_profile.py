import pstats
import time

import numpy as np
import pytest
import torch

import ringloader
from support import Calls, Stream, assert_same, draws, noisy, ours, seed_everything, theirs

PRIVATE = np.random.default_rng(0)


def decode(index):
    time.sleep(0.04)
    return torch.zeros(3, 64, 64, dtype=torch.uint8)


def jitter(image):
    return image + PRIVATE.random()


class Photos(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.transform(decode(index)), index


@pytest.fixture(scope="module")
def profile():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    steps = [v2.Resize(32), v2.RandomResizedCrop(16), v2.ToDtype(torch.float32), jitter]
    return ringloader.profile(theirs(Photos(v2.Compose(steps)), batch_size=2), batches=4)


def test_functions_and_transforms_are_ranked(profile):
    assert (profile.batches, profile.samples) == (4, 8)
    assert profile.steps[0].name == "decode" and profile.steps[0].seconds_per_sample >= 0.04
    assert sum(step.share for step in profile.steps) == pytest.approx(1)
    assert f"decode {profile.steps[0].share:.0%}" in str(profile)
    assert "<td" in profile._repr_html_() and "decode" in profile._repr_html_()


def test_steps_are_marked_as_random_and_as_cacheable(profile):
    marks = {step.name: (step.is_random, step.is_cacheable) for step in profile.steps}
    assert marks["decode"] == marks["Resize"] == (False, True)
    assert marks["RandomResizedCrop"] == marks["jitter"] == (True, False)
    assert marks["ToDtype"] == marks["collate_fn"] == (False, False)


def test_the_cache_is_estimated_at_the_first_random_step(profile):
    assert profile.cache_bytes == 100 * 3 * 32 * 32
    assert profile.steps[0].share < profile.cache_saving < 1
    assert "CachedDataset would save" in str(profile)


def test_pstats_opens_what_is_saved(profile, tmp_path):
    profile.save(tmp_path / "loader.prof")
    saved = pstats.Stats(str(tmp_path / "loader.prof")).get_stats_profile()
    assert saved.func_profiles["decode"].ncalls == "8"
    assert saved.total_tt == pytest.approx(
        max(call.cumtime for call in saved.func_profiles.values()), rel=0.1
    )


def test_the_loader_and_the_random_state_are_left_as_they_were():
    def epochs(between):
        seed_everything()
        options = {"shuffle": True, "generator": torch.Generator().manual_seed(1)}
        loader = ours(Calls(noisy, 6), persistent_workers=True, **options)
        first = list(loader)
        between(loader)
        return first, list(loader), draws(), loader.stats().batches

    assert_same(epochs(ringloader.profile), epochs(len))


def test_a_loader_without_workers_is_profiled_in_one():
    seen = []
    found = ringloader.profile(ours(Calls(lambda n: seen.append(n) or n, 1), num_workers=0))
    assert found.samples == 1 and not seen


def test_a_stream_gets_no_advice_to_cache():
    found = ringloader.profile(ours(Stream(4, 4), batch_size=2))
    assert {step.name: step.is_random for step in found.steps}["draws"]
    assert found.cache_saving is None and "Cach" not in str(found)


class Part(Calls):
    def __getitem__(self, index):
        return self.function.random()


def test_each_of_many_private_generators_is_noticed():
    parts = torch.utils.data.ConcatDataset([Part(np.random.default_rng(n), 1) for n in range(200)])
    found = ringloader.profile(ours(parts, sampler=range(190, 200), num_workers=1))
    assert {step.name: step.is_random for step in found.steps}["Part.__getitem__"]


def test_spawned_workers_are_profiled():
    loader = ours(Calls(noisy, 4), num_workers=1, multiprocessing_context="spawn")
    assert "noisy" in [step.name for step in ringloader.profile(loader).steps]


def test_errors_come_through():
    with pytest.raises(ZeroDivisionError):
        ringloader.profile(ours(Calls(lambda index: 1 // index, 4)))
    with pytest.raises(ValueError, match="no batch"):
        ringloader.profile(ours([]))
    with pytest.raises(ValueError, match="use it up"):
        ringloader.profile(ours(range(4), sampler=(index for index in range(4))))
