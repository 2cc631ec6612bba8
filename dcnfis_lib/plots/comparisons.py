"""Models and methods against each other."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .style import BLUE, GREY, HEAD_STYLES, Picture, styled


@styled
def seeds(runs: pd.DataFrame, published: pd.DataFrame) -> Picture:
    """Every seed's last epoch as a point, beside the published mean and deviation."""
    figure, cells = _cells(runs, "Test accuracy: every seed at its last epoch, and the paper's best-epoch figures")
    for axes, cell, table in cells:
        groups = list(table.groupby(["source", "protocol"], sort=False))
        names = [f"{source}\n{protocol}".replace(", ", "\n") for (source, protocol), _ in groups]
        for head, side in ("dense", -0.18), ("fuzzy", 0.18):
            colour, marker = HEAD_STYLES[head]
            for place, (_, group) in enumerate(groups):
                values = group["last"][group["head"] == head]
                step = 0.2 / max(len(values), 5)
                x = place + side + step * (np.arange(len(values)) - (len(values) - 1) / 2)
                axes.plot(x, values, marker, color=colour, markersize=4, label=f"{head}, one seed")
            if cell in published.index:
                mean, std = published.loc[cell, [head, f"{head}_std"]]
                style: dict = {"color": colour, "markerfacecolor": "white", "capsize": 3}
                axes.errorbar(-1 + side, mean, std, fmt=marker, label=f"{head}, published mean ± SD", **style)
        first = -1 if cell in published.index else 0
        axes.set_xticks(range(first, len(groups)), ["published"] * -first + names, fontsize=7.5)
        axes.set_xlim(first - 0.5, len(groups) - 0.5)
    figure.shared_legend()
    return figure


@styled
def learning(runs: pd.DataFrame, published: pd.DataFrame, title: str) -> Picture:
    """Every seed's test accuracy by epoch."""
    figure, cells = _cells(runs, title)
    for axes, cell, table in cells:
        for head, curve in zip(table["head"], table.curve, strict=True):
            axes.plot(range(1, len(curve) + 1), curve, color=HEAD_STYLES[head][0], linewidth=0.9, alpha=0.8, label=head)
        if cell in published.index:
            axes.axhline(published.fuzzy[cell], color=GREY, linestyle=":", label="published, fuzzy")
        axes.set_xlabel("epoch")
        axes.locator_params(axis="x", integer=True)
    figure.shared_legend()
    return figure


@styled
def intervals(verdicts: pd.DataFrame, margin: float) -> Picture:
    """Each paired difference and its interval, over the band that counts as equivalent."""
    verdicts = verdicts[verdicts.pairs > 0]
    figure = Picture(9.5, 1.8 + 0.3 * len(verdicts))
    axes = figure.subplots()
    axes.axvspan(-margin, margin, color=BLUE, alpha=0.12, label=f"equivalence margin, ±{margin:g} points")
    axes.axvline(0, color=GREY, linewidth=0.8)
    reach = (verdicts.high - verdicts.difference).fillna(0)
    places = np.arange(len(verdicts))
    axes.errorbar(verdicts.difference, places, xerr=reach, fmt="o", color="black", label="mean and 90% interval")
    names = [f"{', '.join(key)} (n={pairs})" for key, pairs in verdicts.pairs.items()]
    axes.set_yticks(places, names)
    axes.set(xlabel="fuzzy less dense, in points of test accuracy", ylim=(len(verdicts) - 0.5, -0.5))
    figure.shared_legend()
    return figure


@styled
def estimates(table: pd.DataFrame, title: str = "") -> Picture:
    """Means and intervals from `statistics.intervals`, indexed by (panel, name)."""
    groups = list(table.groupby(level=0, sort=False))
    figure = Picture(2 + 3.2 * len(groups), 1.2 + 0.26 * max(len(group) for _, group in groups), title)
    for axes, (measure, group) in zip(
        figure.subplots(1, len(groups), sharey=True, squeeze=False)[0], groups, strict=True
    ):
        names = [", ".join(map(str, key[1:])) for key in group.index]
        axes.errorbar(group["mean"], names, xerr=group.high - group["mean"], fmt="o", color=BLUE, capsize=2)
        axes.set(title=measure, xlabel="mean and 95% interval", ylim=(len(names) - 0.5, -0.5))
        axes.grid(axis="y", alpha=0.3)
    return figure


def _cells(runs: pd.DataFrame, title: str) -> tuple[Picture, list[tuple[Axes, tuple, pd.DataFrame]]]:
    groups = list(runs.groupby(["data", "backbone"], sort=False))
    columns = min(max(len(groups), 1), 3)
    rows = max(-(-len(groups) // columns), 1)
    figure, cells = Picture(max(3.6 * columns, 7), 2.6 * rows + 0.7, title), []
    for place, (cell, table) in enumerate(groups):
        axes = figure.add_subplot(rows, columns, place + 1, title=f"{cell[1]} on {cell[0]}", ylabel="accuracy (%)")
        cells.append((axes, cell, table))
    return figure, cells
