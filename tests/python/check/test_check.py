"""`ringloader check`. Its checks of pinning are tested in tests/gpu."""

import importlib.util
import re
import sys
import warnings

import pytest
import torch

import ringloader
from ringloader.__main__ import main
from ringloader._check import command, parity
from support import QUICK, START_METHODS


def test_it_describes_the_machine_and_passes_under_each_start_method(run):
    printed = run([sys.executable, "-m", "ringloader", "check"]).stdout
    lines = dict(re.findall(r"^(\S.*?)  +(.*)$", printed, re.MULTILINE))
    assert (lines["ringloader"], lines["torch"]) == (ringloader.__version__, torch.__version__)
    assert {"Python", "cores", "memory", "limits", "GPU"} <= lines.keys()
    for method in START_METHODS:
        assert method in lines["start methods"]
        assert lines[f"parity, {method}"].startswith("passed: 32 batches")
    if importlib.util.find_spec("torchvision"):
        assert re.search(r"image steps +passed: .*\n +native: .*RandomResizedCrop", printed)
    assert torch.cuda.is_available() or lines["pinning"] == "skipped: there is no CUDA device"
    assert printed.endswith("No check failed.\n")


def spoil(batches):
    batches[3]["image"][0, 0, 0, 0] += 1
    return batches


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (spoil, "FAILED: 'image' of batch 3 differs from torch's"),
        (lambda batches: batches[1:], "FAILED: 30 batches came, where torch gives 32"),
        (lambda batches: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_fault_is_named_and_the_other_checks_still_run(fault, message, monkeypatch, capsys):
    iterate = ringloader.DataLoader.__iter__
    monkeypatch.setattr(
        ringloader.DataLoader, "__iter__", lambda loader: iter(fault(list(iterate(loader))))
    )
    checks = [("first", lambda: parity.check_parity(QUICK)), ("second", lambda: "all is well")]
    monkeypatch.setattr(command, "_checks", lambda: checks)
    monkeypatch.setattr(sys, "argv", ["ringloader", "check"])
    with warnings.catch_warnings(), pytest.raises(SystemExit, match="1"):
        main()
    printed = capsys.readouterr().out
    assert message in printed and "passed: all is well" in printed
    assert printed.endswith("1 of the checks FAILED.\n")
