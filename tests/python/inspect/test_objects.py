"""The walk notices every edit, names its place, says what it cannot read, and runs no user code."""

import collections
import copy
import dataclasses
import functools
import gc
import inspect
import io
import multiprocessing
import os
import pathlib
import random
import sqlite3
import sys
import threading
import types
import typing
import warnings
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import ringloader
from ringloader._inspect.objects import Kind, Snapshot, walk
from support import linux_only

Box = types.SimpleNamespace
Pair = collections.namedtuple("Pair", "left right")
SCALE = 2


class Slotted:
    __slots__ = ("inner", "unset")

    def __init__(self, inner):
        self.inner = inner

    def method(self):
        return self.inner


@dataclasses.dataclass
class Record:
    inner: object


class Table(dict):
    def __iter__(self):
        raise SystemError

    items = keys = values = __len__ = __iter__


def closure(inner):
    return lambda: inner


def memo(inner, size):
    cached = functools.lru_cache(size)(lambda _: held.pop())
    held = [inner]
    cached(0)
    return cached


def objects(inner):
    array = np.empty(2, object)
    array[1] = inner
    return array


def layer(inner):
    module = torch.nn.Identity()
    module.inner = inner
    return module


def local(inner):
    found = threading.local()
    found.inner = inner
    return found


HOLDERS = [
    *[Slotted, Record, closure, objects, layer, local],
    lambda inner: [0, inner],
    lambda inner: (inner, "a"),
    lambda inner: {"key": inner},
    lambda inner: {(1, 2): inner},
    lambda inner: [*range(500), inner, *range(500)],
    lambda inner: [{"row": (row, inner if row == 77 else None)} for row in range(100)],
    lambda inner: [Record(inner if row == 77 else None) for row in range(100)],
    lambda inner: dict.fromkeys(range(100)) | {50: inner},
    lambda inner: Pair(1, inner),
    lambda inner: Table(key=inner),
    lambda inner: collections.deque([inner]),
    lambda inner: collections.OrderedDict(key=inner),
    lambda inner: collections.defaultdict(closure(inner)),
    lambda inner: types.MappingProxyType({"key": inner}),
    lambda inner: functools.partial(print, end=inner),
    lambda inner: Slotted(inner).method,
    lambda inner: [inner].append,
    lambda inner: iter([inner]),
    lambda inner: lambda default=inner: default,
    lambda inner: memo(inner, 4),
    lambda inner: memo(inner, None),
    lambda inner: type("Made", (), {"attribute": staticmethod(closure(inner))})(),
]


def with_one(array, number):
    array[array.shape[0] // 3] = number
    return array


LEAVES = [
    *[int, float, str, bool, complex, np.int64, np.float32, bytearray],
    lambda number: np.datetime64(number, "s"),
    lambda number: 2**80 + number,
    lambda number: "é" * 5000 + str(number),
    lambda number: bytes(5000) + bytes([number]),
    lambda number: {"a", "b", number},
    lambda number: frozenset({Pair(1, number)}),
    lambda number: pathlib.Path("folder", str(number)),
    lambda number: with_one(np.zeros(100_000), number),
    lambda number: with_one(np.zeros((1000, 400)), number)[:, ::2].T,
    lambda number: with_one(torch.zeros(1000, dtype=torch.bfloat16), number),
    lambda number: torch.nn.Parameter(with_one(torch.zeros(9, 9), number).t()),
    lambda number: with_one(torch.ones(9), 2 + number).to_sparse(),
    lambda number: np.zeros(4, [np.int32, np.float32][number]),
    lambda number: np.zeros([(2, 3), (3, 2)][number]),
    lambda number: [torch.int32, torch.float32][number],
    lambda number: Image.new("RGB", (3, 3), (0, number, 0)),
    lambda number: io.BytesIO(bytes([number])),
    lambda number: [lambda x: x + 1, lambda x: x + 2][number],
    lambda number: [abs, max][number],
    lambda number: [np.sin, np.cos][number],
    lambda number: ringloader.SharedList([number]),
    *[random.Random, np.random.default_rng, np.random.RandomState],
    lambda number: torch.Generator().manual_seed(number),
]


def graph(holders, leaf, number):
    """The leaf in its holders, beside others, and with a way back to the root."""
    root = Box()
    root.part = functools.reduce(lambda inner, holder: holder(inner), holders, leaf(number))
    root.others = [holder(root) for holder in holders]
    return root


def assert_notices(holders, leaf):
    before = Snapshot(graph(holders, leaf, 0))
    same = before.compare(Snapshot(graph(holders, leaf, 0)))
    assert same.unchanged, str(same)
    after = Snapshot(graph(holders, leaf, 1))
    assert before.compare(after).changed
    assert before.digest != after.digest


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(HOLDERS), max_size=4), st.sampled_from(LEAVES))
def test_an_edit_of_one_leaf_of_a_random_graph_is_noticed(holders, leaf):
    assert_notices(holders, leaf)


def test_each_kind_of_leaf_and_of_holder_is_read():
    for leaf in LEAVES:
        assert_notices([], leaf)
        assert_notices([lambda inner: [inner] * 100], leaf)
    for holder in HOLDERS:
        assert_notices([holder], int)


def changes(root, edit):
    before = Snapshot(root)
    edit()
    return before.compare(Snapshot(root)).changed


def test_a_change_is_named_by_its_path():
    root = Box(transforms=[1, 2, Box(sizes={"short": 3})], rows=[Record(0) for _ in range(99)])
    found = changes(root, lambda: root.transforms[2].sizes.update(short=4))
    assert found == ["dataset.transforms[2].sizes['short']"]
    assert changes(root, lambda: setattr(root.rows[7], "inner", 1)) == ["dataset.rows[*].inner"]
    root.rows[7].inner = random.Random()
    assert [part.path for part in Snapshot(root).generators] == ["dataset.rows[7].inner"]


def test_an_attribute_that_moves_to_another_item_is_a_change():
    rows = [Box() for _ in range(99)]
    rows[1].label = 5
    assert changes(rows, lambda: setattr(rows[2], "label", vars(rows[1]).pop("label")))


def test_the_order_of_an_ordered_dict_counts():
    ordered = collections.OrderedDict(a=1, b=2)
    assert changes(ordered, lambda: ordered.move_to_end("a"))


class Scaled:
    offset = 0

    def __getitem__(self, index):
        return SCALE * index + self.offset + int(os.environ.get("SHIFT", "0"))


def test_globals_class_attributes_and_variables_that_the_code_names_are_followed(monkeypatch):
    module, root = sys.modules[__name__], Scaled()
    assert changes(root, lambda: monkeypatch.setattr(module, "SCALE", 3)) == [f"{__name__}.SCALE"]
    found = changes(root, lambda: monkeypatch.setattr(Scaled, "offset", 1))
    assert found == [f"{__name__}.Scaled.offset"]
    assert changes(root, lambda: monkeypatch.setenv("SHIFT", "1")) == ["os.environ['SHIFT']"]
    assert changes(root, lambda: monkeypatch.setattr(module, "LEAVES", [])) == []


def test_annotations_are_no_state():
    class Row(typing.NamedTuple):
        label: int

    class Annotated:
        row: Row

    root = Annotated(), Row(1)
    before = Snapshot(root)
    copy.copy(root[0]), inspect.get_annotations(Annotated)  # Both leave a note in the class.
    assert before.compare(Snapshot(root)).unchanged


def test_what_is_ignored_does_not_hide_what_the_rest_leads_to():
    labels = [1]
    root = Box(last=labels, inner=Box(labels=labels))

    def digest():
        return Snapshot(root, ignore=lambda part: part.pattern == "dataset.last").digest

    before = digest()
    del root.last
    assert digest() == before
    labels[0] = 2
    assert digest() != before


def test_none_of_the_programs_code_runs():
    calls = []

    def note(*_):
        calls.append(sys._getframe(1).f_code.co_name)
        raise SystemError

    names = "getattr getattribute iter len eq repr str bool getitem reduce reduce_ex getstate array"
    traps = {f"__{name}__": note for name in names.split()} | {"__hash__": None}
    meta = type("Meta", (type,), dict(traps))
    traps |= dict.fromkeys(["__dict__", "__class__", "size", "shape"], property(note))
    bases = (object, list, dict, set, tuple, str, int, float, collections.OrderedDict, Exception)
    root = [meta("Trap", (base,), traps)() for base in bases]
    root.append(np.zeros(3).view(type("Trap", (np.ndarray,), traps)))
    watched = type("Watched", (torch.Tensor,), {"__torch_function__": classmethod(note)})
    root += [torch.zeros(3).as_subclass(watched), weakref.proxy(root[0]), (note() for _ in "a")]
    calls.clear()
    assert set(Snapshot(root).unread) == {"dataset[12]", "dataset[13]"}
    assert len(list(walk(root))) > len(root)
    assert calls == []


def test_deep_nesting_and_repeats_take_no_recursion():
    first = last = Box(value=0)
    for _ in range(20_000):
        last.next = last = Box(value=0)
    assert changes(first, lambda: setattr(last, "value", 1))
    doubled = leaf = [0]
    for _ in range(200):
        doubled = (doubled, doubled)
    assert changes(doubled, lambda: leaf.append(1))


def test_what_cannot_be_read_is_never_called_unchanged():
    with sqlite3.connect(":memory:") as database:
        root = Box(database=database, queue=multiprocessing.Queue(), lock=threading.Lock())
        comparison = Snapshot(root).compare(Snapshot(root))
    database.close()
    assert not comparison.unchanged and not comparison.changed
    assert list(comparison.unread) == ["dataset.database", "dataset.queue"]
    assert str(comparison).startswith("dataset.database may have changed, since")
    assert [part.path for part in Snapshot(root).proxies] == ["dataset.queue"]


@pytest.mark.parametrize("limit", [{"most_bytes": 1000}, {"quick": True}])
def test_a_limit_is_never_silent(limit):
    root = Box(small=np.zeros(3), array=np.zeros(10_000), rows=[0] * 10_000)
    assert list(Snapshot(root, **limit).unread) == ["dataset.array", "dataset.rows"]
    far = functools.reduce(lambda inner, _: Box(inner=inner), range(1000), 0)
    assert bool(Snapshot(far, **limit).unread) == ("quick" in limit)


def test_a_read_only_mapping_is_known_by_its_file_and_is_not_read(tmp_path):
    np.save(path := tmp_path / "rows.npy", np.zeros(100_000))
    rows = np.asarray(np.load(path, mmap_mode="r"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        root = Box(rows=rows[10:], tensor=torch.from_numpy(rows))
    before = Snapshot(root, most_bytes=1000)
    assert before.compare(Snapshot(root, most_bytes=1000)).unchanged
    assert before.shared_memory == []
    assert changes(root, lambda: setattr(root, "rows", rows[:-10])) == ["dataset.rows"]
    assert changes(root, lambda: os.utime(path, (1, 1))) == ["dataset.rows", "dataset.tensor"]


def test_shared_memory_is_found_and_read(tmp_path):
    writable = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=100)
    root = Box(
        tensor=torch.zeros(3).share_memory_(),
        counter=multiprocessing.RawValue("i"),
        seen=np.asarray(np.memmap(tmp_path / "rows", mode="r")),
        private=[torch.from_numpy(np.zeros(3)), np.zeros(4)[1:]],
    )
    shared = [part.path for part in Snapshot(root).shared_memory]
    assert shared[:3] == ["dataset.tensor", "dataset.counter", "dataset.seen"]
    assert not any("private" in path for path in shared)
    assert changes(root, lambda: setattr(root.counter, "value", 1)) == ["dataset.counter"]
    writable[0] = 1
    assert changes(root, lambda: writable.fill(2)) == ["dataset.seen"]


def test_an_open_file_is_known_by_its_identity_and_its_position(tmp_path):
    (path := tmp_path / "lines").write_text("a\nb\n")
    with path.open("rb") as file:
        root = Box(file=file)
        assert [part.path for part in walk(root) if part.kind is Kind.FILE] == ["dataset.file"]
        assert changes(root, file.readline) == ["dataset.file.tell()"]
        assert changes(root, lambda: path.write_text("longer\n")) == ["dataset.file"]


def test_reading_a_tensor_leaves_it_resizable():
    tensor = torch.zeros(3)
    Snapshot(tensor)
    assert tensor.resize_(10).shape == (10,)


def test_the_digest_is_the_same_in_each_run_and_for_a_copy(run, environment):
    program = """
        import enum, pathlib, re, numpy as np
        from ringloader._inspect.objects import Snapshot

        class Split(enum.Enum):
            TRAIN = "train"

        class Rows:
            def __getitem__(self, index):
                return index in {"a", "b", "c"}

        rows = Rows()
        rows.parts = {"a", "b", "c"}, Split.TRAIN, pathlib.Path("a"), re.compile("a"), np.eye(3)
        snapshot = Snapshot(rows)
        print(snapshot.digest.hex(), snapshot.unread, "numpy" in snapshot.libraries)
    """
    outputs = set()
    for environment["PYTHONHASHSEED"] in "12":
        outputs.add(run(program).stdout)
    assert len(outputs) == 1 and outputs.pop().endswith("{} True\n")
    layer = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert Snapshot(layer).compare(Snapshot(copy.deepcopy(layer))).unchanged


@pytest.mark.frameworks
def test_tables_and_tokenizers_are_read(tmp_path):
    datasets, pandas, tokenizers = map(pytest.importorskip, ["datasets", "pandas", "tokenizers"])

    def on_disk(number):
        datasets.Dataset.from_dict({"text": ["a", str(number)]}).save_to_disk(tmp_path / "rows")
        return datasets.load_from_disk(tmp_path / "rows").data

    is_used = iter([False, True, False])

    def frame(number):
        made = pandas.DataFrame({"path": ["a", str(number)], "label": [1, 2]})
        if next(is_used):
            made.loc[0]
        return made

    assert_notices([], frame)
    assert_notices([], lambda number: datasets.Dataset.from_dict({"ids": [[1], [2, number]]}))
    words = tokenizers.models.WordLevel
    assert_notices([], lambda number: tokenizers.Tokenizer(words({"a": number}, "a")))
    table = on_disk(0)
    assert Snapshot(table).compare(Snapshot(table)).unchanged


@linux_only
def test_a_child_that_is_forked_during_another_threads_walk_collects_garbage():
    has_begun, may_end = threading.Event(), threading.Event()

    def ignore(part):
        has_begun.set()
        return not may_end.wait(60)

    walker = threading.Thread(target=Snapshot, args=([],), kwargs={"ignore": ignore})
    walker.start()
    assert has_begun.wait(60)
    if (child := os.fork()) == 0:
        os._exit(gc.isenabled())
    may_end.set()
    walker.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
