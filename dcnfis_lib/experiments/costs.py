"""How long a run will take, from a few timed steps."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd
import torch
from torch import Tensor, nn

from ..data.dataset import Data
from ..training import hardware
from ..training.loop import Feed, Learner, Trainer
from ..training.settings import Settings
from .published import TABLES

SCORING = 1 / 3  # of the cost of training on an image
LONG_STEP = 2.0  # seconds


@dataclass
class _Noise:
    """A Source that costs nothing to read."""

    inputs: Tensor
    skipped: set[str] = field(default_factory=set)

    def batches(self, plan: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.inputs[: len(rows)], (rows % 2).to(self.inputs.device)) for rows in plan)


def images_per_second(data: Data, settings: Settings, device: torch.device) -> float:
    """Training speed here and now, without the reading of files. Slow steps are extrapolated from smaller batches."""
    network, batch = replace(settings, pretrained=False).network(data), settings.batch_size
    learner = Learner(nn.Identity() if settings.frozen else network.features, network.head)
    trainer = Trainer(learner, settings, hardware.alone(device, settings.precision_on(device)))
    shape = (network.n_features,) if settings.frozen else settings.format(data).shape
    source, timings = _Noise(torch.rand(batch, *shape, generator=torch.Generator()).to(device)), []

    def step(size: int) -> float:
        start = time.perf_counter()
        trainer.train_epoch(Feed(source, torch.arange(size)), 0)
        return time.perf_counter() - start

    for size in sorted({max(batch // part, 2) for part in (32, 8, 1)}):
        first = step(size)
        timings.append((size, min(step(size) for _ in range(1 if first > 0.1 else 5))))
        if len(timings) > 1 and timings[-1][1] > LONG_STEP:
            (small, quick), (large, slow) = timings[-2:]
            return batch / (slow + max(slow - quick, 0) / (large - small) * (batch - large))
    return batch / timings[-1][1]


def run_seconds(rate: float, epochs: int, train: int, test: int) -> float:
    return epochs * (train + SCORING * test) / rate


def feature_seconds(rate: float, train: int, test: int) -> float:
    """The one pass through a frozen base, given the rate at which it would train."""
    return SCORING * (train + test) / rate


def measured() -> pd.DataFrame:
    """The speeds that `python -m benchmarks costs` measured, for estimating runs that nobody has made."""
    return pd.read_csv(TABLES / "speeds.csv", index_col=["data", "backbone"])
