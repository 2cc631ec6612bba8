"""FRNN's layer: a convolution with the minimum in place of the product, and the maximum in place of the sum."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

Size = int | tuple[int, int]


class MaxMinConv2d(nn.Module):
    """The maximum, over all input channels and the window, of min(input, weight). There is no bias.

    Ties: of equal taps, the first in the order (channel, row, column) takes the whole gradient. It goes to that
    tap's input if the input is below the weight, and otherwise to the weight. Padding is zeros.

    It maps [batch, in_channels, height, width] to [batch, out_channels, rows, columns]. `kernel_size`, `stride` and
    `padding` are as in nn.Conv2d. Call `constrain()` after each optimiser step to keep the weights in [0, 1]:
    `constraint` is "rescale" for the FRNN paper's Eq. 1, or "clip".

    >>> layer = MaxMinConv2d(in_channels=1, out_channels=4, kernel_size=3)
    >>> layer(torch.rand(2, 1, 8, 8)).shape
    torch.Size([2, 4, 6, 6])
    >>> layer.constrain()
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        constraint: str = "rescale",
    ) -> None:
        super().__init__()
        _pair("in_channels and out_channels", (in_channels, out_channels), 1)
        if constraint not in ("rescale", "clip"):
            raise ValueError(f"constraint must be 'rescale' or 'clip', not {constraint!r}.")
        self.stride, self.padding = _pair("stride", stride, 1), _pair("padding", padding, 0)
        self.constraint = constraint
        self.weight = nn.Parameter(torch.rand(out_channels, in_channels, *_pair("kernel_size", kernel_size, 1)))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 3:
            return self.forward(x[None])[0]
        _, channels, rows, columns = self.weight.shape
        if x.ndim != 4 or x.shape[1] != channels or not x.is_floating_point():
            raise ValueError(f"This layer takes floats [batch, {channels}, h, w], not {x.dtype} {list(x.shape)}.")
        if any(self.padding):
            x = nn.functional.pad(x, (self.padding[1], self.padding[1], self.padding[0], self.padding[0]))
        if x.shape[2] < rows or x.shape[3] < columns:
            raise ValueError(f"A {rows}x{columns} window does not fit in {x.shape[2]}x{x.shape[3]} pixels.")
        dtype, step = torch.promote_types(x.dtype, self.weight.dtype), math.gcd(*self.stride)
        y = MaxMin.apply(x.to(dtype).contiguous(), self.weight.to(dtype).contiguous(), step)
        return y[:, :, :: self.stride[0] // step, :: self.stride[1] // step]

    @torch.no_grad()
    def constrain(self) -> None:
        """Eq. 1 for each output filter, or clipping. Eq. 1 is 0/0 for a constant filter, which is clipped instead."""
        if self.constraint == "rescale":
            low, high = self.weight.amin((1, 2, 3), keepdim=True), self.weight.amax((1, 2, 3), keepdim=True)
            self.weight.copy_(torch.where(high > low, (self.weight - low) / (high - low), self.weight))
        self.weight.clamp_(0, 1)

    def extra_repr(self) -> str:
        out_channels, in_channels, *window = self.weight.shape
        options = f"stride={self.stride}, padding={self.padding}, constraint={self.constraint!r}"
        return f"{in_channels}, {out_channels}, {tuple(window)}, {options}"


class MaxMin(torch.autograd.Function):
    """Keeps only the winning tap of each output. No tensor is larger than the input or the output."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, step: int) -> Tensor:
        context.compiled, context.step = _compiles(x, weight), step
        height, width = ((x.shape[axis] - weight.shape[axis]) // step + 1 for axis in (2, 3))
        y = x.new_empty(x.shape[0], len(weight), height, width)
        winners = torch.empty_like(y, dtype=torch.int32)
        if context.compiled:
            from . import maxmin_cpu

            maxmin_cpu.forward(x, weight, step, y, winners)
        else:
            _forward(x, weight, step, y, winners)
        context.save_for_backward(x, weight, winners)
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, g: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, winners = context.saved_tensors
        places = torch.arange(x.shape[1:].numel(), device=x.device).view(x.shape[1:])
        offsets = places[:, : weight.shape[2], : weight.shape[3]].contiguous().flatten()  # of taps from their corner
        if context.compiled:
            from . import maxmin_cpu

            return *maxmin_cpu.backward(x, weight, context.step, winners, offsets, g.contiguous()), None
        return *_backward(x, weight, context.step, winners, offsets, g), None


def _compiles(x: Tensor, weight: Tensor) -> bool:
    """The compiled loops would drop a NaN, where PyTorch's operations pass it on."""
    return (
        not torch.compiler.is_exporting()
        and x.is_cpu
        and x.dtype in (torch.float32, torch.float64)
        and not (x.sum() + weight.sum()).isnan()
    )


def _forward(x: Tensor, weight: Tensor, step: int, y: Tensor, winners: Tensor) -> None:
    """For any device: one tap at a time."""
    y.fill_(-torch.inf)
    winners.zero_()
    for tap, (channel, row, column) in enumerate(itertools.product(*map(range, weight.shape[1:]))):
        inputs = x[:, channel, None, row::step, column::step][..., : y.shape[2], : y.shape[3]]
        value = torch.minimum(inputs, weight[:, channel, row, column, None, None])
        winners.masked_fill_(value > y, tap)
        torch.maximum(y, value, out=y)


def _backward(
    x: Tensor, weight: Tensor, step: int, winners: Tensor, offsets: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    filters, rows, columns = (torch.arange(size, device=x.device) for size in winners.shape[1:])
    places = (offsets[winners] + step * (rows[:, None] * x.shape[3] + columns)).flatten(1)
    taps = (winners + weight[0].numel() * filters[:, None, None]).flatten(1)
    to_input, g = x.flatten(1).gather(1, places) < weight.flatten()[taps], g.flatten(1)
    by_x = torch.zeros_like(x).flatten(1).scatter_add_(1, places, g * to_input)
    total = torch.promote_types(weight.dtype, torch.float32)  # half precision would lose so long a sum
    by_weight = g.new_zeros(weight.numel(), dtype=total)
    by_weight.scatter_add_(0, taps.flatten(), (g * ~to_input).flatten().to(total))
    return by_x.view_as(x), by_weight.view_as(weight).to(weight.dtype)


def _pair(name: str, size: Size, least: int) -> tuple[int, int]:
    pair = tuple(size) if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    if not all(type(value) is int and value >= least for value in pair):
        raise ValueError(f"{name} must be whole numbers of at least {least}, not {size!r}.")
    return pair  # type: ignore[return-value]
