"""One step of training, from a batch to new weights.

A GPU can run a small network's kernels faster than Python launches them. With DCNFIS_GRAPHS=1 the whole step is
recorded once as a CUDA graph, which later batches replay with a single launch.
"""

import gc
import os
from contextlib import nullcontext
from typing import TYPE_CHECKING
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import backbones
from ..data.batches import SKIP, sent
from ..maxmin import MaxMinConv2d
from ..network import Network, WithPenalty, name_of
from . import optimisers
from .augment import augment
from .settings import Settings

if TYPE_CHECKING:
    from lightning.fabric import Fabric


class Step:
    """Holds the part of the network that is trained, on the device and wrapped by Fabric, and its optimisers."""

    def __init__(self, network: Network, settings: Settings, fabric: "Fabric") -> None:
        self.settings, self.fabric, self.classes = settings, fabric, network.n_classes
        # What lies between a batch and the head. A frozen backbone's batches are its features, or its patches.
        self.front = (network.features.concepts or nn.Identity()) if settings.frozen else network.features
        model = WithPenalty(self.front, network.head).to(fabric.device)
        for layer in self.front.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.to(memory_format=network.features.layout)
        self.model, self.optimisers = fabric.setup_module(model), optimisers.choose(settings, self.front, network.head)
        self.constrained = [layer for layer in model.modules() if isinstance(layer, MaxMinConv2d)]
        compiles, graphs = (os.environ.get(name) == "1" for name in ("DCNFIS_COMPILE", "DCNFIS_GRAPHS"))
        self.compiled = torch.compile(self.front.forward, dynamic=False) if compiles else None
        # A graph would freeze any choice that a module makes in Python, so only our own layers are recorded.
        # SGD reads its learning rate in Python too.
        ours = name_of(settings.backbone) in backbones.SMALL and not backbones.is_own(settings.head)
        replays = graphs and ours and settings.optimiser != "sgd"
        replays &= fabric.device.type == "cuda" and fabric.world_size == 1
        self.stream = torch.cuda.Stream(fabric.device) if replays else None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] = []  # where the graph reads

    def __call__(
        self, x: Tensor, labels: Tensor, draws: Tensor, priors: Tensor, rate: float, images: int, first: bool = False
    ) -> Tensor:
        """Learn from this process's share of a batch of `images`, and give its `tally`.

        Only whole batches are compiled or replayed, and never the `first` of a run.
        """
        batch = [x, labels, sent(draws, x.device), priors]
        if first or images != self.settings.batch_size:
            return self._learn(*batch, rate=rate, images=images)
        if self.graph is None:
            with patch.object(self.front, "forward", self.compiled) if self.compiled else nullcontext():
                return self._record(batch, rate) if self.stream else self._learn(*batch, rate=rate, images=images)
        for place, tensor in zip(self.inputs, batch, strict=True):
            place.copy_(tensor)
        self.rate.fill_(rate)
        self.graph.replay()
        return self.result

    def _record(self, batch: list[Tensor], rate: float) -> Tensor:
        """Take this step as usual, which lets PyTorch set up whatever it needs. Then record one without running it."""
        assert self.stream
        device, images = self.fabric.device, self.settings.batch_size
        self.inputs, self.rate = [tensor.clone() for tensor in batch], torch.full([], rate, device=device)
        torch.cuda.synchronize(device)
        with torch.cuda.device(device), torch.cuda.stream(self.stream):
            result = self._learn(*self.inputs, rate=self.rate, images=images)
            gc.collect()  # freeing an earlier run's graph would break off the recording
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), None, self.stream, "thread_local"):
                self.result = self._learn(*self.inputs, rate=self.rate, images=images)
        self.graph = graph
        return result

    def _learn(
        self, x: Tensor, labels: Tensor, draws: Tensor, priors: Tensor, *, rate: float | Tensor, images: int
    ) -> Tensor:
        logits, penalty = self.model(augment(x, self.settings, draws), labels)
        loss = F.cross_entropy(logits + priors, labels, reduction="sum", label_smoothing=self.settings.label_smoothing)
        loss = loss + (penalty * (labels != SKIP)).sum()
        self.model.zero_grad()
        self.fabric.backward(loss * self.fabric.world_size / images)  # processes average their gradients
        recording = x.is_cuda and torch.cuda.is_current_stream_capturing()
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group.update(lr=rate * group.get("share", 1), capturable=recording)
            optimiser.step()
        for layer in self.constrained:
            layer.constrain()
        return tally(loss.detach(), logits.detach(), labels)


def tally(loss: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """The summed loss, and the numbers of right answers, of those in the top five, and of images."""
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    return torch.stack([loss, hits[:, 0].sum(), hits.sum(), (labels != SKIP).sum()])
