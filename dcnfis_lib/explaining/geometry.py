"""Where images lie in a space of pixels or features, and where rules lie among them."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..models.heads import RuleHead

MOST = 10_000  # points whose neighbours are looked up, and that a silhouette is taken over


def separation(points: np.ndarray, labels: np.ndarray) -> pd.Series:
    """The share of a point's ten nearest neighbours that have its label, and the classes' silhouette."""
    from sklearn.metrics import silhouette_score
    from sklearn.neighbors import NearestNeighbors

    neighbours = NearestNeighbors(n_neighbors=11).fit(points).kneighbors(points[:MOST], return_distance=False)[:, 1:]
    alike = (labels[neighbours] == labels[:MOST, None]).mean()
    return pd.Series({"neighbours alike": alike, "silhouette": silhouette_score(points[:MOST], labels[:MOST])})


def lobe(points: np.ndarray, members: np.ndarray, medoid: np.ndarray, draws: int = 9999) -> pd.DataFrame:
    """Do these rows of `points` lie farther from the medoid, and closer together, than as many drawn by chance?

    `p` is the one-sided permutation test's.
    """
    from scipy.spatial.distance import pdist

    away, random = np.linalg.norm(points - medoid, axis=1), np.random.default_rng(0)
    groups = [members, *(random.choice(len(points), len(members), replace=False) for _ in range(draws))]
    measures = {
        "distance to the medoid": (np.array([away[group].mean() for group in groups]), 1),
        "distance to each other": (np.array([pdist(points[group]).mean() for group in groups]), -1),
    }
    rows = {
        name: {"observed": values[0], "by chance": values[1:].mean(), "p": np.mean(side * values >= side * values[0])}
        for name, (values, side) in measures.items()
    }
    return pd.DataFrame(rows).T.rename_axis("measure")


@torch.no_grad()
def centre_offsets(head: RuleHead, features: Tensor, labels: Tensor) -> Tensor:
    """For each class, the distance from its one rule's centre to its mean, in mean distances of its images from it."""
    if head.rules_per_class != 1:
        raise ValueError("Only a class's sole rule should lie at its mean.")
    offsets = []
    for label, centre in enumerate(head.mu):
        mean = (own := features[labels == label]).mean(dim=0)
        offsets.append((centre - mean).norm() / (own - mean).norm(dim=1).mean())
    return torch.stack(offsets)


def mahalanobis(train: Tensor, labels: Tensor, x: Tensor) -> Tensor:
    """The squared distance from each of `x` to the nearest class mean, under a shared covariance (Lee et al., 2018)."""
    train, labels, x = train.cpu().double(), labels.cpu(), x.cpu().double()
    means = torch.stack([train[labels == label].mean(dim=0) for label in range(int(labels.max()) + 1)])
    precision = torch.linalg.pinv((train - means[labels]).T.cov(), hermitian=True, rtol=1e-9)
    return torch.stack([((x - mean) @ precision * (x - mean)).sum(dim=1) for mean in means]).amin(dim=0)


def auroc(high: Tensor, low: Tensor) -> float:
    """The chance that one of the scores `high` is above one of `low`."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(np.repeat([1, 0], [len(high), len(low)]), torch.cat([high, low]).cpu()))
