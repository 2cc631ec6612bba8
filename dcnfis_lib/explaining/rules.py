"""The rule base as people read it: clusters and medoids (Algorithm 2), IF-THEN forms (Eq. 8), and decisions."""

from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..models.heads import FuzzyHead, RuleHead
from .medoids import medoid

BLOCK = 8192  # images at a time, so that a million images and a thousand rules never meet in one tensor


class Rows(Protocol):
    """Features [images, features], which may be on disk. A row of NaN is an image that could not be read."""

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


@torch.no_grad()
def clusters(head: RuleHead, features: Rows, labels: np.ndarray) -> pd.DataFrame:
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
        "purity": pd.Series(won // head.rules_per_class == labels[readable]).groupby(won).mean(),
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
    """Eq. 8 for one rule. A clause gives the centre of its Gaussian and its width, 1 / sqrt(beta)."""
    mu, beta, order = head.mu[rule].tolist(), head.beta[rule].tolist(), telling_features(head, rule)
    parts = [
        f"f{j} is near {mu[j]:.2f} (± {beta[j] ** -0.5:.2f})" if beta[j] else f"f{j} is anything"
        for j in order[:clauses]
    ]
    if len(order) > clauses:
        parts.append(f"{len(order) - clauses} more clauses hold")
    consequent = f"the class is {name}, if no other class's rule fires more"
    if isinstance(head, FuzzyHead):
        zeta = f"ζ{rule} = ω{rule} + W{rule}·x {head.bias[rule]:+.2f}"
        consequent = f"log P({name} | x) = ζ{rule} - log Σ exp(ζ), where {zeta}"
    return "IF   " + "\nAND  ".join(parts) + f"\nTHEN {consequent}"


@torch.no_grad()
def exciting_images(features: Rows, n_images: int, count: int) -> Tensor:
    """The rows of the images that excite each feature most, strongest first: [features, count].

    -1 stands for no image, where too few lift the feature above its least value.
    """
    values, rows, least = [], [], []
    for block in torch.arange(n_images).split(BLOCK):
        x = features[block].cpu()
        top = x.nan_to_num(-torch.inf).topk(min(count, len(x)), dim=0)
        values.append(top.values)
        rows.append(block[top.indices])
        least.append(x.nan_to_num(torch.inf).amin(dim=0))
    top = torch.cat(values).topk(min(count, n_images), dim=0)
    return torch.cat(rows).gather(0, top.indices).masked_fill(top.values <= torch.stack(least).amin(dim=0), -1).T


@torch.no_grad()
def contest(head: RuleHead, x: Tensor, rule: int, rival: int) -> tuple[pd.DataFrame, float | None]:
    """Why one rule's score beats another's, for the features `x` of one image.

    Gives each clause's part of the gap, largest in size first, and the linear term's part if the head has one.
    """
    table = {
        "value": x.cpu(),
        "centre": head.mu[rule].cpu(),
        "rival_centre": head.mu[rival].cpu(),
        "contribution": head.clauses(x, rule) - head.clauses(x, rival),
    }
    clauses = pd.DataFrame({name: column.detach().numpy() for name, column in table.items()}).rename_axis("feature")
    linear = None
    if isinstance(head, FuzzyHead):
        terms = head.weight.cpu().double() @ x.cpu().double() + head.bias.cpu().double()
        linear = float(terms[rule] - terms[rival])
    return clauses.sort_values("contribution", key=abs, ascending=False, kind="stable"), linear
