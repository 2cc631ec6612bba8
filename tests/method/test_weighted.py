import pytest
import torch

import dcnfis_lib as dc
from dcnfis_lib.heads import WeightedRules, common_term


def zeta(head, x):
    """Eq. 2-4, literally."""
    mu, beta, weight, bias = (part.double() for part in (head.mu, head.beta, head.weight, head.bias))
    return (-0.5 * beta * (x[:, None] - mu) ** 2).sum(dim=2) + x @ weight.T + bias


@pytest.mark.parametrize("seed", range(20))
def test_every_probability_is_unchanged(seed):
    """At any scale, with clauses of no width, a dead feature, and a class without images."""
    torch.manual_seed(seed)
    classes, features, scale = 2 + seed % 5, 2 + 7 * seed, 10.0 ** (seed % 4 - 2)
    head = dc.FuzzyHead(features, classes)
    for parameter in head.parameters():
        parameter.data = torch.randn_like(parameter) / features**0.5
    head.beta.data[:, 1] = 0
    x, means = scale * torch.randn(50, features).double(), scale * torch.randn(classes, features)
    x[:, 0], means[:, 0], means[-1] = 0, 0, torch.nan
    rules = WeightedRules(head, common_term(head, means, x.var(dim=0)))
    literal = rules.log_weight - 0.5 * (rules.beta * (x[:, None] - rules.mu) ** 2).sum(dim=2)
    assert (rules.beta > 0).all() and rules.log_weight.max() == 0
    for scores in literal, rules.firing(x):
        torch.testing.assert_close(scores.softmax(dim=1), zeta(head, x).softmax(dim=1), atol=1e-6, rtol=0)


def test_centres_that_were_moved_away_are_found_again():
    head, means = dc.FuzzyHead(6, 4), torch.randn(4, 6)
    head.mu.data = 5 * torch.randn(4, 6)
    head.weight.data = means - head.mu.data + torch.randn(6)
    torch.testing.assert_close(
        WeightedRules(head, common_term(head, means, torch.ones(6))).mu.float(), means, atol=0.02, rtol=0
    )
