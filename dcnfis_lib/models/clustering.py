"""Fuzzy c-means (Bezdek, 1981) and Gustafson-Kessel (1979) as classifiers: each cluster takes its images' class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import checks

MAX_CONDITION = 1e3  # of a cluster's covariance. Smaller eigenvalues are raised, as Babuska et al. (2002) propose


@dataclass(frozen=True, eq=False)
class Clusters:
    centres: Tensor  # [clusters, features]
    metrics: Tensor | None  # Gustafson-Kessel's: [clusters, features, features], each of determinant 1
    fuzzifier: float

    def distances(self, x: Tensor, products: Tensor | None = None) -> Tensor:
        """Squared: [points, clusters]. `products` saves computing `_products(x)` again."""
        if self.metrics is None:
            return torch.cdist(x, self.centres).square()
        rows, columns = torch.triu_indices(x.shape[1], x.shape[1])
        quadratic = self.metrics[:, rows, columns] * torch.where(rows == columns, 1, 2)
        slopes = torch.einsum("kab,kb->ka", self.metrics, self.centres)
        squares = (_products(x) if products is None else products) @ quadratic.T
        return (squares - 2 * x @ slopes.T + (slopes * self.centres).sum(dim=1)).clamp(min=0)

    def memberships(self, x: Tensor, products: Tensor | None = None) -> Tensor:
        """Each row sums to 1. A point on a centre belongs to it wholly."""
        distances = self.distances(x, products).clamp(min=torch.finfo(x.dtype).tiny)
        return _without_dust((distances.log() / (1 - self.fuzzifier)).softmax(dim=1))


def cluster(x: Tensor, count: int, fuzzifier: float, ellipsoids: bool, seed: int = 0, rounds: int = 50) -> Clusters:
    """Alternate memberships and centres from a k-means++ start, until no membership moves by 0.001 or `rounds` end.

    With `ellipsoids` this is Gustafson-Kessel, which needs float64 and memory for points x features^2 / 2.
    """
    from sklearn.cluster import kmeans_plusplus

    checks.within("count", count, 1, len(x), whole=True)
    checks.within("fuzzifier", fuzzifier, 1.001)
    some = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[: 50 * count]]
    clusters = Clusters(torch.from_numpy(kmeans_plusplus(some.numpy(), count, random_state=seed)[0]), None, fuzzifier)
    products, memberships = _products(x) if ellipsoids else None, clusters.memberships(x)
    for _ in range(rounds):
        weights = memberships**fuzzifier
        totals = weights.sum(dim=0)[:, None]
        weights = weights / totals.T.clamp(min=torch.finfo(x.dtype).tiny)
        centres = torch.where(totals > 0, weights.T @ x, clusters.centres)
        clusters = Clusters(centres, None if products is None else _metrics(weights.T @ products, centres), fuzzifier)
        before, memberships = memberships, clusters.memberships(x, products)
        if (memberships - before).abs().max() < 1e-3:
            break
    return clusters


def classify(clusters: Clusters, train: Tensor, labels: Tensor, x: Tensor) -> Tensor:
    """A cluster's class is the one with most membership in it among `train`. A point takes its nearest cluster's."""
    votes = torch.nn.functional.one_hot(labels).T.to(train.dtype) @ clusters.memberships(train)
    return votes.argmax(dim=0)[clusters.distances(x).argmin(dim=1)]


def _products(x: Tensor) -> Tensor:
    """x[a] * x[b] for a <= b. Over these, covariances and distances are matrix products."""
    return torch.cat([x[:, a, None] * x[:, a:] for a in range(x.shape[1])], dim=1)


def _metrics(moments: Tensor, centres: Tensor) -> Tensor:
    """det(F)^(1/n) F^-1 for each cluster's covariance F. A cluster with no spread at all stays a sphere."""
    rows, columns = torch.triu_indices(centres.shape[1], centres.shape[1])
    second = centres.new_zeros(len(centres), centres.shape[1], centres.shape[1])
    second[:, rows, columns] = moments
    values, vectors = torch.linalg.eigh(second - centres[:, :, None] * centres[:, None], UPLO="U")
    rounding = (1e-12 * centres.square().sum(dim=1, keepdim=True)).clamp(min=1e-100)
    values = values.maximum(values[:, -1:] / MAX_CONDITION).maximum(rounding)
    scales = values.log().mean(dim=1, keepdim=True).exp() / values
    return vectors * scales[:, None] @ vectors.mT


def _without_dust(memberships: Tensor) -> Tensor:
    """Denormal numbers would slow the matrix products a hundredfold."""
    return memberships.masked_fill(memberships < 1e-12, 0)
