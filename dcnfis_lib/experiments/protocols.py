"""The cells of Table I, and the settings that train them under each profile."""

from typing import Any

from .. import checks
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

_MUON = {"optimiser": "muon", "weight_decay": 0.05, "label_smoothing": 0.1}
_SHORT: dict[tuple[str, str], dict[str, Any]] = {
    ("fashion-mnist", "resnet29"): _MUON
    | {"epochs": 15, "batch_size": 64, "lr": 8e-3, "flip": True, "shift": 0.07, "normalise": "none"},
}


def short(data: str, backbone: str) -> Settings:
    return Settings(backbone=backbone, **_SHORT[data, backbone])


def paper(data: str, backbone: str) -> Settings:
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
