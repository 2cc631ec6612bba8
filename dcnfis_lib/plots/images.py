"""Images and saliency maps."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, Normalize
from matplotlib.figure import FigureBase
from PIL import Image, ImageOps
from torch import Tensor

from ..explaining.saliency import Panel
from .style import GREY, OVER, SIGNED, Picture, styled


@styled
def panels(items: Sequence[Panel], title: str = "", width: float = 1.1, per_row: int = 10) -> Picture:
    """Images side by side, each above its saliency map if any has one."""
    columns, bands = min(len(items), per_row), -(-len(items) // per_row)
    height = bands * (_depth(items) * width + 0.3) + 0.2 * len(title.splitlines())
    figure = Picture(max(columns * width + 0.8, 5), height, title)
    draw_panels(figure, items, width, per_row)
    return figure


def draw_panels(figure: FigureBase, items: Sequence[Panel], width: float, per_row: int = 10) -> None:
    depth = _depth(items)
    grid = figure.subplots(-(-len(items) // per_row) * depth, min(len(items), per_row), squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for place, item in enumerate(items):
        row, column = place // per_row * depth, place % per_row
        _draw(grid[row, column], Panel(item.title, item.image, note=item.note), width)
        if item.saliency is not None:
            show_saliency(grid[row + 1, column], item.saliency, item.image if item.over else None)
    if depth == 2:
        _saliency_bar(figure, grid, OVER if any(item.over for item in items) else SIGNED)


def photos(pictures: Sequence[Image.Image], titles: Sequence[str], title: str = "", width: float = 1.1) -> Picture:
    """PIL images side by side."""
    pictures = [ImageOps.contain(one, (256, 256)) if max(one.size) > 256 else one for one in pictures]
    pixels = [torch.tensor(np.atleast_3d(np.asarray(picture))).permute(2, 0, 1) / 255 for picture in pictures]
    return panels([Panel(name, image) for name, image in zip(titles, pixels, strict=True)], title, width)


@styled
def sheet(
    rows: Sequence[Sequence[Panel]],
    title: str = "",
    columns: Sequence[str] = (),
    sides: Sequence[str] = (),
    width: float = 1.0,
) -> Picture:
    """A table of pictures, with headings along the top and the side. A panel shows its image, or else its map."""
    cells = [cell for row in rows for cell in row]
    caption = 0.22 * any(cell.title for cell in cells) + 0.08 * any(cell.note for cell in cells)
    height = len(rows) * (width + caption) + 0.25 * len(title.splitlines()) + 0.45 * bool(columns)
    figure = Picture(max(len(rows[0]) * width + 0.9 + 1.1 * bool(sides), 5), height, title)
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, cell in zip(grid.flat, cells, strict=False):
        _draw(axes, cell, width)
    above = 6 + 13 * max(len(axes.get_title().splitlines()) for axes in grid[0])
    for axes, heading in zip(grid[0], columns, strict=False):
        place = {"xycoords": "axes fraction", "textcoords": "offset points", "ha": "center", "va": "bottom"}
        axes.annotate(wrap(heading, 1.25 * width), (0.5, 1), (0, above), weight="bold", fontsize=8, **place)
    for axes, heading in zip(grid[:, 0], sides, strict=False):
        axes.set_ylabel(wrap(heading, 1.2), rotation=0, ha="right", va="center")
    if any(cell.image is None and cell.saliency is not None for cell in cells):
        _saliency_bar(figure, grid)
    return figure


@styled
def recorded(path: Path) -> Picture:
    """A committed figure, labelled as such."""
    with Image.open(path) as image:
        width, height = image.width / 200, image.height / 200
        figure = Picture(width, height + 0.3, f"RECORDED, not drawn by this run: figures/{path.name}")
        axes = figure.subplots()
        axes.imshow(image)
    axes.set_axis_off()
    return figure


def overlay(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    """Two maps laid over each other at equal strength: they add where they agree, and cancel where they differ."""
    if one is None or other is None:
        return None
    return torch.from_numpy(_scaled(one).clip(-1, 1) + _scaled(other).clip(-1, 1))[None]


def show_image(axes: Axes, image: Tensor) -> None:
    pixels = image.detach().cpu().permute(1, 2, 0).squeeze(2).clamp(0, 1).numpy()
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)


def show_saliency(axes: Axes, saliency: Tensor, image: Tensor | None = None) -> None:
    """On its own, or over a grey copy of the image, which shows through wherever the map is weak."""
    if image is not None:
        show_image(axes, 0.1 + 0.6 * image.mean(dim=0, keepdim=True))
    axes.imshow(_scaled(saliency), cmap=SIGNED if image is None else OVER, vmin=-1, vmax=1)


def wrap(text: str, inches: float, lines: int = 3) -> str:
    return textwrap.fill(text, int(13 * inches), max_lines=lines, placeholder="…")


def _draw(axes: Axes, item: Panel, width: float) -> None:
    empty = item.image is None and item.saliency is None
    caption = f"{item.title}\n({item.note})" if item.note and not empty else item.title
    axes.set_title("\n".join(wrap(line, width * 1.15) for line in caption.strip().splitlines()))
    if item.image is not None:
        show_image(axes, item.image)
    elif item.saliency is not None:
        show_saliency(axes, item.saliency)
    else:
        axes.text(0.5, 0.5, wrap(item.note, width), ha="center", va="center", color=GREY)
        axes.set_aspect("equal")


def _depth(items: Sequence[Panel]) -> int:
    return 2 if any(item.saliency is not None for item in items) else 1


def _scaled(saliency: Tensor) -> np.ndarray:
    """Channels are summed, and each map has its own scale: full colour is the 99.5th percentile of its magnitudes."""
    values = saliency.detach().cpu().sum(dim=0).numpy()
    return values / (np.percentile(np.abs(values), 99.5) or np.abs(values).max() or 1)


def _saliency_bar(figure: FigureBase, grid: np.ndarray, colours: Colormap = SIGNED) -> None:
    shrink = min(0.8, 2.4 / len(grid))
    bar = figure.colorbar(ScalarMappable(Normalize(-1, 1), colours), ax=grid, shrink=shrink, pad=0.01, aspect=25)
    bar.set_ticks([-1, 0, 1], labels=["against", "0", "for"])
    bar.set_label("saliency", labelpad=-12)
