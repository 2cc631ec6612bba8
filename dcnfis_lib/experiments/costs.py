"""How long a run will take, from a few timed steps."""

import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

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

    def batches(self, plan: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.inputs[: len(rows)], (rows % 2).to(self.inputs.device)) for rows in plan)


def images_per_second(data: Data, settings: Settings, device: torch.device, base_pass: bool = False) -> float:
    """Speed here and now, without the reading of files: of training, or of the one pass through a frozen base."""
    try:
        return _rate(_step(data, settings, device, base_pass), settings.batch_size)
    finally:
        torch.cuda.empty_cache()  # torchrun's processes may be about to need this GPU


def _step(data: Data, settings: Settings, device: torch.device, base_pass: bool) -> Callable[[int], object]:
    network = replace(settings, pretrained=False).network(data).to(device)
    shape = (network.n_features,) if settings.frozen and not base_pass else settings.format(data).shape
    source = _Noise(torch.rand(settings.batch_size, *shape, generator=torch.Generator()).to(device))
    if base_pass:
        return torch.no_grad()(lambda size: network.features.eval()(source.inputs[:size]).cpu())
    learner = Learner(nn.Identity() if settings.frozen else network.features, network.head)
    trainer = Trainer(learner, settings, hardware.alone(device, settings.precision_on(device)))
    return lambda size: trainer.train_epoch(Feed(source, torch.arange(size)), 0)


def _rate(step: Callable[[int], object], batch: int) -> float:
    """A batch that is slow, or too large for one device, is extrapolated from smaller ones."""
    timings: list[tuple[int, float]] = [(0, 0.0)]
    for size in sorted({max(batch // part, 2) for part in (32, 8, 1)}):
        try:
            first = timeit.timeit(partial(step, size), number=1)
        except torch.OutOfMemoryError:
            if len(timings) == 1:
                raise
            break
        timings.append((size, min(timeit.repeat(partial(step, size), number=1, repeat=1 if first > 0.1 else 5))))
        if len(timings) > 2 and timings[-1][1] > LONG_STEP:
            break
    (small, quick), (large, slow) = timings[-2:]
    return batch / (slow + max(slow - quick, 0) / (large - small) * (batch - large))


def run_seconds(rate: float, epochs: int, train: int, test: int) -> float:
    return epochs * (train + SCORING * test) / rate


def measured() -> pd.DataFrame:
    """The speeds that `python -m benchmarks costs` measured, for estimating runs that nobody has made."""
    return pd.read_csv(TABLES / "speeds.csv", index_col=["data", "backbone"])
