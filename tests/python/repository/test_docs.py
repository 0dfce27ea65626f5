"""The manual's programs run, and its links lead somewhere."""

import collections
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

import ringloader
from support import linux_only

ROOT = Path(__file__).parents[3]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

pytestmark = pytest.mark.skipif(not (ROOT / "docs").is_dir(), reason="it needs the checkout")


def read(page):
    return page.read_text(encoding="utf-8")


def pages_under(root):
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [
            name for name in subfolders if name[0] != "." and name not in ("build", "shared")
        ]
        yield from (Path(folder, name) for name in names if name.endswith(".md"))


def anchors_of(page):
    """The names that GitHub gives to the page's headings."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ (.+)$", FENCED.sub("", read(page)), re.MULTILINE):
        name = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def broken_links(page):
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", read(page)))
    for link in re.findall(r"\]\(([^)\s]+)\)", prose):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


def test_every_relative_link_leads_to_its_file_and_heading():
    pages = list(pages_under(ROOT))
    assert ROOT / "docs" / "reference.md" in pages
    assert [f"{page.name}: {link}" for page in pages for link in broken_links(page)] == []


def test_the_link_check_finds_a_missing_file_and_a_missing_heading(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b_c()`, d\n```\n# e\n```\n[1](#a-b_c-d) [2](page.md#e) [`3`](gone.md)\n")
    assert list(broken_links(page)) == ["page.md#e", "gone.md"]


def test_the_reference_lists_every_public_name():
    reference = read(ROOT / "docs" / "reference.md")
    assert [name for name in ringloader.__all__ if not re.search(rf"`{name}\b", reference)] == []


def program_of(page):
    return "\n\n".join(code for kind, code in FENCED.findall(read(ROOT / page)) if kind == "python")


def test_the_readmes_program_runs(run):
    assert "hits=768, misses=256" in run(program_of("README.md")).stdout


def test_the_cache_guides_example_has_only_hits_in_its_second_run(tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.chdir(tmp_path)
    example = FENCED.search(read(ROOT / "docs" / "cache.md"))[2]
    for hits in 0, 64:
        exec(example, names := {})
        assert names["train"].cache_info().hits == hits


def test_the_image_guides_example_prints_what_the_guide_shows(capsys):
    pytest.importorskip("torchvision")
    example, shown = (code for _, code in FENCED.findall(read(ROOT / "docs" / "images.md")))
    exec(example, {})
    printed = " ".join(capsys.readouterr().out.split())
    if ringloader._core.jpeg_library() is not None:
        assert " ".join(shown.split()) in printed


STOCK_SCRIPT = """
    import sys, time, torch

    assert sys.argv[1:] == ["--lr", "0.1"]
    for _ in torch.utils.data.DataLoader(range(6), collate_fn=lambda _: time.sleep(0.02)):
        pass
"""


def test_the_frameworks_guides_command_reports_on_an_unchanged_script(run, script, monkeypatch):
    monkeypatch.chdir(Path(script(STOCK_SCRIPT, "train.py")[1]).parent)
    command = FENCED.search(read(ROOT / "docs" / "frameworks.md"))[2].strip()
    assert command.startswith(FENCED.search(read(ROOT / "docs" / "fast.md"))[2].strip())
    report = run([sys.executable, "-m", *shlex.split(command)]).stderr
    assert "num_workers=0): 6 batches\n  The loader holds the loop back" in report


@linux_only
def test_the_guides_examples_run_in_order_as_one_script(run):
    """They have no `__main__` guard, and so need forked workers."""
    pytest.importorskip("torchvision")
    forking = "import multiprocessing\nmultiprocessing.set_start_method('fork')\n"
    printed = run(forking + program_of("docs/fast.md")).stdout
    assert "An epoch takes" in printed
    assert "Recommended" in printed
