"""Dependencies point one way, and torch's private names stay in one module."""

import ast
import re
from pathlib import Path

import pytest

import ringloader
from support import linux_only, theirs

PACKAGE = Path(ringloader.__file__).parent
ROOT = Path(__file__).parents[3]

# A module may import those after it.
ORDER = [
    *["__init__", "__main__", "_check", "_startup", "_run"],
    *["_compare", "_profile", "_patch", "_tuning", "_frameworks"],
    *["_stateful", "_loader", "_diagnosis", "_stats", "_iteration"],
    *["_prefetch", "_placement", "_resume", "_job", "_images"],
    *["_workers", "_cached_dataset", "_threaded_dataset", "_cache", "_shared_list"],
    *["_transport", "_random", "_inspect", "_random.states", "_torch", "_signals"],
    *["_containers", "_stock", "_settings", "_core"],
]
WITHOUT_TORCH = {"_workers", "_shared_list", "_transport"}
CPP_ORDER = [
    "native",
    "diagnosis",
    "supervisor",
    "pipeline",
    "workers",
    "pinning",
    "cache",
    "memory",
    "batch",
    "image",
    "ipc",
]


def modules():
    for path in PACKAGE.rglob("*.py"):
        yield path.relative_to(PACKAGE).with_suffix("").parts, ast.parse(path.read_text())


def imported_by(module, node):
    """The full names of what an import statement names."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    base = ["ringloader", *module][: -node.level] if node.level else []
    return [".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names]


def layer_of(parts):
    return ORDER.index(name if (name := ".".join(parts[:2])) in ORDER else parts[0])


def test_imports_point_down_the_layers():
    wrong = [
        f"{'/'.join(module)} imports {name}"
        for module, tree in modules()
        for node in ast.walk(tree)
        for name in imported_by(module, node)
        if name.startswith("ringloader.") and name != "ringloader.__version__"
        if layer_of(name.split(".")[1:]) < layer_of(module)
    ]
    assert wrong == []


def test_the_lower_layers_import_torch_only_inside_functions():
    wrong = [
        f"{'/'.join(module)} imports {name}"
        for module, tree in modules()
        for node in tree.body
        for name in imported_by(module, node)
        if module[0] in WITHOUT_TORCH and re.match(r"torch\b|ringloader\._torch", name)
    ]
    assert wrong == []


def test_only_one_module_names_torchs_private_parts():
    wrong = []
    for module, tree in modules():
        for node in ast.walk(tree) if module != ("_torch",) else ():
            names = (
                [ast.unparse(node)]
                if isinstance(node, ast.Attribute)
                else imported_by(module, node)
            )
            wrong += [
                (module, name) for name in names if re.match(r"torch\.([\w.]+\.)?_[^_]", name)
            ]
    assert wrong == []


def test_the_private_attributes_of_torchs_iterator_are_listed_and_exist():
    """The iterators inherit them, so they are not written with torch's name."""
    from ringloader._torch import ITERATOR_ATTRIBUTES

    loaders = [theirs(range(1), num_workers=workers) for workers in (0, 1)]
    torchs = {name for loader in loaders for name in dir(iter(loader)) if re.match("_[^_]", name)}
    nodes = list(ast.walk(dict(modules())["_iteration", "iterators"]))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    assert used & torchs == ITERATOR_ATTRIBUTES


def test_includes_point_down_the_layers():
    wrong = []
    for folder in (ROOT / "loader" / "src", ROOT / "loader" / "include" / "ringloader"):
        for path in folder.glob("*/**/*.?pp"):
            own = path.relative_to(folder).parts
            for name in re.findall(r'#include "ringloader/(\w+/[^"]+)"', path.read_text()):
                other = name.split("/")
                crosses = {own[1], other[1]} == {"parent", "child"}
                if crosses or CPP_ORDER.index(other[0]) < CPP_ORDER.index(own[0]):
                    wrong.append(f"{'/'.join(own)} includes {name}")
    assert wrong == []


# Torch itself needs most of these names, so each is hidden only while ringloader looks for it.
WITHOUT_A_NAME = """
    import os, pkgutil, sys, traceback
    import support, torch
    from torch.utils.data import TensorDataset
    from torchvision import tv_tensors

    torch.multiprocessing.set_start_method("fork")
    torch.set_num_threads(1)

    def batches(kind):
        torch.manual_seed(0)
        rows = TensorDataset(torch.rand(4, 20_000), torch.arange(4))
        large = support.Calls(lambda index: (torch.full((20_000,), 1.0 * index), index), 4)
        masks = [tv_tensors.Mask(torch.ones(2, 2)), torch.ones(3).share_memory_()]
        loaders = [
            kind(dataset, batch_size=size, num_workers=1, persistent_workers=True)
            for dataset, size in [(rows, 2), (large, 2), (masks, None)]
        ]
        return [list(loader) for loader in [*loaders, kind(rows, 2), kind(large, 2)]]

    def check(missing):
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda name: resolve(name + "_gone" if name == missing else name)
        import ringloader._torch
        with support.counting_deliveries() as deliveries:
            support.assert_same(batches(ringloader.DataLoader), expected)
        assert deliveries

    expected = batches(torch.utils.data.DataLoader)
    assert "ringloader._torch" not in sys.modules
    for name in sys.argv[1:]:
        if (child := os.fork()) == 0:
            try:
                check(name)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        print(name, os.waitpid(child, 0)[1], flush=True)
"""


@linux_only
def test_the_plain_route_is_taken_for_each_missing_name(run, script):
    from ringloader._torch import OPTIONAL_NAMES

    names = sorted(set(OPTIONAL_NAMES))
    done = run([*script(WITHOUT_A_NAME), *names])
    assert done.stdout.splitlines() == [f"{name} 0" for name in names], done.stderr


def test_a_name_that_the_ring_cannot_do_without_is_named():
    from ringloader._torch import _required

    with pytest.raises(ImportError, match=r"ringloader needs torch:_gone, which torch \d"):
        _required("torch:_gone")
