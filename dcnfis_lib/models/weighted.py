"""The paper's head, rewritten exactly as weighted Gaussian rules with no linear term. Notebook 09 derives it."""

import torch
from torch import Tensor, nn

from .heads import FuzzyHead, RuleHead

PRECISIONS = torch.logspace(-3, 1, 25)  # tried for each feature's widest clause, in units of 1 / its variance


class WeightedRules(RuleHead):
    """Rules whose firing, log_weight + omega, gives the same probabilities as a FuzzyHead's zeta.

    `common` is [2, features]: the a and c of a term -a x^2 / 2 + c x that every class gets, and softmax ignores.
    Any a that leaves all of beta + a positive will do. The rules are held in float64 on the CPU.
    """

    @torch.no_grad()
    def __init__(self, head: FuzzyHead, common: Tensor) -> None:
        super().__init__(head.mu.shape[1], len(head.mu))
        mu, beta, weight, bias = (tensor.cpu().double() for tensor in (head.mu, head.beta, head.weight, head.bias))
        a, c = common
        centres = (beta * mu + weight + c) / (beta + a)
        log_weight = bias + 0.5 * ((beta + a) * centres**2 - beta * mu**2).sum(dim=1)
        self.mu, self.beta, self.log_weight = (
            nn.Parameter(tensor, requires_grad=False) for tensor in (centres, beta + a, log_weight - log_weight.max())
        )

    def firing(self, x: Tensor) -> Tensor:
        return self._scores(x.cpu(), bias=self.log_weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.firing(x)


@torch.no_grad()
def common_term(head: FuzzyHead, means: Tensor, variance: Tensor) -> Tensor:
    """The `common` that puts the rules' centres nearest to `means` [classes, features], by least squares.

    A class whose mean is NaN is left out. `variance` [features] sets the range of widths that is searched.
    """
    known = ~means[:, 0].isnan().cpu()
    mu, beta, weight, means, variance = (t.cpu().double() for t in (head.mu, head.beta, head.weight, means, variance))
    variance = variance + 1e-3 * variance.mean() + 1e-12  # a dead feature has none
    slopes, terms, errors = (beta * mu + weight)[known], [], []
    for precision in PRECISIONS:
        a = precision / variance - beta.amin(dim=0)
        squares = 1 / (beta + a)[known]  # of the widths
        c = ((means[known] - slopes * squares) * squares).sum(dim=0) / squares.square().sum(dim=0)
        terms.append(torch.stack([a, c]))
        errors.append(((slopes + c) * squares - means[known]).square().sum(dim=0))
    return torch.stack(terms).gather(0, torch.stack(errors).argmin(dim=0).expand(1, 2, -1))[0]
