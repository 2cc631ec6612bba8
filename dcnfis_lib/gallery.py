"""What a model keeps of its training images: each rule's cluster statistics and a thumbnail of its medoid."""

import math
import warnings
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from .data import images
from .data.dataset import Split
from .data.images import Format

MAX_BYTES = 32 * 2**20  # of all thumbnails together; past it they are reduced


@dataclass(frozen=True, eq=False)
class Gallery:
    table: pd.DataFrame  # `rules.clusters`, with each rule's class and its medoid's name and class
    thumbnails: dict[int, Tensor]  # rule: uint8 [channels, height, width]

    @classmethod
    def collect(cls, clusters: pd.DataFrame, train: Split, classes: list[str], format: Format) -> "Gallery":
        rows = clusters["medoid"].dropna().to_dict()
        scale = min(math.sqrt(MAX_BYTES / (max(len(rows), 1) * math.prod(format.shape))), 1)
        small = Format(format.channels, max(int(format.height * scale), 1), max(int(format.width * scale), 1))
        thumbnails = {}
        for rule, row in rows.items():
            try:
                thumbnails[rule] = torch.tensor(small.fit(images.read(format.fit(train.image(row)))))
            except images.UnreadableImage as error:
                warnings.warn(f"The rule for {classes[rule]} has no thumbnail: {error}", stacklevel=4)
        table = clusters.assign(
            medoid_name=pd.Series({rule: train.names[row] for rule, row in rows.items()}, dtype="string"),
            medoid_class=pd.Series({rule: classes[train.labels[row]] for rule, row in rows.items()}, dtype="string"),
        )
        table.insert(0, "class", pd.Series(classes, dtype="string"))
        return cls(table, thumbnails)

    def anonymous(self) -> "Gallery":
        """Without the training images or their file names."""
        return Gallery(self.table.assign(medoid_name=pd.Series(dtype="string")), {})

    def absence(self, rule: int) -> str:
        """Why a rule has no thumbnail."""
        row = self.table.loc[rule]
        if pd.notna(row["same_as"]):
            return f"same rule as {self.table.loc[row['same_as'], 'class']}"
        if not row["images"]:
            return "wins no training image"
        return "saved without thumbnails" if pd.isna(row["medoid_name"]) else "its image could not be read"
