"""Images and saliency maps."""

import textwrap
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from ..explaining.saliency import Panel
from .style import GREY, SIGNED, Picture, styled


@styled
def panels(items: Sequence[Panel], title: str = "", width: float = 1.1, per_row: int = 10) -> Picture:
    """Images side by side, each above its saliency map if any has one."""
    depth = 2 if any(item.saliency is not None for item in items) else 1
    columns, bands = min(len(items), per_row), -(-len(items) // per_row)
    height = bands * (depth * width + 0.3) + 0.2 * len(title.splitlines())
    figure = Picture(max(columns * width + 0.8, 5), height, title)
    grid = figure.subplots(bands * depth, columns, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for place, item in enumerate(items):
        row, column = place // per_row * depth, place % per_row
        top = grid[row, column]
        caption = f"{item.title}\n({item.note})" if item.note and item.image is not None else item.title
        top.set_title("\n".join(_wrap(line, width) for line in caption.splitlines()))
        if item.image is None:
            top.text(0.5, 0.5, _wrap(item.note, width), ha="center", va="center", color=GREY)
            top.set_aspect("equal")
        else:
            show_image(top, item.image)
        if item.saliency is not None:
            show_saliency(grid[row + 1, column], item.saliency)
    if depth == 2:
        saliency_bar(figure, grid)
    return figure


def photos(pictures: Sequence[Image.Image], titles: Sequence[str], title: str = "") -> Picture:
    """PIL images side by side."""
    pixels = [torch.tensor(np.atleast_3d(np.asarray(picture))).permute(2, 0, 1) / 255 for picture in pictures]
    return panels([Panel(name, image) for name, image in zip(titles, pixels, strict=True)], title)


def show_image(axes: Axes, image: Tensor) -> None:
    pixels = image.detach().cpu().permute(1, 2, 0).squeeze(2).clamp(0, 1).numpy()
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)


def show_saliency(axes: Axes, saliency: Tensor) -> None:
    """Channels are summed, and each map has its own scale: full colour is the 99.5th percentile of its magnitudes."""
    values = saliency.detach().cpu().sum(dim=0).numpy()
    limit = np.percentile(np.abs(values), 99.5) or np.abs(values).max() or 1
    axes.imshow(values / limit, cmap=SIGNED, vmin=-1, vmax=1)


def saliency_bar(figure: Figure, grid: np.ndarray) -> None:
    bar = figure.colorbar(ScalarMappable(Normalize(-1, 1), SIGNED), ax=grid, shrink=0.8, pad=0.01, aspect=25)
    bar.set_ticks([-1, 0, 1], labels=["against", "0", "for"])
    bar.set_label("saliency", labelpad=-12)


def _wrap(text: str, inches: float) -> str:
    return textwrap.fill(text, int(13 * inches), max_lines=3, placeholder="…")
