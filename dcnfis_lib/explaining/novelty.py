"""How far an image lies from the training images. It reads features alone, so it serves every head."""

import math
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

ONE_IN = 20  # at most this share of familiar images is flagged, on average
PER_FEATURE = 2  # images. With fewer, the features of a pretrained backbone are compared by angle
MOST_FEATURES = 1024  # that a covariance is stored for
UNITS = 0.95, 0.99  # the quantile that scores 1, for each distance. The backbone's gets most of the false alarms


@dataclass(frozen=True, eq=False)
class Distance:
    """To the nearest class mean: Mahalanobis' (Lee et al., 2018), or with too few images for that, the angle."""

    origin: Tensor  # [features]
    means: Tensor  # [classes, features], measured from the origin
    whitening: Tensor | None = None  # [features, features]

    @classmethod
    def fit(cls, x: Tensor, labels: Tensor, pretrained: bool = False) -> "Distance":
        origin, classes = x.mean(dim=0), labels.unique(return_inverse=True)[1]
        sums = x.new_zeros(int(classes.max()) + 1, x.shape[1]).index_add_(0, classes, x - origin)
        means = sums / classes.bincount()[:, None]
        if x.shape[1] > MOST_FEATURES or (pretrained and len(x) - len(means) < PER_FEATURE * x.shape[1]):
            return cls(origin, means)
        residuals = (x - origin - means[classes]).double()
        variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(x))
        floor = 1e-3 * variances.mean() + 1e-12
        return cls(origin, means, (axes / (variances.clamp(min=0) + floor).sqrt()).float().contiguous())

    def __call__(self, x: Tensor) -> Tensor:
        points = x - self.origin, self.means
        moved = (F.normalize(one) if self.whitening is None else one @ self.whitening for one in points)
        return torch.cdist(*(one.double() for one in moved)).amin(dim=1).float()


@dataclass(frozen=True, eq=False)
class Novelty:
    """The larger of two distances: between the backbone's features, and between images' `detail`.

    A backbone learns to ignore what never varies in training, so it can give a blank frame or noise quite ordinary
    features. Their detail is not ordinary.
    """

    features: Distance
    detail: Distance
    units: Tensor  # [2]
    threshold: Tensor | None = None  # an image that scores more is unfamiliar

    @classmethod
    def fit(cls, features: Tensor, detail: Tensor, labels: Tensor, calibrating: Tensor, pretrained: bool) -> "Novelty":
        """`calibrating` marks images that the network was not trained on. ONE_IN - 1 of them give a threshold."""
        # Every fifth training image of a class sets the units. Calibration images would bias their own threshold.
        spare = ~calibrating & torch.tensor(pd.Series(labels).groupby(labels.numpy()).cumcount().to_numpy() % 5 == 4)
        known, count = ~calibrating & ~spare, int(calibrating.sum())
        distances = (
            Distance.fit(_roots(features[known]), labels[known], pretrained),
            Distance.fit(detail[known], torch.zeros_like(labels[known])),
        )
        found = cls(*distances, torch.ones(2))._both(features, detail)
        usual = found[spare if spare.any() else known].T
        units = torch.stack([column.quantile(share) for column, share in zip(usual, UNITS, strict=True)]).clamp(
            min=1e-6
        )
        if count < ONE_IN - 1:
            return cls(*distances, units)
        place = math.ceil((count + 1) * (ONE_IN - 1) / ONE_IN)  # the conformal quantile
        return cls(*distances, units, (found[calibrating] / units).amax(dim=1).kthvalue(place).values)

    def __call__(self, features: Tensor, detail: Tensor) -> Tensor:
        """A score for each image, on the CPU."""
        return self._both(features.cpu(), detail.cpu()).amax(dim=1)

    def _both(self, features: Tensor, detail: Tensor) -> Tensor:
        return torch.stack([self.features(_roots(features)), self.detail(detail)], dim=1) / self.units


def _roots(features: Tensor) -> Tensor:
    """Activations have long tails. Their square roots are nearer to Gaussian."""
    return features.sign() * features.abs().sqrt()
