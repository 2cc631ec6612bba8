"""`fit`, which chooses the settings for a user's images, and `train`, which takes them as given."""

from dataclasses import fields
from typing import Any

import torch

from . import backbones
from .anchored import AnchoredHead
from .data import Source, load_data
from .data.dataset import Data
from .messages import checked, one_of
from .model import SHORT_RULES, Model, set_aside
from .network import Head, name_of
from .training import Run
from .training.settings import LARGEST_NATIVE, Settings

PHOTOGRAPHS, TO_TRAIN = "vit_small_patch14_reg4_dinov2.lvd142m", "resnet50.a1_in1k"  # frozen, and not
DINO_SIDE = 224  # its own 518 has over five times the patches
# Memberships are pixels in [0, 1], and decay would only fight Eq. 1.
FRNN_RECIPE: dict[str, Any] = {
    "optimiser": "adam",
    "lr": 1e-2,
    "head_rate": 0.05,
    "weight_decay": 0.0,
    "normalise": "none",
    "standardise": True,
}


def fit(
    data: Data | Source,
    backbone: backbones.Backbone | None = None,
    head: Head | None = None,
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
        of one size get LeNet, and all others a frozen, pretrained DINOv2-S.
    head: "anchored" for short rules, the paper's "fuzzy", or "dense"; or your own class, which is called with
        (n_features, n_classes). By default a frozen, pretrained timm model gets short rules, and others the paper's.
    epochs, seed: the number of passes over the training images, and the seed of all randomness.
    verbose: whether to print progress.
    device: "auto", "cpu", "mps", "cuda" or one such as "cuda:1".
    options: any other fields of `Settings`. docs/api.md gives the defaults that `fit` chooses.
        The network: pretrained, frozen, clauses, rules_per_class, standardise.
        The images: size, crop, normalise, set_aside.
        Optimisation: batch_size, optimiser, lr, head_rate, schedule, weight_decay, label_smoothing, balance,
            precision.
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
        backbone = PHOTOGRAPHS if options.get("frozen", True) and options.get("pretrained", True) else TO_TRAIN
        backbone = "lenet" if data.usual_size and max(data.usual_size) <= LARGEST_NATIVE else backbone
    chosen: dict[str, Any] = {"backbone": backbone, "epochs": epochs, "seed": seed} | options
    chosen |= {} if head is None else {"head": head}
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

    >>> from torch import nn
    >>> settings = Settings(backbone=nn.Flatten(), head="fuzzy", epochs=1)
    >>> train(load_data("fashion-sample"), settings, verbose=False)
    own:Flatten with the fuzzy head, 1 epochs on fashion-sample, seed 0
    """
    return Model.trained(Run(data, settings, device, profile, **changes), verbose)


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
        "set_aside": set_aside(data),
        "balance": True,
    }
    if name_of(backbone) in backbones.SMALL and not data.size and data.usual_size:  # a few odd files change nothing
        height, width = data.usual_size
        common["size"] = height if backbones.MIN_SIDE <= height == width <= LARGEST_NATIVE else None
    if (pretrained and frozen and backbones.is_timm(backbone)) or "clauses" in chosen:
        common["head"] = "anchored"
    if backbones.is_timm(backbone) and "dinov2" in backbones.described(backbone).name:
        common["size"] = DINO_SIDE
    if frozen and (common | chosen).get("head") in ("anchored", AnchoredHead):
        return common | SHORT_RULES
    if name_of(backbone) in backbones.FRNN:
        return common | FRNN_RECIPE
    if pretrained:
        return common | {"optimiser": "adamw", "lr": 1e-3 if frozen else 3e-4}
    if backbones.is_own(backbone):
        return common | {"optimiser": "adamw", "lr": 2e-3}
    return common | {"optimiser": "muon", "lr": 1e-2 if backbone == "lenet" else 4e-3}
