"""Runs the checks, and prints a line for each as it ends."""

import faulthandler
import functools
import multiprocessing
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator

import torch

from . import images, machine, parity, pinning
from .outcome import Failed, Skipped


def _without_a_gpu() -> str:
    raise Skipped("there is no CUDA device")


def _checks() -> Iterator[tuple[str, Callable[[], str]]]:
    for method in multiprocessing.get_all_start_methods():
        yield f"parity, {method}", functools.partial(parity.check_parity, method)
    yield "image steps", images.check_images
    if not torch.cuda.is_available():
        yield "pinning", _without_a_gpu
        return
    for route in ("staged", "direct"):
        yield f"race, {route}", functools.partial(pinning.check_race, route)
    yield "race, control", pinning.check_control
    yield "pinning speed", pinning.time_routes


def _outcome_of(check: Callable[[], str]) -> tuple[str, str]:
    try:
        return "passed", check()
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as failure:
        return "FAILED", str(failure)
    except Exception:
        return "FAILED", traceback.format_exc().rstrip()


def _print(name: str, text: str) -> None:
    print(f"{name:20}" + text.replace("\n", "\n" + " " * 20), flush=True)


def run_checks() -> bool:
    """Whether all passed."""
    if sys.stderr is sys.__stderr__:
        faulthandler.enable()  # A crash then shows where it was.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for name, text in machine.facts():
        _print(name, text)
    print()
    failures = 0
    for name, check in _checks():
        outcome, text = _outcome_of(check)
        _print(name, f"{outcome}: {text}")
        failures += outcome == "FAILED"
    print(f"\n{failures} of the checks FAILED." if failures else "\nNo check failed.")
    return not failures
