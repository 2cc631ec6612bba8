"""Colours, and a figure that shows itself."""

import io
import warnings
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import matplotlib as mpl
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from .. import files
from . import fonts

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#666666",
)
COLOURS = [BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY]
HEAD_STYLES = {"dense": (ORANGE, "s"), "fuzzy": (BLUE, "o"), "anchored": (GREEN, "^")}  # colour, marker
SIGNED = LinearSegmentedColormap.from_list("signed", ["#FFE945", "#8A7A1E", "#101010", "#1F6FB5", "#9FE0FF"])
OVER = LinearSegmentedColormap.from_list(
    "over", [(0, "#FFC800D9"), (0.48, "#FFC80000"), (0.52, "#0080FF00"), (1, "#0080FFD9")]
)
STYLE = {
    "text.parse_math": False,  # class names are text, whatever dollar signs they hold
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLOURS),
    "legend.frameon": False,
}
P = ParamSpec("P")


class Picture(Figure):
    def __init__(self, width: float, height: float, title: str = "") -> None:
        super().__init__((width, height), dpi=110, layout="constrained")
        if title:
            self.suptitle(title)

    def shared_legend(self) -> None:
        """One legend below all the axes, with each label once."""
        pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in self.axes)
        if handles := {label: handle for pair in pairs for handle, label in pair}:
            self.legend(
                handles.values(), handles, loc="outside lower center", ncols=4 if self.get_figwidth() > 9 else 2
            )

    def keep(self, name: str, wanted: bool = True) -> "Picture":
        """Also write this to runs/figures/, from where `publish` copies it to figures/."""
        if wanted:
            with files.atomically(files.runs_folder() / "figures" / f"{name}.png") as scratch:
                self.savefig(scratch, dpi=200)
        return self

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def styled(draw: Callable[P, Picture]) -> Callable[P, Picture]:
    @wraps(draw)
    def styled_draw(*args: P.args, **kwargs: P.kwargs) -> Picture:
        with mpl.rc_context(STYLE):  # type: ignore[arg-type]
            figure = draw(*args, **kwargs)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
                figure.draw_without_rendering()  # ticks are made on first use, and must be made in this style
            fonts.supply(figure)
            return figure

    return styled_draw
