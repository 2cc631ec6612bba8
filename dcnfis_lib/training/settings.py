"""Every choice behind a run, in one flat list, and the untrained network that those choices give."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, FiniteFloat
from torch import nn

from .. import backbones
from ..anchored import AnchoredHead
from ..data.batches import Images
from ..data.dataset import Data
from ..data.images import Format
from ..heads import FuzzyHead
from ..messages import bar, checked
from ..network import Extractor, Head, Network, name_of, seeded
from .hardware import has_fast_bf16

LARGEST_NATIVE, DEFAULT_SIDE = 64, 32  # the small backbones take images as they are up to this side, and else resized
OWN_SIDE = 224  # both of those, for a user's own backbone
WARM_UP = 0.15
Zoom = Annotated[float, Field(ge=-0.9, le=1)]


def _one_cycle(progress: float) -> float:
    return min(0.04 + 0.96 * progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def _steps(*epochs: int) -> Callable[[float], float]:
    """Tenfold cuts after these of 200 epochs."""
    return lambda progress: 0.1 ** sum(progress >= epoch / 200 for epoch in epochs)


def _extended(progress: float) -> float:
    """Section V-C: 200 epochs of steps, then 200 from a tenth of the peak, times 0.96 every second epoch."""
    if progress < 0.5:
        return SCHEDULES["imagenet"](2 * progress)
    return 0.1 * 0.96 ** math.floor(200 * progress - 100 + 1e-9)


# The share of the peak learning rate, given the share of the run that is done. Fewer epochs compress a schedule.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "one-cycle": _one_cycle,
    "constant": lambda progress: 1.0,
    "resnet": lambda progress: max(_steps(80, 120, 160)(progress), 1e-3),
    "imagenet": _steps(60, 100, 160, 180),
    "imagenet-extended": _extended,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that `train` needs besides the data. docs/api.md explains each field at more length.

    >>> settings = Settings(backbone="resnet20", optimiser="muon", lr=8e-3, flip=True)
    >>> settings.rate(0.15)  # one cycle peaks after 15% of the run
    0.008
    >>> Settings(epochs=0)
    Traceback (most recent call last):
    ValueError: epochs should be greater than or equal to 1, not 0.
    """

    backbone: backbones.Backbone = "lenet"  # a name, an nn.Module, or a function that makes one
    head: Head = "fuzzy"  # a name, or a class that is called with (n_features, n_classes)
    rules_per_class: Annotated[int, Field(ge=1, le=64)] = 1  # of the anchored head
    clauses: Annotated[int, Field(ge=1, le=32)] | None = 5  # in each of its rules; None in a record of format 2
    pretrained: bool = False
    frozen: bool = False  # train the head alone, on features computed once
    standardise: bool = False  # an FRNN backbone's last maps

    size: Annotated[int, Field(ge=backbones.MIN_SIDE, le=2048)] | None = None  # of images; None suits the backbone
    crop: bool = False  # give a timm model its own centre crop, as ImageNet's protocol does, and not the whole image
    normalise: Literal["standard", "pixel-mean", "none"] = "standard"  # a timm model's own, or by each channel
    set_aside: Annotated[int, Field(ge=0)] = 0  # the size of the calibration split, which is not trained on

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    epochs: Annotated[int, Field(ge=1)] = 10
    batch_size: Annotated[int, Field(ge=2)] = 128  # over all processes together
    optimiser: Literal["adam", "adamw", "muon", "sgd"] = "adamw"
    lr: Annotated[FiniteFloat, Field(gt=0)] = 1e-3  # the peak learning rate
    head_rate: Annotated[FiniteFloat, Field(gt=0)] = 1.0  # the head's learning rate, as a multiple of that
    schedule: Literal["one-cycle", "constant", "resnet", "imagenet", "imagenet-extended"] = "one-cycle"
    weight_decay: Annotated[FiniteFloat, Field(ge=0)] = 0.0  # of the backbone's kernels; L2 under "adam" and "sgd"
    label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0
    balance: bool = False  # train for balanced accuracy, so that a rare class counts as much as a common one
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    flip: bool = False  # mirror half of the images left to right
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.0  # up to this share of the side, along each axis
    rotate: Annotated[float, Field(ge=0, le=0.5)] = 0.0  # up to this share of a full turn, either way
    zoom: tuple[Zoom, Zoom] = (0.0, 0.0)  # range of the change in the field of view: negative zooms in
    subpixel: bool = False  # shift by fractions of a pixel too, which blurs; rotating or zooming implies it
    fill: Literal["nearest", "reflect"] = "nearest"  # what appears beyond the edge

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            value = value.item() if isinstance(value, np.generic) else tuple(value) if type(value) is list else value
            if field.name == "head" and value in (FuzzyHead, AnchoredHead):
                value = "fuzzy" if value is FuzzyHead else "anchored"
            if not (field.name == "head" and str(value).startswith(backbones.OWN)):  # as a record names one
                checked(field.name, value, field.type)  # its result is not used: 1.0 for 1 would rename a stored run
            object.__setattr__(self, field.name, value)
        if isinstance(self.head, nn.Module):
            raise ValueError(f"Pass the head's class, {type(self.head).__name__}, and not an instance of it.")
        if self.standardise and name_of(self.backbone) not in backbones.FRNN:
            raise ValueError("Only the FRNN paper's backbones take standardise=True.")
        if self.rules_per_class > 1 and self.head != "anchored":
            raise ValueError("Only head='anchored' can have several rules for each class.")
        if self.clauses != 5 and self.head != "anchored":
            raise ValueError("Only head='anchored' takes a number of clauses.")
        if self.pretrained and name_of(self.backbone) in backbones.SMALL:
            raise ValueError(f"{self.backbone} has no pretrained weights. Try backbone='resnet18.a1_in1k'.")
        if self.frozen and self.augments:
            raise ValueError("A frozen backbone sees each image once, so it cannot augment. Pass frozen=False.")

    @property
    def augments(self) -> bool:
        return bool(self.flip or self.shift or self.rotate or any(self.zoom))

    def rate(self, progress: float) -> float:
        """The learning rate once that share of the run is done."""
        return self.lr * SCHEDULES[self.schedule](progress)

    def named(self) -> "Settings":
        """As a record holds them: with a name in place of a user's own backbone or head."""
        return replace(self, backbone=name_of(self.backbone), head=name_of(self.head))  # type: ignore[arg-type]

    def departures(self, recipe: "Settings") -> list[str]:
        """How it differs from a recipe, leaving out the seed, head and precision, which vary within one."""
        ours, theirs = vars(self.named()), vars(recipe.named())
        names = [name for name in ours if name not in ("seed", "head", "precision") and ours[name] != theirs[name]]
        return [f"{name}={ours[name]}" for name in names]

    def precision_on(self, device: torch.device) -> Literal["fp32", "bf16"]:
        if self.precision != "auto":
            return self.precision
        # In small networks bfloat16 would not repay its conversions, and a user's own may not be made for it.
        deep = backbones.is_pooled(self.backbone) and not self.frozen and not backbones.is_own(self.backbone)
        return "bf16" if has_fast_bf16(device) and deep else "fp32"

    @property
    def architecture(self) -> str:
        """The backbone's name, without the folder or repository that its weights came from."""
        return backbones.described(self.backbone).name if backbones.is_stored(self.backbone) else name_of(self.backbone)

    def format(self, data: Data) -> Format:
        white = data.train.white
        if backbones.is_timm(self.backbone):
            config = backbones.described(self.backbone).config
            channels, height, width = config["input_size"]
            small = data.size and max(data.size) <= LARGEST_NATIVE  # such images have no margin to crop
            crop, mode = min(config["crop_pct"], 1) if self.crop and not small else None, config["crop_mode"]
            if crop and mode not in ("center", "squash"):
                raise ValueError(
                    f"{self.backbone} has the crop mode {mode!r}, which is not supported. Pass crop=False."
                )
            squash = bool(crop) and mode == "squash"
            return Format(
                channels, self.size or height, self.size or width, crop, config["interpolation"], squash, white, True
            )
        own, channels = backbones.is_own(self.backbone), data.channels
        if own and channels == 1:  # a module that was made for colour is given grey images in colour
            with seeded(self.seed, torch.device("cpu")):
                layers = backbones.build(self.backbone, (1, *(data.size or (OWN_SIDE, OWN_SIDE)))).modules()
            first = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
            channels = 3 if first and first.in_channels == 3 else 1
        least, most, side = (1, OWN_SIDE, OWN_SIDE) if own else (backbones.MIN_SIDE, LARGEST_NATIVE, DEFAULT_SIDE)
        if not self.size and data.size and all(least <= one <= most for one in data.size):
            return Format(channels, *data.size, white=white, reduced=True)
        return Format(channels, self.size or side, self.size or side, white=white, reduced=True)

    def network(self, data: Data) -> Network:
        """Seeded. The backbone is drawn first, so all heads of one seed start from the same backbone."""
        return self.build(self.format(data), len(data.classes))

    def build(
        self,
        format: Format,
        classes: int,
        weights: bool = True,
        arguments: dict | None = None,
        start: Extractor | None = None,
    ) -> Network:
        """Without `weights`, a pretrained backbone is built as they need it, but they are not fetched."""
        with seeded(self.seed, torch.device("cpu")):
            parts = self.backbone, self.head, format.shape, classes, self.rules_per_class, self.clauses
            return Network(
                *parts, self.standardise, start, pretrained=self.pretrained, weights=weights, arguments=arguments
            )

    def calibrate(self, extractor: Extractor, data: Data) -> None:
        """Set the normalisation, from the training split alone."""
        if self.normalise == "none":
            return
        if self.normalise == "standard" and backbones.is_timm(self.backbone):
            config = backbones.described(self.backbone).config
            mean, std = (torch.tensor(config[name])[:, None, None] for name in ("mean", "std"))
        else:
            plan = torch.from_numpy(data.train.order).split(256)
            moments = torch.zeros(2, *extractor.mean.shape, dtype=torch.float64)
            batches = Images(data.train, self.format(data), torch.device("cpu")).batches(plan)
            for images, _ in bar(batches, "measuring the mean", len(plan)):
                moments += torch.stack([images.sum(dim=0), images.square().sum(dim=0)]).double() / len(data.train)
            if self.normalise == "pixel-mean":
                mean, std = moments[0], torch.ones(())
            else:
                mean, square = moments.mean(dim=(2, 3), keepdim=True)
                std = (square - mean**2).clamp(min=1 / 255**2).sqrt()
        extractor.mean.copy_(mean)
        extractor.std.copy_(std)
