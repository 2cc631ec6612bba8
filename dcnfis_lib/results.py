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
    names: np.ndarray | None = None  # [images]
    trained_on: int | None = 0  # how many of them are training images; None if that is unknown

    def __repr__(self) -> str:
        caveat = f", {self.trained_on:,} of them training images" if self.trained_on else ""
        if self.trained_on is None:
            caveat = ", which may include training images: the model's file is too old to say"
        return f"{self.accuracy:.2%} correct on {len(self.labels):,} images{caveat}"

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
class Decision:
    """How the winning class's rule beat its rival's."""

    clauses: pd.DataFrame  # for each feature: its value, both centres, and its contribution to the gap
    linear: (
        float | None
    )  # all that is left of the paper's Wx + b: the log ratio of the rules' weights, if they have any
    examples: dict[int, list[Tensor]]  # for the leading clauses: the training images that excite their features most

    @property
    def gap(self) -> float:
        """The winner's score less the rival's: the logarithm of the odds between them."""
        return float(self.clauses["contribution"].sum() + (self.linear or 0))


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    label: str
    probability: float
    rival: str
    rival_probability: float
    method: str  # that made the saliency maps
    panels: list[Panel]
    decision: Decision | None  # None for a dense head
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

    def figure(self) -> "Picture":
        from . import plots

        return plots.explanation(self)

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()
