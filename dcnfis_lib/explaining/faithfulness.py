"""RISE's deletion and insertion scores (Petsiuk et al., 2018): does a map rank pixels as the network uses them?"""

import torch
from torch import Tensor, nn

from ..models.network import evaluating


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
