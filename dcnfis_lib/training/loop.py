"""The training loop.

Each epoch draws its randomness from (seed, epoch) alone, and draws it for the whole batch before a process takes
its share. So a resumed run equals an unbroken one, and several processes see what one would.
"""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import files, progress
from ..data.augment import DRAWS
from ..data.batches import SKIP, Source
from ..models.heads import Head
from ..models.maxmin import MaxMinConv2d
from .recipe import Recipe

if TYPE_CHECKING:
    from lightning.fabric import Fabric

NUMERICS = 1  # part of every run's identity. Raise it with any change that alters a result; a test pins it.
CHECK_EVERY = 50  # steps between looks at the loss, each of which makes a GPU wait


class Learner(nn.Module):
    """What is trained: a base (the identity, for ready-made features) and a head that may add to the loss."""

    def __init__(self, base: nn.Module, head: Head) -> None:
        super().__init__()
        self.base, self.head = base, head

    def forward(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        features = self.base(inputs)
        return self.head(features).float(), self.head.penalty(features, labels.clamp(min=0))


@dataclass(frozen=True)
class Feed:
    source: Source
    rows: Tensor  # in the order that shuffling starts from


class Trainer:
    def __init__(self, learner: Learner, recipe: Recipe, fabric: "Fabric", verbose: bool = False) -> None:
        self.learner, self.recipe, self.fabric = learner, recipe, fabric
        self.verbose = verbose and fabric.is_global_zero
        learner.to(fabric.device)
        for layer in learner.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
        self.optimisers = recipe.optimisers(learner.base, learner.head)
        self.constrained = [layer for layer in learner.modules() if isinstance(layer, MaxMinConv2d)]
        self.model = fabric.setup_module(learner)
        self.history: list[dict[str, float]] = []

    def fit(self, train: Feed, test: Feed, checkpoint: Path, environment: dict[str, Any]) -> list[dict[str, Any]]:
        """Train to the last epoch, from the checkpoint if there is one. Returns every environment that took part."""
        environments = self._resume(checkpoint) if checkpoint.exists() else []
        if environment not in environments and len(self.history) < self.recipe.epochs:
            environments.append(environment)
        for epoch in range(len(self.history), self.recipe.epochs):
            clock, processor = time.perf_counter(), time.process_time()
            metrics = {f"train_{name}": value for name, value in self.train_epoch(train, epoch).items()}
            metrics |= {f"test_{name}": value for name, value in self.score(test).items()}
            self._require_finite(metrics["test_loss"], epoch)
            times = {"seconds": time.perf_counter() - clock, "cpu_seconds": time.process_time() - processor}
            self.history.append({"epoch": epoch + 1} | {k: round(v, 6) for k, v in (metrics | times).items()})
            if self.fabric.is_global_zero:
                self._save(checkpoint, environments)
            if self.verbose:
                progress.report(self.history, self.recipe.epochs)
        return environments

    def rescore(self, test: Feed) -> None:
        """Give the last epoch the scores of a head that the first process has changed since."""
        if self.fabric.world_size > 1:
            for parameter in self.learner.head.parameters():
                torch.distributed.broadcast(parameter.data, 0)
        self.history[-1] |= {f"test_{name}": round(value, 6) for name, value in self.score(test).items()}
        if self.verbose:
            print(f"With the rules settled, held-out accuracy is {self.history[-1]['test_accuracy']:.2%}.", flush=True)

    def train_epoch(self, feed: Feed, epoch: int) -> dict[str, float]:
        recipe, world, rank = self.recipe, self.fabric.world_size, self.fabric.global_rank
        seeds = np.random.SeedSequence([recipe.seed, epoch]).generate_state(1 + world).tolist()
        random = torch.Generator().manual_seed(seeds[0])
        plan = batch_plan(feed.rows[torch.randperm(len(feed.rows), generator=random)], recipe.batch_size)
        batches = feed.source.batches([_share(rows, rank, world) for rows in plan])
        title = f"epoch {epoch + 1}/{recipe.epochs}"
        totals = torch.zeros(4, device=self.fabric.device)
        self.model.train()
        with seeded(seeds[1 + rank], self.fabric.device):  # for a backbone's dropout
            for step, (inputs, labels) in enumerate(progress.bar(batches, title, len(plan), self.verbose)):
                draws = torch.rand(len(plan[step]), DRAWS, generator=random)
                labels[len(draws[rank::world]) :] = SKIP  # stand-ins count for nothing
                with _fresh_statistics(self.learner) if epoch == step == 0 else nullcontext():
                    logits, penalty = self.model(recipe.augment(inputs, _share(draws, rank, world)), labels)
                loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=recipe.label_smoothing)
                loss = loss + (penalty * (labels != SKIP)).sum()
                self.learner.zero_grad()
                self.fabric.backward(loss * world / len(plan[step]))  # processes average their gradients
                rate = recipe.rate((epoch * len(plan) + step) / (recipe.epochs * len(plan)))
                for optimiser in self.optimisers:
                    for group in optimiser.param_groups:
                        group["lr"] = rate * group.get("share", 1)
                    optimiser.step()
                for layer in self.constrained:
                    layer.constrain()
                totals += _tally(loss.detach(), logits.detach(), labels)
                if (step + 1) % CHECK_EVERY == 0:
                    self._require_finite(self._means(totals)["loss"], epoch)
        means = self._means(totals)
        self._require_finite(means["loss"], epoch)
        return means

    @torch.no_grad()
    def score(self, feed: Feed) -> dict[str, float]:
        """In float32, as the finished model will predict. Each image counts once, however many processes there are."""
        if self.fabric.world_size > 1:  # batch-norm statistics differ between processes, and the first one's are saved
            for buffer in self.learner.buffers():
                torch.distributed.broadcast(buffer, 0)
        self.learner.eval()
        totals = torch.zeros(4, device=self.fabric.device)
        plan = feed.rows.split(self.recipe.batch_size)[self.fabric.global_rank :: self.fabric.world_size]
        for inputs, labels in feed.source.batches(plan):
            logits, _ = self.learner(inputs, labels)
            totals += _tally(F.cross_entropy(logits, labels, reduction="sum"), logits, labels)
        return self._means(totals)

    def _means(self, totals: Tensor) -> dict[str, float]:
        if self.fabric.world_size > 1:
            torch.distributed.all_reduce(totals := totals.clone())
        loss, top1, top5, count = totals.tolist()
        count = max(count, 1)
        return {"loss": loss / count, "accuracy": top1 / count, "top5": top5 / count, "images": int(count)}

    def _require_finite(self, loss: float, epoch: int) -> None:
        if not np.isfinite(loss):
            kept = f"The checkpoint of epoch {epoch} is kept." if epoch else "No epoch had finished."
            raise FloatingPointError(
                f"The loss became {loss} in epoch {epoch + 1}: training diverged, most likely because the learning "
                f"rate (lr={self.recipe.lr:g}) is too high. {kept}"
            )

    def _save(self, checkpoint: Path, environments: list[dict[str, Any]]) -> None:
        optimisers = [optimiser.state_dict() for optimiser in self.optimisers]
        with files.atomically(checkpoint) as scratch:
            torch.save([self.learner.state_dict(), optimisers, self.history, environments], scratch)

    def _resume(self, checkpoint: Path) -> list[dict[str, Any]]:
        try:
            weights, optimisers, self.history, environments = torch.load(checkpoint, "cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise ValueError(f"{checkpoint} is damaged. Delete it to train this run from its start.") from error
        self.learner.load_state_dict(weights)
        for optimiser, state in zip(self.optimisers, optimisers, strict=True):
            optimiser.load_state_dict(state)
        if self.verbose:
            print(f"Resuming after epoch {len(self.history)}.", flush=True)
        return environments


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Repeatable randomness and kernels inside; the caller's generators and flags are untouched outside."""
    before = torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        (torch if accelerators else torch.default_generator).manual_seed(seed)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
        try:
            yield
        finally:
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = before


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
    """One process's part of a batch, made up to two with stand-ins where the batch is too small to go round."""
    own = batch[rank::world]
    return own if len(own) >= 2 else torch.cat([own, batch])[:2]


def _tally(loss: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    return torch.stack([loss, hits[:, 0].sum(), hits.sum(), (labels != SKIP).sum()])
