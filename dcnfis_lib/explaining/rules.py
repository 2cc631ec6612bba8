"""A rule base whose firing is the whole decision, as people read it: clusters, medoids, IF-THEN forms and contests."""

from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..models.heads import RuleHead
from ..models.weighted import WeightedRules
from .medoids import medoid

BLOCK = 8192  # images at a time, so that a million images and a thousand rules never meet in one tensor


class Rows(Protocol):
    """Features [images, features], which may be on disk."""

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


def moments(features: Rows, labels: np.ndarray, classes: int) -> tuple[Tensor, Tensor]:
    """Each class's mean [classes, features], which is NaN if it has no image, and each feature's variance."""
    width = features[torch.arange(1)].shape[1]
    sums, squares, counts = (torch.zeros(size, dtype=torch.float64) for size in [[classes, width], [width], [classes]])
    for block in torch.arange(len(labels)).split(BLOCK):
        x = features[block].cpu().double()
        own = torch.tensor(labels[block.numpy()])
        sums.index_add_(0, own, x)
        squares += x.square().sum(dim=0)
        counts += own.bincount(minlength=classes)
    total = len(labels)
    return sums / counts[:, None], (squares / total - (sums.sum(dim=0) / total) ** 2).clamp(min=0)


@torch.no_grad()
def winners(head: RuleHead, features: Rows, n_images: int) -> np.ndarray:
    """The rule that each image fires most."""
    firing = (head.firing(features[block].to(head.mu.device)) for block in torch.arange(n_images).split(BLOCK))
    return torch.cat([one.argmax(dim=1).cpu() for one in firing]).numpy()


@torch.no_grad()
def clusters(head: RuleHead, features: Rows, labels: np.ndarray) -> pd.DataFrame:
    """One row for each rule, from the images that fire it most.

    images: how many do. purity: the share of them that belong to the rule's class. medoid: the row of the most
    central one that does, or missing where none does. same_as: an earlier rule that is identical.
    """
    won = winners(head, features, len(labels))
    parts = torch.cat([part.reshape(len(head.mu), -1) for part in head.parameters()], dim=1).cpu().numpy()
    _, first, inverse = np.unique(parts, axis=0, return_index=True, return_inverse=True)
    original, rules = first[inverse.ravel()], pd.RangeIndex(len(parts), name="rule")
    won = original[won]  # rounding must not split a cluster between identical rules
    own, central = won // head.rules_per_class == labels, {}
    for rule in np.unique(won[own]).tolist():
        rows = np.flatnonzero(won == rule)
        central[rule] = rows[medoid(features[torch.from_numpy(rows)], own[won == rule])]
    table = {
        "images": np.bincount(won, minlength=len(rules)),
        "purity": pd.Series(own).groupby(won).mean(),
        "medoid": pd.Series(central, dtype="Int64"),
        "same_as": pd.Series(original, dtype="Int64").mask(original == rules),
    }
    return pd.DataFrame(table, index=rules)


@torch.no_grad()
def telling_features(head: RuleHead, rule: int) -> list[int]:
    """All features, those first whose clause most rejects the other rules' centres."""
    rejection = head.beta[rule] * (head.mu - head.mu[rule]).square().mean(dim=0)
    return rejection.argsort(descending=True, stable=True).tolist()


@torch.no_grad()
def if_then(head: RuleHead, rule: int, name: str, clauses: int) -> str:
    """One rule in words. A clause gives the centre of its Gaussian and its width, 1 / sqrt(beta)."""
    mu, beta, order = head.mu[rule].tolist(), head.beta[rule].tolist(), telling_features(head, rule)
    parts = [
        f"f{j} is near {mu[j]:z.2f} (± {beta[j] ** -0.5:.2f})" if beta[j] else f"f{j} is anything"
        for j in order[:clauses]
    ]
    if len(order) > clauses:
        parts.append(f"{len(order) - clauses} more clauses hold")
    consequent = f"the class is {name}, if no other class's rule fires more"
    if isinstance(head, WeightedRules):
        consequent += f" (log weight {head.log_weight[rule]:.2f})"
    return "IF   " + "\nAND  ".join(parts) + f"\nTHEN {consequent}"


@torch.no_grad()
def exciting_images(features: Rows, n_images: int, count: int) -> Tensor:
    """The rows of the images that excite each feature most, strongest first: [features, count].

    -1 stands for no image, where too few lift the feature above its least value.
    """
    values, rows, least = [], [], []
    for block in torch.arange(n_images).split(BLOCK):
        x = features[block].cpu()
        top = x.topk(min(count, len(x)), dim=0)
        values.append(top.values)
        rows.append(block[top.indices])
        least.append(x.amin(dim=0))
    top = torch.cat(values).topk(min(count, n_images), dim=0)
    return torch.cat(rows).gather(0, top.indices).masked_fill(top.values <= torch.stack(least).amin(dim=0), -1).T


@torch.no_grad()
def contest(head: RuleHead, x: Tensor, rule: int, rival: int) -> tuple[pd.DataFrame, float | None]:
    """Why one rule's score beats another's, for the features `x` of one image.

    Gives each clause's part of the gap, largest in size first, and the part of the rules' weights if they have any.
    """
    table = {
        "value": x.cpu(),
        "centre": head.mu[rule].cpu(),
        "rival_centre": head.mu[rival].cpu(),
        "contribution": head.clauses(x, rule) - head.clauses(x, rival),
    }
    clauses = pd.DataFrame({name: column.detach().numpy() for name, column in table.items()}).rename_axis("feature")
    weights = float(head.log_weight[rule] - head.log_weight[rival]) if isinstance(head, WeightedRules) else None
    return clauses.sort_values("contribution", key=abs, ascending=False, kind="stable"), weights
