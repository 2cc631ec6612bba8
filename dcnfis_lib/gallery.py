"""What a model keeps of its training images: each rule's cluster and medoid, and examples of each feature."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pandas as pd
import torch
from torch import Tensor

from .data import images
from .data.batches import Images
from .data.dataset import Split
from .data.images import Format
from .explaining import rules
from .explaining.medoids import medoid
from .models.heads import FuzzyHead, RuleHead
from .models.weighted import WeightedRules, common_term

MAX_BYTES = 32 * 2**20  # of all medoids together, and again of all examples; past it they are reduced
EXAMPLES, EXAMPLE_SIDE = 3, 64  # for each feature, and their most pixels a side
RELOAD = "for its picture, use dc.load(path, data=…)"


@dataclass(frozen=True, eq=False)
class Gallery:
    table: pd.DataFrame  # `rules.clusters`, with each rule's class and its medoid's name and class
    thumbnails: dict[int, Tensor]  # rule: its medoid, uint8 [channels, height, width]
    examples: dict[int, Tensor] = field(default_factory=dict)  # row of the training split: a thumbnail
    exciting: Tensor | None = None  # `rules.exciting_images`
    common: Tensor | None = None  # what turns the paper's head into WeightedRules
    stand_ins: dict[int, Tensor | None] | None = None  # set by `migrated`

    @classmethod
    def collect(
        cls, head: RuleHead, features: rules.Rows, train: Split, classes: list[str], format: Format
    ) -> "Gallery":
        common = None
        if isinstance(head, FuzzyHead):
            common = common_term(head, *rules.moments(features, train.labels, len(classes)))
        clusters = rules.clusters(complete(head, common), features, train.labels)
        rows = clusters["medoid"].dropna().to_dict()
        table = clusters.assign(
            medoid_name=pd.Series({rule: train.names[row] for rule, row in rows.items()}, dtype="string"),
            medoid_class=pd.Series({rule: classes[train.labels[row]] for rule, row in rows.items()}, dtype="string"),
        )
        table.insert(0, "class", pd.array(classes, dtype="string").repeat(head.rules_per_class))
        source = Images(train, format, torch.device("cpu"))
        medoids = _thumbnails(source, list(rows.values()), max(format.shape))
        exciting = rules.exciting_images(features, len(train), EXAMPLES)
        examples = _thumbnails(source, exciting[exciting >= 0].unique().tolist(), EXAMPLE_SIDE)
        thumbnails = {rule: medoids[row] for rule, row in rows.items()}
        return cls(table, thumbnails, examples, exciting, common)

    def migrated(self, head: RuleHead, features: Callable[[Tensor], Tensor], format: Format) -> "Gallery":
        """A gallery of format 1 or 2, whose clusters came from omega alone, fitted to the complete rules.

        All that it holds stays. Its pictures stand in for the training set: they place the centres, and a medoid
        that is labelled or predicted as another class gives way to the most central picture that its rule wins.
        """
        foreign = self.table.index[(self.table["medoid_class"] != self.table["class"]).fillna(False)]
        barred = set(self.table["medoid"].dropna())  # their labels are known, and they have had their turn
        spare = [one for row, one in self.examples.items() if one.shape == format.shape and row not in barred]
        pictures = [*self.thumbnails.values(), *spare]
        x = features(torch.stack(pictures)).cpu() if pictures else head.mu.detach().cpu()
        common = self.common
        if isinstance(head, FuzzyHead) and common is None:
            with torch.no_grad():
                labels = head(x.to(head.mu.device)).argmax(dim=1).cpu() if pictures else torch.arange(len(x))
            common = common_term(head, *rules.moments(x, labels.numpy(), len(head.mu)))
        won = rules.winners(complete(head, common), x, len(x))
        stand_ins: dict[int, Tensor | None] = {}
        for place, rule in enumerate(self.thumbnails):
            if rule in foreign or won[place] != rule:
                own = [row for row in range(len(self.thumbnails), len(pictures)) if won[row] == rule]
                stand_ins[rule] = pictures[own[medoid(x[own])]] if own else None
        return replace(self, common=common, stand_ins=stand_ins)

    def __len__(self) -> int:
        """The number of different training images in it."""
        return len({self.table["medoid"][rule] for rule in self.thumbnails} | set(self.examples))

    def anonymous(self) -> "Gallery":
        """Without the training images or their file names."""
        return Gallery(self.table.assign(medoid_name=pd.Series(dtype="string")), {}, common=self.common)

    def examples_of(self, feature: int) -> list[Tensor]:
        """In [0, 1], strongest first."""
        rows = [] if self.exciting is None else self.exciting[feature].tolist()
        return [self.examples[row] / 255 for row in rows if row in self.examples]

    def title(self, rule: int) -> str:
        """A rule's class, and its number if the class has several."""
        name = self.table["class"][rule]
        siblings = self.table.index[self.table["class"] == name]
        return name if len(siblings) == 1 else f"{name} {siblings.get_loc(rule) + 1}"

    def picture(self, rule: int) -> tuple[Tensor | None, str]:
        """The image that shows a rule, with a note on it, or on why there is none."""
        row = self.table.loc[rule]
        if self.stand_ins and rule in self.stand_ins:
            return self.stand_ins[rule], RELOAD if self.stand_ins[rule] is None else "a stand-in"
        if rule in self.thumbnails:
            return self.thumbnails[rule], ""
        if "clustered_by" in self.table:
            return None, RELOAD
        if pd.notna(row["same_as"]):
            return None, f"same rule as {self.title(row['same_as'])}"
        if pd.isna(row["medoid"]):
            return None, "wins no image of its class" if row["images"] else "wins no training image"
        return None, RELOAD


def complete(head: RuleHead, common: Tensor | None) -> RuleHead:
    """Rules whose firing is the whole decision."""
    if not isinstance(head, FuzzyHead):
        return head
    assert common is not None
    return WeightedRules(head, common)


def _thumbnails(source: Images, rows: list[int], side: int) -> dict[int, Tensor]:
    format = source.format
    scale = min(math.sqrt(MAX_BYTES / (max(len(rows), 1) * math.prod(format.shape))), side / max(format.shape), 1)
    small = Format(format.channels, max(int(format.height * scale), 1), max(int(format.width * scale), 1))
    batches = (pixels for pixels, _ in source.batches(torch.tensor(rows).split(32) if rows else []))
    pictures = (one for pixels in batches for one in (255 * pixels).round().byte().permute(0, 2, 3, 1).cpu().numpy())
    return {row: torch.tensor(small.fit(images.shown(one))) for row, one in zip(rows, pictures, strict=True)}
