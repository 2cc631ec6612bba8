"""The fitted model: what `fit` and `load` return."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from . import checks, seen, storage
from .data import images as pictures
from .data.batches import Images, detail, scoring_batch
from .data.dataset import Data, Split
from .data.images import Format, Picture
from .data.sources import PUBLIC
from .explaining import methods, rules
from .explaining.novelty import Novelty
from .explaining.saliency import Panel
from .gallery import Gallery, complete
from .models import backbones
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
    _seen: seen.Seen | None = None
    _arguments: dict | None = None  # that a model file gives its timm backbone
    _train: Split | None = None  # what the gallery and novelty are computed from, when they are first needed
    _sums: list[float] | None = None  # of the head's parameters at that time, to notice if someone has edited them

    @classmethod
    def of(cls, run: Run) -> "Model":
        """What a finished run gives."""
        network, data = run.network().to(run.device), run.data
        model = cls(network, list(data.classes), run.format, run.record())
        model._seen, model._train = seen.Seen.of(data.train), data.train.intact()
        return model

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

    def evaluate(self, data: Data, split: str | None = None) -> Evaluation:
        """Score images that the model was not trained on. Classes are matched by name.

        Those are the held-out split if the data came with one, and otherwise all that are new to the model. `split`
        may be "test" for the new images of the held-out split alone, or "train" or "all", which leave nothing out.
        """
        if not isinstance(data, Data):
            raise TypeError(f"evaluate takes what load_data returns, not {type(data).__name__}.")
        if split is not None:
            checks.one_of("split", split, ["test", "train", "all"])
        memory = self._seen or seen.recovered(self.record, data)
        if split in ("train", "all"):
            scored = data.train if split == "train" else data.train.joined(data.test)
        else:
            resplit = memory is not self._seen  # an old file's data, whose held-out images now lie on both sides
            scored = seen.unseen(self.record, memory, data, whole=not data.given_split and (resplit or not split))
        numbers = pd.Index(self.classes).get_indexer(data.classes)
        if unknown := [data.classes[label] for label in np.unique(scored.labels) if numbers[label] < 0]:
            raise ValueError(f"The model was not trained on these classes of {data.name}: {', '.join(unknown)}.")
        ranked = self._apply(self.network, scored, top=min(5, len(self.classes))).numpy()
        trained = int(np.isin(scored.hashes, memory.hashes).sum()) if memory and split in ("train", "all") else 0
        known = memory or data.given_split
        return Evaluation(self.classes, numbers[scored.labels], ranked, scored.names, trained if known else None)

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

    @torch.inference_mode(False)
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

    @torch.inference_mode(False)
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

    def save(self, path: str | os.PathLike[str], thumbnails: bool = False) -> None:
        """Write one file that predicts and explains alone.

        Only with `thumbnails` does it hold training images, or the name of any file or folder but the classes'.
        """
        checks.flag("thumbnails", thumbnails)
        gallery, record, backbone = None, self.record, self.record.settings.backbone
        if isinstance(self.head, RuleHead):
            gallery = self.gallery if thumbnails else self.gallery.anonymous()
        if not thumbnails and record.data["name"] not in PUBLIC:
            record = replace(record, data=record.data | {"name": "unnamed data"}, skipped=[])
        arguments = backbones.described(backbone).arguments if backbones.is_stored(backbone) else self._arguments
        record = replace(record, settings=replace(record.settings, backbone=record.settings.architecture))
        parts = self.network, self.classes, self.format, record, gallery, self.calibrate(), self._seen, arguments
        storage.write(Path(path).expanduser(), storage.Contents(*parts))
        print(f"Saved {Path(path).name} with {len(gallery or ())} thumbnails of training images.")

    def cached_features(self, split: Split) -> Tensor:
        """`features`, kept on disk for the next call."""
        return Features(self.network.features, split, self.format, self.device)[torch.arange(len(split))]

    @property
    def gallery(self) -> Gallery:
        head = self._rule_head()
        sums = [parameter.sum().item() for parameter in head.parameters()]
        if self._gallery is None or (self._train is not None and sums != self._sums):
            self._sums = sums
            assert self._train is not None
            features = Features(self.network.features, self._train, self.format, self.device)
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
            whole = self.record.settings.frozen or self._gallery is not None  # its features are on disk already
            stored = Features(self.network.features, train if whole else train.take(rows), self.format, self.device)
            places = torch.from_numpy(rows) if whole else torch.arange(len(rows))
            columns = (
                stored[places].cpu(),
                stored.detail(places).cpu(),
                *map(torch.tensor, (train.labels[rows], aside[rows])),
            )
            self._novelty = Novelty.fit(*columns)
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
            batch = np.stack(
                [self.format.fit(pictures.read(image, self.format.white)) for image in listed[start : start + size]]
            )
            yield torch.from_numpy(batch).to(self.device).float() / 255

    def _listed(self, images: Inputs) -> list[Picture]:
        return pictures.listed(images, self.format)


@torch.inference_mode(False)  # tensors made in that mode could never give a saliency map
def load(path: str | os.PathLike[str], device: str = "auto", data: Data | None = None) -> Model:
    """Read a model that `save` wrote. Needs neither its training data nor a network connection.

    Given that `data`, its medoids and examples are computed anew, as is the novelty that an old file lacks.
    """
    model = Model(*storage.read(Path(path).expanduser()))
    model.network.to(choose_device(device))
    if data is None:
        return model
    if not isinstance(data, Data):
        raise TypeError(f"data must be what load_data returns, not {type(data).__name__}.")
    memory = model._seen or seen.recovered(model.record, data)
    train = seen.training_split(model.record, memory, model.classes, data)
    return replace(model, _gallery=None, _seen=memory, _train=train.intact())
