"""What ties rules to data before and after training: where centres start, and how weak a firing counts as none."""

import copy

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..data.batches import SKIP
from ..models.anchored import AnchoredHead
from ..models.heads import RuleHead
from .loop import Feed, Learner, batch_plan, seeded
from .settings import Settings

PER_RULE = 50  # images that a centre starts from
ONE_IN = 20  # at most this share of familiar images is flagged, on average


def start(learner: Learner, head: AnchoredHead, train: Feed, labels: np.ndarray, settings: Settings) -> None:
    """Start each class's centres among the features that its images have in the untrained network."""
    rank = pd.Series(train.rows).groupby(labels[train.rows.numpy()]).cumcount()
    some = Feed(train.source, train.rows[torch.tensor((rank < PER_RULE * head.rules_per_class).to_numpy())])
    with seeded(settings.seed, head.mu.device):  # in training mode, since batch norm has no statistics yet
        head.start(*_features(copy.deepcopy(learner.base).train(), some, settings.batch_size))


def threshold(learner: Learner, aside: Feed, batch_size: int) -> float | None:
    """The conformal threshold on the strongest omega. Fewer than ONE_IN - 1 images cannot give one."""
    if not isinstance(learner.head, RuleHead) or len(aside.rows) < ONE_IN - 1:
        return None
    features, _ = _features(learner.base.eval(), aside, batch_size)
    if not (place := (len(features) + 1) // ONE_IN):
        return None
    return learner.head.firing(features).amax(dim=1).cpu().kthvalue(place).values.item()


@torch.no_grad()
def _features(base: nn.Module, feed: Feed, batch_size: int) -> tuple[Tensor, Tensor]:
    """Of the images that can be read, with their labels."""
    parts = [(base(inputs), labels) for inputs, labels in feed.source.batches(batch_plan(feed.rows, batch_size))]
    features, labels = (torch.cat(column) for column in zip(*parts, strict=True))
    return features[labels != SKIP], labels[labels != SKIP]
