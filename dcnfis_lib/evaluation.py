"""A model's scores, and its memory of its training images, so that it is never scored on those as if they were new."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from .data import PUBLIC, copies
from .data.dataset import HELD_OUT, Data, Split
from .training.records import Record


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What `Model.evaluate` returns."""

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


class Seen(NamedTuple):
    """A model's memory of its training images. Model files before format 3 have none."""

    hashes: np.ndarray
    marks: np.ndarray | None

    @classmethod
    def of(cls, train: Split) -> "Seen":
        return cls(train.hashes[train.order], None if train.marks is None else train.marks[train.order])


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
