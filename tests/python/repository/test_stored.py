"""Pickles that the releases wrote. They name modules and attributes, which therefore stay."""

import pickle
from pathlib import Path

import pytest
import torch

import ringloader
from support import Calls, assert_same, noisy, ours

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def stored():
    return pickle.loads((STORED / "objects_0.1.0.pickle").read_bytes())


@pytest.mark.parametrize("name", ["loader", "stateful", "patched"])
def test_a_pickled_loader_loads_its_batches(stored, name):
    assert [batch.tolist() for batch in stored[name]] == [[0, 1], [2, 3], [4, 5]]


def test_a_pickled_loader_keeps_its_options(stored):
    assert (stored["loader"].seed_per_batch, stored["loader"].max_worker_restarts) == (True, 2)
    assert stored["stateful"].snapshot_every_n_steps == 3


def test_a_loader_that_was_pickled_with_a_loaded_state_resumes(stored):
    assert [batch.tolist() for batch in stored["pending"]] == [[2, 3], [4, 5]]


def test_a_state_resumes_to_the_draws_that_its_release_gave():
    stored = torch.load(STORED / "loader_state_1_reseeded.pt", weights_only=True)
    loader = ours(Calls(noisy, 10), kind=ringloader.StatefulDataLoader, batch_size=2, shuffle=True)
    loader.load_state_dict(stored["state"])
    assert_same(list(loader), stored["rest"])


@pytest.mark.parametrize("name", ["cached", "threaded", "both"])
def test_a_pickled_wrapper_gives_its_samples(name):
    wrapper = pickle.loads((STORED / "wrappers_0.2.0.pickle").read_bytes())[name]
    loader = ours(wrapper, batch_size=3, num_workers=0)
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == [[0, 11, 22], [33, 44, 55]]


def test_a_pickled_wrapper_keeps_its_settings():
    wrappers = pickle.loads((STORED / "wrappers_0.2.0.pickle").read_bytes())
    assert (wrappers["cached"].cache_info().max_bytes, wrappers["cached"].check) == (1 << 20, False)
    assert wrappers["threaded"].threads == 3
