"""What a model keeps of its training images: each rule's cluster and medoid, and examples of each feature."""

import math
import warnings
from dataclasses import dataclass, field

import pandas as pd
import torch
from torch import Tensor

from . import progress
from .data import images
from .data.dataset import Split
from .data.images import Format
from .explaining import rules
from .models.heads import RuleHead

MAX_BYTES = 32 * 2**20  # of all medoids together, and again of all examples; past it they are reduced
EXAMPLES, EXAMPLE_SIDE = 3, 64  # for each feature, and their most pixels a side


@dataclass(frozen=True, eq=False)
class Gallery:
    table: pd.DataFrame  # `rules.clusters`, with each rule's class and its medoid's name and class
    thumbnails: dict[int, Tensor]  # rule: its medoid, uint8 [channels, height, width]
    examples: dict[int, Tensor] = field(default_factory=dict)  # row of the training split: a thumbnail
    exciting: Tensor | None = None  # `rules.exciting_images`

    @classmethod
    def collect(
        cls, head: RuleHead, features: rules.Rows, train: Split, classes: list[str], format: Format
    ) -> "Gallery":
        clusters = rules.clusters(head, features, train.labels)
        rows = clusters["medoid"].dropna().to_dict()
        table = clusters.assign(
            medoid_name=pd.Series({rule: train.names[row] for rule, row in rows.items()}, dtype="string"),
            medoid_class=pd.Series({rule: classes[train.labels[row]] for rule, row in rows.items()}, dtype="string"),
        )
        table.insert(0, "class", pd.array(classes, dtype="string").repeat(head.rules_per_class))
        medoids = _thumbnails(train, list(rows.values()), format, max(format.shape))
        exciting = rules.exciting_images(features, len(train), EXAMPLES)
        examples = _thumbnails(train, exciting[exciting >= 0].unique().tolist(), format, EXAMPLE_SIDE)
        return cls(table, {rule: medoids[row] for rule, row in rows.items() if row in medoids}, examples, exciting)

    def __len__(self) -> int:
        """The number of different training images in it."""
        return len({self.table["medoid"][rule] for rule in self.thumbnails} | set(self.examples))

    def anonymous(self) -> "Gallery":
        """Without the training images or their file names."""
        return Gallery(self.table.assign(medoid_name=pd.Series(dtype="string")), {})

    def examples_of(self, feature: int) -> list[Tensor]:
        """In [0, 1], strongest first."""
        rows = [] if self.exciting is None else self.exciting[feature].tolist()
        return [self.examples[row] / 255 for row in rows if row in self.examples]

    def title(self, rule: int) -> str:
        """A rule's class, and its number if the class has several."""
        name = self.table["class"][rule]
        siblings = self.table.index[self.table["class"] == name]
        return name if len(siblings) == 1 else f"{name} {siblings.get_loc(rule) + 1}"

    def absence(self, rule: int) -> str:
        """Why a rule has no thumbnail."""
        row = self.table.loc[rule]
        if pd.notna(row["same_as"]):
            return f"same rule as {self.title(row['same_as'])}"
        if not row["images"]:
            return "wins no training image"
        return "saved without thumbnails" if pd.isna(row["medoid_name"]) else "its image could not be read"


def _thumbnails(train: Split, rows: list[int], format: Format, side: int) -> dict[int, Tensor]:
    scale = min(math.sqrt(MAX_BYTES / (max(len(rows), 1) * math.prod(format.shape))), side / max(format.shape), 1)
    small = Format(format.channels, max(int(format.height * scale), 1), max(int(format.width * scale), 1))
    thumbnails, lost = {}, []
    for row in progress.bar(rows, "thumbnails", len(rows)):
        try:
            thumbnails[row] = torch.tensor(small.fit(images.read(format.fit(train.image(row)))))
        except images.UnreadableImage as error:
            lost.append(error)
    if lost:
        warnings.warn(f"{len(lost)} unreadable images have no thumbnail, such as {lost[0]}", stacklevel=5)
    return thumbnails
