"""Random batches and arguments, beside torch. The examples are the same on every run."""

import itertools

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ringloader._transport  # noqa: F401  It gives _core its pickler.
from ringloader import _core
from support import Calls, Stream, assert_same, identity, linux_only, noisy, side_by_side

seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
shapes = st.lists(st.sampled_from([0, 1, 2, 3, 40]), max_size=3).map(tuple)
dtypes = st.sampled_from([torch.float32, torch.int64, torch.bool, torch.bfloat16, torch.uint8])


def filled(shape, dtype, seed):
    return (50 * torch.rand(shape, generator=torch.Generator().manual_seed(seed))).to(dtype)


@st.composite
def views(draw):
    """Several views of one storage."""
    base = filled(draw(shapes), draw(dtypes), draw(st.integers(0, 9)))
    steps = st.builds(slice, st.integers(0, 2), st.none() | st.integers(0, 40), st.integers(1, 9))
    return [
        base[tuple(draw(steps) for _ in base.shape)].permute(
            draw(st.permutations(range(base.ndim)))
        )
        for _ in range(draw(st.integers(1, 3)))
    ]


def containers(parts):
    return st.one_of(
        st.lists(parts, max_size=3),
        st.lists(parts, max_size=3).map(tuple),
        st.dictionaries(st.text(max_size=2), parts, max_size=3),
    )


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
arrays = st.builds(lambda shape: np.flip(filled(shape, torch.float32, 0).numpy().T), shapes)
batches = st.recursive(scalars | views() | arrays | st.complex_numbers(), containers, max_leaves=8)


@settings(seeded, max_examples=300)
@given(batches)
def test_any_value_survives_the_encoding(value):
    assert_same(_core.unflatten(_core.flatten(value)), value)


@linux_only
@settings(seeded, max_examples=25)
@given(st.lists(batches, max_size=6))
def test_any_batches_are_torchs(values):
    side_by_side(lambda kind: kind(values, batch_size=None, collate_fn=identity), list)


# A field is a function from a sample's number to its value.
fields = st.one_of(
    st.sampled_from([int, float, bool, str, np.float32, np.int64, np.uint8]),
    st.builds(lambda shape, dtype: lambda n: filled(shape, dtype, n), shapes, dtypes),
    st.builds(lambda shape: lambda n: filled(shape, torch.float64, n).numpy().T, shapes),
)


def sample_of(layout, number):
    if isinstance(layout, dict):
        return {key: sample_of(part, number) for key, part in layout.items()}
    if isinstance(layout, (list, tuple)):
        return type(layout)(sample_of(part, number) for part in layout)
    return layout(number)


@linux_only
@settings(seeded, max_examples=40)
@given(st.recursive(fields, containers, max_leaves=8), st.integers(1, 4))
def test_any_samples_collate_as_under_torch(layout, batch_size):
    samples = [sample_of(layout, number) for number in range(5)]
    side_by_side(lambda kind: kind(samples, batch_size=batch_size, num_workers=1), list)


@linux_only
@settings(seeded, max_examples=30)
@given(
    lengths=st.lists(st.integers(0, 12), min_size=1, max_size=3),
    iterable=st.booleans(),
    batch_size=st.none() | st.integers(1, 5),
    flags=st.fixed_dictionaries(
        {name: st.booleans() for name in ("shuffle", "drop_last", "persistent_workers")}
    ),
    prefetch_factor=st.integers(1, 4),
    stop=st.none() | st.integers(0, 4),
)
def test_any_arguments_give_torchs_epochs(
    lengths, iterable, batch_size, flags, prefetch_factor, stop
):
    dataset = Stream(*lengths) if iterable else Calls(noisy, 1 + sum(lengths))
    flags["shuffle"] &= not iterable
    flags["drop_last"] &= batch_size is not None
    # How far torch reads into an abandoned stream depends on timing.
    stop = None if iterable else stop
    options = {"batch_size": batch_size, "prefetch_factor": prefetch_factor, **flags}
    side_by_side(
        lambda kind: kind(dataset, num_workers=len(lengths), **options),
        lambda loader: [list(itertools.islice(loader, stop)), list(loader)],
    )
