"""The convolutional bases of Table I. Each maps images [batch, channels, height, width] to [batch, features]."""

from torch import Tensor, nn

from . import winograd
from .heads import glorot


def lenet(channels: int, height: int, width: int) -> nn.Module:
    """LeNet-5 up to its 120 units."""
    rows, columns = (height - 12) // 4, (width - 12) // 4
    base = nn.Sequential(
        *(nn.Conv2d(channels, 6, 5), nn.ReLU(inplace=True), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(inplace=True), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(16 * rows * columns, 120), nn.ReLU()),
    )
    glorot(base)
    return base


def resnet_v2(channels: int, depth: int) -> nn.Module:
    """Pre-activation bottlenecks (He et al., 2016) at the widths that the DCNFIS authors used; depth is 9n + 2."""
    layers: list[nn.Module] = [Conv(channels, 16, 3), *_activation(16)]
    width = 16
    for inner, outer, stride in (16, 64, 1), (64, 128, 2), (128, 256, 2):
        for block in range((depth - 2) // 9):
            step = stride if block == 0 else 1
            branch = nn.Sequential(
                *(_activation(width) if width > 16 else []),  # the stem has just activated the first block's input
                Conv(width, inner, 1, step),
                *_activation(inner),
                Conv(inner, inner, 3),
                *_activation(inner),
                Conv(inner, outer, 1),
            )
            layers.append(Residual(branch, Conv(width, outer, 1, step) if block == 0 else nn.Identity()))
            width = outer
    return _pooled(layers, width)


def wide_resnet(channels: int, depth: int, widen: int) -> nn.Module:
    """WRN-depth-widen (Zagoruyko and Komodakis, 2016), without dropout; depth is 6n + 4."""
    layers: list[nn.Module] = [Conv(channels, 16, 3, bias=False)]
    width = 16
    for outer, stride in (16 * widen, 1), (32 * widen, 2), (64 * widen, 2):
        for block in range((depth - 4) // 6):
            first = Conv(width, outer, 3, stride if block == 0 else 1, bias=False)
            branch = [first, *_activation(outer), Conv(outer, outer, 3, bias=False)]
            if block == 0:  # the projection shares the block's activation
                projection = Conv(width, outer, 1, stride, bias=False)
                layers += [*_activation(width), Residual(nn.Sequential(*branch), projection)]
            else:
                layers.append(Residual(nn.Sequential(*_activation(width), *branch), nn.Identity()))
            width = outer
    return _pooled(layers, width)


class Conv(nn.Conv2d):
    """A same-size convolution whose output only ever reaches batch norm. Evaluation is nn.Conv2d's own.

    In training, batch norm subtracts the bias again, so its gradient is zero and is not computed.
    """

    def __init__(self, in_channels: int, out_channels: int, side: int, stride: int = 1, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, side, stride, padding=side // 2, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        bias = None if self.bias is None else self.bias.detach()
        if self.kernel_size == (3, 3) and self.stride == (1, 1) and winograd.pays(x):
            y = winograd.winograd(x, self.weight)
            return y if bias is None else y.add_(bias[:, None, None])
        return self._conv_forward(x, self.weight, bias)


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x))


class GlobalAverage(nn.Module):
    """Unlike nn.AdaptiveAvgPool2d, this hands back a channels-last gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).mean(dim=(1, 2))


def _activation(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def _pooled(layers: list[nn.Module], width: int) -> nn.Module:
    base = nn.Sequential(*layers, *_activation(width), GlobalAverage())
    for layer in base.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return base
