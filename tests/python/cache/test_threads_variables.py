"""Variables and files that loads change: `ThreadedDataset` gives the plain dataset's samples."""

import collections
import configparser
import functools
import heapq
import io
import itertools
import logging
import os
import pathlib
import queue
import shutil
import subprocess
import tempfile
import threading
import time
import types
import uuid
import warnings

import numpy as np
import pytest
import torch
import tqdm
from PIL import Image

from ringloader import ThreadedDataset
from ringloader._cache import threads
from support import linux_only

IN_ORDER = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
SHUFFLED = [[5, 3, 11, 1], [0, 6, 8, 4], [7, 2, 10, 9]]
CHANGING, HARMLESS = [], []


def wait(index=0):
    time.sleep(0.001 * (4 - index % 4))


def shard(number):
    wait()
    return [(number, row) for row in range(6)]


def case(cases, **make_attributes):
    """The function becomes `__getitem__`. Each keyword makes an attribute's first value."""

    def add(load):
        def make(self):
            vars(self).update({name: make() for name, make in make_attributes.items()})

        load.__code__ = load.__code__.replace(co_name="__getitem__")
        members = {"__init__": make, "__getitem__": load, "__len__": lambda _: 12}
        cases.append(type(load.__name__, (), members))
        return load

    return add


changing, harmless = functools.partial(case, CHANGING), functools.partial(case, HARMLESS)
none = type(None)


@changing(number=lambda: -1, rows=list)
def current_shard(self, index):
    if index // 4 != self.number:
        self.number = index // 4
        self.rows = shard(index // 4)
    return self.rows[index % 4]


@changing(number=none, rows=none, memo=dict)
def memo_of_the_current_shard(self, index):
    if index not in self.memo:
        if index // 6 != self.number:
            self.rows, self.number = shard(index // 6), index // 6
        wait(index)
        self.memo[index] = self.rows[index % 6]
    return self.memo[index]


@changing(rows=none)
def shard_that_knows_its_number(self, index):
    if self.rows is None or self.rows[0][0] != index // 6:
        self.rows = shard(index // 6)
    wait(index)
    return self.rows[index % 6]


@changing(state=lambda: {"number": -1})
def shard_in_a_dict(self, index):
    state = self.state
    if state["number"] != index // 4:
        state.update(number=index // 4)
        state.update(rows=shard(index // 4))
    return state["rows"][index % 4]


class Archive:
    def __init__(self, number):
        self.rows = memoryview(bytes(range(number, number + 6)))

    def close(self):
        self.rows.release()


@changing(number=int, archive=lambda: Archive(0))
def shard_that_is_closed(self, index):
    if index // 6 != self.number:
        self.archive.close()
        self.archive, self.number = Archive(index // 6), index // 6
    return self.archive.rows[index % 6]


@changing(labels=dict)
def lazy_index(self, index):
    if not self.labels:
        for key in range(12):
            self.labels[key] = key
            time.sleep(0.001)
    return self.labels.get(index)


@changing(labels=none)
def late_index(self, index):
    if index > 3 and self.labels is None:
        self.labels = {}
        for key in range(12):
            self.labels[key] = key
            time.sleep(0.001)
    return index > 3 and self.labels.get(index)


@changing(is_ready=bool, labels=list)
def flag_before_the_work(self, index):
    if index > 3 and not self.is_ready:
        self.is_ready = True
        self.labels += shard(0)
    return index > 3 and len(self.labels)


@changing(seen=set, rows=dict)
def shard_noted_before_it_is_read(self, index):
    if index // 4 not in self.seen:
        self.seen.add(index // 4)
        self.rows.update({index // 4: shard(index // 4)})
    return self.rows.get(index // 4)


@changing(frames=list)
def list_buffer(self, index):
    self.frames.clear()
    for step in range(2):
        wait(index)
        self.frames.append(index + step)
    return tuple(self.frames)


def fill(frames, index):
    frames[:] = [index]
    wait(index)


@changing(frames=list)
def buffer_that_a_function_fills(self, index):
    fill(self.frames, index)
    return self.frames[0]


@changing(image=lambda: np.zeros((1, 2, 2)))
def buffer_with_one_channel(self, index):
    np.copyto(self.image, index)
    wait(index)
    return self.image.tolist()


@changing(rows=lambda: np.zeros((12, 2)))
def buffer_as_long_as_the_dataset(self, index):
    self.rows[:] = index
    wait(index)
    return self.rows.tolist()


@changing(volume=lambda: np.zeros((5, 1 << 19)))
def large_buffer(self, index):
    self.volume[0] = index
    wait(index)
    return self.volume[0, 0]


@changing(total=lambda: np.zeros(2))
def running_total(self, index):
    wait(index)
    self.total += index
    return self.total.tolist()


@changing(canvas=lambda: Image.new("L", (2, 2)))
def canvas(self, index):
    self.canvas.paste(index, (0, 0, 2, 2))
    wait(index)
    return self.canvas.tobytes()


@changing(parser=configparser.ConfigParser)
def parser_of_a_library(self, index):
    self.parser.read_string(f"[sample]\nindex = {index}")
    wait(index)
    return self.parser["sample"]["index"]


def set_index(query, index):
    query["index"] = index


@changing(query=lambda: {"format": "png"})
def field_that_a_function_adds(self, index):
    set_index(self.query, index)
    wait(index)
    return repr(self.query)


@changing(template=lambda: {"query": {"index": None}})
def shallow_copy_of_a_template(self, index):
    request = self.template.copy()
    request["query"]["index"] = index
    wait(index)
    return repr(request)


@changing()
def mutable_default(self, index, query={}):  # noqa: B006
    query["index"] = index
    wait(index)
    return repr(query)


@changing()
def attributes_that_are_set_by_name(self, index):
    for name in ("path", "label"):
        setattr(self, name, index)
    wait(index)
    return self.path, self.label


@changing(stack=collections.deque)
def stack_that_is_left_empty(self, index):
    self.stack.append(index)
    time.sleep(0.005 * (1 + index % 4))
    return self.stack.pop()


@changing(row=dict)
def row_of_fields(self, index):
    for field in "ab":
        self.row[field] = index
    wait(index)
    return [self.row[field] for field in "ab"]


@changing(ids=dict)
def growing_vocabulary(self, index):
    wait(index)
    return self.ids.setdefault(f"word {index}", len(self.ids))


@changing(queues=lambda: {0: list(range(20)), 1: list(range(20))})
def queue_for_each_class(self, index):
    wait(index)
    return self.queues[index % 2].pop()


@changing(heap=lambda: list(range(30)))
def heap(self, index):
    wait(index)
    return heapq.heappop(self.heap)


@changing(seen=list)
def first_of_its_kind(self, index):
    wait(index)
    if index // 2 in self.seen:
        return None
    self.seen.append(index // 2)
    return index


@changing(position=int)
def position(self, index):
    wait(index)
    self.position = (self.position + 1) % 4
    return self.position


@changing(options=lambda: types.SimpleNamespace(size=0))
def setting_of_a_librarys_object(self, index):
    self.options.size = index
    wait(index)
    return repr(self.options)


@changing(session=lambda: types.SimpleNamespace(headers=collections.UserDict()))
def header_of_a_session(self, index):
    self.session.headers["Range"] = index
    wait(index)
    return repr(self.session)


@changing(items=lambda: itertools.cycle(range(7)))
def iterator(self, index):
    wait(index)
    return next(self.items)


@changing(items=none)
def late_generator(self, index):
    if index < 4:
        return index
    if self.items is None:
        self.items = (wait() or number for number in range(99))
    return next(self.items)


@changing(image=lambda: Image.open("noise.png"))
def opened_image(self, index):
    return self.image.crop((index, 398, index + 2, 400)).tobytes()


@changing(images=dict)
def memo_of_opened_images(self, index):
    if index // 6 not in self.images:
        self.images[index // 6] = Image.open("noise.png")
    return self.images[index // 6].crop((index, 398, index + 2, 400)).tobytes()


@changing(scene=lambda: functools.lru_cache(4)(lambda number: Image.open("noise.png")))
def function_that_remembers_opened_images(self, index):
    wait(index)
    return self.scene(index // 4).crop((index, 998, index + 2, 1000)).tobytes()


@changing(memo=dict)
def memo_that_evicts(self, index):
    if index not in self.memo:
        self.memo.clear()
        self.memo[index] = index
    wait(index)
    return self.memo[index]


@changing(memo=dict)
def memo_that_evicts_and_is_read_with_get(self, index):
    if index not in self.memo:
        self.memo.clear()
        self.memo[index] = index
    wait(index)
    return self.memo.get(index)


@changing(memo=dict)
def memo_that_evicts_under_a_handler(self, index):
    try:
        if index not in self.memo:
            self.memo.clear()
            self.memo[index] = index
        wait(index)
        return self.memo[index]
    except Exception:
        return -1


@changing(memo=dict)
def memo_item_that_is_filled_later(self, index):
    if index // 4 not in self.memo:
        rows = self.memo[index // 4] = {}
        for row in shard(index // 4):
            rows[row[1]] = row
    return self.memo[index // 4].get(index % 4)


@changing(memo=lambda: dict.fromkeys(range(9, 3000)))
def item_of_a_large_memo_that_a_function_fills(self, index):
    if index // 4 not in self.memo:
        self.memo[index // 4] = rows = []
        wait()
        fill(rows, index // 4)
    return list(self.memo[index // 4])


@changing(memo=dict)
def array_in_a_memo_that_is_filled_later(self, index):
    if index // 4 not in self.memo:
        rows = np.zeros(2)
        self.memo[index // 4] = rows, index // 4
        wait()
        rows[:] = 1
    return self.memo[index // 4][0].tolist()


def entry(self, number):
    if number not in self.memo:
        self.memo[number] = []
    return self.memo[number]


@changing(memo=dict)
def memo_item_that_the_caller_fills(self, index):
    if not (rows := entry(self, index // 4)):
        rows += shard(index // 4)
    return list(rows)


def keep_only(self, index):
    if index not in self.memo:
        self.memo.clear()
        self.memo[index] = index


@changing(memo=dict)
def memo_that_a_function_evicts_from(self, index):
    keep_only(self, index)
    wait(index)
    return self.memo.get(index)


class Shard:
    def __init__(self, number):
        self.number, self.rows, self.is_read = number, [], False

    def read(self):
        self.is_read = True
        self.rows = shard(self.number)

    def get(self):
        if not self.is_read:
            self.read()
        return self.rows


@changing(memo=dict)
def memo_of_shards_that_read_themselves(self, index):
    if index // 4 not in self.memo:
        self.memo[index // 4] = {"shard": Shard(index // 4)}
    return self.memo[index // 4]["shard"].get()


@changing(shard=lambda: functools.cache(lambda number: Shard(number)))
def function_that_remembers_such_shards(self, index):
    return self.shard(index // 4).get()


@changing(shard=none)
def late_shard_that_reads_itself(self, index):
    if index > 3 and self.shard is None:
        self.shard = Shard(0)
    return index > 3 and self.shard.get()


def vocabulary(size):
    table = collections.defaultdict(lambda: len(table), enumerate(range(size)))
    return table


class Vocabulary(dict):
    def __missing__(self, word):
        return self.setdefault(word, len(self))


@changing(ids=lambda: collections.defaultdict(itertools.count().__next__))
@changing(ids=lambda: vocabulary(3000))
@changing(ids=lambda: vocabulary(0))
@changing(ids=Vocabulary)
def vocabulary_that_numbers_new_words(self, index):
    wait(index)
    return self.ids[f"word {index}"]


@changing(columns=lambda: {0: {}, 1: {}})
def vocabulary_for_each_column(self, index):
    wait(index)
    ids = self.columns[index % 2]
    if (word := f"word {index}") not in ids:
        ids[word] = len(ids)
    return ids[word]


def slowly(self, index):
    """A batch that calls this is discarded, so its rows would be edited twice."""
    self.current = index
    wait(index)
    return self.current


@changing(rows=lambda: [{"label": index} for index in range(3000)])
def cell_that_is_edited(self, index):
    row = self.rows[index]
    row["label"] -= 1
    return row["label"], slowly(self, index)


@changing(rows=lambda: [(index, np.ones(2)) for index in range(12)])
def array_in_a_row_that_is_edited(self, index):
    _, box = self.rows[index]
    box *= 2
    return box.tolist(), slowly(self, index)


@changing(rows=lambda: [{"box": np.ones(4)} for _ in range(12)])
def slice_under_a_shallow_copy(self, index):
    row = self.rows[index].copy()
    row["box"][2:] += 1
    return row["box"].tolist(), slowly(self, index)


@changing(rows=lambda: [{"box": np.ones(4)} for _ in range(12)])
def array_under_a_shallow_copy(self, index):
    row = self.rows[index].copy()
    row["box"] *= 2
    return row["box"].tolist(), slowly(self, index)


@changing(rows=lambda: [[{"label": index}] for index in range(12)])
def cells_that_a_loop_edits(self, index):
    for one in self.rows[index]:
        one["label"] -= 1
    return one["label"], slowly(self, index)


@changing(rows=lambda: [{"tokens": [index]} for index in range(12)])
def tokens_that_get_an_end(self, index):
    tokens = self.rows[index]["tokens"]
    tokens.append(-1)
    return tuple(tokens), slowly(self, index)


@changing(rows=lambda: np.ones((12, 2)))
def row_of_an_array_that_is_edited(self, index):
    box = torch.from_numpy(self.rows[index]).mul_(2)
    return box.tolist(), slowly(self, index)


@changing()
def temporary_file(self, index):
    pathlib.Path("download").write_text(str(index))
    wait(index)
    return pathlib.Path("download").read_text()


@changing()
def temporary_file_that_is_kept_under_another_name(self, index):
    if not os.path.exists(kept := f"{id(self)} {index}"):
        pathlib.Path("download").write_text(str(index))
        wait(index)
        shutil.move("download", kept)
    return pathlib.Path(kept).read_text()


@changing()
def shard_that_is_downloaded_once(self, index):
    if not os.path.exists(name := f"shard {id(self)} {index // 4}"):
        with open(name, "w") as file:
            wait()
            file.write("rows")
    return pathlib.Path(name).read_text()


@changing(name=uuid.uuid4)
def download_that_can_be_resumed(self, index):
    if not os.path.exists(name := f"{self.name} {index // 4}"):
        with open(f"{name}.part", "ab") as file:
            wait()
            file.write(b"rows")
        os.replace(f"{name}.part", name)
    return pathlib.Path(name).read_text()


@changing(name=uuid.uuid4)
def folder_that_is_unpacked_once(self, index):
    if not os.path.exists(name := f"{self.name} {index // 4}"):
        os.makedirs(name, exist_ok=True)
        wait()
        pathlib.Path(name, "frame").write_text("")
    return os.listdir(name)


@changing()
def temporary_folder(self, index):
    (path := pathlib.Path("folder 0", str(index))).write_text("")
    wait(index)
    names = [one.name for one in path.parent.glob("*")]
    path.unlink()
    return names


@changing()
def working_directory(self, index):
    os.chdir(f"folder {index % 2}")
    wait(index)
    name = os.path.basename(os.getcwd())
    os.chdir("..")
    return name


@changing()
def environment_variable(self, index):
    os.environ["SAMPLE"] = str(index)
    wait(index)
    return os.environ["SAMPLE"]


@functools.cache
def noise():
    pixels = np.random.default_rng(0).integers(0, 16, (1000, 1000), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMPLE", "")
    for name in ("folder 0", "folder 1"):
        os.mkdir(name)
    pathlib.Path("noise.png").write_bytes(noise())


def check_plain(make, batches):
    plain, threaded = make(), ThreadedDataset(make())
    expected = [[plain[index] for index in batch] for batch in batches * 2]
    assert [threaded.__getitems__(batch) for batch in batches * 2] == expected


@pytest.mark.filterwarnings("ignore:The dataset in a ThreadedDataset", "ignore::ResourceWarning")
@pytest.mark.parametrize("head_start", [0, 5], ids=["slow first load", "quick first load"])
@pytest.mark.parametrize("make", CHANGING)
def test_the_samples_are_the_plain_ones(make, head_start, monkeypatch):
    monkeypatch.setattr(threads, "_HEAD_START_SECONDS", head_start)
    check_plain(make, IN_ORDER)
    check_plain(make, SHUFFLED)


@linux_only
def test_a_file_that_child_processes_write():
    class Converting:
        def __getitem__(self, index):
            subprocess.run(f"sleep 0.02; echo {index} >out; sleep 0.02", shell=True, check=True)
            return subprocess.check_output(["cat", "out"])

    with pytest.warns(RuntimeWarning, match="writes a part of each sample to .*out"):
        check_plain(Converting, IN_ORDER[:1])


@harmless(lock=threading.Lock, active=int, peak=int, seconds=float)
def statistics(self, index):
    start = time.perf_counter()
    with self.lock:
        self.active += 1
        if self.active > self.peak:
            self.peak = self.active
    sample = self.fetch(index)
    with self.lock:
        self.active -= 1
        self.seconds += time.perf_counter() - start
    return sample


@harmless(count=int, calls=itertools.count, last=none, tries=collections.Counter)
def progress(self, index):
    self.count += 1
    self.last = index
    self.tries[index] += 1
    number = next(self.calls)
    if self.count % 5 == 0:
        logging.debug("%d %d %s", self.count, number, self.last)
    if self.tries[index] > 100:
        raise ConnectionError
    return self.fetch(index)


@harmless(memo=dict, slots=lambda: [None] * 12, latest=dict)
def memos(self, index):
    sample = self.fetch(index)
    if (name := f"{index}.jpg") not in self.memo and len(self.memo) < 6:
        self.memo[name] = sample
    if self.slots[index] is None:
        self.slots[index] = sample
    self.latest[index] = [sample]
    return min(self.memo.get(name, sample), self.slots[index], self.latest[index][0])


@harmless(memo=collections.OrderedDict, lock=threading.Lock)
def bounded_memo(self, index):
    sample = self.fetch(index)
    with self.lock:
        if str(index) in self.memo:
            self.memo.move_to_end(str(index))
            return self.memo[str(index)]
        self.memo[str(index)] = sample
        while len(self.memo) > 3:
            self.memo.popitem(last=False)
    return sample


@harmless(images=dict, labels=dict)
def parallel_memos(self, index):
    sample, name = self.fetch(index), str(index)
    if self.images and name in self.images:
        return min(self.images[name], self.labels[name])
    if len(self.images) < 9:
        self.labels[name] = self.images[name] = sample
    return sample


def remembered(memo, key, value):
    return memo.setdefault(key, value)


@harmless(memo=dict)
def memo_that_a_function_fills(self, index):
    return remembered(self.memo, str(index), self.fetch(index))


class Header:
    def __init__(self, number):
        self.first = 4 * number
        self.uses = 0

    def position(self, row):
        self.uses += 1
        return self.first + row


@harmless(memo=dict, header=lambda: functools.cache(lambda number: Header(number)), first=none)
def memos_of_finished_objects(self, index):
    if self.first is None:
        self.first = Header(0)
    if index // 4 not in self.memo:
        header = Header(index // 4)
        header.position(0)
        self.memo[index // 4] = header
    headers = self.memo[index // 4], self.header(index // 4)
    return self.fetch(self.first.position(min(one.position(index % 4) for one in headers)))


@harmless(memo=dict)
def memo_with_a_shard_for_each_sample(self, index):
    if index not in self.memo:
        self.memo[index] = Shard(index)
    return self.fetch(self.memo[index].get()[0][0])


@harmless(
    rows=lambda: [{"name": "", "number": index - 1, "box": [0]} for index in range(12)],
    images=lambda: np.zeros((12, 2)),
    labels=lambda: collections.defaultdict(lambda: 0),
)
def copies_of_cells_that_are_edited(self, index):
    name, number = self.rows[index]["name"], self.rows[index]["number"]
    name += ".jpg"
    number += 1
    row, image = self.rows[index].copy(), self.images[index].copy()
    row["number"] += 1
    image += self.labels[name, index]
    return self.fetch(number + int(image[0]))


class Labels:
    def __getitem__(self, index):
        return {"label": index + 1}


@harmless(base=Labels, spans=lambda: np.ones((12, 2)), boxes=lambda: [[0.0]] * 12)
def new_objects_that_are_edited(self, index):
    sample, (_, end) = self.base[index], self.spans[index]
    sample["label"] -= 1
    end -= 1
    chosen, box = self.spans[self.spans > 0], torch.as_tensor(self.boxes[index])
    chosen -= 1
    box += end + chosen[0]
    return self.fetch(sample["label"] + int(box))


@harmless(memo=dict)
def sample_that_is_built_from_a_memo(self, index):
    if index // 4 not in self.memo:
        self.memo[index // 4] = [0]
    sample = {"label": self.memo[index // 4][0]}
    isinstance(self.memo[index // 4], list)
    sample["image"] = self.fetch(index)
    return sum(sample.values())


@harmless(rows=dict, names=dict)
def memo_items_that_are_filled_first(self, index):
    if index // 4 not in self.rows:
        rows = []
        for row in range(4):
            rows.append(index // 4 * 4 + row)
        self.rows[index // 4] = rows
    if index // 6 not in self.names:
        self.names[index // 6] = {row: row for row in range(12)}
    return self.fetch(self.names[index // 6][self.rows[index // 4][index % 4]])


class Attributes(dict):
    __getattr__ = dict.__getitem__


@harmless(memo=Attributes)
def memo_whose_keys_are_attributes(self, index):
    return self.memo.setdefault(str(index), self.fetch(index))


def retried(fetch, index):
    try:
        return fetch(index)
    except Exception:
        return fetch(index)


@harmless(memo=dict)
def bounded_memo_beside_a_handler(self, index):
    sample = retried(self.fetch, index)
    if str(index) not in self.memo:
        self.memo[str(index)] = sample
        if len(self.memo) > 99:
            self.memo.popitem()
    return self.memo[str(index)]


@harmless(skipped=list)
def list_of_samples_to_skip(self, index):
    sample = self.fetch(index)
    if index in self.skipped:
        return index
    if index % 2:
        self.skipped.append(index)
    return sample


@harmless(limit=lambda: threading.Semaphore(9), done=queue.Queue, counts=lambda: np.zeros(1))
def librarys_objects_that_keep_books(self, index):
    self.limit.acquire()
    self.done.put(index)
    self.counts[0] += 1
    self.limit.release()
    return self.fetch(index)


@harmless(latest=dict, beats=lambda: np.zeros((1, 2)))
def notes_under_the_names_of_a_samples_fields(self, index):
    sample = {}
    self.latest["index"] = sample["index"] = self.fetch(index)
    self.beats[0] = index
    return sum(sample.values())


@harmless(
    bar=lambda: tqdm.tqdm(total=99, file=types.SimpleNamespace(write=len)),
    total=lambda: np.zeros(1),
)
def progress_bar(self, index):
    self.total += 1
    self.bar.update(1)
    self.bar.set_postfix(total=self.total)
    return self.fetch(index) if self.bar else None


@harmless(client=none)
def client_on_first_use(self, index):
    if self.client is None:
        self.client = functools.partial(self.fetch)
    return self.client(index)


@harmless(idle=list, lock=threading.Lock)
def pool_of_clients(self, index):
    with self.lock:
        client = self.idle.pop() if self.idle else functools.partial(self.fetch)
    sample = client(index)
    self.idle.append(client)
    return sample


@harmless(clients=dict, local=threading.local)
def state_for_each_thread(self, index):
    self.local.index = index
    self.clients[threading.get_ident()] = functools.partial(self.fetch)
    return self.clients[threading.get_ident()](self.local.index)


@harmless(records=lambda: [{"index": index} for index in range(12)])
def record_for_each_sample(self, index):
    record = self.records[index]
    record["image"] = [self.fetch(record["index"])]
    return record["image"][0]


@harmless()
def files_of_its_own_a_log_and_a_lock(self, index):
    with tempfile.NamedTemporaryFile(dir=".") as file, open("log", "a") as log:
        os.close(os.open("lock", os.O_RDWR | os.O_CREAT | os.O_TRUNC))
        print(index, file=log)
        file.write(pathlib.Path("noise.png").read_bytes()[:9])
        pathlib.Path(str(threading.get_ident())).write_text("scratch")
        return self.fetch(index)


def run_threaded(make):
    """Each fetch waits for three others. It returns the number of fetches."""
    barrier, fetched = threading.Barrier(4, timeout=20), []
    dataset = make()
    dataset.fetch = lambda index: (fetched.append(index), barrier.wait(), index)[2]
    threaded = ThreadedDataset(dataset)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert [threaded.__getitems__(one) for one in IN_ORDER + SHUFFLED] == IN_ORDER + SHUFFLED
    return len(fetched)


@pytest.mark.parametrize("make", HARMLESS)
def test_harmless_state_keeps_the_threads_and_costs_no_load(make, monkeypatch):
    monkeypatch.setattr(threads, "_HEAD_START_SECONDS", 0)
    assert run_threaded(make) == 24


def test_a_folder_of_downloads_that_loads_search_is_checked_once():
    class Downloading:
        def __getitem__(self, index):
            if not list(pathlib.Path("folder 0").glob(f"{index}.*")):
                pathlib.Path("folder 0", f"{index}.txt").write_text(str(index))
            return self.fetch(int(pathlib.Path("folder 0", f"{index}.txt").read_text()))

    assert run_threaded(Downloading) == 28


def test_counters_that_loads_read_are_checked_once(monkeypatch):
    class Limited:
        number, latest = 0, 0.0

        def __getitem__(self, index):
            self.number += 1
            pause, self.latest = self.latest - time.monotonic(), time.monotonic()
            return self.request(index, self.number, pause)

        def request(self, index, number, pause):
            return self.fetch(index)

    monkeypatch.setattr(threads, "_HEAD_START_SECONDS", 0)
    assert run_threaded(Limited) == 40


class Tokenizing:
    def __init__(self, *lengths):
        tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "word": 1}, "word"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="pad"
        )
        self.lengths = lengths

    def __getitem__(self, index):
        text = "word " * 1000 * (self.fetch(index) + 1)
        for length in self.lengths:
            tokens = self.tokenizer(text, max_length=length, truncation=True, padding="max_length")
        return index + len(tokens["input_ids"]) - length

    fetch = staticmethod(int)


def test_a_tokenizer_keeps_the_threads_only_while_it_has_one_setting(monkeypatch):
    with pytest.warns(RuntimeWarning, match="changes the settings of dataset.tokenizer"):
        check_plain(lambda: Tokenizing(64, 8), IN_ORDER)
    monkeypatch.setattr(threads, "_HEAD_START_SECONDS", 0)
    assert run_threaded(lambda: Tokenizing(64)) == 24


def test_a_parquet_file_is_read_in_turn():
    arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    parquet.write_table(arrow.table({"index": range(12)}), "table", row_group_size=1)

    class Rows:
        def __init__(self):
            self.file = parquet.ParquetFile("table")

        def __getitem__(self, index):
            return self.file.read_row_group(index).to_pylist()

    with pytest.warns(RuntimeWarning, match="reads all its samples through dataset.file"):
        check_plain(Rows, SHUFFLED)
