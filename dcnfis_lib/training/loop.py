"""The training loop.

Each epoch draws its randomness from (seed, epoch) alone, and draws it for the whole batch before a process takes
its share. So a resumed run equals an unbroken one, and several processes see what one would.
"""

import math
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from .. import files, messages
from ..data.batches import SKIP, Images, sent
from ..data.features import Features
from ..network import Network, seeded
from .augment import DRAWS
from .settings import Settings
from .step import Step, tally

if TYPE_CHECKING:
    from lightning.fabric import Fabric

NUMERICS = 1  # part of every run's identity. Raise it with any change that alters a result; a test pins it.
PRIORS = 1.5  # 1 is exact in the limit, but a network memorises a rare class, which then needs a wider margin
CHECK_EVERY = 50  # steps between looks at the loss, each of which makes a GPU wait
DEADLINE = ContextVar("deadline", default=math.inf)  # by time.monotonic: no epoch begins that would end after it
Rows = tuple[Images | Features, Tensor]  # a split's inputs, and which of them to use, in the order before shuffling


def train(
    network: Network, settings: Settings, fabric: "Fabric", splits: list[Rows], checkpoint: Path, environment: dict
) -> tuple[list[dict[str, float]], list[dict]]:
    """Train to the last epoch, from the checkpoint if there is one. Gives the history, and where it was made."""
    step = Step(network, settings, fabric)
    model, steppers = step.model, step.optimisers
    history, environments = _resume(checkpoint, model, steppers) if checkpoint.exists() else ([], [])
    if environment not in environments and len(history) < settings.epochs:
        environments.append(environment)
    resumed = len(history)  # those epochs may have been timed on another machine
    for epoch in range(resumed, settings.epochs):
        if time.monotonic() + min((one["seconds"] for one in history[resumed:]), default=0) > DEADLINE.get():
            raise TimeoutError(f"No time is left for epoch {epoch + 1} of {settings.epochs}.")
        clock, processor = time.perf_counter(), time.process_time()
        metrics = train_epoch(step, splits[0], epoch)
        metrics |= score(step, splits[1])
        _require_finite(metrics["test_loss"], settings, epoch)
        times = {"seconds": time.perf_counter() - clock, "cpu_seconds": time.process_time() - processor}
        history.append({"epoch": epoch + 1} | {name: round(value, 6) for name, value in (metrics | times).items()})
        if fabric.is_global_zero:
            with files.atomically(checkpoint) as scratch:
                torch.save([model.state_dict(), [one.state_dict() for one in steppers], history, environments], scratch)
        messages.report(history, settings.epochs)
    return history, environments


def train_epoch(step: Step, split: Rows, epoch: int) -> dict[str, float]:
    settings, fabric = step.settings, step.fabric
    (inputs, rows), world, rank = split, fabric.world_size, fabric.global_rank
    seeds = np.random.SeedSequence([settings.seed, epoch]).generate_state(1 + world).tolist()
    random = torch.Generator().manual_seed(seeds[0])
    plan = batch_plan(rows[torch.randperm(len(rows), generator=random)], settings.batch_size)
    batches = inputs.batches([_share(batch, rank, world) for batch in plan])
    totals, priors = (torch.zeros(size, device=fabric.device) for size in (4, step.classes))
    if settings.balance:
        priors = _log_priors(inputs.labels[sent(rows, fabric.device)], step.classes)
    step.model.train()
    with seeded(seeds[1 + rank], fabric.device):  # for a backbone's dropout
        for done, (x, labels) in enumerate(messages.bar(batches, f"epoch {epoch + 1}/{settings.epochs}", len(plan))):
            draws = torch.rand(len(plan[done]), DRAWS, generator=random)
            labels[len(draws[rank::world]) :] = SKIP  # the padding of a small batch counts for nothing
            rate = settings.rate((epoch * len(plan) + done) / (settings.epochs * len(plan)))
            with _fresh_statistics(step.model) if (first := epoch == done == 0) else nullcontext():
                totals += step(x, labels, _share(draws, rank, world), priors, rate, len(draws), first)
            if (done + 1) % CHECK_EVERY == 0 or done + 1 == len(plan):
                _require_finite(_means("train", totals, fabric)["train_loss"], settings, epoch)
    return _means("train", totals, fabric)


def _log_priors(labels: Tensor, classes: int) -> Tensor:
    """Added to the logits in training, so that they need not learn which classes are common (Menon et al., 2021)."""
    counts = labels.bincount(minlength=classes).clamp(min=1)
    return PRIORS * (counts / counts.max()).log()


@torch.no_grad()
def score(step: Step, split: Rows) -> dict[str, float]:
    """In float32, as the finished model will predict. Each image counts once, however many processes there are."""
    (inputs, rows), fabric, module = split, step.fabric, nn.Sequential(step.front, step.model.head)
    if fabric.world_size > 1:  # batch-norm statistics differ between processes, and the first one's are saved
        for tensor in [*module.buffers(), *step.model.head.parameters()]:
            torch.distributed.broadcast(tensor.data, 0)
    module.eval()
    totals = torch.zeros(4, device=fabric.device)
    plan = rows.split(step.settings.batch_size)[fabric.global_rank :: fabric.world_size]
    for x, labels in messages.bar(inputs.batches(plan), "scoring", len(plan)):
        logits = module(x).float()
        totals += tally(F.cross_entropy(logits, labels, reduction="sum"), logits, labels)
    return _means("test", totals, fabric)


def _means(split: str, totals: Tensor, fabric: "Fabric") -> dict[str, float]:
    if fabric.world_size > 1:
        torch.distributed.all_reduce(totals := totals.clone())
    *sums, count = totals.tolist()
    means = {name: total / max(count, 1) for name, total in zip(["loss", "accuracy", "top5"], sums, strict=True)}
    return {f"{split}_{name}": value for name, value in (means | {"images": int(count)}).items()}


def _require_finite(loss: float, settings: Settings, epoch: int) -> None:
    if not np.isfinite(loss):
        kept = f"The checkpoint of epoch {epoch} is kept." if epoch else "No epoch had finished."
        raise FloatingPointError(
            f"The loss became {loss} in epoch {epoch + 1}: training diverged, most likely because the learning "
            f"rate (lr={settings.lr:g}) is too high. {kept}"
        )


def _resume(checkpoint: Path, model: nn.Module, steppers: list[Optimizer]) -> tuple[list, list]:
    try:
        weights, states, history, environments = torch.load(checkpoint, "cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise ValueError(f"{checkpoint} is damaged. Delete it to train this run from its start.") from error
    model.load_state_dict(weights)
    for optimiser, state in zip(steppers, states, strict=True):
        optimiser.load_state_dict(state)
    messages.say(f"Resuming after epoch {len(history)}.")
    return history, environments


@contextmanager
def _fresh_statistics(module: nn.Module) -> Iterator[None]:
    """Start batch norm's running averages from this batch. From 0 and 1, a short run would score at chance."""
    momenta = {layer: layer.momentum for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)}
    for layer in momenta:
        layer.momentum = 1.0
    yield
    for layer, momentum in momenta.items():
        layer.momentum = momentum


def batch_plan(rows: Tensor, batch_size: int) -> list[Tensor]:
    """Batches of rows. Batch norm needs two images, so a lone last one joins the batch before it."""
    plan = list(rows.split(batch_size))
    if len(plan[-1]) == 1:
        plan[-2:] = [torch.cat(plan[-2:])]
    return plan


def _share(batch: Tensor, rank: int, world: int) -> Tensor:
    """One process's part of a batch, padded to two images where the batch is too small to go round."""
    own = batch[rank::world]
    return own if len(own) >= 2 else torch.cat([own, batch])[:2]
