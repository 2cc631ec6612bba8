"""Section VI: the models and images that notebooks 05, 06, 07 and 09 look at."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .. import files, saliency
from ..data import SAMPLE, load_named
from ..data.dataset import Data, Split
from ..evaluation import Evaluation
from ..heads import RuleHead
from ..medoids import medoid, medoids
from ..model import Model, load
from ..saliency import Panel
from ..training import Run
from . import models
from .notebook import definitions

OURS, AUTHORS = "our start", "the authors' start"  # of guided backpropagation
SHIPPED = {"none": "resnet29_fashion", "pixel-mean": "resnet29_fashion_mean"}  # by normalisation


def images(profile: str, demo_size: int) -> Data:
    """All of Fashion-MNIST, or under `demo` its first training images and the sample's test images."""
    if profile != "demo":
        return load_named("fashion-mnist")
    sample = load_named(SAMPLE)
    return replace(sample, train=sample.train.take(slice(demo_size)))


def resnet29(profile: str, normalise: str = "none", device: str = "auto") -> Model:
    """The case study's DCNFIS. The shipped models are the `short` profile's, which trains only what is missing."""
    if profile != "paper" and (path := files.home() / "data/models" / f"{SHIPPED[normalise]}.safetensors").exists():
        return load(path, device)
    if profile == "demo":
        raise FileNotFoundError(f"{path} is missing. Run this in the repository.")
    recipe = definitions("02_benchmarks").recipe(profile, "fashion-mnist", "resnet29")
    return models([Run(load_named("fashion-mnist"), recipe, device, profile, normalise=normalise)])[0]


def guided(model: Model, images: Tensor, targets: Tensor, start: str = OURS) -> Tensor:
    """Guided backpropagation from +1 at the centred logit, or as the authors' code does, from the logit's value."""
    targets = targets.to(model.device)
    if start == AUTHORS:
        with torch.no_grad():
            logits = torch.cat([model.network(batch) for batch in images.split(128)])
        targets = logits * torch.nn.functional.one_hot(targets, logits.shape[1])
    return saliency.attribute(saliency.GUIDED, model.network, images, targets)


@dataclass(frozen=True, eq=False)
class Study:
    """A model with one rule for each class, and its view of some training images."""

    model: Model
    train: Split

    @cached_property
    def features(self) -> Tensor:
        return self.model.cached_features(self.train)

    @cached_property
    def evaluation(self) -> Evaluation:
        with torch.no_grad():
            ranked = self.model.head(self.features).argsort(dim=1, descending=True)[:, :5]
        return Evaluation(self.model.classes, self.train.labels, ranked.cpu().numpy())

    @cached_property
    def strongest(self) -> np.ndarray:
        """The rule that each image fires most."""
        assert isinstance(head := self.model.head, RuleHead)
        return head.firing(self.features).argmax(dim=1).cpu().numpy()

    @cached_property
    def rule_medoids(self) -> dict[int, int]:
        """{rule: row}, by Algorithm 2 as published."""
        return medoids(self.features, self.strongest)

    @property
    def agreement(self) -> float:
        """The share of images whose strongest rule is the predicted class's."""
        return float(np.mean(self.strongest == self.evaluation.predictions))

    @property
    def fitting_medoids(self) -> int:
        """How many rules have a medoid of their own class."""
        return sum(int(self.train.labels[row] == rule) for rule, row in self.rule_medoids.items())

    @cached_property
    def representatives(self) -> dict[int, int]:
        """{class: row}. Its rule's medoid if that is of the class, and else that of the images predicted as it."""
        rows = {}
        for label in range(len(self.model.classes)):
            rows[label] = self.rule_medoids.get(label, -1)
            if rows[label] < 0 or self.train.labels[rows[label]] != label:
                members = np.flatnonzero(self.evaluation.predictions == label)
                rows[label] = int(members[medoid(self.features[members])])
        return rows

    def pixels(self, rows: np.ndarray | list[int]) -> Tensor:
        return self.model.pixels(self.train.take(rows))

    def maps(self, rows: np.ndarray | list[int], targets: np.ndarray | list[int], start: str = OURS) -> Tensor:
        return guided(self.model, self.pixels(rows), torch.as_tensor(targets), start)

    def panels(self, rows: dict[int, int]) -> list[Panel]:
        """One for each class, with its saliency for that class. A star marks an image that is not the rule's medoid."""
        panels = [Panel(name, note="wins no image") for name in self.model.classes]
        drawn = zip(rows.items(), self.pixels([*rows.values()]), self.maps([*rows.values()], [*rows]), strict=True)
        for (label, row), image, drawn_map in drawn:
            name, labelled = self.model.classes[label], self.model.classes[self.train.labels[row]]
            star = "" if row == self.rule_medoids.get(label) else "*"
            panels[label] = Panel(name + star, image, drawn_map, "" if name == labelled else f"is {labelled}")
        return panels
