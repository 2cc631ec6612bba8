"""`fit`, and the model that it returns."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from . import backbones, rules, saliency, storage
from .data import PUBLIC, load_data
from .data import images as pictures
from .data.batches import Features, Images, scoring_batch
from .data.dataset import Data, Split
from .data.images import Format, Picture
from .evaluation import Evaluation, Seen, recovered, training_split, unseen
from .explanation import Decision, Explanation
from .heads import DenseHead, RuleHead, has_clauses
from .messages import bar, checked, one_of, resumable
from .network import Head, Network, evaluating
from .novelty import ONE_IN, Novelty, detail
from .rules import Gallery
from .saliency import Panel
from .training import Run
from .training.hardware import choose_device
from .training.records import Record
from .training.settings import LARGEST_NATIVE, Settings

Inputs = Split | Picture | Tensor | Iterable[Picture | Tensor]
REFERENCE = 5000  # training images that novelty is measured from, shared among the classes, but at least 20 of each
PHOTOGRAPHS = "resnet50.a1_in1k"
MOST_CALIBRATING = 500
# Memberships are pixels in [0, 1], and decay would only fight Eq. 1.
FRNN_RECIPE: dict[str, Any] = {
    "optimiser": "adam",
    "lr": 1e-2,
    "head_rate": 0.05,
    "weight_decay": 0.0,
    "normalise": "none",
    "standardise": True,
}


@dataclass(eq=False, repr=False)
class Model:
    """A trained classifier, as `fit`, `train` and `load` return it.

    Wherever a method takes images, they are paths, PIL images, arrays or tensors, alone or in a list or stack, or a
    split of a data set. Arrays are [height, width], with any channels first or last, in 0-1 or 0-255.

    >>> import dcnfis_lib as dc
    >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
    >>> model
    lenet with the fuzzy head, 1 epochs on fashion-sample, seed 0
    """

    network: Network  # takes images in [0, 1]
    classes: list[str]
    format: Format
    record: Record  # of the run that trained it
    _gallery: Gallery | None = None
    _novelty: Novelty | None = None
    _seen: Seen | None = None
    _arguments: dict | None = None  # that a model file gives its timm backbone
    _train: Split | None = None  # what the gallery and novelty are computed from, when they are first needed
    _sums: list[float] | None = None  # of the head's parameters at that time, to notice if someone has edited them

    @classmethod
    def of(cls, run: Run) -> "Model":
        """What a finished run gives."""
        network, data = run.network().to(run.device), run.data
        model = cls(network, list(data.classes), run.format, run.record())
        model._seen, model._train = Seen.of(data.train), data.train.intact()
        return model

    def __repr__(self) -> str:
        settings = self.record.settings
        return (
            f"{settings.backbone} with the {settings.head} head, {settings.epochs} epochs on "
            f"{self.record.data['name']}, seed {settings.seed}"
        )

    @property
    def head(self) -> nn.Module:
        return self.network.head

    @property
    def device(self) -> torch.device:
        return self.network.features.mean.device

    def pixels(self, images: Inputs) -> Tensor:
        """The images as the network takes them: [images, channels, height, width] in [0, 1].

        >>> import dcnfis_lib as dc
        >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
        >>> model.pixels(data.test.image(0)).shape
        torch.Size([1, 1, 28, 28])
        """
        return torch.cat(list(self._batches(images)))

    def features(self, images: Inputs) -> Tensor:
        """The head's input: [images, features].

        >>> import dcnfis_lib as dc
        >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
        >>> model.features(data.test).shape
        torch.Size([2000, 120])
        """
        return self._apply(self.network.features, images).to(self.device)

    def evaluate(self, data: Data, split: str | None = None) -> Evaluation:
        """Score images that the model was not trained on. Classes are matched by name.

        Those are the held-out split if the data came with one, and otherwise all that are new to the model. `split`
        may be "test" for the new images of the held-out split alone, or "train" or "all", which leave nothing out.
        The result has `accuracy`, `top5`, `per_class` and `confusion`, and `names` and `predictions` [images].

        >>> import dcnfis_lib as dc
        >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
        >>> model.evaluate(data).accuracy > 0.7
        True
        """
        if not isinstance(data, Data):
            raise TypeError(f"evaluate takes what load_data returns, not {type(data).__name__}.")
        if split is not None:
            one_of("split", split, ["test", "train", "all"])
        memory = self._seen or recovered(self.record, data)
        if split in ("train", "all"):
            scored = data.train if split == "train" else data.train.joined(data.test)
        else:
            resplit = memory is not self._seen  # an old file's data, whose held-out images now lie on both sides
            scored = unseen(self.record, memory, data, whole=not data.given_split and (resplit or not split))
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
        20 of the calibration split, and is missing if that was too small.

        >>> import dcnfis_lib as dc
        >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
        >>> list(model.predict([data.test.image(0), data.test.image(1)]))
        ['image', 'label', 'probability', 'unfamiliar', 'novelty']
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
                probability, label = self.head(features.clone()).softmax(dim=1).cpu().max(dim=1)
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

        >>> import dcnfis_lib as dc
        >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
        >>> explanation = model.explain(data.test.image(2), rival="Dress")
        >>> explanation.label, explanation.saliency.shape
        ('Trouser', torch.Size([1, 28, 28]))
        >>> explanation.figure().savefig("why.png")
        """
        pixels = self.pixels(image)
        if len(pixels) != 1:
            raise ValueError(f"explain takes one image, not {len(pixels)}.")
        with torch.no_grad(), evaluating(self.network):
            features = self.network.features(pixels)
            scores = self.head(features.clone())[0]  # a user's head may work in place
            familiarity = {name: column[0] for name, column in self._familiarity(features, pixels).items()}
        chances = scores.softmax(dim=0)
        label, other = scores.argsort(descending=True, stable=True)[:2].tolist()
        if rival is not None and (other := self._number(rival)) == label:
            raise ValueError(f"{rival} is the predicted class. Name another as its rival.")
        drawn, method = self._saliency(pixels, label, other, method)
        panels, decision = [Panel("This image", pixels[0].cpu(), drawn, over=True)], None
        if not isinstance(self.head, DenseHead):
            head = rules.complete(self.head, self.gallery.common)
            firing = (head.firing(features)[0] if has_clauses(head) else scores).tolist()
            won, lost = (max(self._rules_of(number), key=firing.__getitem__) for number in (label, other))
            for rule, against in (won, other), (lost, label):
                panels.append(self._medoid_panel(rule, f"Medoid of {self.gallery.title(rule)}", against, method))
            if has_clauses(head):
                decision = Decision.between(head, features[0], won, lost, self.gallery)
        sides = self.classes[label], chances[label].item(), self.classes[other], chances[other].item()
        return Explanation(*sides, method, panels, decision, **familiarity)

    @property
    def complete_rules(self) -> RuleHead:
        """The head as rules whose `firing` is the whole decision. The paper's head becomes weighted rules.

        >>> import dcnfis_lib as dc
        >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
        >>> model.complete_rules.firing(model.features(data.test)).shape  # [images, rules]
        torch.Size([2000, 10])
        """
        if not has_clauses(head := rules.complete(self.head, self.gallery.common)):
            raise ValueError(f"{type(head).__name__} has no Gaussian clauses. `rules` and `medoids` do describe it.")
        return head

    def rules(self) -> pd.DataFrame:
        """Each rule's class, and the number, purity and medoid of the training images that it decides.

        >>> import dcnfis_lib as dc
        >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
        >>> print(model.rules().images.sum())
        10000
        """
        return self.gallery.table.copy()

    @torch.inference_mode(False)
    def medoids(self, labels: Iterable[str] | None = None, method: str | None = None) -> list[Panel]:
        """The medoids of these classes' rules, or of all, with saliency as in `explain`: for `plots.panels`.

        >>> import dcnfis_lib as dc
        >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
        >>> [panel.title for panel in model.medoids(["Bag", "Coat"])]
        ['Bag', 'Coat']
        """
        names = self.classes if labels is None else [labels] if isinstance(labels, str) else labels
        chosen = [rule for name in names for rule in self._rules_of(self._number(name))]
        return [self._medoid_panel(rule, self.gallery.title(rule), None, method) for rule in chosen]

    def if_then(self, label: str, clauses: int = 3) -> str:
        """The complete rules of one class, each with the `clauses` that set it apart most.

        >>> import dcnfis_lib as dc
        >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
        >>> print(model.if_then("Bag", clauses=1))
        IF   f... is near ...
        AND  119 more clauses hold
        THEN the class is Bag, if no other class's rule fires more (log weight ...)
        """
        checked("clauses", clauses, PositiveInt)
        chosen, head = self._rules_of(self._number(label)), self.complete_rules
        return "\n\n".join(rules.if_then(head, rule, label, clauses) for rule in chosen)

    def save(self, path: str | os.PathLike[str], thumbnails: bool = False) -> None:
        """Write one file that predicts and explains alone.

        Only with `thumbnails` does it hold training images, or the name of any file or folder but the classes'.

        >>> import dcnfis_lib as dc
        >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
        >>> model.save("fashion.safetensors")
        Saved fashion.safetensors with 0 thumbnails of training images.
        """
        checked("thumbnails", thumbnails, bool)
        gallery, record, backbone = None, self.record, self.record.settings.backbone
        if not isinstance(self.head, DenseHead):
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
        if isinstance(head := self.head, DenseHead):
            raise ValueError("A dense head has no rules. Fit with head='fuzzy' or 'anchored'.")
        sums = [parameter.sum().item() for parameter in head.parameters()]
        if self._gallery is None or (self._train is not None and sums != self._sums):
            self._sums = sums
            assert self._train is not None
            features = Features(self.network.features, self._train, self.format, self.device)
            with evaluating(head):
                self._gallery = Gallery.collect(head, features, self._train, self.classes, self.format)
        elif has_clauses(head) and "clustered_by" in self._gallery.table and self._gallery.substitutes is None:
            self._gallery = self._gallery.migrated(head, self.features, self.format)
        return self._gallery

    def calibrate(self) -> Novelty | None:
        """What measures novelty, computed on first use. A model from a file of format 1 or 2 has none."""
        if self._novelty is None and (train := self._train) is not None:
            calibrating = train.calibration(self.record.settings.set_aside)
            rank = pd.Series(train.order).groupby(train.labels[train.order]).cumcount().to_numpy()
            rows = train.order[(rank < max(REFERENCE // len(self.classes), 20)) | calibrating[train.order]]
            whole = self.record.settings.frozen or self._gallery is not None  # its features are on disk already
            stored = Features(self.network.features, train if whole else train.take(rows), self.format, self.device)
            places = torch.from_numpy(rows) if whole else torch.arange(len(rows))
            columns = (
                stored[places].cpu(),
                stored.detail(places).cpu(),
                *map(torch.tensor, (train.labels[rows], calibrating[rows])),
            )
            self._novelty = Novelty.fit(*columns)
        return self._novelty

    def _number(self, label: str) -> int:
        one_of("class", label, self.classes)
        return self.classes.index(label)

    def _rules_of(self, number: int) -> range:
        count = rules.per_class(self.head)
        return range(number * count, (number + 1) * count)

    def _familiarity(self, features: Tensor, pixels: Tensor) -> dict[str, list]:
        flags, scores = [None] * len(features), torch.full([len(features)], torch.nan)
        if novelty := self.calibrate():
            scores = novelty(features, detail(pixels))
            flags = flags if novelty.threshold is None else (scores > novelty.threshold).tolist()
        elif self.record.threshold is not None:  # all that a file of format 2 holds
            flags = (rules.firing(self.head, features).amax(dim=1) < self.record.threshold).tolist()
        return {"unfamiliar": flags, "novelty": scores.tolist()}

    def _saliency(self, pixels: Tensor, label: int, rival: int | None, method: str | None) -> tuple[Tensor, str]:
        """Of one image, for `label` against `rival`, which by default is the likeliest other class."""
        if rival is None:
            with torch.no_grad(), evaluating(self.network):
                rival = next(other for other in self.network(pixels)[0].topk(2).indices.tolist() if other != label)
        contrast = saliency.gap(torch.tensor([label]), torch.tensor([rival]), len(self.classes))
        maps, method = saliency.saliency(self.network, pixels, contrast, method)
        return maps[0].cpu(), method

    def _medoid_panel(self, rule: int, title: str, rival: int | None, method: str | None) -> Panel:
        thumbnail, note = self.gallery.picture(rule)
        if thumbnail is None:
            return Panel(title, note=note)
        pixels = thumbnail[None].float() / 255
        if thumbnail.shape != self.format.shape:
            note = "from a reduced copy"
            pixels = nn.functional.interpolate(pixels, self.format.shape[1:], mode="bilinear")
        label = rule // rules.per_class(self.head)
        return Panel(title, pixels[0], self._saliency(pixels.to(self.device), label, rival, method)[0], note, True)

    @torch.no_grad()
    def _apply(self, module: nn.Module, images: Inputs, top: int = 0) -> Tensor:
        """The module's outputs on the CPU, or only the places of the `top` largest."""
        with evaluating(module):
            outputs = (module(batch) for batch in self._batches(images))
            return torch.cat([(output.topk(top).indices if top else output).cpu() for output in outputs])

    def _batches(self, images: Inputs) -> Iterator[Tensor]:
        listed = images if isinstance(images, Split) else self._listed(images)
        plan = torch.arange(len(listed)).split(scoring_batch(self.format))
        if isinstance(listed, Split):
            yield from (x for x, _ in bar(Images(listed, self.format, self.device).batches(plan), "images", len(plan)))
            return
        for rows in bar(plan, "images", len(plan)):
            batch = np.stack([self.format.fit(pictures.read(listed[row], self.format.white)) for row in rows])
            yield torch.from_numpy(batch).to(self.device).float() / 255

    def _listed(self, images: Inputs) -> list[Picture]:
        return pictures.listed(images, self.format)


@torch.inference_mode(False)  # tensors made in that mode could never give a saliency map
def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    data: Data | None = None,
    backbone: backbones.Backbone | None = None,
    head: Head | None = None,
) -> Model:
    """Read a model that `save` wrote. Needs neither its training data nor a network connection.

    Given that `data`, its medoids and examples are computed anew, as is the novelty that an old file lacks.
    A file holds no code: if you trained with your own `backbone` or `head`, pass it again as you did to `fit`.

    >>> import dcnfis_lib as dc
    >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
    >>> model.save("fashion.safetensors")
    Saved ...
    >>> dc.load("fashion.safetensors").classes == model.classes
    True
    """
    own = {name: part for name, part in {"backbone": backbone, "head": head}.items() if part is not None}
    model = Model(*storage.read(Path(path).expanduser(), own))
    model.network.to(choose_device(device))
    if data is None:
        return model
    if not isinstance(data, Data):
        raise TypeError(f"data must be what load_data returns, not {type(data).__name__}.")
    memory = model._seen or recovered(model.record, data)
    train = training_split(model.record, memory, model.classes, data)
    return replace(model, _gallery=None, _seen=memory, _train=train.intact())


def fit(
    data: Data | str | os.PathLike[str] | pd.DataFrame,
    backbone: backbones.Backbone | None = None,
    head: Head = "fuzzy",
    epochs: int = 10,
    seed: int = 0,
    *,
    device: str = "auto",
    verbose: bool = True,
    **options: Any,
) -> Model:
    """Train a classifier, or reuse or resume the same run if it was started before.

    data: what `load_data` returns, or what it takes.
    backbone: "lenet", "resnet20", "resnet29", "maxmin" or a timm model's name; or your own nn.Module, which maps
        [batch, channels, height, width] to [batch, features], or a function that makes one. By default small images
        of one size get LeNet, and all others a frozen, pretrained ResNet-50.
    head: "fuzzy", "anchored" or "dense"; or your own class, which is called with (n_features, n_classes).
    epochs, seed: the number of passes over the training images, and the seed of all randomness.
    verbose: whether to print progress.
    device: "auto", "cpu", "mps", "cuda" or one such as "cuda:1".
    options: any other fields of `Settings`. docs/api.md gives the defaults that `fit` chooses.
        The network: pretrained, frozen, rules_per_class, standardise.
        The images: size, crop, normalise, set_aside.
        Optimisation: batch_size, optimiser, lr, head_rate, schedule, weight_decay, label_smoothing, precision.
        Augmentation: flip, shift, rotate, zoom, subpixel, fill.

    >>> model = fit(load_data("fashion-sample"), "lenet", epochs=1, flip=True, verbose=False)
    >>> model.record.accuracy > 0.7
    True
    """
    for name in options:
        one_of("option", name, [field.name for field in fields(Settings)])
    data = data if isinstance(data, Data) else load_data(data)
    checked("backbone", backbone, backbones.Backbone | None)
    if backbone is None:
        backbone = "lenet" if data.usual_size and max(data.usual_size) <= LARGEST_NATIVE else PHOTOGRAPHS
    chosen: dict[str, Any] = {"backbone": backbone, "head": head, "epochs": epochs, "seed": seed} | options
    return train(data, Settings(**_defaults(data, chosen) | chosen), device, verbose)


@torch.inference_mode(False)
def train(
    data: Data,
    settings: Settings,
    device: str = "auto",
    verbose: bool = True,
    profile: str | None = None,
    **changes: Any,
) -> Model:
    """`fit`, but it chooses no setting for you.

    `changes` replace fields of the settings. `profile` is written into the run's record, and changes nothing else.

    >>> settings = Settings(backbone=nn.Flatten(), head="fuzzy", epochs=1)
    >>> train(load_data("fashion-sample"), settings, verbose=False)
    own:Flatten with the fuzzy head, 1 epochs on fashion-sample, seed 0
    """
    with resumable(verbose):
        (run := Run(data, settings, device, profile, **changes)).finish()
        model = Model.of(run)
        if not isinstance(model.head, DenseHead):  # now, so that the model never again needs its images or its run
            _ = model.gallery
        model.calibrate()
    return model


def _defaults(data: Data, chosen: dict[str, Any]) -> dict[str, Any]:
    """No flips or shifts: they would be wrong for digits, letters and much else that people bring."""
    backbone = chosen["backbone"]
    pretrained = chosen.get("pretrained", backbones.is_timm(backbone) and backbone not in backbones.ALIASES)
    frozen = chosen.get("frozen", pretrained)
    images = data.train.audited
    batch_size = min(max(images // 16, 8), 128)  # small folders need steps more than they need big batches
    common: dict[str, Any] = {
        "pretrained": pretrained,
        "frozen": frozen,
        "batch_size": batch_size,
        "weight_decay": 0.05,
    }
    # The calibration split is a tenth, or the fewest images that give a threshold, but never over a quarter.
    calibrating = min(max(images // 10, ONE_IN - 1), MOST_CALIBRATING)
    distinct = len(set(data.train.hashes))
    common["set_aside"] = calibrating if calibrating <= min(distinct // 4, distinct - len(data.classes)) else 0
    if backbone in backbones.SMALL and not data.size and data.usual_size:  # a few odd files change nothing
        height, width = data.usual_size
        common["size"] = height if backbones.MIN_SIDE <= height == width <= LARGEST_NATIVE else None
    if backbone in backbones.FRNN:
        return common | FRNN_RECIPE
    if pretrained:
        return common | {"optimiser": "adamw", "lr": 1e-3 if frozen else 3e-4}
    if backbones.is_own(backbone):
        return common | {"optimiser": "adamw", "lr": 2e-3}
    return common | {"optimiser": "muon", "lr": 1e-2 if backbone == "lenet" else 4e-3}
