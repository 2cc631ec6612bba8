"""Batches of a split in a network's format: kept on the device when small, streamed from files when large."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .. import files
from .dataset import Split
from .images import Format, UnreadableImage

RESIDENT_BYTES = 2**29  # a split whose pixels take more than this is streamed
FEW = 1024  # images; up to this many are not worth worker processes, or a copy on disk
SCALES = 4  # of `detail`; the smallest images, of 16 pixels a side, have no more
SKIP = -100  # the label of an image that could not be read; cross-entropy ignores it


class Source(Protocol):
    """Where the training loop gets its inputs."""

    skipped: set[str]

    def batches(self, plan: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """(inputs, labels) on the device, for each tensor of row numbers in `plan`."""


class Images:
    """A Source of float images in [0, 1].

    A `forgiving` one survives a file that has become unreadable since the audit: it hands over a black image
    labelled SKIP, and notes the cause in `skipped`.
    """

    def __init__(self, split: Split, format: Format, device: torch.device, forgiving: bool = False) -> None:
        self.split, self.format, self.device, self.forgiving = split, format, device, forgiving
        self.skipped: set[str] = set()
        self.labels = torch.tensor(split.labels, device=device)
        self.pixels: Tensor | None = None
        if split.pixels is not None and format == Format(split.pixels.shape[3], *split.pixels.shape[1:3]):
            if split.pixels.nbytes <= RESIDENT_BYTES:
                self.pixels = torch.from_numpy(split.pixels).to(device)
        elif len(split) * math.prod(format.shape) <= RESIDENT_BYTES:
            self.pixels = torch.from_numpy(self._decoded()).to(device)

    def batches(self, plan: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        if self.pixels is None:
            yield from (
                (_scaled(pixels.to(self.device)), labels.to(self.device)) for pixels, labels in self._read(plan)
            )
            return
        for rows in plan:
            rows = rows.to(self.device)
            yield _scaled(self.pixels.index_select(0, rows)), self.labels[rows]

    def in_order(self, batch_size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        return self.batches(torch.arange(len(self.split)).split(batch_size or scoring_batch(self.format)))

    def _read(self, plan: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        loader = DataLoader(
            _Decoder(self.split, self.format),
            batch_size=None,
            sampler=(rows.tolist() for rows in plan),
            num_workers=self._workers(),
            generator=torch.Generator(),  # or the loader would draw from the global one
        )
        for pixels, labels, causes in loader:
            if causes and not self.forgiving:
                raise UnreadableImage(f"{causes[0]}. It could be read when the data were loaded; load them again.")
            self.skipped.update(causes)
            yield pixels, labels

    def _workers(self) -> int:
        """Enough to keep a GPU fed. On a CPU they would only take cores from training."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        share = cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        wanted = torch.get_num_threads() // 4 if self.device.type == "cpu" else share
        return int(os.environ.get("DCNFIS_WORKERS", min(max(wanted, 1), 16) if len(self.split) > FEW else 0))

    def _decoded(self) -> np.ndarray:
        """Every image of a small split. Decoding many files is slow, so that result is kept on disk."""
        key = files.fingerprint([self.split.sequence, astuple(self.format)])
        memo = files.cache_folder() / f"pixels-{key}.npy"
        if memo.exists():
            return np.load(memo)
        plan = torch.arange(len(self.split)).split(256)
        batches, labels = zip(*self._read(plan), strict=True)
        pixels, self.labels = torch.cat(batches).numpy(), torch.cat(labels).to(self.device)
        if self.split.pixels is None and len(self.split) > FEW and not self.skipped:
            with files.atomically(memo) as scratch:
                np.save(scratch, pixels)
        return pixels


class _Decoder(Dataset):
    def __init__(self, split: Split, format: Format) -> None:
        self.split, self.format = split, format

    def __getitem__(self, rows: list[int]) -> tuple[Tensor, Tensor, list[str]]:
        channels, height, width = self.format.shape
        pixels, labels, causes = np.zeros((len(rows), height, width, channels), np.uint8), self.split.labels[rows], []
        for place, row in enumerate(rows):
            try:
                pixels[place] = self.format.fit(self.split.image(row)).transpose(1, 2, 0)
            except UnreadableImage as error:
                labels[place] = SKIP
                causes.append(str(error).removeprefix(f"{self.split.root}{os.sep}"))
        return torch.from_numpy(pixels), torch.from_numpy(labels), causes


def scoring_batch(format: Format) -> int:
    """A batch size for passes without gradients, whose activations stay small at any image size."""
    return min(max(2**17 // (format.height * format.width), 16), 128)


def detail(images: Tensor) -> Tensor:
    """The logarithm of the contrast between neighbouring pixels, at each of SCALES halvings: [images, SCALES]."""
    grey, columns = images.mean(dim=1, keepdim=True), []
    for _ in range(SCALES):
        energy = sum(grey.diff(dim=axis).square().mean(dim=(1, 2, 3)) for axis in (2, 3))
        columns.append(torch.log(energy + torch.tensor(1 / 255**2)) / 2)
        grey = torch.nn.functional.avg_pool2d(grey, 2)
    return torch.stack(columns, dim=1)


def _scaled(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).float().div_(255)
