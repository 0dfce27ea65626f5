"""The README's table and chart, from the results of the suites `peers`, `caching` and `epochs`."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

from meter import Figures

# A kind of job, where it is measured, and the contender that is the feature for it.
KINDS = [
    ("Cheap samples: rows of a table", "peers", "tabular", None),
    ("Decoding JPEGs", "caching", "photos", "CachedDataset"),
    ("Tokenizing text", "caching", "text", "CachedDataset"),
    ("Slow storage", "caching", "remote", "ThreadedDataset"),
    ("Short epochs", "epochs", "short epochs", "ringloader, prefetch_next_epoch"),
    ("Spawned workers", "epochs", "spawn", None),
]


class Row(NamedTuple):
    kind: str
    best_mode: str
    alone: float
    feature: str | None
    with_feature: float


def speed(figures: Figures) -> float:
    if "samples/s" in figures:
        return statistics.median(figures["samples/s"])
    return 1 / statistics.median(figures["later epochs, ms"])


def rows(folder: Path) -> list[Row]:
    found = []
    for kind, suite, job, feature in KINDS:
        results = json.loads((folder / f"{suite}.json").read_text())[job]
        speeds = {name: speed(figures) for name, figures in results.items() if figures}
        with_feature = speeds.pop(feature, 0.0)
        torch, ours = (
            {name: value for name, value in speeds.items() if name.partition(",")[0] == loader}
            for loader in ("torch", "ringloader")
        )
        best = max(torch, key=torch.__getitem__)
        name = feature and feature.removeprefix("ringloader, ")
        mode = best.partition(", ")[2] or "default"
        found.append(
            Row(kind, mode, max(ours.values()) / torch[best], name, with_feature / torch[best])
        )
    return found


def report(folder: Path) -> None:
    table = rows(folder)
    print("\n| Job | Torch's best mode | The import alone | With the feature that fits |")
    print("|---|---|--:|--:|")
    for kind, mode, alone, feature, ratio in table:
        last = f"{ratio:.1f}x, `{feature}`" if feature else ""
        print(f"| {kind} | {mode} | {alone:.1f}x | {last} |")

    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    for offset, field, label, colour in [
        (-0.2, "alone", "the import alone", "#74a9cf"),
        (0.2, "with_feature", "with the feature that fits", "#08457e"),
    ]:
        places, ratios = zip(
            *(
                (place + offset, getattr(row, field))
                for place, row in enumerate(table)
                if getattr(row, field)
            ),
            strict=True,
        )
        bars = axes.barh(
            places, [ratio - 1 for ratio in ratios], 0.4, left=1, color=colour, label=label
        )
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.5)
    axes.set_yticks(range(len(table)), [row.kind for row in table])
    axes.set_xlim(0.5, 2 * max(max(row.alone, row.with_feature) for row in table))
    axes.invert_yaxis()
    axes.set_xlabel("speed after the first epoch, relative to the best of torch's three modes")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(folder / "expectations.png", dpi=110)
