"""The state as a value: its size, its keys, what is refused, and the stored ones of each format."""

import copy
import functools
import itertools
import json
import operator
import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DistributedSampler

import ringloader
from resumable import (
    Buckets,
    CountsItsCalls,
    Echo,
    Keyed,
    Plain,
    Rewinding,
    Urn,
    as_stream,
    resumed,
    stateful,
    through_json,
)
from ringloader._resume import state as formats
from stored import write_states
from support import Calls, assert_same, identity, noisy, seed_everything

pytestmark = pytest.mark.filterwarnings("error:The (sampler|dataset) did not")
STORED = Path(__file__).parents[1] / "stored"
LOADERS = {
    "shuffle": lambda **options: stateful(Echo(), shuffle=True, **options),
    "sampler with state": lambda **options: stateful(Echo(), sampler=Keyed("array"), **options),
    "dataset with state": lambda **options: stateful(CountsItsCalls(), **options),
    "stream": lambda **options: stateful(as_stream(Urn), **options),
    "stream with state": lambda **options: stateful(as_stream(Rewinding), **options),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(("workers", "steps"), [(0, 0), (0, 2), (0, 4), (0, None), (2, 2)])
def test_a_distributed_checkpoint_loads_into_a_new_loader(tmp_path, kind, workers, steps):
    make = functools.partial(LOADERS[kind], batch_size=2, num_workers=workers, collate_fn=identity)
    loader, loaded = make(), make()
    list(itertools.islice(loader, steps))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": loaded}, checkpoint_id=tmp_path)
    assert loaded.state_dict() == loader.state_dict()
    assert resumed(make, through_json(loader.state_dict())).state_dict() == loader.state_dict()


@pytest.mark.parametrize(("earlier_draws", "most_bytes"), [(0, 1_200), (1_000_000, 10_000)])
def test_a_state_is_small(earlier_draws, most_bytes):
    seed_everything()
    torch.rand(earlier_draws)
    loader = stateful(range(10_000), shuffle=True, num_workers=1)
    next(iter(loader))
    assert len(json.dumps(loader.state_dict())) < most_bytes


def paths(value, path=()):
    if not isinstance(value, dict):
        return [path]
    return [one for name, part in value.items() for one in paths(part, (*path, name))]


def edited(state, path, *value):
    """A copy, in which that field has the value, or without one is missing."""
    state = copy.deepcopy(state)
    parent = functools.reduce(operator.getitem, path[:-1], state)
    parent.update({path[-1]: value[0]}) if value else parent.pop(path[-1])
    return state


@pytest.mark.parametrize("kind", ["shuffle", "stream"])
def test_each_damaged_field_is_refused_at_once_by_its_name(kind):
    loader = LOADERS[kind](num_workers=0, collate_fn=identity)
    iterator = iter(loader)
    next(iterator)
    state = loader.state_dict()
    for path, value in itertools.product(paths(state), [(), ("junk",), (-1,), ([{}],)]):
        if (path[-1], value) != ("pending", ([{}],)):  # A key may be anything.
            with pytest.raises(ValueError, match=re.escape(path[-1])):
                loader.load_state_dict(edited(state, path, *value))
    assert loader.state_dict() == state


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("position.sampler.cursor.count", 10**12),
        ("position.batches", 10**12),
        ("position.sampler.cursor.at_first", (("python", "1:2"),)),
        ("position.surplus", 1),
    ],
)
def test_fields_that_cannot_be_right_are_refused(field, value):
    loader = stateful(range(8), batch_size=2, num_workers=0)
    next(iter(loader))
    with pytest.raises(ValueError, match=field):
        loader.load_state_dict(edited(loader.state_dict(), field.split("."), value))


@pytest.mark.parametrize(
    ("dataset", "options", "reason"),
    [
        (range(9), {}, r"len\(dataset\)=8"),
        (range(8), {"drop_last": True}, "drop_last=False"),
        (range(8), {"shuffle": True}, "sampler='SequentialSampler'"),
        (range(8), {"seed_per_batch": True}, "seed_per_batch=False"),
        (as_stream(Plain), {}, "dataset='map-style'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(dataset, options, reason):
    state = stateful(range(8), num_workers=0).state_dict()
    with pytest.raises(ValueError, match=reason):
        stateful(dataset, **options).load_state_dict(state)


@pytest.mark.parametrize(("replicas", "size", "reason"), [(4, 4, "num_replicas"), (2, 8, "size=4")])
def test_settings_behind_a_batch_sampler_have_to_fit_too(replicas, size, reason):
    def make(replicas, size):
        sampler = DistributedSampler(range(64), replicas, rank=0)
        return stateful(range(64), batch_sampler=Buckets(sampler, size, False))

    with pytest.raises(ValueError, match=reason):
        make(replicas, size).load_state_dict(make(2, 4).state_dict())


@pytest.mark.parametrize("kind", ["stream", "dataset with state"])
def test_other_formats_and_other_numbers_of_workers_are_refused(kind):
    state = LOADERS[kind](num_workers=2).state_dict()
    for wrong, reason in [
        (state, "num_workers=2"),
        ({**state, "ringloader_format": formats.FORMAT + 1}, "upgrade"),
        ({"_snapshot": 1}, "not a state_dict"),
        (None, "not a state_dict"),
    ]:
        with pytest.raises(ValueError, match=reason):
            LOADERS[kind](num_workers=1).load_state_dict(wrong)


def test_the_reference_lists_every_field():
    manual = (Path(__file__).parents[3] / "docs" / "reference.md").read_text(encoding="utf-8")
    records = ["ResumeState", "Position", "SamplerPosition", "Mark", "RestorePoint", "Scope"]
    fields = {name for record in records for name in getattr(formats, record)._fields}
    assert {name for name in fields if not re.search(rf"[`.]{name}`", manual)} == set()


@pytest.fixture(params=write_states.SETUPS)
def stored_setup(request):
    draw = torch.randint(2**30, (), generator=torch.Generator().manual_seed(0))
    if request.param == "seed_per_batch" and draw != 398764591:
        pytest.skip("this torch draws other large integers than the one that wrote the states")
    return request.param


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_states_resume_to_the_batches_that_their_release_gave(version, stored_setup):
    entries = {
        key: entry for key, entry in write_states.read(version).items() if key[0] == stored_setup
    }
    assert len(entries) == 8
    for (_, workers, place), (state, batches) in entries.items():
        assert state["ringloader_format"] == version
        got = write_states.resume(stored_setup, workers, state)
        if (version, stored_setup, place) == (1, "seed_per_batch", "finished"):
            # From the next epoch on, the keys count towards each seed.
            got, batches = ([[key for key, _ in one] for one in both] for both in (got, batches))
        assert got == batches, (workers, place)


def test_a_distributed_checkpoint_of_format_2_has_every_key_that_is_asked_for():
    for setup in ("shuffle", "stream"):
        old, _ = write_states.read(2)[setup, 0, "middle"]
        assert paths(write_states.make(setup, 0).state_dict()) == paths(old)


def test_a_migrated_state_can_be_saved_again_in_the_same_epoch(stored_setup):
    state, batches = write_states.read(1)[stored_setup, 2, "middle"]
    make = functools.partial(write_states.make, stored_setup, 2)
    loader = resumed(make, state)
    first = next(iter(loader))
    assert loader.state_dict()["ringloader_format"] == formats.FORMAT
    assert [first, *resumed(make, through_json(loader.state_dict()))] == batches


@pytest.mark.parametrize(
    "field", ["epoch", "position.batches", "position.sampler.cursor.starts", "position.streams"]
)
@pytest.mark.parametrize("value", [(), ("junk",)])
def test_a_damaged_state_of_format_1_is_refused_by_the_fields_name(field, value):
    state, _ = write_states.read(1)["shuffle", 0, "middle"]
    with pytest.raises(ValueError, match=field):
        write_states.make("shuffle", 0).load_state_dict(edited(state, field.split("."), *value))


def test_the_first_stored_state_resumes():
    stored = torch.load(STORED / "loader_state_1.pt", weights_only=True)
    loader = stateful(Calls(noisy, 10), batch_size=2, shuffle=True, seed_per_batch=True)
    loader.load_state_dict(stored["state"])
    assert_same(list(loader), stored["rest"])


def test_the_plain_loader_offers_no_state():
    assert not hasattr(ringloader.DataLoader, "state_dict")


def test_the_manuals_first_example_gives_each_sample_once(capsys):
    manual = (Path(__file__).parents[3] / "docs" / "resume.md").read_text(encoding="utf-8")
    exec(manual.split("```python\n")[1].split("```")[0], {})
    assert sorted(re.findall(r"\d", capsys.readouterr().out)) == list("0123456789")
