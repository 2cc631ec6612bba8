"""The rule base as people read it: each rule's cluster and medoid (Algorithm 2), and its IF-THEN form (Eq. 8)."""

from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..models.heads import FuzzyHead
from .medoids import medoid

BLOCK = 8192  # images at a time, so that a million images and a thousand rules never meet in one tensor


class Rows(Protocol):
    """Features [images, features], which may be on disk. A row of NaN is an image that could not be read."""

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


@torch.no_grad()
def clusters(head: FuzzyHead, features: Rows, labels: np.ndarray) -> pd.DataFrame:
    """One row for each rule, from the images that fire it most.

    images: how many do. purity: the share of them that belong to the rule's class. medoid: the row of the most
    central one, or missing where the rule wins no image. same_as: an earlier rule with the same antecedent.
    """
    winners = []
    for block in torch.arange(len(labels)).split(BLOCK):
        omega = head.firing(features[block])
        winners.append(omega.argmax(dim=1).masked_fill(omega[:, 0].isnan(), -1).cpu())
    readable = np.flatnonzero(torch.cat(winners).numpy() >= 0)
    antecedents = torch.cat([head.mu, head.beta], dim=1).cpu().numpy()
    _, first, inverse = np.unique(antecedents, axis=0, return_index=True, return_inverse=True)
    original, rules = first[inverse.ravel()], pd.RangeIndex(len(antecedents), name="rule")
    won = original[torch.cat(winners).numpy()[readable]]  # rounding must not split a cluster between identical rules
    members = {rule: readable[won == rule] for rule in np.unique(won).tolist()}
    central = {rule: rows[medoid(features[torch.from_numpy(rows)])] for rule, rows in members.items()}
    table = {
        "images": np.bincount(won, minlength=len(rules)),
        "purity": pd.Series(won == labels[readable]).groupby(won).mean(),
        "medoid": pd.Series(central, dtype="Int64"),
        "same_as": pd.Series(original, dtype="Int64").mask(original == rules),
    }
    return pd.DataFrame(table, index=rules)


@torch.no_grad()
def telling_features(head: FuzzyHead, rule: int) -> list[int]:
    """All features, those first whose clause most rejects the other rules' centres."""
    rejection = head.beta[rule] * (head.mu - head.mu[rule]).square().mean(dim=0)
    return rejection.argsort(descending=True, stable=True).tolist()


@torch.no_grad()
def if_then(head: FuzzyHead, rule: int, name: str, clauses: int) -> str:
    """Eq. 8 for one rule. A clause gives the centre of its Gaussian and its width, 1 / sqrt(beta)."""
    mu, beta, order = head.mu[rule].tolist(), head.beta[rule].tolist(), telling_features(head, rule)
    parts = [
        f"f{j} is near {mu[j]:.2f} (± {beta[j] ** -0.5:.2f})" if beta[j] else f"f{j} is anything"
        for j in order[:clauses]
    ]
    if len(order) > clauses:
        parts.append(f"{len(order) - clauses} more clauses hold")
    consequent = (
        f"log P({name} | x) = ζ{rule} - log Σ exp(ζ), where ζ{rule} = ω{rule} + W{rule}·x {head.bias[rule]:+.2f}"
    )
    return "IF   " + "\nAND  ".join(parts) + f"\nTHEN {consequent}"
