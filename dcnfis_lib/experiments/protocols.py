"""The cells of Table I, and the settings that train them under each profile."""

from dataclasses import replace
from typing import Any

from .. import checks
from ..data.sources import SAMPLE
from ..training.settings import Settings

PROFILES = ("demo", "short", "paper")

TABLE_I = [  # (data set, backbone)
    *((data, "lenet") for data in ("mnist", "fashion-mnist", "cifar10", "cifar100")),
    ("mnist", "resnet20"),
    ("fashion-mnist", "resnet29"),
    ("cifar10", "resnet164"),
    ("cifar100", "resnet164"),
    ("cifar10", "wrn-28-10"),
    ("cifar100", "wrn-28-12"),
]

# Tuned on validation splits; docs/results.md lists what was tried.
_MUON = {"optimiser": "muon", "weight_decay": 0.05}
_DEEP = _MUON | {"batch_size": 64, "lr": 8e-3, "label_smoothing": 0.1, "shift": 0.07}
_SHORT: dict[tuple[str, str], dict[str, Any]] = {
    ("fashion-mnist", "lenet"): _MUON | {"epochs": 10, "lr": 1e-2},
    ("fashion-mnist", "resnet29"): _DEEP | {"epochs": 15, "flip": True, "normalise": "none"},
}


def settings(profile: str, data: str, backbone: str, epochs: int | None = None, **changes: Any) -> Settings:
    """How `profile` trains one cell of Table I. `demo` is the short recipe, for the bundled sample."""
    checks.one_of("profile", profile, PROFILES)
    data = "fashion-mnist" if data == SAMPLE else data
    checks.one_of(f"backbone for {data}", backbone, [cell[1] for cell in TABLE_I if cell[0] == data])
    recipe = _paper(data, backbone) if profile == "paper" else Settings(backbone=backbone, **_SHORT[data, backbone])
    return replace(recipe, epochs=recipe.epochs if epochs is None else epochs, **changes)


def _paper(data: str, backbone: str) -> Settings:
    """Section IV-B. Where it is silent: the authors' schedule, weight decay, augmentation and mean subtraction."""
    deep, augmented = backbone != "lenet", data != "mnist"
    return Settings(
        backbone=backbone,
        epochs=200,
        batch_size=128,
        optimiser="adam",
        lr=1e-3,
        schedule="resnet" if deep else "constant",
        weight_decay=2e-4 if deep else 0.0,
        flip=augmented,
        shift=0.1 if augmented else 0.0,
        subpixel=augmented,
        normalise="pixel-mean",
        precision="fp32",
    )
