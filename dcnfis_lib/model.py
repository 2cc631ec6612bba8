"""The fitted model: what `fit` and `load` return."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from . import checks, storage
from .data import images as pictures
from .data.batches import Images, scoring_batch
from .data.dataset import Data, Split
from .data.folders import some
from .data.images import Format, Picture
from .explaining import rules
from .explaining.saliency import Centred, Panel, saliency
from .gallery import Gallery
from .models.heads import Head, RuleHead
from .models.network import Network, evaluating
from .results import Decision, Evaluation, Explanation
from .training.features import Features
from .training.hardware import choose_device
from .training.records import Record
from .training.runs import Run

Inputs = Split | Picture | Tensor | Iterable[Picture | Tensor]
CLAUSES_SHOWN = 4


@dataclass(eq=False, repr=False)
class Model:
    network: Network  # takes images in [0, 1]
    classes: list[str]
    format: Format
    record: Record  # of the run that trained it
    _gallery: Gallery | Split | None  # the training split, until the medoids are first needed

    @classmethod
    def of(cls, run: Run) -> "Model":
        """What a finished run gives."""
        return cls(run.network().to(run.device), list(run.data.classes), run.format, run.record(), run.data.train)

    def __repr__(self) -> str:
        settings = self.record.settings
        return (
            f"{settings.backbone} with the {settings.head} head, {settings.epochs} epochs on "
            f"{self.record.data['name']}, seed {settings.seed}"
        )

    @property
    def head(self) -> Head:
        return self.network.head

    @property
    def device(self) -> torch.device:
        return self.network.features.mean.device

    def pixels(self, images: Inputs) -> Tensor:
        """The images as the network takes them: [images, channels, height, width] in [0, 1]."""
        return torch.cat(list(self._batches(images)))

    def features(self, images: Inputs) -> Tensor:
        """The head's input: [images, features]."""
        return self._apply(self.network.features, images).to(self.device)

    def evaluate(self, data: Data, split: str = "test") -> Evaluation:
        """Score the held-out split, "train", or "all" of an unseen folder. Classes are matched by name."""
        if not isinstance(data, Data):
            raise TypeError(f"evaluate takes what load_data returns, not {type(data).__name__}.")
        checks.one_of("split", split, ["test", "train", "all"])
        parts = [data.train, data.test] if split == "all" else [getattr(data, split)]
        labels = np.concatenate([part.labels for part in parts])
        numbers = pd.Index(self.classes).get_indexer(data.classes)
        if unknown := [data.classes[label] for label in np.unique(labels) if numbers[label] < 0]:
            raise ValueError(f"The model was not trained on these classes of {data.name}: {', '.join(unknown)}.")
        ranked = np.concatenate([self._apply(self.network, part, top=min(5, len(self.classes))) for part in parts])
        return Evaluation(self.classes, numbers[labels], ranked)

    def predict(self, images: Inputs) -> pd.DataFrame:
        """One row for each image: its name (or place), the label, its probability, and whether no rule fires.

        `unfamiliar` is missing where the model has no rules, or no threshold was calibrated for it.
        """
        images = images if isinstance(images, Split) else self._listed(images)
        if isinstance(images, Split):
            names = list(images.names)
        else:
            names = [os.fspath(image) if isinstance(image, str | os.PathLike) else i for i, image in enumerate(images)]
        parts = []
        with torch.no_grad(), evaluating(self.network):
            for features in map(self.network.features, self._batches(images)):
                probability, label = self.head(features).softmax(dim=1).cpu().max(dim=1)
                labels, flags = [self.classes[number] for number in label.tolist()], self._unfamiliar(features)
                parts.append(pd.DataFrame({"label": labels, "probability": probability.numpy(), "unfamiliar": flags}))
        table = pd.concat(parts, ignore_index=True).astype({"unfamiliar": "boolean"})
        table.insert(0, "image", names)
        return table

    def saliency(self, images: Tensor, target: int | list[int] | Tensor) -> tuple[Tensor, str]:
        """Signed maps for a batch from `pixels`, and the name of the method."""
        return saliency(Centred(self.network), images.to(self.device), target)

    def explain(self, image: Picture | Tensor, rival: str | None = None) -> Explanation:
        """Why the predicted class, and not `rival`? By default that is the runner-up."""
        pixels = self.pixels(image)
        if len(pixels) != 1:
            raise ValueError(f"explain takes one image, not {len(pixels)}.")
        with torch.no_grad(), evaluating(self.network):
            features = self.network.features(pixels)
            scores = self.head(features)[0]
        chances = scores.softmax(dim=0)
        label, other = scores.argsort(descending=True, stable=True)[:2].tolist()
        if rival is not None and (other := self._number(rival)) == label:
            raise ValueError(f"{rival} is the predicted class. Name another as its rival.")
        maps, method = self.saliency(pixels, label)
        panels, decision = [Panel("This image", pixels[0].cpu(), maps[0].cpu())], None
        if isinstance(head := self.head, RuleHead):
            omega = head.firing(features)[0].tolist()
            pair = [max(self._rules_of(number), key=omega.__getitem__) for number in (label, other)]
            panels += [self._medoid_panel(rule, f"Medoid of {self.gallery.title(rule)}") for rule in pair]
            clauses, linear = rules.contest(head, features[0], *pair)
            examples = {feature: self.gallery.examples_of(feature) for feature in clauses.index[:CLAUSES_SHOWN]}
            strongest = self.classes[np.argmax(omega) // head.rules_per_class]
            decision = Decision(clauses, linear, examples, strongest, self._unfamiliar(features)[0])
        sides = self.classes[label], chances[label].item(), self.classes[other], chances[other].item()
        return Explanation(*sides, method, panels, decision)

    def rules(self) -> pd.DataFrame:
        """Each rule's class, and the number, purity and medoid of the training images that fire it most."""
        return self.gallery.table.copy()

    def medoids(self, labels: Iterable[str] | None = None) -> list[Panel]:
        """The medoids of these classes' rules, or of all, each with its saliency: for `plots.panels`."""
        names = self.classes if labels is None else [labels] if isinstance(labels, str) else labels
        chosen = [rule for name in names for rule in self._rules_of(self._number(name))]
        return [self._medoid_panel(rule, self.gallery.title(rule)) for rule in chosen]

    def if_then(self, label: str, clauses: int = 3) -> str:
        """The rules of one class in the form of Eq. 8, with their most telling clauses spelt out."""
        checks.within("clauses", clauses, 1, whole=True)
        chosen = self._rules_of(self._number(label))
        return "\n\n".join(rules.if_then(self._rule_head(), rule, label, clauses) for rule in chosen)

    def save(self, path: str | os.PathLike[str], thumbnails: bool = True) -> None:
        """Write one file that predicts and explains alone. Its thumbnails are training images."""
        checks.flag("thumbnails", thumbnails)
        gallery = None
        if isinstance(self.head, RuleHead):
            gallery = self.gallery if thumbnails else self.gallery.anonymous()
        storage.write(Path(path).expanduser(), self.network, self.classes, self.format, self.record, gallery)
        print(f"Saved {Path(path).name} with {len(gallery or ())} thumbnails of training images.")

    def cached_features(self, split: Split) -> Tensor:
        """`features`, kept on disk for the next call. An image that can no longer be read gets a row of NaN."""
        return Features(self.network.features, split, self.format, self.device)[torch.arange(len(split))]

    @property
    def gallery(self) -> Gallery:
        head = self._rule_head()
        if isinstance(train := self._gallery, Split):
            features = Features(self.network.features, train, self.format, self.device)
            if lost := sorted(features.skipped):
                warnings.warn(f"The rules' clusters lack {len(lost)} unreadable images:\n{some(lost)}", stacklevel=3)
            self._gallery = Gallery.collect(head, features, train, self.classes, self.format)
        assert isinstance(self._gallery, Gallery)
        return self._gallery

    def _number(self, label: str) -> int:
        checks.one_of("class", label, self.classes)
        return self.classes.index(label)

    def _rules_of(self, number: int) -> range:
        count = self._rule_head().rules_per_class
        return range(number * count, (number + 1) * count)

    def _rule_head(self) -> RuleHead:
        if not isinstance(self.head, RuleHead):
            raise ValueError("A dense head has no rules. Fit with head='fuzzy' or 'anchored'.")
        return self.head

    def _unfamiliar(self, features: Tensor) -> list[bool | None]:
        if self.record.threshold is None:
            return [None] * len(features)
        return (self._rule_head().firing(features).amax(dim=1) < self.record.threshold).tolist()

    def _medoid_panel(self, rule: int, title: str) -> Panel:
        if rule not in self.gallery.thumbnails:
            return Panel(title, note=self.gallery.absence(rule))
        thumbnail = self.gallery.thumbnails[rule]
        pixels = thumbnail[None].float() / 255
        name, labelled = self.gallery.table.loc[rule, ["class", "medoid_class"]]
        notes = [] if labelled == name else [f"labelled {labelled}"]
        if thumbnail.shape != self.format.shape:
            notes.append("from a reduced copy")
            pixels = nn.functional.interpolate(pixels, self.format.shape[1:], mode="bilinear")
        maps, _ = self.saliency(pixels, self._number(name))
        return Panel(title, pixels[0], maps[0].cpu(), ", ".join(notes))

    @torch.no_grad()
    def _apply(self, module: nn.Module, images: Inputs, top: int = 0) -> Tensor:
        """The module's outputs on the CPU, or only the places of the `top` largest."""
        with evaluating(module):
            outputs = (module(batch) for batch in self._batches(images))
            return torch.cat([(output.topk(top).indices if top else output).cpu() for output in outputs])

    def _batches(self, images: Inputs) -> Iterator[Tensor]:
        if isinstance(images, Split):
            yield from (batch for batch, _ in Images(images, self.format, self.device).in_order())
            return
        listed, size = self._listed(images), scoring_batch(self.format)
        for start in range(0, len(listed), size):
            batch = np.stack([self.format.fit(pictures.read(image)) for image in listed[start : start + size]])
            yield torch.from_numpy(batch).to(self.device).float() / 255

    def _listed(self, images: Inputs) -> list[Picture]:
        return pictures.listed(images, grey=self.format.channels == 1)


def load(path: str | os.PathLike[str], device: str = "auto") -> Model:
    """Read a model that `save` wrote. Needs neither its training data nor a network connection."""
    network, classes, format, record, gallery = storage.read(Path(path).expanduser())
    return Model(network.to(choose_device(device)), classes, format, record, gallery)
