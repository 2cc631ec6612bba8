"""`fit`: sensible settings for a data set, one run, and the model that it gives."""

import os
from dataclasses import fields
from typing import Any

import pandas as pd
import torch
from torch import nn

from . import checks
from .data.dataset import Data
from .data.sources import load_data
from .explaining.novelty import ONE_IN
from .model import Model
from .models import backbones, frnn
from .models.heads import RuleHead
from .training.runs import Run
from .training.settings import LARGEST_NATIVE, Settings

PHOTOGRAPHS = "resnet50.a1_in1k"
MOST_ASIDE = 500
# Memberships are pixels in [0, 1], and decay would only fight Eq. 1.
FRNN: dict[str, Any] = {
    "optimiser": "adam",
    "lr": 1e-2,
    "head_rate": 0.05,
    "weight_decay": 0.0,
    "normalise": "none",
    "standardise": True,
}


def fit(
    data: Data | str | os.PathLike[str] | pd.DataFrame,
    backbone: str | None = None,
    head: str = "fuzzy",
    epochs: int = 10,
    seed: int = 0,
    *,
    device: str = "auto",
    verbose: bool = True,
    **options: Any,
) -> Model:
    """Train a classifier, or reuse or resume the same run if it was started before.

    Without a `backbone`, small images, mostly of one size, get LeNet, and all others a frozen, pretrained ResNet-50.
    `options` are any other fields of `Settings`; docs/api.md lists them with their defaults.
    """
    for name in options:
        checks.one_of("option", name, [field.name for field in fields(Settings)])
    data = data if isinstance(data, Data) else load_data(data)
    if backbone is None:
        backbone = "lenet" if data.usual_size and max(data.usual_size) <= LARGEST_NATIVE else PHOTOGRAPHS
    chosen: dict[str, Any] = {"backbone": backbone, "head": head, "epochs": epochs, "seed": seed} | options
    return train(data, Settings(**_defaults(data, chosen) | chosen), device, verbose)


@torch.inference_mode(False)
def train(
    data: Data, settings: Settings, device: str = "auto", verbose: bool = True, base: nn.Module | None = None
) -> Model:
    """`fit`, with every setting given."""
    run = Run(data, settings, device, base)
    run.finish(verbose)
    model = Model.of(run)
    if isinstance(model.head, RuleHead):  # now, so that the model never again needs its images or its run
        _ = model.gallery
    model.calibrate()
    return model


def _defaults(data: Data, chosen: dict[str, Any]) -> dict[str, Any]:
    """No flips or shifts: they would be wrong for digits, letters and much else that people bring."""
    pretrained = chosen.get("pretrained", chosen["backbone"] not in [*backbones.SMALL, *backbones.ALIASES])
    frozen = chosen.get("frozen", pretrained)
    images = data.train.audited
    batch_size = min(max(images // 16, 8), 128)  # small folders need steps more than they need big batches
    common: dict[str, Any] = {
        "pretrained": pretrained,
        "frozen": frozen,
        "batch_size": batch_size,
        "weight_decay": 0.05,
    }
    # A tenth, raised to the fewest that give a threshold. Where that is over a quarter, training needs them more.
    aside = min(max(images // 10, ONE_IN - 1), MOST_ASIDE)
    distinct = len(set(data.train.hashes))
    common["set_aside"] = aside if aside <= min(distinct // 4, distinct - len(data.classes)) else 0
    if chosen["backbone"] in backbones.SMALL and not data.size and data.usual_size:  # a few odd files change nothing
        height, width = data.usual_size
        common["size"] = height if backbones.MIN_SIDE <= height == width <= LARGEST_NATIVE else None
    if chosen["backbone"] in frnn.BASES:
        return common | FRNN
    if pretrained:
        return common | {"optimiser": "adamw", "lr": 1e-3 if frozen else 3e-4}
    return common | {"optimiser": "muon", "lr": 1e-2 if chosen["backbone"] == "lenet" else 4e-3}
