"""The DCNFIS paper's two diagrams."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from .style import BLUE, GREEN, GREY, ORANGE, Picture, styled


@styled
def architecture() -> Picture:
    """Figure 1: two features and two rules, hence four membership functions."""
    figure = Picture(9.5, 4.2, "Figure 1. A DCNFIS with two features and two rules")
    axes = figure.subplots()
    axes.set(xlim=(-0.5, 6.9), ylim=(-2.9, 3.1))
    axes.set_axis_off()
    boxes = {}

    def box(name: str, x: float, y: float, colour: str, text: str = "") -> None:
        style = {"boxstyle": "round,pad=0.5", "facecolor": "white", "edgecolor": colour, "linewidth": 1.6}
        boxes[name] = axes.text(
            x, y, text or f"${name}$", ha="center", va="center", bbox=style, fontsize=10, parse_math=True
        )

    box("image", -0.2, 0, GREY, "image")
    box("base", 0.9, 0, GREY, "\nconvolutional\nbase\n")
    box("softmax", 6.0, 0, GREY, "\nsoftmax\n")
    links = [("image", "base")]
    for i, side in (1, 1), (2, -1):
        omega, zeta, linear = rf"\omega_{i}", rf"\zeta_{i}", f"linear{i}"
        box(f"x_{i}", 1.9, 0.7 * side, GREY)
        box(omega, 4.1, 0.8 * side, BLUE)
        box(linear, 3.6, 2.35 * side, ORANGE, rf"$\Sigma_j\, W_{{j{i}}}\, x_j + b_{i}$")
        box(zeta, 5.0, 0.8 * side, GREEN)
        box(f"y_{i}", 6.75, 0.7 * side, GREY)
        links += [("base", f"x_{i}"), (omega, zeta), (linear, zeta), (zeta, "softmax"), ("softmax", f"y_{i}")]
        for j in 1, 2:
            box(f"M_{{{j}{i}}}", 3.1, 0.8 * side + (0.4 if j == 1 else -0.4), BLUE)
            links += [(f"x_{j}", f"M_{{{j}{i}}}"), (f"M_{{{j}{i}}}", omega), (f"x_{j}", linear)]
    for start, end in links:
        ends = {"patchA": boxes[start].get_bbox_patch(), "patchB": boxes[end].get_bbox_patch()}
        arrow = {"arrowstyle": "-|>", "color": ORANGE if "linear" in start + end else GREY, "linewidth": 0.9} | ends
        axes.annotate("", boxes[end].get_position(), boxes[start].get_position(), arrowprops=arrow, zorder=2)
    for x, text in (
        (3.1, "memberships\nEq. 2"),
        (4.1, "firing\nEq. 3"),
        (5.0, "logits\nEq. 4"),
        (6.0, "probabilities\nEq. 5"),
    ):
        axes.text(x, 2.85, text, ha="center", va="bottom", color=GREY)
    return figure


@styled
def relu_rules(grids: Mapping[str, Tensor]) -> Picture:
    """Figure 2: small titled grids of numbers, in two rows."""
    figure = Picture(7.5, 5, "Figure 2. Guided backpropagation through one ReLU")
    for axes, (title, grid) in zip(figure.subplots(2, -(-len(grids) // 2)).flat, grids.items(), strict=False):
        _numbers(axes, grid.detach().numpy() + 0.0)  # adding zero turns -0 into 0
        axes.set_title(title)
    return figure


def _numbers(axes: Axes, values: np.ndarray) -> None:
    axes.set(xlim=(0, values.shape[1]), ylim=(values.shape[0], 0), aspect="equal")
    axes.set_axis_off()
    for (row, column), value in np.ndenumerate(values):
        colour = BLUE if value > 0 else ORANGE if value < 0 else "white"
        axes.fill_between([column, column + 1], row, row + 1, facecolor=colour, alpha=0.4, edgecolor=GREY)
        axes.text(column + 0.5, row + 0.5, f"{value:g}", ha="center", va="center", fontsize=12)
