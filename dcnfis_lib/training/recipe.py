"""How to train: optimiser, schedule and augmentation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from .. import checks
from ..data.augment import Augmentation
from ..models.heads import Head
from .muon import Muon

WARM_UP = 0.15


def _one_cycle(progress: float) -> float:
    return min(0.04 + 0.96 * progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def _steps(*epochs: int) -> Callable[[float], float]:
    """Tenfold cuts after these of 200 epochs."""
    return lambda progress: 0.1 ** sum(progress >= epoch / 200 for epoch in epochs)


def _extended(progress: float) -> float:
    """Section V-C: 200 epochs of steps, then 200 from a tenth of the first rate, times 0.96 every second epoch."""
    if progress < 0.5:
        return SCHEDULES["imagenet"](2 * progress)
    return 0.1 * 0.96 ** math.floor(200 * progress - 100 + 1e-9)


# The share of the peak rate, given the share of the run that is done. Fewer epochs compress a schedule.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "one-cycle": _one_cycle,
    "constant": lambda progress: 1.0,
    "resnet": lambda progress: max(_steps(80, 120, 160)(progress), 1e-3),
    "imagenet": _steps(60, 100, 160, 180),
    "imagenet-extended": _extended,
}
OPTIMISERS = ("adam", "adamw", "muon", "sgd")


@dataclass(frozen=True, kw_only=True)
class Recipe(Augmentation):
    seed: int = 0
    epochs: int = 10
    batch_size: int = 128  # over all processes together
    optimiser: str = "adamw"
    lr: float = 1e-3  # the peak
    head_rate: float = 1.0  # the head's share of that rate
    schedule: str = "one-cycle"
    weight_decay: float = 0.0  # of the base's kernels; coupled (L2) under "adam" and "sgd"
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.within("seed", self.seed, 0, 2**32 - 1, whole=True)
        checks.within("epochs", self.epochs, 1, whole=True)
        checks.within("batch_size", self.batch_size, 2, whole=True)
        checks.one_of("optimiser", self.optimiser, OPTIMISERS)
        checks.within("lr", self.lr, 1e-12)
        checks.within("head_rate", self.head_rate, 1e-12)
        checks.one_of("schedule", self.schedule, SCHEDULES)
        checks.within("weight_decay", self.weight_decay, 0)
        checks.within("label_smoothing", self.label_smoothing, 0, 1)

    def rate(self, progress: float) -> float:
        return self.lr * SCHEDULES[self.schedule](progress)

    def optimisers(self, base: nn.Module, head: Head) -> list[torch.optim.Optimizer]:
        """Nothing in a head is decayed, so that both kinds get the same treatment."""
        kernels = [p for p in base.parameters() if p.ndim > 1]
        rest = [p for p in base.parameters() if p.ndim <= 1]
        groups = [{"params": rest + list(head.parameters()), "weight_decay": 0.0}]
        if self.head_rate != 1:
            apart = {"params": list(head.parameters()), "weight_decay": 0.0, "share": self.head_rate}
            groups = [{"params": rest, "weight_decay": 0.0}, apart]
        extra: list[torch.optim.Optimizer] = []
        if kernels and self.optimiser == "muon":
            extra.append(Muon(kernels, self.lr, self.weight_decay))
        elif kernels:
            groups.append({"params": kernels, "weight_decay": self.weight_decay})
        if self.optimiser == "sgd":
            return [torch.optim.SGD(groups, self.lr, momentum=0.9)]
        kind = torch.optim.Adam if self.optimiser == "adam" else torch.optim.AdamW
        return [kind(groups, self.lr, eps=1e-7, fused=True), *extra]
