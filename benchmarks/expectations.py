"""The README's table and chart, from the results that the suites have written."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

from meter import Figures


class Kind(NamedTuple):
    """A row of the table, and where it is measured."""

    title: str
    suite: str
    job: str
    feature: str | None = None  # The one that fits the job.
    contender: str | None = None  # The name under which that is measured, if it has another.
    feature_job: str | None = None  # The same for its job.


KINDS = [
    Kind(
        "The usual recipe over JPEGs", "images", "imagenet", "CachedDataset", "ringloader", "cached"
    ),
    Kind("CIFAR's recipe", "images", "cifar"),
    Kind("Cheap samples: rows of a table", "peers", "tabular"),
    Kind("JPEGs that your own code resizes", "caching", "photos", "CachedDataset"),
    Kind("Tokenizing text", "caching", "text", "CachedDataset"),
    Kind("Slow storage", "caching", "remote", "ThreadedDataset"),
    Kind(
        "Short epochs",
        "epochs",
        "short epochs",
        "prefetch_next_epoch",
        "ringloader, prefetch_next_epoch",
    ),
    Kind("Spawned workers", "epochs", "spawn"),
]
SUITES = {kind.suite for kind in KINDS}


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


def row_of(kind: Kind, folder: Path) -> Row:
    results = json.loads((folder / f"{kind.suite}.json").read_text())
    with_feature = 0.0
    if kind.feature:
        with_feature = speed(
            results[kind.feature_job or kind.job].pop(kind.contender or kind.feature)
        )
    torch, ours = (
        {
            name: speed(figures)
            for name, figures in results[kind.job].items()
            if figures and name.partition(",")[0] == loader
        }
        for loader in ("torch", "ringloader")
    )
    best = max(torch, key=torch.__getitem__)
    mode = best.partition(", ")[2] or "default"
    alone = max(ours.values()) / torch[best]
    return Row(kind.title, mode, alone, kind.feature, with_feature / torch[best])


def report(folder: Path) -> None:
    table = [row_of(kind, folder) for kind in KINDS]
    print("\n| Job | Torch's best mode | The import alone | With the feature that fits |")
    print("|---|---|--:|--:|")
    for kind, mode, alone, feature, ratio in table:
        last = f"{ratio:.1f}x, `{feature}`" if feature else ""
        print(f"| {kind} | {mode} | {alone:.1f}x | {last} |")

    figure, axes = plt.subplots(figsize=(8.5, 4.2), layout="constrained")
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
    axes.set_xlabel("speed after the first epoch, relative to torch's best mode")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(folder / "expectations.png", dpi=110)
