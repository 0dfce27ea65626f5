"""Runs the benchmarks on Linux, each case in a process of its own, and prints Markdown tables.

SPDL, Grain and torchdata are compared where they are installed.
"""

import argparse
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import meter

SUITES = [
    "peers",
    "images",
    "caching",
    "disk",
    "epochs",
    "advice",
    "complaints",
    "growth",
    "latencies",
    "walk",
]
Results = dict[str, dict[str, meter.Figures]]


def run_here(suite: str, group: str, name: str, output: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    Path(output).write_text(json.dumps(importlib.import_module(suite).run(group, name)))
    os.killpg(0, signal.SIGTERM)  # This case's own group. Some peers take long to shut down.


def run_apart(
    suite: str, group: str, name: str, env: dict[str, str] | None = None
) -> meter.Figures:
    with tempfile.NamedTemporaryFile("r") as output, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, __file__, "--case", suite, group, name, output.name]
        with subprocess.Popen(
            command, stdout=log, stderr=log, env=env, start_new_session=True
        ) as case:
            try:
                case.wait(timeout=120)
            except BaseException as error:
                os.killpg(case.pid, signal.SIGKILL)
                if not isinstance(error, subprocess.TimeoutExpired):
                    raise
        if text := output.read():
            return json.loads(text)
        log.seek(0)
        print(f"\n{group}, {name} failed:\n{log.read()[-1500:]}", file=sys.stderr)
        return {}


def run_suite(suite: str, rounds: int, only: list[str]) -> Results:
    cases = importlib.import_module(suite).cases()
    cases = [case for case in cases if all(word in " ".join(case) for word in only)] * rounds
    results: Results = {}
    for done, (group, name) in enumerate(cases):
        print(
            f"\r{suite} {done + 1}/{len(cases)}: {group}, {name}".ljust(79), end="", file=sys.stderr
        )
        figures = results.setdefault(group, {}).setdefault(name, {})
        for figure, values in run_apart(suite, group, name).items():
            figures.setdefault(figure, []).extend(values)
    print(file=sys.stderr)
    return results


def print_tables(results: Results) -> None:
    for group, rows in results.items():
        columns = list(dict.fromkeys(figure for figures in rows.values() for figure in figures))
        print(f"\n| {group} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        for name, figures in rows.items():
            cells = [
                meter.summary(figures[column]) if column in figures else "" for column in columns
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, help="processes for each case")
    parser.add_argument("--against", metavar="COMMIT", help="time the cheap jobs beside a commit")
    parser.add_argument("--only", nargs="+", default=[], help="words that a case's name must hold")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--case", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        run_here(*options.case)
    if options.against:
        compare = importlib.import_module("against").compare
        sys.exit(not compare(options.against, options.rounds or 5, options.only, run_apart))
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")

    options.output.mkdir(parents=True, exist_ok=True)
    for suite in options.suites or SUITES:
        results = run_suite(suite, options.rounds or 1, options.only)
        (options.output / f"{suite}.json").write_text(json.dumps(results, indent=1))
        print_tables(results)
        if suite == "peers" and results and all("torch" in rows for rows in results.values()):
            importlib.import_module("chart").draw(results, options.output / "peers.png")
    expectations = importlib.import_module("expectations")
    written = {path.stem for path in options.output.iterdir()}
    if not options.only and written >= expectations.SUITES:
        expectations.report(options.output)
    print(f"\nThe results are in {options.output}/.")


if __name__ == "__main__":
    main()
