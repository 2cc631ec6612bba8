"""Do saliency maps tell the truth about a network?

RISE's deletion and insertion scores are Petsiuk et al.'s (2018), and the randomised head is Adebayo et al.'s (2018).
"""

import copy
from collections.abc import Iterable

import pandas as pd
import torch
from torch import Tensor, nn

from ..models.network import Network, evaluating
from .methods import attribute


@torch.no_grad()
def deletion_insertion(
    module: nn.Module, images: Tensor, maps: Tensor, targets: Tensor, steps: int = 14
) -> tuple[Tensor, Tensor]:
    """For each image, the area under its target's probability as the most salient pixels go, and as they come.

    Absent pixels are black. A faithful map has a low deletion score and a high insertion score.
    """
    ranks = maps.sum(dim=1).flatten(1).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    ranks = ranks.view(len(images), 1, *images.shape[2:])
    curves = []
    with evaluating(module):
        for step in range(steps + 1):
            salient = ranks < round(ranks[0].numel() * step / steps)
            chances = [module(images * kept).softmax(dim=1).gather(1, targets[:, None]) for kept in (~salient, salient)]
            curves.append(torch.cat(chances, dim=1))
    deletion, insertion = torch.trapezoid(torch.stack(curves), dx=1 / steps, dim=0).unbind(dim=1)
    return deletion, insertion


def scores(
    network: Network, images: Tensor, targets: Tensor, methods: Iterable[str], others: dict[str, Tensor] | None = None
) -> pd.DataFrame:
    """One row for each image, and a column for each ("deletion" or "insertion", method). `others` are ready maps."""
    columns = {}
    for method, maps in (
        {name: attribute(name, network, images, targets) for name in methods} | (others or {})
    ).items():
        batches = zip(images.split(32), maps.split(32), targets.split(32), strict=True)
        results = zip(*(deletion_insertion(network, *batch) for batch in batches), strict=True)
        for name, parts in zip(("deletion", "insertion"), results, strict=True):
            columns[name, method] = torch.cat(parts).cpu().numpy()
    return pd.DataFrame(columns).rename_axis(columns=["measure", "method"])


def randomised(network: Network) -> Network:
    """A copy in which each of the head's parameters is shuffled."""
    shuffled, random = copy.deepcopy(network), torch.Generator().manual_seed(0)
    for parameter in shuffled.head.parameters():
        order = torch.randperm(parameter.numel(), generator=random)
        parameter.data = parameter.data.flatten()[order].view_as(parameter)
    return shuffled


def sanity(network: Network, images: Tensor, targets: Tensor, others: Tensor, methods: Iterable[str]) -> pd.DataFrame:
    """Each map's correlation with its like under a shuffled head, and for the class `others`. Near 1 is a failure."""
    shuffled, columns = randomised(network), {}
    for method in methods:
        maps = attribute(method, network, images, targets)
        for name, changed, classes in ("randomised head", shuffled, targets), ("other class", network, others):
            columns[name, method] = correlation(maps, attribute(method, changed, images, classes)).cpu().numpy()
    return pd.DataFrame(columns).rename_axis(columns=["measure", "method"])


def correlation(one: Tensor, other: Tensor) -> Tensor:
    """Pearson's, between each pair of maps or images [n, channels, h, w]. It is 0 where either is constant."""
    a, b = (maps.sum(dim=1).flatten(1) for maps in (one, other))
    return torch.cosine_similarity(a - a.mean(dim=1, keepdim=True), b - b.mean(dim=1, keepdim=True), eps=1e-20)
