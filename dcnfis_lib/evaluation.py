"""A model's scores, and its memory of its training images, so that it is never scored on those as if they were new."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from .data import PUBLIC, copies
from .data.dataset import HELD_OUT, Data, Split
from .training.records import Record

PRIOR = 0.5  # the standard deviation of the logarithm of a temperature
Z, DRAWS = 1.959964, 500  # the normal quantile of a 95% interval, and the size of a bootstrap


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What `Model.evaluate` returns."""

    classes: list[str]
    labels: np.ndarray  # [images]
    ranked: np.ndarray  # [images, up to 5]: the most probable classes, best first
    names: np.ndarray | None = None  # [images]
    trained_on: int | None = 0  # how many of them are training images; None if that is unknown
    confidence: np.ndarray | None = None  # [images]: the probability of each prediction
    groups: np.ndarray | None = None  # [images]: equal for those that are not independent, such as one patient's

    def __repr__(self) -> str:
        caveat = f", {self.trained_on:,} of them training images" if self.trained_on else ""
        if self.trained_on is None:
            caveat = ", which may include training images: the model's file is too old to say"
        low, high = self.interval
        over = f" in {groups:,} groups" if (groups := self._groups.max() + 1) < len(self.labels) else ""
        score = f"{self.accuracy:.2%} correct (95% interval {low:.1%} to {high:.1%})"
        return f"{score} on {len(self.labels):,} images{over}{caveat}"

    @cached_property
    def _groups(self) -> np.ndarray:
        return np.arange(len(self.labels)) if self.groups is None else pd.factorize(self.groups)[0]

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the accuracy. Groups count as the number of independent images that they equal."""
        p, n, sizes = self.accuracy, float(len(self.labels)), np.bincount(self._groups)
        spread = np.square(np.bincount(self._groups, (self.predictions == self.labels) - p)).sum() / n**2
        least = n**2 / np.square(sizes).sum()  # if each group were right or wrong as a whole
        n = min(p * (1 - p) / spread * (1 - 1 / len(sizes)), n) if spread > 1e-15 and least < n else least
        middle, reach = p + Z**2 / (2 * n), Z * (p * (1 - p) / n + (Z / (2 * n)) ** 2) ** 0.5
        return max((middle - reach) / (1 + Z**2 / n), 0), min((middle + reach) / (1 + Z**2 / n), 1)

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        return self._scores(np.ones(len(self.labels)))[0]

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that have images or are predicted."""
        return self._scores(np.ones(len(self.labels)))[1]

    @property
    def calibration_error(self) -> float:
        """The mean gap between confidence and accuracy, over 15 equal bins of confidence."""
        return self._scores(np.ones(len(self.labels)))[2]

    def _scores(self, weights: np.ndarray, imagined: tuple[int, int, float] = (0, 0, 0)) -> tuple[float, float, float]:
        """With a weight for each image, and one `imagined` image: its class, its prediction and its weight."""
        from sklearn.metrics import precision_recall_fscore_support

        known, seen = np.unique(self.labels), np.union1d(self.labels, self.predictions)
        true, said, weighted = map(np.append, (self.labels, self.predictions, weights), imagined)
        _, recall, f1, _ = precision_recall_fscore_support(
            true, said, labels=seen, average=None, sample_weight=weighted, zero_division=0
        )
        error = np.nan
        if (confidence := self.confidence) is not None:
            gaps = weights * ((self.predictions == self.labels) - confidence)
            error = abs(np.bincount((15 * confidence).astype(int).clip(0, 14), gaps)).sum() / weights.sum()
        return float(recall[np.isin(seen, known)].mean()), float(f1.mean()), float(error)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The four scores with their 95% intervals. But for accuracy, those are a Bayesian bootstrap over the groups.

        The lower end imagines half a mistake, and the upper half a success, in the class where that matters most.
        So a few images that are all right, or all wrong, do not give certainty.
        """
        random, count, table = np.random.default_rng(0), self._groups.max() + 1, self.per_class
        best, worst = (int((share / table.images).argmax()) for share in (table.recall, 1 - table.recall))
        ends = []
        for pair, level in ((best, (best + 1) % len(self.classes)), 0.025), ((worst, worst), 0.975):
            halves = random.gamma(0.5, len(self.labels) / count, DRAWS)
            drawn = [self._scores(random.exponential(size=count)[self._groups], (*pair, half)) for half in halves]
            ends.append(np.quantile(drawn, level, axis=0))
        (low, high), values = ends, np.array(self._scores(np.ones(len(self.labels))))
        rows = [
            (self.accuracy, *self.interval),
            *zip(values, np.minimum(low, values), np.maximum(high, values), strict=True),
        ]
        return pd.DataFrame(
            rows, ["accuracy", "balanced accuracy", "macro F1", "calibration error"], ["value", "low", "high"]
        )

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


def sharpness(logits: Tensor, labels: Tensor) -> float:
    """The likeliest factor for these logits: 1 / temperature (Guo et al., 2017).

    Its logarithm has a normal prior, or a few images without a mistake would drive it to infinity.
    """
    scales = torch.linspace(-4, 4, 401)
    losses = torch.stack([cross_entropy(logits * scale.exp(), labels, reduction="sum") for scale in scales])
    return float(scales[(losses + 0.5 * (scales / PRIOR) ** 2).argmin()].exp())


class Seen(NamedTuple):
    """A model's memory of its training images. Model files before format 3 have none."""

    hashes: np.ndarray
    marks: np.ndarray | None

    @classmethod
    def of(cls, train: Split) -> "Seen":
        return cls(train.hashes[train.order], None if train.marks is None else train.marks[train.order])

    def joined(self, other: "Seen | None") -> "Seen":
        if other is None or not (new := ~np.isin(other.hashes, self.hashes)).any():
            return self
        marks = None if self.marks is None or other.marks is None else np.concatenate([self.marks, other.marks[new]])
        return Seen(np.concatenate([self.hashes, other.hashes[new]]), marks)


def recovered(record: Record, data: Data) -> Seen | None:
    """A run's training images, if these are its very data."""
    if record.data["digest"] in data.digests:
        return Seen.of(data.train)
    if data.given_split:
        return None
    whole = data.train.joined(data.test)
    out = replace(whole, groups=whole.hashes).sample(HELD_OUT)  # how data were split for formats 1 and 2
    then = replace(data, train=whole.take(~out), test=whole.take(out))
    return Seen.of(then.train) if then.digest == record.data["digest"] else None


def unseen(record: Record, seen: Seen | None, data: Data, whole: bool) -> Split:
    """The held-out images, or the `whole` data set, less the training images, their copies and their groups."""
    own = record.data["digest"] in data.digests
    if own and data.name in PUBLIC:
        return data.test  # a published test set is scored as it is
    if seen is None:
        if data.name == record.data["name"] and not data.given_split:
            raise ValueError(
                f"The model's file is too old to say which images it was trained on, and {data.name} no longer loads "
                "as it did then. Score a folder of new images, or pass split='all' to score these regardless."
            )
        return data.train.joined(data.test) if whole else data.test
    parts = data.train, data.test
    table = pd.DataFrame(
        {key: np.concatenate([getattr(part, key) for part in parts]) for key in ("hashes", "copies", "groups")}
    )
    trained = table.hashes.isin(seen.hashes)
    if not own and seen.marks is not None and data.train.marks is not None:
        trained |= copies.matches(seen.marks, np.concatenate([part.marks for part in parts]))
    telling = trained & (table.groupby("copies")["groups"].transform("nunique") == 1)  # a blank frame is in many groups
    new = ~(table.copies.isin(table.copies[trained]) | table.groups.isin(table.groups[telling])).to_numpy()
    scored = data.train.joined(data.test).take(new) if whole else data.test.take(new[len(data.train) :])
    if not len(scored):
        raise ValueError(
            f"The model was trained on all of these images of {data.name}, or on their copies or groups, so none is "
            "held out. Pass split='all' to score them regardless."
        )
    return scored


def training_split(record: Record, seen: Seen | None, classes: list[str], data: Data) -> Split:
    """The model's training images among these data, which may have changed or been split anew."""
    if record.data["digest"] in data.digests:
        return data.train
    whole = data.train.joined(data.test)
    labels = pd.Index(classes).get_indexer(data.classes)[whole.labels]
    found = (labels >= 0) & np.isin(whole.hashes, seen.hashes if seen else [])
    if len(set(labels[found])) < len(classes):
        raise ValueError(f"The model was not trained on {data.name}: these are other images, or lack a class.")
    return replace(whole, labels=labels).take(found)
