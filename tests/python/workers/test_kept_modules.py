"""A spawned worker is kept only while its modules are as a new worker would find them."""

import functools
import importlib
import json
import linecache
import os
import random
import sys
import textwrap

import pytest
import torch

from ringloader._workers.idle import IdlePool
from support import START_METHODS, Calls, ours, pid, side_by_side

METHOD = "forkserver" if "forkserver" in START_METHODS else "spawn"
ONE_WORKER = {"num_workers": 1, "multiprocessing_context": METHOD, "batch_size": None}


def reasons(loader):
    return " / ".join(reason for reason, _ in loader.stats().restart_reasons)


@functools.lru_cache
def read_labels(path):
    return json.loads(path.read_text())


generator, table, first = random.Random(0), {}, None


class Remembers(Calls):
    label = None

    def __init__(self, way, path):
        self.way, self.path, self.length = way, path, 1

    def __getitem__(self, index):
        global first
        label = json.loads(self.path.read_text())
        if self.way == "read_labels":
            return read_labels(self.path)
        if self.way == "generator":
            return generator.random()
        if self.way == "table":
            return table.setdefault(index, label)
        if self.way == "first":
            return (first := first or label)
        Remembers.label = Remembers.label or label
        return Remembers.label


@pytest.mark.parametrize("way", ["read_labels", "generator", "table", "first", "Remembers.label"])
def test_state_in_a_module_forces_a_restart_and_is_named(tmp_path, way):
    def drive(loader):
        loaders.append(loader)
        return [(path.write_text(str(epoch)), list(loader)) for epoch in (1, 2)]

    path, loaders = tmp_path / "labels.json", []
    side_by_side(lambda kind: kind(Remembers(way, path), **ONE_WORKER), drive)
    assert f"{__name__}.{way}" in reasons(loaders[0])
    assert f"{__name__}.{way}" in str(loaders[0].stats())


def test_lines_that_python_has_cached_are_read_anew(tmp_path):
    read = functools.partial(linecache.getline, str(path := tmp_path / "text"))
    with ours(Calls(read, 2), sampler=[1], **ONE_WORKER) as loader:
        assert [(path.write_text(text), *loader) for text in "ab"] == [(1, "a\n"), (1, "b\n")]


def set_a_variable(worker):
    os.environ["A_TEST_VALUE"] = os.environ.get("A_TEST_VALUE", "") + "x"


def variable_and_pid(index):
    return os.environ["A_TEST_VALUE"], os.getpid()


def test_a_worker_whose_modules_are_untouched_is_kept_with_its_first_environment():
    with ours(Calls(variable_and_pid, 1), worker_init_fn=set_a_variable, **ONE_WORKER) as loader:
        assert list(loader) == list(loader) == list(loader)
        assert loader.stats().restart_reasons == ()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the module `a_module`, and imports it."""

    def write(source, folder=tmp_path, name="a_module"):
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
        if str(folder) not in sys.path:
            monkeypatch.syspath_prepend(folder)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for name in ("a_module", "another"):
        sys.modules.pop(name, None)


def test_an_edited_source_file_is_imported_anew(module):
    with ours(Calls(module("def get(_): return 1").get, 1), **ONE_WORKER) as loader:
        assert list(loader) == [1]
        module("def get(_): return 22")
        assert list(loader) == [22]
        assert "a_module.py has been written" in reasons(loader)


def test_a_module_that_is_imported_on_first_use_starts_anew(module):
    module("calls = []", name="another")
    get = module("""
        def get(index):
            import another
            another.calls.append(index)
            return len(another.calls)
    """).get
    with ours(Calls(get, 1), **ONE_WORKER) as loader:
        assert [*loader, *loader] == [1, 1]
        assert "another" in reasons(loader)


def test_an_installed_dataset_and_what_its_unpickling_caches_start_anew(module, tmp_path):
    source = """
        import functools, torch
        read = functools.cache(lambda path: path.read_text())
        class Labels(torch.utils.data.Dataset):
            def __setstate__(self, state): self.label = read(state["path"])
            def __getitem__(self, index): return self.label
    """
    dataset = module(source, tmp_path / "site-packages").Labels()
    dataset.path = tmp_path / "labels"
    with ours(dataset, sampler=[0], **ONE_WORKER) as loader:
        assert [(dataset.path.write_text(text), *loader) for text in "ab"] == [(1, "a"), (1, "b")]
        assert "a_module.read" in reasons(loader)


def test_what_the_script_reads_as_it_is_imported_is_read_anew(run, tmp_path):
    (tmp_path / "label").write_text("a")
    run("""
        import os, pathlib, ringloader

        here = pathlib.Path(__file__).parent
        LABEL = (here / "label").read_text() + os.environ.get("A_SUFFIX", "")

        class Labels:
            def __getitem__(self, index):
                return LABEL, os.getpid()

        if __name__ == "__main__":
            options = dict(sampler=[0], num_workers=1, multiprocessing_context="spawn")
            loader = ringloader.DataLoader(Labels(), None, **options)
            first = list(loader)
            (here / "checkpoint").write_text("")
            assert list(loader) == first
            (here / "label").write_text("b")
            assert list(loader)[0][0] == "b"
            os.environ["A_SUFFIX"] = "c"
            assert list(loader)[0][0] == "bc"
            (file, _), (variable, _) = loader.stats().restart_reasons
            assert "label has been written" in file and "A_SUFFIX" in variable
    """)


def count_and_pid(index):
    return table.setdefault(len(table), len(table)), os.getpid()


def test_a_successor_is_started_before_its_epoch():
    with ours(Calls(count_and_pid, 1), **ONE_WORKER) as loader:
        assert [count for _ in range(2) for count, _ in loader] == [0, 0]
        waiting = {one.process.pid for one in IdlePool.members()}
        ((count, worker),) = loader
        assert (count, worker in waiting) == (0, True)
        assert [count for _, count in loader.stats().restart_reasons] == [2]


def wrap_a_librarys_function(worker):
    inner = json.dumps
    json.dumps = lambda value, **options: inner([value], **options)


def dumped(index):
    return json.dumps(index)


def test_a_librarys_function_is_not_wrapped_twice():
    with ours(Calls(dumped, 1), worker_init_fn=wrap_a_librarys_function, **ONE_WORKER) as loader:
        assert [*loader, *loader] == ["[0]", "[0]"]
        assert "a library still holds" in reasons(loader)


def test_code_that_is_sent_by_value_forces_no_restart():
    class Local(Calls):
        pass

    with ours(Local(lambda index: os.getpid(), 1), **ONE_WORKER) as loader:
        assert list(loader) == list(loader), reasons(loader)


def claim_to_use_cuda(worker):
    torch.cuda.is_initialized = lambda: True


def test_a_worker_that_says_that_it_has_used_cuda_ends_with_its_epoch():
    with ours(Calls(pid, 1), worker_init_fn=claim_to_use_cuda, **ONE_WORKER) as loader:
        assert list(loader) != list(loader)
        assert "CUDA" in reasons(loader)
        assert not [one for one in IdlePool.members() if one.owner() is loader._ringloader.history]


class HoldsAMethod(Calls):
    def __getitem__(self, index):
        return self.function(0, 999)


def test_a_method_of_a_global_generator_is_copied_as_by_torch():
    side_by_side(lambda kind: kind(HoldsAMethod(random.randint, 2), **ONE_WORKER))


def test_an_installed_package_that_the_job_reaches_through_another_starts_anew(module, tmp_path):
    installed = tmp_path / "site-packages"
    module("import random\ngenerator = random.Random(0)", installed, "another")
    source = "import another\ndef draw(): return another.generator.random()"
    draw = module(source, installed).draw
    with ours(Calls(lambda _: draw(), 1), **ONE_WORKER) as loader:
        assert list(loader) == list(loader)
        assert "another.generator has changed" in reasons(loader)
