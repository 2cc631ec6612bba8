"""Two-dimensional layouts of images, such as UMAP's."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .style import BLUE, ORANGE, Picture, styled

# Paul Tol's muted colours and black. Ten are too many to tell by colour alone, so each class is named in place too.
CLASS_COLOURS = ("#332288", "#88CCEE", "#44AA99", "#117733", "#DDCC77", "#999933", "#CC6677", "#882255", "#AA4499", "k")


@styled
def embeddings(layouts: Mapping[str, np.ndarray], labels: np.ndarray, classes: Sequence[str], title: str) -> Picture:
    figure = Picture(5.2 * len(layouts), 5.4, title)
    colours = [CLASS_COLOURS[label % len(CLASS_COLOURS)] for label in range(len(classes))]
    halo = [patheffects.withStroke(linewidth=2.5, foreground="white")]
    for axes, (name, points) in zip(figure.subplots(1, len(layouts), squeeze=False)[0], layouts.items(), strict=True):
        axes.scatter(*points.T, s=_size(len(points)), c=[colours[label] for label in labels], linewidths=0)
        for label, text in enumerate(classes):
            x, y = np.median(points[labels == label], axis=0)
            axes.text(x, y, text, ha="center", va="center", fontsize=8, path_effects=halo)
        _frame(axes, name)
    keys = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in colours]
    figure.legend(keys, classes, loc="outside lower center", ncols=5)
    return figure


@styled
def highlighted(points: np.ndarray, group: np.ndarray, chosen: np.ndarray, medoid: int, title: str) -> Picture:
    """Close on the points of the mask `group`, with the rows `chosen` and the medoid marked."""
    figure = Picture(6.4, 5.4, title)
    axes, size, (x, y) = figure.subplots(), 4 * _size(len(points)), points.T
    axes.scatter(x[~group], y[~group], s=size, color="#CCCCCC", linewidths=0, label="other classes")
    axes.scatter(x[group], y[group], s=size, color=BLUE, alpha=0.6, linewidths=0, label="T-shirt/Top")
    axes.scatter(x[chosen], y[chosen], s=36, c=ORANGE, edgecolors="k", marker="^", label="sleeveless (model-labelled)")
    axes.scatter(x[medoid], y[medoid], s=220, color="white", edgecolors="black", marker="*", label="medoid")
    seen = np.concatenate([np.percentile(points[group], [5, 95], axis=0), points[chosen], points[[medoid]]])
    low, high = seen.min(axis=0) - 1, seen.max(axis=0) + 1
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    _frame(axes, "")
    for key in figure.legend(loc="outside lower center", ncols=4).legend_handles:
        key.set_sizes([50])  # type: ignore[union-attr]
    return figure


def _size(points: int) -> float:
    return min(max(20_000 / points, 0.6), 6)


def _frame(axes: Axes, title: str) -> None:
    axes.set(title=title, xticks=[], yticks=[], xlabel="UMAP 1", ylabel="UMAP 2")
