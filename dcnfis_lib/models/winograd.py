"""A 3x3 convolution that trains faster on CPUs, where float32 arithmetic is the limit.

Winograd's algorithm evaluates a tile and a kernel as polynomials at a few points, multiplies there, and
interpolates back: 81 products for a 7x7 tile instead of 441. Every step is a matrix product, so autograd
supplies the backward pass. The relative error is about 5e-5, a hundredth of bfloat16's.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

POINTS = (0, 1, -1, 2, -2, 0.5, -0.5, -0.25)  # and infinity; small and reciprocal points round least
TILES = {7: 7, 14: 7, 8: 4, 16: 4}  # side of the feature map: side of a tile. Larger maps gain nothing.


def pays(x: Tensor) -> bool:
    """Whether `winograd` beats the direct convolution on this input."""
    plain_cpu = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain_cpu and x.shape[1] >= 64 and x.shape[2] == x.shape[3] and x.shape[2] in TILES


def winograd(x: Tensor, weight: Tensor) -> Tensor:
    """conv2d(x, weight, padding=1), for an input that `pays`."""
    batch, channels, side, _ = x.shape
    to_points, kernel_to_points, from_points = (torch.from_numpy(matrix) for matrix in _transforms(side))
    lines, groups = len(to_points), len(kernel_to_points)  # a group is one point in one row of tiles
    v = to_points @ x.permute(2, 3, 0, 1).reshape(side, -1)  # down the columns
    v = to_points.expand(lines, -1, -1) @ v.view(lines, side, -1)  # along the rows
    u = kernel_to_points @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    y = v.view(groups, -1, channels) @ u.view(groups, channels, -1)  # [groups, tiles in a row * batch, out]
    y = from_points @ (from_points.expand(lines, -1, -1) @ y.view(lines, lines, -1)).view(lines, -1)
    return y.view(side, side, batch, -1).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


@cache
def _transforms(side: int) -> list[np.ndarray]:
    """The three transforms along one axis, with the tiling and the zero padding folded in."""
    tile = TILES[side]
    n, tiles = tile + 2, side // tile

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[: n - 1], terms, increasing=True), np.eye(terms)[-1]])

    to_points, from_points = np.zeros((n, tiles, side + 2)), np.zeros((side, n, tiles))
    for t in range(tiles):
        to_points[:, t, t * tile : t * tile + n] = np.linalg.inv(evaluate(n)).T
        from_points[t * tile : (t + 1) * tile, :, t] = evaluate(tile).T
    kernel_to_points = np.kron(evaluate(3).repeat(tiles, axis=0), evaluate(3))  # repeating spares a transposition
    matrices = to_points[..., 1:-1].reshape(-1, side), kernel_to_points, from_points.reshape(side, -1)
    return [np.ascontiguousarray(matrix, dtype=np.float32) for matrix in matrices]
