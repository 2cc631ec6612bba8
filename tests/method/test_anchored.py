import pytest
import torch

import dcnfis_lib as dc


@pytest.mark.parametrize("rules", [1, 3])
def test_a_class_scores_its_strongest_rule_and_nothing_else(rules):
    head, x = dc.AnchoredHead(5, 4, rules).double(), torch.randn(9, 5, dtype=torch.float64)
    for parameter in head.parameters():
        parameter.data.normal_()
    omega = (-0.5 * head.beta * (x[:, None] - head.mu) ** 2).sum(dim=2)
    torch.testing.assert_close(head.firing(x), omega)
    torch.testing.assert_close(head(x), torch.stack([part.amax(dim=1) for part in omega.split(rules, dim=1)], dim=1))


def test_in_a_plain_loop_the_centres_find_the_modes_of_their_classes():
    modes = torch.tensor([[0.0, 0], [6, 6], [0, 6], [6, 0]])  # no single rule for each class could do it
    x, labels = modes.repeat_interleave(50, dim=0) + 0.3 * torch.randn(200, 2), torch.arange(200) // 100
    head = dc.AnchoredHead(2, 2, rules_per_class=2)
    head.start(x, labels)
    head.mu.data += 1
    optimiser = torch.optim.Adam(head.parameters(), 0.02)
    for _ in range(200):
        optimiser.zero_grad()
        (torch.nn.functional.cross_entropy(head(x), labels) + head.penalty(x, labels).mean()).backward()
        optimiser.step()
    assert torch.equal(head(x).argmax(dim=1), labels) and torch.cdist(modes, head.mu).amin(dim=1).max() < 0.4


def test_the_penalty_survives_dead_features_and_autocast():
    head, x = dc.AnchoredHead(4, 2), torch.zeros(3, 4, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        head.penalty(x, torch.tensor([0, 1, 1])).sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, head.mu, head.log_beta))


@pytest.mark.parametrize("pooled, ratio", [(True, (15, 35)), (False, (1.2, 4))])
def test_clauses_take_the_relative_widths_of_the_data_down_to_their_floor(pooled, ratio):
    """Half of the features vary a fifth as much as the rest, so their precision is 25 times as high."""
    x = 2 + torch.randn(400, 64) * torch.tensor([0.2, 1]).repeat_interleave(32)
    head = dc.AnchoredHead(64, 1, pooled=pooled)
    optimiser = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(200):
        optimiser.zero_grad()
        head.penalty(x, torch.zeros(400, dtype=torch.long)).mean().backward()
        optimiser.step()
    assert ratio[0] < head.beta[0, :32].mean() / head.beta[0, 32:].mean() < ratio[1]
    torch.testing.assert_close(head.mu[0], x.mean(dim=0), atol=0.02, rtol=0)


def unequal_classes(images):
    """A tight class and a loose one, under rules of one width, and foreign points just outside the tight one."""
    labels, head = torch.arange(2 * images) % 2, dc.AnchoredHead(16, 2, pooled=True)
    x = 3.0 * labels[:, None] + torch.randn(2 * images, 16) * torch.tensor([0.1, 1])[labels, None]
    head.start(x, labels)
    return head, x, labels, 0.5 * torch.randn(200, 16)


def test_settling_gives_rules_their_images_widths_on_one_scale():
    head, x, labels, foreign = unequal_classes(500)
    before = head(x).amax(dim=1)
    assert (head(foreign).amax(dim=1) < before.quantile(0.05)).sum() == 0
    assert head.settle(x, labels)
    after = head(x).amax(dim=1)
    assert torch.equal(head(x).argmax(dim=1), labels) and (head(foreign).amax(dim=1) < after.quantile(0.05)).all()
    variances = torch.stack([x[labels == label].var(dim=0) for label in (0, 1)])
    scales = head.beta.detach() * (variances + 0.005 * variances.mean())
    torch.testing.assert_close(scales, torch.full_like(scales, -before.mean().item() / 8), rtol=0.05, atol=0)


@pytest.mark.parametrize("images, constant", [(15, False), (50, True)])
def test_settling_leaves_the_rules_alone_where_the_images_give_no_widths(images, constant):
    head, x, labels, _ = unequal_classes(images)
    centres = head.mu.clone()
    assert not head.settle(centres.detach().round()[labels] if constant else x, labels)
    assert torch.equal(head.mu, centres) and not head.log_beta.any()


def test_an_idle_rule_does_not_keep_the_others_from_settling():
    one, x, labels, foreign = unequal_classes(500)
    head = dc.AnchoredHead(16, 2, rules_per_class=2, pooled=True)
    head.mu.data.fill_(50)[::2] = one.mu.data
    assert head.settle(x.half(), labels)
    assert head(foreign).max() < head(x).amax(dim=1).quantile(0.05) and (head.mu[1::2] - 50).abs().max() < 1e-3
