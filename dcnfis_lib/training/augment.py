"""Augmentation of a whole batch at once, on its device."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from .settings import Settings

DRAWS = 5  # uniform numbers that each image needs


def augment(images: Tensor, settings: Settings, draws: Tensor) -> Tensor:
    """Transform images [batch, channels, height, width] as chosen by `draws` [batch, DRAWS] in [0, 1)."""
    if not settings.augments:
        return images
    if settings.subpixel or settings.rotate or any(settings.zoom):
        return _resample(images, settings, draws)
    return _move(images, settings, draws)


def _move(images: Tensor, settings: Settings, draws: Tensor) -> Tensor:
    batch, channels, height, width = images.shape

    def sources(side: int, draw: Tensor) -> Tensor:
        most = round(settings.shift * side)
        places = torch.arange(side, device=images.device) + (draw[:, None] * (2 * most + 1)).long() - most
        if settings.fill == "reflect":
            places = torch.where(places < 0, -1 - places, torch.minimum(places, 2 * side - 1 - places))
        return places.clamp(0, side - 1)

    rows, columns = sources(height, draws[:, 1]), sources(width, draws[:, 2])
    if settings.flip:
        columns = torch.where(draws[:, :1] < 0.5, columns.flip(1), columns)
    places = (rows[:, :, None] * width + columns[:, None, :]).view(batch, 1, -1).expand(-1, channels, -1)
    return images.flatten(2).gather(2, places).view(images.shape)


def _resample(images: Tensor, settings: Settings, draws: Tensor) -> Tensor:
    mirror, down, across, turn, scale = draws.unbind(dim=1)
    angle = (2 * turn - 1) * settings.rotate * 2 * math.pi
    view = 1 + settings.zoom[0] + scale * (settings.zoom[1] - settings.zoom[0])
    sign = torch.where(mirror < 0.5, -1, 1) if settings.flip else 1
    cos, sin, aspect = view * angle.cos(), view * angle.sin(), images.shape[2] / images.shape[3]
    x, y = ((2 * draw - 1) * 2 * settings.shift for draw in (across, down))  # the grid spans 2, from -1 to 1
    theta = torch.stack([sign * cos, -sin * aspect, x, sign * sin / aspect, cos, y], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    if settings.fill == "nearest":  # MPS has no "border" padding, and a clamped grid is the same thing
        grid = grid.clamp(-1, 1)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
