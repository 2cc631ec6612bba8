"""How long a run will take, from a few timed steps."""

import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

from ..data.batches import Images
from ..data.dataset import Data
from ..training import hardware
from ..training.loop import Feed, Learner, Trainer
from ..training.settings import Settings

SCORING = 1 / 3  # of the cost of training on an image
LONG_STEP = 2.0  # seconds


def images_per_second(data: Data, settings: Settings, device: torch.device) -> float:
    """Training speed here and now, without the reading of files. Slow steps are extrapolated from smaller batches."""
    settings = replace(settings, pretrained=False, frozen=False)
    network, fabric = settings.network(data), hardware.alone(device, settings.precision_on(device))
    trainer = Trainer(Learner(network.features, network.head), settings, fabric)
    few = data.train.take(slice(settings.batch_size))
    source, timings = Images(few, settings.format(data), device), []

    def step(size: int) -> float:
        start = time.perf_counter()
        trainer.train_epoch(Feed(source, torch.arange(size) % len(few)), 0)
        return time.perf_counter() - start

    for size in sorted({max(settings.batch_size // part, 2) for part in (16, 4, 1)}):
        first = step(size)
        timings.append((size, min(step(size) for _ in range(1 if first > 0.3 else 5))))
        if len(timings) > 1 and timings[-1][1] > LONG_STEP:
            (small, quick), (large, slow) = timings[-2:]
            return settings.batch_size / (slow + max(slow - quick, 0) / (large - small) * (settings.batch_size - large))
    return settings.batch_size / timings[-1][1]


def run_seconds(rate: float, epochs: int, train: int, test: int) -> float:
    return epochs * (train + SCORING * test) / rate


def measured() -> pd.DataFrame:
    """The speeds that `python -m benchmarks costs` measured, for estimating runs that nobody has made."""
    return pd.read_csv(Path(__file__).parent / "tables" / "speeds.csv", index_col=["data", "backbone"])
