"""The max-min layer, against its literal form and against conv2d."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from dcnfis_lib import MaxMinConv2d

from .measuring import alone, medians, peak_megabytes, verdict

BATCH, CHANNELS, FILTERS, SIDE = 128, 8, 16, 30


def run(device: torch.device) -> Iterator[str]:
    layer, conv = MaxMinConv2d(CHANNELS, FILTERS, 3).to(device), nn.Conv2d(CHANNELS, FILTERS, 3, bias=False).to(device)
    x = torch.rand(BATCH, CHANNELS, SIDE, SIDE, device=device, requires_grad=True)
    upstream = torch.rand_like(conv(x))

    def literal(x: Tensor) -> Tensor:
        taps = torch.minimum(nn.functional.unfold(x, 3)[:, None], layer.weight.flatten(1)[..., None])
        return taps.max(dim=2).values.view_as(upstream)

    def both_passes(forward: Callable[[Tensor], Tensor], weight: Tensor) -> Callable[[], object]:
        return lambda: torch.autograd.grad(forward(x), [x, weight], upstream)

    (slow,) = medians([both_passes(literal, layer.weight)], rounds=3)
    ours, dense = medians([both_passes(layer, layer.weight), both_passes(conv, conv.weight)], rounds=50)
    yield f"forward and backward {ours * 1e3:.1f} ms; literal form {slow * 1e3:.0f} ms; conv2d {dense * 1e3:.1f} ms"
    yield f"{slow / ours:.0f} times as fast as the literal form (target 50: {verdict(slow / ours >= 50)})"
    yield f"{ours / dense:.1f} times the cost of conv2d (target 3: {verdict(ours / dense <= 3)})"
    for batch in 1024, 4096:
        yield f"batch {batch} on the CPU: peak memory grows by {alone(_memory, batch):.1f} times the output"


def _memory(batch: int) -> float:
    layer, x = MaxMinConv2d(CHANNELS, FILTERS, 3), torch.rand(batch, CHANNELS, SIDE, SIDE, requires_grad=True)
    layer(x[:2].detach().requires_grad_()).sum().backward()  # compiles
    before = peak_megabytes()
    (y := layer(x)).sum().backward()
    return (peak_megabytes() - before) / (y.nbytes / 1e6)
