"""Batches of a split in a network's format: kept on the device when small, streamed from files when large."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from .. import files
from .dataset import Split
from .images import Format, UnreadableImage

RESIDENT_BYTES = 2**29  # a split whose pixels take more than this is streamed
SCALES = 4  # of `detail`; the smallest images, of 16 pixels a side, have no more
SKIP = -100  # a label that cross-entropy ignores


class Source(Protocol):
    """Where the training loop gets its inputs."""

    def batches(self, plan: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """(inputs, labels) on the device, for each tensor of row numbers in `plan`."""


class Images:
    """A Source of float images in [0, 1].

    A file that is no longer as it was loaded raises UnreadableImage. But one file must not end days of training: given
    a set of `skipped` files, a streamed split notes it there, and hands over a black image labelled SKIP.
    """

    def __init__(self, split: Split, format: Format, device: torch.device, skipped: set[str] | None = None) -> None:
        self.split, self.format, self.device = split, format, device
        self.labels = torch.tensor(split.labels, device=device)
        self.pixels: Tensor | None = None
        self.skipped: set[str] | None = None  # what is kept must be whole
        if len(split) * math.prod(format.shape) <= RESIDENT_BYTES:
            self.pixels = torch.from_numpy(self._decoded()).to(device)
        self.skipped = skipped

    def batches(self, plan: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        if self.pixels is None:
            for pixels, labels in self._read(plan):
                yield _scaled(torch.from_numpy(pixels).to(self.device)), torch.from_numpy(labels).to(self.device)
            return
        for rows in plan:
            rows = rows.to(self.device)
            yield _scaled(self.pixels.index_select(0, rows)), self.labels[rows]

    def in_order(self, batch_size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        return self.batches(torch.arange(len(self.split)).split(batch_size or scoring_batch(self.format)))

    def _read(self, plan: Sequence[Tensor]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """In threads, which Pillow lets run at once. Unlike processes they need no main guard or shared memory."""
        share = files.cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        wanted = torch.get_num_threads() // 4 if self.device.type == "cpu" and self.skipped is not None else share
        workers = max(int(os.environ.get("DCNFIS_WORKERS", min(wanted, 16))), 1)
        ahead: deque[Future] = deque()
        with ThreadPoolExecutor(workers) as pool:
            for rows in plan:
                ahead.append(pool.submit(self._decode, rows.tolist()))
                if len(ahead) > workers:
                    yield ahead.popleft().result()
            yield from (batch.result() for batch in ahead)

    def _decode(self, rows: list[int]) -> tuple[np.ndarray, np.ndarray]:
        channels, height, width = self.format.shape
        pixels, labels = np.zeros((len(rows), height, width, channels), np.uint8), self.split.labels[rows]
        for place, row in enumerate(rows):
            try:
                pixels[place] = self.format.fit(self.split.image(row, self.format.white)).transpose(1, 2, 0)
            except UnreadableImage as error:
                if self.skipped is None:
                    raise UnreadableImage(f"{error}. Load the data again.") from error
                self.skipped.add(str(error).removeprefix(f"{self.split.root}{os.sep}"))
                labels[place] = SKIP
        if (labels == SKIP).all() and len(rows) > 4:
            raise UnreadableImage(f"No image of a batch can be read in {self.split.root}. Restore them, and resume.")
        return pixels, labels

    def _decoded(self) -> np.ndarray:
        """Every image of a small split. Decoding files is slow, so that result is kept on disk."""
        stack, format = self.split.pixels, self.format
        if stack is not None and format == Format(
            stack.shape[3], stack.shape[1], stack.shape[2], white=self.split.white
        ):
            return stack
        memo = files.cache_folder() / f"pixels-{files.fingerprint([self.split.sequence, astuple(format)])}.npy"
        if (pixels := files.recall(memo)) is None:
            pixels = np.concatenate([batch for batch, _ in self._read(torch.arange(len(self.split)).split(32))])
            if stack is None:
                files.remember(memo, pixels)
        return pixels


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
