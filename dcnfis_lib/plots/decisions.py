"""One prediction, explained in one picture."""

from typing import TYPE_CHECKING

from matplotlib.figure import SubFigure

from .images import draw_panels, panels, show_image, wrap
from .style import BLUE, GREY, ORANGE, Picture, styled

if TYPE_CHECKING:
    from ..results import Decision, Explanation


@styled
def explanation(explained: "Explanation") -> Picture:
    """The image and both medoids with their saliency, beside the clauses that decided between them."""
    if explained.decision is None:
        return panels(explained.panels, repr(explained), width=2.0)
    figure = Picture(11.5, 4.9, repr(explained))
    halves = figure.add_gridspec(1, 2)
    left, right = (figure.add_subfigure(halves[place]) for place in (0, 1))
    draw_panels(left, explained.panels, width=1.6)
    _clauses(right, explained.decision, wrap(explained.label, 1.3, 1), wrap(explained.rival, 1.3, 1))
    return figure


def _clauses(figure: SubFigure, decision: "Decision", label: str, rival: str) -> None:
    shown = decision.clauses.loc[list(decision.examples)]
    bars = {
        f"feature {j} is {value:z.2f}\n{label}: near {centre:z.2f}\n{rival}: near {rival_centre:z.2f}": contribution
        for j, value, centre, rival_centre, contribution in shown.itertuples()
    }
    rest = decision.clauses.contribution.drop(shown.index)
    bars[f"the other {len(rest):,} clauses"] = rest.sum()
    if decision.linear is not None:
        bars["the two rules' weights"] = decision.linear
    bars["their sum: the gap\nbetween the scores"] = decision.gap
    width = max(map(len, decision.examples.values()))
    grid = figure.add_gridspec(len(bars), 1 + width, width_ratios=[3.5] + [1] * width)
    axes = figure.add_subplot(grid[:, 0], title="What decided")
    colours = [BLUE if value >= 0 else ORANGE for value in bars.values()][:-1] + [GREY]
    axes.bar_label(axes.barh(range(len(bars)), list(bars.values()), 0.5, color=colours), fmt="%+.2f", padding=2)
    axes.set_yticks(range(len(bars)), list(bars), fontsize=8)
    axes.axvline(0, color=GREY, linewidth=0.8)
    low, high = min(0, *bars.values()), max(0, *bars.values())
    room = 0.4 * (high - low) or 1
    axes.set(xlim=(low - room * (low < 0), high + room), ylim=(len(bars) - 0.5, -0.5))
    axes.set_xlabel(f"below 0: for {rival}\nabove 0: for {label}")
    for row, examples in enumerate(decision.examples.values()):
        for column, image in enumerate(examples):
            show_image(cell := figure.add_subplot(grid[row, 1 + column]), image)
            cell.set_axis_off()
    if width:
        heading = figure.add_subplot(grid[0, 1:], title="Training images that\nexcite each feature most")
        heading.set_axis_off()
