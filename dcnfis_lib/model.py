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
from .data.batches import Images, detail, scoring_batch
from .data.dataset import Data, Split
from .data.folders import some
from .data.images import Format, Picture
from .explaining import methods, rules
from .explaining.novelty import Novelty
from .explaining.saliency import Panel
from .gallery import Gallery, complete
from .models.heads import Head, RuleHead
from .models.network import Network, evaluating
from .results import Decision, Evaluation, Explanation
from .training.features import Features
from .training.hardware import choose_device
from .training.records import Record
from .training.runs import Run

Inputs = Split | Picture | Tensor | Iterable[Picture | Tensor]
CLAUSES_SHOWN = 4
REFERENCE = 5000  # training images that novelty is measured from, shared among the classes, but at least 20 of each


@dataclass(eq=False, repr=False)
class Model:
    network: Network  # takes images in [0, 1]
    classes: list[str]
    format: Format
    record: Record  # of the run that trained it
    _gallery: Gallery | None = None
    _novelty: Novelty | None = None
    _train: Split | None = None  # what those two are computed from, when they are first needed

    @classmethod
    def of(cls, run: Run) -> "Model":
        """What a finished run gives."""
        network, data = run.network().to(run.device), run.data
        return cls(network, list(data.classes), run.format, run.record(), _train=data.train)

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
        """One row for each image: its name (or place), the label, its probability, and how unusual the image is.

        `novelty` grows with the distance from the training images. `unfamiliar` says that it exceeds that of 19 in
        20 of the images that `fit` set aside, and is missing if there were too few of those.
        """
        images = images if isinstance(images, Split) else self._listed(images)
        if isinstance(images, Split):
            names = list(images.names)
        else:
            names = [os.fspath(image) if isinstance(image, str | os.PathLike) else i for i, image in enumerate(images)]
        parts = []
        with torch.no_grad(), evaluating(self.network):
            for pixels in self._batches(images):
                features = self.network.features(pixels)
                probability, label = self.head(features).softmax(dim=1).cpu().max(dim=1)
                part = {
                    "label": [self.classes[number] for number in label.tolist()],
                    "probability": probability.numpy(),
                }
                parts.append(pd.DataFrame(part | self._familiarity(features, pixels)))
        table = pd.concat(parts, ignore_index=True).astype({"unfamiliar": "boolean"})
        table.insert(0, "image", names)
        return table

    def explain(self, image: Picture | Tensor, rival: str | None = None, method: str | None = None) -> Explanation:
        """Why the predicted class, and not `rival`? By default that is the runner-up.

        `method` names the saliency map: "grad-cam", "integrated-gradients", "guided-backprop", "occlusion",
        "gradient-x-input" or "plain-gradients". By default it suits the backbone.
        """
        pixels = self.pixels(image)
        if len(pixels) != 1:
            raise ValueError(f"explain takes one image, not {len(pixels)}.")
        with torch.no_grad(), evaluating(self.network):
            features = self.network.features(pixels)
            scores = self.head(features)[0]
            familiarity = {name: column[0] for name, column in self._familiarity(features, pixels).items()}
        chances = scores.softmax(dim=0)
        label, other = scores.argsort(descending=True, stable=True)[:2].tolist()
        if rival is not None and (other := self._number(rival)) == label:
            raise ValueError(f"{rival} is the predicted class. Name another as its rival.")
        saliency, method = self._saliency(pixels, label, other, method)
        panels, decision = [Panel("This image", pixels[0].cpu(), saliency, over=True)], None
        if isinstance(self.head, RuleHead):
            firing = (head := self.complete_rules).firing(features)[0].tolist()
            pair = [max(self._rules_of(number), key=firing.__getitem__) for number in (label, other)]
            for rule, against in zip(pair, (other, label), strict=True):
                panels.append(self._medoid_panel(rule, f"Medoid of {self.gallery.title(rule)}", against, method))
            clauses, weights = rules.contest(head, features[0], *pair)
            examples = {feature: self.gallery.examples_of(feature) for feature in clauses.index[:CLAUSES_SHOWN]}
            decision = Decision(clauses, weights, examples)
        sides = self.classes[label], chances[label].item(), self.classes[other], chances[other].item()
        return Explanation(*sides, method, panels, decision, **familiarity)

    @property
    def complete_rules(self) -> RuleHead:
        """The head as rules whose `firing` is the whole decision. The paper's head becomes weighted rules."""
        return complete(self._rule_head(), self.gallery.common)

    def rules(self) -> pd.DataFrame:
        """Each rule's class, and the number, purity and medoid of the training images that it decides."""
        return self.gallery.table.copy()

    def medoids(self, labels: Iterable[str] | None = None, method: str | None = None) -> list[Panel]:
        """The medoids of these classes' rules, or of all, with saliency as in `explain`: for `plots.panels`."""
        names = self.classes if labels is None else [labels] if isinstance(labels, str) else labels
        chosen = [rule for name in names for rule in self._rules_of(self._number(name))]
        return [self._medoid_panel(rule, self.gallery.title(rule), None, method) for rule in chosen]

    def if_then(self, label: str, clauses: int = 3) -> str:
        """The complete rules of one class, with their most telling clauses spelt out."""
        checks.within("clauses", clauses, 1, whole=True)
        chosen, head = self._rules_of(self._number(label)), self.complete_rules
        return "\n\n".join(rules.if_then(head, rule, label, clauses) for rule in chosen)

    def save(self, path: str | os.PathLike[str], thumbnails: bool = True) -> None:
        """Write one file that predicts and explains alone. Its thumbnails are training images."""
        checks.flag("thumbnails", thumbnails)
        gallery = None
        if isinstance(self.head, RuleHead):
            gallery = self.gallery if thumbnails else self.gallery.anonymous()
        parts = self.network, self.classes, self.format, self.record, gallery, self.calibrate()
        storage.write(Path(path).expanduser(), *parts)
        print(f"Saved {Path(path).name} with {len(gallery or ())} thumbnails of training images.")

    def cached_features(self, split: Split) -> Tensor:
        """`features`, kept on disk for the next call. An image that can no longer be read gets a row of NaN."""
        return Features(self.network.features, split, self.format, self.device)[torch.arange(len(split))]

    @property
    def gallery(self) -> Gallery:
        head = self._rule_head()
        if self._gallery is None:
            assert self._train is not None
            features = Features(self.network.features, self._train, self.format, self.device)
            if lost := sorted(features.skipped):
                warnings.warn(f"The rules' clusters lack {len(lost)} unreadable images:\n{some(lost)}", stacklevel=3)
            self._gallery = Gallery.collect(head, features, self._train, self.classes, self.format)
        elif "clustered_by" in self._gallery.table and self._gallery.stand_ins is None:
            self._gallery = self._gallery.migrated(head, self.features, self.format)
        return self._gallery

    def calibrate(self) -> Novelty | None:
        """What measures novelty, computed on first use. A model from a file of format 1 or 2 has none."""
        if self._novelty is None and (train := self._train) is not None:
            aside = train.set_aside(self.record.settings.set_aside)
            rank = pd.Series(train.order).groupby(train.labels[train.order]).cumcount().to_numpy()
            rows = train.order[(rank < max(REFERENCE // len(self.classes), 20)) | aside[train.order]]
            whole = self.record.settings.frozen  # its features are on disk already
            stored = Features(self.network.features, train if whole else train.take(rows), self.format, self.device)
            places = torch.from_numpy(rows) if whole else torch.arange(len(rows))
            columns = (
                stored[places].cpu(),
                stored.detail(places).cpu(),
                *map(torch.tensor, (train.labels[rows], aside[rows])),
            )
            if (readable := ~columns[0][:, 0].isnan())[~columns[3]].any():
                self._novelty = Novelty.fit(*(column[readable] for column in columns))
        return self._novelty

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

    def _familiarity(self, features: Tensor, pixels: Tensor) -> dict[str, list]:
        flags, scores = [None] * len(features), torch.full([len(features)], torch.nan)
        if novelty := self.calibrate():
            scores = novelty(features, detail(pixels))
            flags = flags if novelty.threshold is None else (scores > novelty.threshold).tolist()
        elif self.record.threshold is not None:  # all that a file of format 2 holds
            flags = (self._rule_head().firing(features).amax(dim=1) < self.record.threshold).tolist()
        return {"unfamiliar": flags, "novelty": scores.tolist()}

    def _saliency(self, pixels: Tensor, label: int, rival: int | None, method: str | None) -> tuple[Tensor, str]:
        """Of one image, for `label` against `rival`, which by default is the likeliest other class."""
        if rival is None:
            with torch.no_grad(), evaluating(self.network):
                rival = next(other for other in self.network(pixels)[0].topk(2).indices.tolist() if other != label)
        contrast = methods.gap(torch.tensor([label]), torch.tensor([rival]), len(self.classes))
        maps, method = methods.saliency(self.network, pixels, contrast, method)
        return maps[0].cpu(), method

    def _medoid_panel(self, rule: int, title: str, rival: int | None, method: str | None) -> Panel:
        thumbnail, note = self.gallery.picture(rule)
        if thumbnail is None:
            return Panel(title, note=note)
        pixels = thumbnail[None].float() / 255
        if thumbnail.shape != self.format.shape:
            note = "from a reduced copy"
            pixels = nn.functional.interpolate(pixels, self.format.shape[1:], mode="bilinear")
        label = rule // self._rule_head().rules_per_class
        return Panel(title, pixels[0], self._saliency(pixels.to(self.device), label, rival, method)[0], note, True)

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


def load(path: str | os.PathLike[str], device: str = "auto", data: Data | None = None) -> Model:
    """Read a model that `save` wrote. Needs neither its training data nor a network connection.

    Given that `data`, its medoids, examples and novelty are computed anew, in place of what the file holds.
    """
    network, classes, format, record, gallery, novelty = storage.read(Path(path).expanduser())
    network.to(choose_device(device))
    if data is None:
        return Model(network, classes, format, record, gallery, novelty)
    if not isinstance(data, Data):
        raise TypeError(f"data must be what load_data returns, not {type(data).__name__}.")
    if data.digest != record.data["digest"]:
        raise ValueError(f"The model was trained on {record.data['name']}, and these are other images: {data}.")
    return Model(network, classes, format, record, _train=data.train)
