"""The max-min layer's loops for a CPU. Numba compiles them on first use, in a few seconds."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba
import numpy as np
import torch
from numba import uint64
from torch import Tensor

Array = np.ndarray


def forward(x: Tensor, weight: Tensor, step: int, y: Tensor, winners: Tensor) -> None:
    """Fills `y` and `winners`."""
    loop = _forward_loop(weight.shape[2], weight.shape[3], step)
    planes, filters, values, taps = _arrays(x.flatten(2), weight, y, winners)
    _share(len(x), lambda part: loop(planes[part], x.shape[3], filters, values[part], taps[part]))


def backward(
    x: Tensor, weight: Tensor, step: int, winners: Tensor, offsets: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    by_x = torch.empty_like(x)
    inputs, filters, taps, gradients, outputs = _arrays(x.flatten(1), weight.flatten(1), winners, g, by_x.flatten(1))
    layout = offsets.numpy().astype(np.uint64), x.shape[3], step
    parts = _share(
        len(x), lambda part: _backward_loop(inputs[part], filters, *layout, taps[part], gradients[part], outputs[part])
    )
    return by_x, torch.from_numpy(np.sum(parts, axis=0)).to(weight.dtype).view_as(weight)


@cache
def _forward_loop(rows: int, columns: int, step: int) -> Callable[..., None]:
    """The window is a constant here, so its loops unroll and the loop over positions becomes vector instructions.

    An image is one long line: windows that wrap round its edge are computed and dropped. Indices are unsigned,
    since a check for negative ones would stop the vectoriser.
    """

    @numba.njit(nogil=True)
    def loop(x: Array, width: int, weight: Array, y: Array, winners: Array) -> None:
        length = (y.shape[2] - 1) * width + y.shape[3]
        best, winner = np.empty(length, x.dtype), np.empty(length, np.int32)
        for image in range(len(x)):
            for out in range(len(weight)):
                best[:], winner[:] = -np.inf, 0
                for channel in range(x.shape[1]):
                    fold(x[image, channel], width, weight[out, channel], channel * rows * columns, best, winner)
                for i in range(y.shape[2]):
                    for j in range(y.shape[3]):
                        y[image, out, i, j] = best[uint64(i * width + j)]
                    for j in range(y.shape[3]):
                        winners[image, out, i, j] = winner[uint64(i * width + j)]

    @numba.njit(nogil=True)
    def fold(plane: Array, width: int, window: Array, first: int, best: Array, winner: Array) -> None:
        for place in range(len(best)):
            top, tap = best[place], winner[place]
            for i in range(rows):
                for j in range(columns):
                    pixel, limit = plane[uint64(step * place + i * width + j)], window[i, j]
                    value = pixel if pixel < limit else limit
                    tap = np.int32(first + i * columns + j) if value > top else tap
                    top = value if value > top else top
            best[place], winner[place] = top, tap

    return loop


@numba.njit(nogil=True)
def _backward_loop(
    x: Array, weight: Array, offsets: Array, width: int, step: int, winners: Array, g: Array, by_x: Array
) -> Array:
    """Fills `by_x`, and returns the weights' gradient."""
    by_weight, pixels, taps = np.zeros(weight.shape), uint64(x.shape[1]), weight.shape[1]
    sums = np.empty(x.shape[1] + taps, x.dtype)  # the image's gradient, then one filter's: one store, and no branch
    targets = np.empty(g.shape[2:], np.uint32)
    for image in range(len(x)):
        sums[:] = 0
        for out in range(len(weight)):
            for i in range(g.shape[2]):
                for j in range(g.shape[3]):
                    tap = uint64(winners[image, out, i, j])
                    place = offsets[tap] + uint64(step * (i * width + j))
                    to_input = uint64(x[image, place] < weight[out, tap])
                    targets[i, j] = pixels + tap + to_input * (place - pixels - tap)
            for i in range(g.shape[2]):
                for j in range(g.shape[3]):
                    sums[targets[i, j]] += g[image, out, i, j]
            for k in range(taps):
                by_weight[out, k] += sums[x.shape[1] + k]
                sums[x.shape[1] + k] = 0
        for k in range(x.shape[1]):
            by_x[image, k] = sums[k]
    return by_weight


def _arrays(*tensors: Tensor) -> list[Array]:
    return [tensor.detach().numpy() for tensor in tensors]


def _share(images: int, work: Callable[[slice], Array | None]) -> list:
    """Splits the batch between as many threads as PyTorch may use."""
    size = max(-(-images // torch.get_num_threads()), 1)
    others = [slice(start, start + size) for start in range(size, images, size)]
    with ThreadPoolExecutor(len(others) or 1) as pool:
        pending = pool.map(work, others)
        return [work(slice(size)), *pending]
