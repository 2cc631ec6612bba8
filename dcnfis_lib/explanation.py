"""One prediction, explained: its saliency, the medoids of both classes, and the clauses that decided."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor

from .heads import RuleHead, WeightedRules
from .rules import Gallery
from .saliency import Panel

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

    from .plots import Picture

CLAUSES_SHOWN = 4


@dataclass(frozen=True, eq=False, repr=False)
class Decision:
    """How the winning class's rule beat its rival's."""

    clauses: pd.DataFrame  # for each feature: its value, both centres, and its contribution to the gap
    linear: float | None  # the log ratio of the rules' weights, if they have any: what is left of Wx + b
    examples: dict[int, list[Tensor]]  # for the leading clauses: the training images that excite their features most

    @classmethod
    @torch.no_grad()
    def between(cls, head: RuleHead, x: Tensor, rule: int, rival: int, gallery: Gallery) -> "Decision":
        """For the features `x` of one image. The clauses are sorted by the size of their contribution."""
        columns = {"value": x, "centre": head.mu[rule], "rival_centre": head.mu[rival]}
        columns["contribution"] = head.clauses(x, rule) - head.clauses(x, rival)
        clauses = pd.DataFrame({name: column.cpu().numpy() for name, column in columns.items()}).rename_axis("feature")
        clauses = clauses.sort_values("contribution", key=abs, ascending=False, kind="stable")
        weights = float(head.log_weight[rule] - head.log_weight[rival]) if isinstance(head, WeightedRules) else None
        return cls(clauses, weights, {j: gallery.examples_of(j) for j in clauses.index[:CLAUSES_SHOWN]})

    @property
    def gap(self) -> float:
        """The winner's score less the rival's: the logarithm of the odds between them."""
        return float(self.clauses["contribution"].sum() + (self.linear or 0))


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """What `Model.explain` returns. It shows itself in Jupyter."""

    label: str
    probability: float
    rival: str
    rival_probability: float
    method: str  # that made the saliency maps
    panels: list[Panel]
    decision: Decision | None  # None for a head without clauses
    novelty: float  # as in `Model.predict`
    unfamiliar: bool | None

    def __repr__(self) -> str:
        text = f"{self.label} ({self.probability:.0%}), ahead of {self.rival} ({self.rival_probability:.0%})."
        if self.unfamiliar:
            text += "\nThis image is unlike the training images."
        return f"{text}\nSaliency: {self.method}."

    @property
    def saliency(self) -> Tensor:
        """The image's map, positive for the label and negative for its rival: [channels or 1, h, w]."""
        assert self.panels[0].saliency is not None
        return self.panels[0].saliency

    def figure(self, caption: str = "") -> "Picture":
        """The image and both medoids with their saliency, beside the clauses that decided, under a `caption`."""
        from . import plots

        title = f"{caption}\n{self!r}".strip()
        if self.decision is None:
            return plots.panels(self.panels, title, width=2.0)
        with plots.figure(11.5, 4.8 + 0.2 * title.count("\n"), title) as figure:
            halves = figure.add_gridspec(1, 2)
            plots.draw_panels(figure.add_subfigure(halves[0]), self.panels, width=1.6)
            _draw_clauses(figure.add_subfigure(halves[1]), self.decision, self.label, self.rival)
        return figure

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()


def _draw_clauses(figure: "SubFigure", decision: Decision, label: str, rival: str) -> None:
    from .plots import BLUE, GREY, ORANGE, show_image, wrap

    label, rival = wrap(label, 1.3, 1), wrap(rival, 1.3, 1)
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
    axes, beside = figure.subplots(1, 2, width_ratios=[7, 6])
    axes.set_title("What decided")
    colours = [BLUE if value >= 0 else ORANGE for value in bars.values()][:-1] + [GREY]
    axes.bar_label(axes.barh(range(len(bars)), list(bars.values()), 0.5, color=colours), fmt="{:+z.2f}", padding=2)
    axes.set_yticks(range(len(bars)), list(bars), fontsize=8)
    axes.axvline(0, color=GREY, linewidth=0.8)
    low, high = min(0, *bars.values()), max(0, *bars.values())
    room = 0.4 * (high - low) or 1
    axes.set(xlim=(low - room * (low < 0), high + room), ylim=(len(bars) - 0.5, -0.5))
    axes.set_xlabel(f"below 0: for {rival}\nabove 0: for {label}")
    bare: dict = {"xticks": [], "yticks": [], "frame_on": False}
    beside.set(ylim=axes.get_ylim(), **bare)
    for row, examples in enumerate(decision.examples.values()):
        for column, image in enumerate(examples):
            beside.set_title("Training images that\nexcite each feature most")
            place = column / 3, row - 0.45, 0.31, 0.9
            show_image(beside.inset_axes(place, transform=beside.get_yaxis_transform(), **bare), image)
