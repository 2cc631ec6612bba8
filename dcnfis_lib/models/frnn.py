"""The bases of the FRNN paper's Table 1. A dense head is their defuzzification layer."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from .maxmin import MaxMinConv2d


class Threshold(nn.Module):
    """Passes memberships of 0.5 or more, and scales the rest by 0.15."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (x >= 0.5).to(x.dtype).clamp_(min=0.15)


class StandardisedFlatten(nn.BatchNorm2d):
    """Gives each map zero mean and unit variance, which lets the linear layer learn several times as fast.

    It has no parameters, and once trained is a fixed scale and shift that the linear layer could absorb. So it changes
    the path of training, and not what the network can compute.
    """

    def __init__(self, base: nn.Module) -> None:
        super().__init__(len(list(base.parameters())[-1]), affine=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).flatten(1)


def maxmin(maps: list[int], constraint: str, threshold: bool, channels: int, *_: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in zip([channels, *maps], maps, strict=False):
        layers += [MaxMinConv2d(before, after, 3, constraint=constraint), *[Threshold()] * threshold]
    return nn.Sequential(*layers, nn.Flatten())


def convolution(relu: bool, channels: int, *_: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, 8, 3, bias=False), *[nn.ReLU()] * relu, nn.Flatten())


def name(layers: int, constraint: str = "rescale", threshold: bool = False) -> str:
    return "maxmin" + "-2l" * (layers == 2) + "-clip" * (constraint == "clip") + "-threshold" * threshold


BASES: dict[str, Callable[[int, int, int], nn.Module]] = {
    "conv2d": partial(convolution, False),
    "conv2d-relu": partial(convolution, True),
} | {
    name(len(maps), constraint, threshold): partial(maxmin, maps, constraint, threshold)
    for maps in ([8], [8, 16])
    for constraint in ("rescale", "clip")
    for threshold in (False, True)
}
