"""Labelled images, held in memory or left in their files."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from . import images

HELD = ("test", "testing", "val", "valid", "validation")  # names of a held-out split, by preference
HELD_OUT = 0.2  # of each class, where the data come with no split


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    names: np.ndarray  # one per image: its path below `root`, or its place in an array
    labels: np.ndarray
    hashes: np.ndarray  # of each image's pixels
    pixels: np.ndarray | None = None  # uint8 [images, height, width, channels]; None when the images are files
    root: Path = Path()

    @classmethod
    def from_arrays(cls, name: str, pixels: np.ndarray, labels: np.ndarray) -> "Split":
        names = np.array([f"{name}[{i}]" for i in range(len(pixels))], dtype=object)
        return cls(names, labels.astype(np.int64), np.array([images.pixel_hash(p) for p in pixels]), pixels)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split({len(self):,} images)"

    def image(self, index: int) -> Image.Image:
        return images.read(self.root / self.names[index] if self.pixels is None else self.pixels[index])

    def take(self, rows: np.ndarray | slice | list[int]) -> "Split":
        pixels = None if self.pixels is None else self.pixels[rows]
        return Split(self.names[rows], self.labels[rows], self.hashes[rows], pixels, self.root)

    @cached_property
    def order(self) -> np.ndarray:
        """The rows sorted by content. Training starts from this, so the order on disk changes nothing."""
        return np.lexsort((self.labels, self.hashes))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(np.stack([self.hashes, self.labels])[:, self.order].astype("<i8").tobytes()).hexdigest()

    @property
    def sequence(self) -> str:
        """Identifies the images in their present order, for caches that are indexed by row."""
        return hashlib.sha256(self.hashes.tobytes()).hexdigest()

    def cut(self, share: float) -> tuple["Split", "Split"]:
        """(kept, held out)."""
        out = self.held_out(share)
        return self.take(~out), self.take(out)

    def held_out(self, share: float) -> np.ndarray:
        """A seeded mask of `share` of each class, and of at least one image of any class that has two.

        Copies of one image stay on one side, so that the held-out part is really unseen.
        """
        random, held = np.random.default_rng(0), []
        for _, hashes in pd.Series(self.hashes).groupby(self.labels):
            distinct = random.permutation(np.unique(hashes))
            held.append(distinct[: min(max(round(share * len(distinct)), 1), len(distinct) - 1)])
        return np.isin(self.hashes, np.concatenate(held))

    def set_aside(self, count: int) -> np.ndarray:
        """A seeded mask of `count` different images and their copies, from each class in proportion.

        Unlike `held_out`, this spares a class that is too small for its share to be a whole image.
        """
        if not count:
            return np.zeros(len(self), bool)
        images = pd.DataFrame({"hash": self.hashes, "label": self.labels}).iloc[self.order].drop_duplicates("hash")
        classes = images.sample(frac=1, random_state=0).groupby("label").hash
        share = (classes.cumcount() + 1) / classes.transform("size")
        if len(chosen := share[share < 1].sort_values(kind="stable").index[:count]) < count:
            raise ValueError(f"Setting {count} images aside would leave a class with none to train on.")
        return np.isin(self.hashes, self.hashes[chosen])


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    name: str
    classes: list[str]  # in label order
    train: Split
    test: Split  # held out: scored, never trained on
    channels: int
    size: tuple[int, int] | None  # (height, width), or None where the images differ
    unreadable: list[str] = field(default_factory=list)  # files left out, each with its cause
    earlier: list["Data"] = field(default_factory=list)  # these data before some files became unreadable, latest first

    def __post_init__(self) -> None:
        if len(self.classes) < 2:
            raise ValueError(f"{self.name} needs at least two classes, and has {self.classes}.")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError(f"{self.name} has two classes of the same name: {self.classes}.")
        if not len(self.test):
            raise ValueError(f"{self.name} has no image to hold out. Give each class at least two different images.")

    def __repr__(self) -> str:
        size = "mixed sizes" if self.size is None else f"{self.size[0]}x{self.size[1]}"
        return (
            f"{self.name}: {len(self.train):,} training and {len(self.test):,} held-out images, "
            f"{len(self.classes)} classes, {size}, {'grey' if self.channels == 1 else 'colour'}"
        )

    @property
    def digest(self) -> str:
        """Identifies the pixels and labels of both splits, whatever their order or file format."""
        return self.train.digest[:12] + self.test.digest[:12]

    def counts(self) -> pd.DataFrame:
        splits = {"train": self.train, "test": self.test}
        counts = {name: np.bincount(split.labels, minlength=len(self.classes)) for name, split in splits.items()}
        return pd.DataFrame(counts, index=pd.Index(self.classes, name="class"))

    def duplicates(self) -> pd.DataFrame:
        """Each held-out image that is also in the training split, with both names."""
        train = pd.DataFrame({"train": self.train.names, "hash": self.train.hashes}).drop_duplicates("hash")
        return train.merge(pd.DataFrame({"test": self.test.names, "hash": self.test.hashes}))[["train", "test"]]

    def validation(self, share: float = 0.1) -> "Data":
        """The training split cut in two, for tuning without a look at the test set."""
        train, held_out = self.train.cut(share)
        return replace(self, name=f"{self.name}-validation", train=train, test=held_out, earlier=[])
