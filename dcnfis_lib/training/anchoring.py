"""What ties anchored rules to data before and after training: where they start, and where they settle."""

import copy

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..data.batches import SKIP
from ..models.anchored import AnchoredHead
from .loop import Feed, Learner, batch_plan, seeded
from .settings import Settings

PER_RULE = 50  # images that a centre starts from
MOST_SETTLING = 50_000  # images whose features are held at once


def start(learner: Learner, train: Feed, labels: np.ndarray, settings: Settings, trained: bool) -> None:
    """Start anchored rules among the features that their images have at first. `trained`: the base is not random."""
    # A base that learns from scratch finds its own way to one centre at the origin, and does better for it.
    if not isinstance(head := learner.head, AnchoredHead) or not (trained or head.rules_per_class > 1):
        return
    rank = pd.Series(train.rows).groupby(labels[train.rows.numpy()]).cumcount()
    some = Feed(train.source, train.rows[torch.tensor((rank < PER_RULE * head.rules_per_class).to_numpy())])
    with seeded(settings.seed, head.mu.device):  # in training mode, since batch norm has no statistics yet
        head.start(*_features(copy.deepcopy(learner.base).train(), some, settings.batch_size))


def settle(learner: Learner, train: Feed, settings: Settings) -> bool:
    """Refit anchored rules to what their base has learned. Returns whether they changed."""
    if not isinstance(head := learner.head, AnchoredHead) or not head.terms.settle or settings.frozen:
        return False
    some = Feed(train.source, train.rows[:MOST_SETTLING])
    if len(some.rows) < head.mu.numel() // head.rules_per_class:  # some class must have too few images
        return False
    return head.settle(*_features(learner.base.eval(), some, settings.batch_size))


@torch.no_grad()
def _features(base: nn.Module, feed: Feed, batch_size: int) -> tuple[Tensor, Tensor]:
    parts = [(base(inputs), labels) for inputs, labels in feed.source.batches(batch_plan(feed.rows, batch_size))]
    features, labels = (torch.cat(column) for column in zip(*parts, strict=True))
    return features[labels != SKIP], labels[labels != SKIP]
