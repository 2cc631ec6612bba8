"""Augmentation of a whole batch at once, on its device."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .. import checks

DRAWS = 5  # uniform numbers that each image needs
FILLS = ("nearest", "reflect")


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    flip: bool = False  # mirror half of the images left to right
    shift: float = 0.0  # up to this share of the side, along each axis
    rotate: float = 0.0  # up to this share of a full turn, either way
    zoom: tuple[float, float] = (0.0, 0.0)  # range of the change in the field of view: negative zooms in
    subpixel: bool = False  # shift by fractions of a pixel too, which blurs; rotating or zooming implies it
    fill: str = "nearest"  # what appears beyond the edge

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):  # records are JSON
                object.__setattr__(self, name, value.item())
        checks.flag("flip", self.flip)
        checks.flag("subpixel", self.subpixel)
        checks.within("shift", self.shift, 0, 0.5)
        checks.within("rotate", self.rotate, 0, 0.5)
        checks.one_of("fill", self.fill, FILLS)
        if not isinstance(self.zoom, tuple | list) or len(self.zoom) != 2:
            raise ValueError(f"zoom must be a pair such as (-0.15, -0.05), not {self.zoom!r}.")
        for end in self.zoom:
            checks.within("zoom", end, -0.9, 1)
        object.__setattr__(self, "zoom", tuple(self.zoom))

    @property
    def augments(self) -> bool:
        return bool(self.flip or self.shift or self.rotate or any(self.zoom))

    def augment(self, images: Tensor, draws: Tensor) -> Tensor:
        """Transform images [batch, channels, height, width] as chosen by `draws` [batch, DRAWS] in [0, 1)."""
        if not self.augments:
            return images
        draws = draws.to(images.device)
        if self.subpixel or self.rotate or any(self.zoom):
            return self._resample(images, draws)
        return self._move(images, draws)

    def _move(self, images: Tensor, draws: Tensor) -> Tensor:
        batch, channels, height, width = images.shape

        def sources(side: int, draw: Tensor) -> Tensor:
            most = round(self.shift * side)
            places = torch.arange(side, device=images.device) + (draw[:, None] * (2 * most + 1)).long() - most
            if self.fill == "reflect":
                places = torch.where(places < 0, -1 - places, torch.minimum(places, 2 * side - 1 - places))
            return places.clamp(0, side - 1)

        rows, columns = sources(height, draws[:, 1]), sources(width, draws[:, 2])
        if self.flip:
            columns = torch.where(draws[:, :1] < 0.5, columns.flip(1), columns)
        places = (rows[:, :, None] * width + columns[:, None, :]).view(batch, 1, -1).expand(-1, channels, -1)
        return images.flatten(2).gather(2, places).view(images.shape)

    def _resample(self, images: Tensor, draws: Tensor) -> Tensor:
        mirror, down, across, turn, scale = draws.unbind(dim=1)
        angle = (2 * turn - 1) * self.rotate * 2 * math.pi
        view = 1 + self.zoom[0] + scale * (self.zoom[1] - self.zoom[0])
        sign = torch.where(mirror < 0.5, -1, 1) if self.flip else 1
        cos, sin, aspect = view * angle.cos(), view * angle.sin(), images.shape[2] / images.shape[3]
        x, y = ((2 * draw - 1) * 2 * self.shift for draw in (across, down))  # the grid spans 2, from -1 to 1
        theta = torch.stack([sign * cos, -sin * aspect, x, sign * sin / aspect, cos, y], dim=1).view(-1, 2, 3)
        grid = F.affine_grid(theta, list(images.shape), align_corners=False)
        if self.fill == "nearest":  # MPS has no "border" padding, and a clamped grid is the same thing
            grid = grid.clamp(-1, 1)
        return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
