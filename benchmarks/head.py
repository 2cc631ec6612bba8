"""The fuzzy head at ImageNet's size, against its literal form and against nn.Linear."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from dcnfis_lib import FuzzyHead

from .measuring import medians, verdict

BATCH, RULES, FEATURES = 64, 1000, 2048


def run(device: torch.device) -> Iterator[str]:
    head, linear = FuzzyHead(FEATURES, RULES).to(device), nn.Linear(FEATURES, RULES).to(device)
    x, labels = torch.rand(BATCH, FEATURES, device=device, requires_grad=True), torch.arange(BATCH, device=device)

    def literal(x: Tensor) -> Tensor:
        return (-0.5 * head.beta * (x[:, None] - head.mu) ** 2).sum(dim=2) + x @ head.weight.T + head.bias

    def both_passes(forward: Callable[[Tensor], Tensor], owner: nn.Module) -> Callable[[], object]:
        return lambda: torch.autograd.grad(nn.functional.cross_entropy(forward(x), labels), [x, *owner.parameters()])

    (slow,) = medians([both_passes(literal, head)], rounds=5)
    ours, dense = medians([both_passes(head, head), both_passes(linear, linear)], rounds=100)
    yield f"forward and backward {ours * 1e3:.1f} ms; literal form {slow * 1e3:.0f} ms; nn.Linear {dense * 1e3:.1f} ms"
    yield f"{slow / ours:.0f} times as fast as the literal form (target 50: {verdict(slow / ours >= 50)})"
    yield f"{ours / dense:.1f} times the cost of nn.Linear (target 4: {verdict(ours / dense <= 4)})"
