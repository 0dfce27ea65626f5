"""Runs that are stopped and resumed again and again give what a run gives that never stopped."""

import contextlib
import copy
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler
from torch.utils.data.datapipes.iter import IterableWrapper

import ringloader
from resumable import (
    KEYS,
    LENGTH,
    SOURCES,
    Augments,
    Buckets,
    CountsItsCalls,
    Echo,
    InheritedBatches,
    IteratorWithState,
    KeepsItsAttributes,
    Keyed,
    OwnIterator,
    Plain,
    Rewinding,
    as_stream,
    collate_with_noise,
    through_a_file,
    through_json,
)
from ringloader._random import states
from support import QUICK, draws, identity, ours, seed_everything

pytestmark = pytest.mark.filterwarnings("error:The (sampler|dataset) did not")
EPOCHS = 3
END = "end of epoch"


def choose_stream(pick, case):
    case.source = pick([*SOURCES, "datapipe"])
    case.options["collate_fn"] = pick([identity, collate_with_noise])
    if case.source == "datapipe":
        case.options["shuffle"] = True


def choose_map_style(pick, case):
    options = case.options
    case.source = pick([*SOURCES, "shuffle", "shuffle", "replacement", "distributed", "keys"])
    case.key = pick(list(KEYS))
    case.batcher = pick([None, None, InheritedBatches, Buckets]) if case.source in SOURCES else None
    case.dataset = pick([Echo, Augments, CountsItsCalls])
    if case.dataset is Augments:
        # Otherwise workers draw anew, and a sampler's draws mingle with the dataset's.
        plain = case.source in ("shuffle", "distributed", "keys") and not options["num_workers"]
        options["seed_per_batch"] = not plain
    if options.get("persistent_workers") and case.source in ("shuffle", "distributed"):
        options["prefetch_next_epoch"] = pick([False, True])


def choose(seed, workers):
    pick = random.Random(seed).choice
    options = {"num_workers": workers, "batch_size": pick([None, 1, 2, 3]), "collate_fn": identity}
    options["snapshot_every_n_steps"] = pick([1, 1, 2, None])
    options["drop_last"] = options["batch_size"] is not None and pick([False, True])
    options["persistent_workers"] = workers > 0 and pick([False, True])
    case = SimpleNamespace(options=options, is_stream=pick([False, True]))
    case.own_generator = pick([False, False, True])
    (choose_stream if case.is_stream else choose_map_style)(pick, case)
    return case


def build(case, kind=ringloader.StatefulDataLoader):
    options = dict(case.options, kind=kind)
    if case.own_generator:
        options["generator"] = torch.Generator().manual_seed(torch.initial_seed() + 1)
    if case.source == "datapipe":
        return ours(IterableWrapper(range(LENGTH)).shuffle().sharding_filter(), **options)
    if case.is_stream:
        return ours(as_stream(case.source), **options)
    dataset = case.dataset()
    if case.source == "shuffle":
        options["shuffle"] = True
    elif case.source == "replacement":
        options["sampler"] = RandomSampler(dataset, True, generator=options.get("generator"))
    elif case.source == "distributed":
        options["sampler"] = DistributedSampler(dataset, 2, 1)
    elif case.batcher:
        batching = options.pop("batch_size") or 2, options.pop("drop_last")
        options["batch_sampler"] = case.batcher(case.source(), *batching)
    else:
        options["sampler"] = Keyed(case.key) if case.source == "keys" else case.source()
    return ours(dataset, **options)


def begin_epoch(loader, seen):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(seen.count(END))
    return iter(loader)


def run(loader, seen, steps=None):
    """Appends batches and ends of epochs to `seen`. Returns the iterator, unless it has ended."""
    iterator = None
    while seen.count(END) < EPOCHS and steps != 0:
        iterator = begin_epoch(loader, seen) if iterator is None else iterator
        seen.append(next(iterator, END))
        iterator = None if seen[-1] == END else iterator
        steps = steps and steps - 1
    return iterator


def interrupt_next(loader, iterator, seen, moment):
    """Does what a signal handler does, at the `moment`th place in `next()` where one could run.
    Returns the states taken in the handler and after its exception."""
    states = []

    def handler(frame, event, argument):
        nonlocal moment
        if event in ("call", "c_return") and frame.f_code is not interrupt_next.__code__:
            moment -= 1
            if moment == 0:
                states.append(loader.state_dict())
                raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(handler)
        try:
            batch = next(iterator, END)
        finally:
            sys.setprofile(None)
        seen.append(batch)
        states.clear()  # It was never raised, or a finalizer swallowed it.
    return [*states, loader.state_dict()]


def stop_and_resume(case, seed):
    chance, seen = random.Random(-seed), []
    restores_generators = chance.random() < 0.3
    seed_everything()
    loader = build(case)
    for _ in range(4):
        iterator = run(loader, seen, chance.choice([0, 1, 1, 2, 3, 4, 5, 8]))
        if iterator is None and seen.count(END) < EPOCHS and chance.random() < 0.3:
            iterator = begin_epoch(loader, seen)
        if iterator is not None and chance.random() < 0.5:
            moment = chance.randint(1, chance.choice([20, 80, 200]))
            state = chance.choice(interrupt_next(loader, iterator, seen, moment))
        else:
            state = loader.state_dict()
        generators = states.capture()
        # A state leaves out NumPy's and Python's generators until the loader has drawn from them.
        seed_everything(chance.choice([0, 99]) if len(seen) > 1 else 0)
        loader = build(case)
        loader.load_state_dict(chance.choice([through_a_file, through_json])(state))
        if restores_generators:
            states.restore(generators)
    run(loader, seen)
    return seen


def check(case, seed):
    seed_everything()
    run(build(case), expected := [])
    assert stop_and_resume(case, seed) == expected, (seed, case)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_without_workers(first):
    for seed in range(first, first + 50):
        check(choose(seed, 0), seed)


@pytest.mark.parametrize("seed", range(1000, 1020 if QUICK == "fork" else 1003))
def test_with_workers(seed):
    check(choose(seed, 1 + seed % 2), seed)


@pytest.mark.parametrize("seed", range(30))
def test_taking_states_changes_nothing(seed):
    case, results = choose(seed, int(seed < 4)), []
    for takes_states in (False, True):
        seed_everything()
        loader, seen = build(case), []
        for _ in range(2):
            takes_states and loader.state_dict()
            iterator = begin_epoch(loader, seen)
            takes_states and loader.state_dict()
            for batch in iterator:
                seen.append(batch)
                takes_states and loader.state_dict()
            seen.append(END)
        results.append((seen, draws()))
    assert results[0] == results[1], case


@pytest.mark.frameworks
@pytest.mark.parametrize("seed", range(12))
def test_torchdata_resumes_to_the_same_batches(seed, monkeypatch):
    theirs = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    # It keeps a sampler's state without copying it.
    monkeypatch.setattr(KeepsItsAttributes, "state_dict", lambda self: copy.deepcopy(vars(self)))
    chance = random.Random(seed)
    case = choose(seed, seed % 3 if seed < 6 else 0)
    case.source = chance.choice([Plain, Rewinding, OwnIterator, IteratorWithState])
    case.batcher, case.dataset = None, chance.choice([Echo, CountsItsCalls])
    case.options |= {"collate_fn": identity, "snapshot_every_n_steps": 1}
    for name in ("shuffle", "seed_per_batch", "prefetch_next_epoch"):
        case.options.pop(name, None)
    results = []
    for kind in (ringloader.StatefulDataLoader, theirs):
        first, second = build(case, kind), build(case, kind)
        run(first, seen := [], 1 + seed % 2)
        second.load_state_dict(first.state_dict())
        results.append(seen + list(second))
    assert results[0] == results[1], case
