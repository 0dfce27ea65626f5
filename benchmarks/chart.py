"""Draws each loader's speed on each job, relative to torch's default."""

import statistics
from pathlib import Path

import matplotlib.pyplot as plt

from meter import Figures

COLOURS = [
    "#2b8cbe",
    "#08457e",
    "#a6bddb",
    "#d95f0e",
    "#fe9929",
    "#fed98e",
    "#c994c7",
    "#74c476",
    "#238b45",
    "#969696",
]


def draw(results: dict[str, dict[str, Figures]], path: Path) -> None:
    names = [name for name in next(iter(results.values())) if name != "limit"]
    figure, axes = plt.subplots(figsize=(11, 3.8), layout="constrained")
    for place, (name, colour) in enumerate(zip(names, COLOURS, strict=False)):
        ratios = [
            statistics.median(job[name].get("samples/s", [0]))
            / statistics.median(job["torch"]["samples/s"])
            for job in results.values()
        ]
        places = [index + (place + 0.5) / (len(names) + 1) - 0.45 for index in range(len(results))]
        axes.bar(places, ratios, 1 / (len(names) + 1), color=colour, label=name)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("samples a second, relative to torch")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
