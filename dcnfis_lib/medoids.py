"""Algorithm 2: the member of each cluster that is nearest to all the others."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

BLOCK = 1024  # rows on each side of a block of distances: 8 MB


def medoids(features: Tensor | ArrayLike, clusters: Tensor | ArrayLike) -> dict[int, int]:
    """{cluster: row} for the row with the least sum of Euclidean distances to its cluster.

    `features` is [rows, features], and `clusters` [rows] gives each row's cluster. The result is exact: every pair is
    measured, in float64, a block at a time. Among equals, the first row wins.

    >>> medoids([[0.0], [1.0], [5.0], [9.0]], clusters=[0, 0, 0, 1])
    {0: 1, 1: 3}
    """
    points = features.detach() if isinstance(features, Tensor) else torch.from_numpy(np.array(features))
    groups = clusters.cpu().numpy() if isinstance(clusters, Tensor) else np.asarray(clusters)
    if points.ndim != 2 or groups.shape != (len(points),):
        raise ValueError(
            f"Expected features [n, d] and clusters [n], not {list(points.shape)} and {list(groups.shape)}."
        )
    if not all(block.isfinite().all() for block in points.split(BLOCK)):
        raise ValueError("The features hold NaN or infinity.")
    found = {}
    for cluster in np.unique(groups).tolist():
        rows = np.flatnonzero(groups == cluster)
        found[cluster] = int(rows[medoid(points[rows])])
    return found


def medoid(points: Tensor, eligible: np.ndarray | None = None) -> int:
    """The medoid of one cluster: of all its rows, or the most central of those that a mask makes `eligible`."""
    points = points.to(points.device if points.is_cuda else "cpu").to(torch.float64, copy=True)  # MPS has no float64
    points -= points.mean(dim=0)  # distances are unchanged, and the products below cancel less
    squares = torch.einsum("nd,nd->n", points, points)
    sums = torch.zeros_like(squares)
    for i in range(0, len(points), BLOCK):
        for j in range(i, len(points), BLOCK):
            a, b = slice(i, i + BLOCK), slice(j, j + BLOCK)
            block = torch.addmm(squares[b], points[a], points[b].T, alpha=-2).add_(squares[a, None])
            block.clamp_(min=0).sqrt_()
            sums[a] += block.sum(dim=1)
            if j > i:
                sums[b] += block.sum(dim=0)
    if eligible is not None:
        sums[torch.from_numpy(~eligible).to(sums.device)] = torch.inf
    # The products can misjudge a near-zero distance by about 1e-8 of the norms, so close calls are measured directly.
    close = (sums <= sums.min() * (1 + 1e-6)).nonzero().flatten().cpu().numpy()
    close = np.sort(close[np.unique(points[close].cpu().numpy(), axis=0, return_index=True)[1]])
    exact = np.array(
        [sum((part - points[row]).norm(dim=1).sum().item() for part in points.split(BLOCK)) for row in close]
    )
    return int(close[np.argmax(exact <= exact.min() * (1 + 1e-13))])
