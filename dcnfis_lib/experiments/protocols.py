"""The cells of Table I, and the settings that train them under each profile."""

from dataclasses import asdict, replace
from typing import Any, get_args

from .. import checks
from ..data.sources import SAMPLE
from ..training.loop import NUMERICS
from ..training.records import Record
from ..training.settings import Settings
from .parameters import Profile

TABLE_I = [  # (data set, backbone)
    *((data, "lenet") for data in ("mnist", "fashion-mnist", "cifar10", "cifar100")),
    ("mnist", "resnet20"),
    ("fashion-mnist", "resnet29"),
    ("cifar10", "resnet164"),
    ("cifar100", "resnet164"),
    ("cifar10", "wrn-28-10"),
    ("cifar100", "wrn-28-12"),
]

# docs/results.md says how these were chosen. Those of ResNet164 and the WRNs have not been tuned or run.
_LENET = {"optimiser": "muon", "lr": 1e-2, "weight_decay": 0.05, "epochs": 10}
_LENET_CIFAR = _LENET | {"lr": 8e-3, "weight_decay": 0.2, "flip": True, "shift": 0.03}
_DEEP = {"optimiser": "muon", "lr": 8e-3, "weight_decay": 0.05, "batch_size": 64, "shift": 0.07}
_DEEP_CIFAR = _DEEP | {"epochs": 40, "batch_size": 128, "weight_decay": 0.1, "flip": True, "shift": 0.125}
_SHORT: dict[tuple[str, str], dict[str, Any]] = dict.fromkeys(TABLE_I, _DEEP_CIFAR) | {
    ("mnist", "lenet"): _LENET | {"shift": 0.04},
    ("fashion-mnist", "lenet"): _LENET | {"flip": True},
    ("cifar10", "lenet"): _LENET_CIFAR | {"epochs": 15},
    ("cifar100", "lenet"): _LENET_CIFAR | {"epochs": 40},
    # Label smoothing pulls rules away from their classes (notebook 09), so only this run's accuracy is ever used.
    ("mnist", "resnet20"): _DEEP | {"epochs": 6, "label_smoothing": 0.1},
    # No mean subtraction, as in the paper's case study (section VI-C).
    ("fashion-mnist", "resnet29"): _DEEP | {"epochs": 15, "flip": True, "normalise": "none"},
}


def cells(profile: str, datasets: list[str] | None, backbones: list[str] | None) -> list[tuple[str, str]]:
    """The profile's cells among these data sets and backbones, each of which must be in at least one."""
    grid = [("fashion-mnist", "lenet")] if profile == "demo" else TABLE_I
    chosen = [(d, b) for d, b in grid if d in (datasets or [d]) and b in (backbones or [b])]
    if unused := [name for name in (datasets or []) + (backbones or []) if not any(name in cell for cell in chosen)]:
        offered = ", ".join(f"{backbone} on {data}" for data, backbone in grid)
        raise ValueError(f"This selection leaves no cell for {', '.join(unused)}. The {profile} profile has {offered}.")
    return [(SAMPLE, "lenet")] if profile == "demo" else chosen


def settings(profile: str, data: str, backbone: str, epochs: int | None = None, **changes: Any) -> Settings:
    """How `profile` trains one cell of Table I. `demo` is the short recipe, for the bundled sample."""
    checks.one_of("profile", profile, get_args(Profile))
    data = "fashion-mnist" if data == SAMPLE else data
    checks.one_of(f"backbone for {data}", backbone, [cell[1] for cell in TABLE_I if cell[0] == data])
    recipe = _paper(data, backbone) if profile == "paper" else Settings(backbone=backbone, **_SHORT[data, backbone])
    return replace(recipe, epochs=recipe.epochs if epochs is None else epochs, **changes)


def nearest(record: Record, profiles: dict[str, Settings]) -> str:
    """The profile that a run is closest to, and every departure from it, so that unlike runs are never averaged."""
    actual, labels = asdict(record.settings), []
    for profile, expected in profiles.items():
        wanted = asdict(replace(expected, seed=actual["seed"], head=actual["head"], precision="fp32"))
        labels.append([profile, *(f"{key}={value}" for key, value in actual.items() if value != wanted[key])])
    return ", ".join(min(labels, key=len) + ([f"numerics={record.numerics}"] if record.numerics != NUMERICS else []))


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
