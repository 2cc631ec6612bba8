"""What a model's `evaluate` and `explain` return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from torch import Tensor

from .explaining.saliency import Panel

if TYPE_CHECKING:
    from .plots.style import Picture


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    classes: list[str]
    labels: np.ndarray  # [images]
    ranked: np.ndarray  # [images, up to 5]: the most probable classes, best first

    def __repr__(self) -> str:
        return f"{self.accuracy:.2%} correct on {len(self.labels):,} images"

    @property
    def predictions(self) -> np.ndarray:
        return self.ranked[:, 0]

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.predictions == self.labels))

    @property
    def top5(self) -> float:
        return float((self.ranked == self.labels[:, None]).any(axis=1).mean())

    @property
    def confusion(self) -> pd.DataFrame:
        n = len(self.classes)
        counts = np.bincount(self.labels * n + self.predictions, minlength=n * n).reshape(n, n)
        return pd.DataFrame(counts, pd.Index(self.classes, name="true"), pd.Index(self.classes, name="predicted"))

    @property
    def per_class(self) -> pd.DataFrame:
        """Recall is missing for a class with no image, and precision for one that is never predicted."""
        confusion = self.confusion
        images, correct = confusion.sum(axis=1), np.diag(confusion)
        table = {"images": images, "recall": correct / images, "precision": correct / confusion.sum(axis=0)}
        return pd.DataFrame(table).rename_axis("class")


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    label: str
    probability: float
    rival: str
    rival_probability: float
    strongest_rule: str | None  # the class whose rule fires most, which the linear term can overrule
    method: str  # that made the saliency maps
    panels: list[Panel]

    def __repr__(self) -> str:
        text = f"{self.label} ({self.probability:.0%}), ahead of {self.rival} ({self.rival_probability:.0%})."
        if self.strongest_rule not in (None, self.label):
            text += f"\nThe rule for {self.strongest_rule} fires most, and the linear term overrules it."
        return f"{text}\nSaliency: {self.method}."

    @property
    def saliency(self) -> Tensor:
        """The explained image's signed map: [channels, height, width]."""
        assert self.panels[0].saliency is not None
        return self.panels[0].saliency

    def figure(self) -> "Picture":
        from . import plots

        return plots.panels(self.panels, repr(self), width=2.0)

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()
