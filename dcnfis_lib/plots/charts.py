"""Curves and tables of counts."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter
from torch import Tensor

from ..training.recipe import Recipe
from ..training.records import Record
from .style import COLOURS, HEAD_STYLES, Picture, styled


@styled
def curves(records: Sequence[Record], title: str = "", top5: bool = False) -> Picture:
    """Loss and accuracy by epoch, coloured by head: solid on the held-out split, dashed while training."""
    metrics = {"loss": (1, "loss"), "accuracy": (100, "accuracy (%)")} | ({"top5": (100, "top-5 (%)")} if top5 else {})
    figure = Picture(3.6 * len(metrics), 3.2, title)
    for axes, (metric, (scale, label)) in zip(figure.subplots(1, len(metrics)), metrics.items(), strict=True):
        for record in records:
            history, head = pd.DataFrame(record.history), record.settings.head
            style = {"color": HEAD_STYLES[head][0], "marker": "." if len(history) < 10 else "", "linewidth": 1.2}
            axes.plot(history.epoch, scale * history[f"test_{metric}"], label=f"{head}, held out", **style)
            axes.plot(history.epoch, scale * history[f"train_{metric}"], "--", label=f"{head}, training", **style)
        axes.set(xlabel="epoch", ylabel=label)
        axes.locator_params(axis="x", integer=True)
    figure.shared_legend()
    return figure


@styled
def schedules(recipes: Mapping[str, Recipe], title: str = "") -> Picture:
    """The learning rate through each recipe's epochs."""
    figure = Picture(4 * len(recipes), 2.6, title)
    for axes, (name, recipe) in zip(figure.subplots(1, len(recipes), squeeze=False)[0], recipes.items(), strict=True):
        progress = np.arange(2000) / 2000
        axes.semilogy(progress * recipe.epochs, [recipe.rate(share) for share in progress])
        axes.yaxis.set_major_formatter("{x:.0e}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set(title=name, xlabel="epoch", ylabel="learning rate")
    return figure


def confusion(counts: pd.DataFrame, title: str = "") -> Picture:
    """A table of counts, such as `Evaluation.confusion`, with its index down the side."""
    return confusions({"": counts}, title)


@styled
def confusions(tables: Mapping[str, pd.DataFrame], title: str = "") -> Picture:
    """Several such tables side by side."""
    side = min(2.5 + 0.35 * max(map(len, tables.values())), 14)
    figure = Picture((side + 0.6) * len(tables), side - 0.6, title)
    for axes, (name, counts) in zip(figure.subplots(1, len(tables), squeeze=False)[0], tables.items(), strict=True):
        figure.colorbar(axes.imshow(counts, cmap="Blues"), label="images", shrink=0.8)
        axes.set(title=name, xlabel=counts.columns.name, ylabel=counts.index.name)
        if len(counts) <= 30:
            _write_counts(axes, counts)
    return figure


def _write_counts(axes: Axes, counts: pd.DataFrame) -> None:
    axes.set_xticks(range(counts.shape[1]), counts.columns, rotation=45, ha="right")
    axes.set_yticks(range(len(counts)), counts.index)
    values = counts.to_numpy()
    for row, column in zip(*values.nonzero(), strict=True):
        colour = "white" if values[row, column] > values.max() / 2 else "black"
        axes.text(column, row, values[row, column], ha="center", va="center", color=colour, fontsize=8)


@styled
def memberships(
    mu: Tensor,
    beta: Tensor,
    values: Tensor,
    labels: np.ndarray,
    rules: Mapping[int, str],
    features: Sequence[int],
    title: str = "",
) -> Picture:
    """Some rules' Gaussians on some features, over histograms of where their classes' images fall."""
    figure = Picture(3 * len(features), 3.4, title)
    for axes, j in zip(figure.subplots(1, len(features), sharey=True, squeeze=False)[0], features, strict=True):
        column, centres, precisions = (tensor[:, j].detach().cpu().numpy() for tensor in (values, mu, beta))
        seen = np.concatenate([column[np.isin(labels, list(rules))], centres[list(rules)]])
        x = np.linspace(seen.min() - 1.5, seen.max() + 0.5, 300)
        for colour, (rule, name) in zip(COLOURS, rules.items(), strict=False):
            axes.plot(
                x, np.exp(-0.5 * precisions[rule] * (x - centres[rule]) ** 2), color=colour, label=f"rule: {name}"
            )
            counts, edges = np.histogram(column[labels == rule], bins=x[::8])
            axes.stairs(
                counts / max(counts.max(), 1) / 2, edges, fill=True, alpha=0.35, color=colour, label=f"images: {name}"
            )
        axes.set(xlabel=f"feature f{j}", ylim=(0, 1.05))
    figure.axes[0].set_ylabel("membership")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(rules))
    return figure


@styled
def scaling(table: pd.DataFrame, unit: str, title: str = "") -> Picture:
    """Each column against the index, on logarithmic axes."""
    figure = Picture(5.5, 3.4, title)
    axes = figure.subplots()
    for (name, column), marker in zip(table.items(), "os^Dv", strict=False):
        axes.loglog(column.dropna(), marker=marker, label=name)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(lambda value, _: f"{value:,.10g}")
        axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel=table.index.name, ylabel=unit)
    axes.legend()
    return figure
