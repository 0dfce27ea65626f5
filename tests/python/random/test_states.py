"""Each kind of generator is captured, compared and restored."""

import functools
import random
import types

import numpy as np
import pytest
import torch

import ringloader
from ringloader._inspect.objects import Snapshot, private_generators
from ringloader._random import states

BITS = [getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")]


def draws():
    python, torchs = random.Random(1), torch.Generator().manual_seed(1)
    yield python, functools.partial(python.gauss, 0, 1)
    yield torchs, lambda: torch.randn(1, generator=torchs).item()
    for bits in BITS:
        legacy, modern, raw = np.random.RandomState(bits(1)), np.random.Generator(bits(1)), bits(1)
        yield legacy, legacy.standard_normal
        yield modern, functools.partial(modern.random, dtype=np.float32)
        yield raw, raw.random_raw


@pytest.mark.parametrize(("generator", "draw"), list(draws()))
def test_every_draw_is_noticed_and_can_be_undone(generator, draw):
    found = private_generators(types.SimpleNamespace(steps=[None, generator]))
    assert found == {"dataset.steps[1]": generator}
    for _ in range(3):  # Every other draw takes only the spare that the one before has left.
        before, snapshot = states.capture(found), Snapshot(generator)
        assert states.changed(before) == []
        first = draw()
        assert states.changed(before) == ["dataset.steps[1]"]
        assert snapshot.compare(Snapshot(generator)).changed
        states.restore(before)
        assert states.changed(before) == []
        assert snapshot.compare(Snapshot(generator)).unchanged
        assert draw() == first


def test_the_walk_tells_generators_apart_that_would_spawn_other_children():
    one, other = np.random.default_rng(0), np.random.default_rng(1)
    other.bit_generator.state = one.bit_generator.state
    has_seed = hasattr(one, "spawn")
    assert bool(Snapshot(one).compare(Snapshot(other)).changed) == has_seed


def test_the_global_generators_are_not_private():
    assert private_generators([random.random, np.random.rand, torch.default_generator]) == {}


@pytest.mark.parametrize("workers", [0, 1])
def test_numpys_global_generator_may_have_any_bit_generator(workers):
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    options = {"num_workers": workers, "persistent_workers": workers > 0, "seed_per_batch": True}
    try:
        with ringloader.DataLoader(range(4), prefetch_next_epoch=workers > 0, **options) as loader:
            assert len(list(loader)) == 4
            loader.refresh()
            assert len(list(loader)) == 4
    finally:
        np.random.set_bit_generator(before)
