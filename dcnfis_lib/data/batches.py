"""A split as batches of images: kept on the device when small, and streamed from disk when large."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
import torch
from torch import Tensor

from .. import files
from ..messages import bar
from .dataset import Split
from .images import Format, UnreadableImage

RESIDENT_BYTES = 2**29  # a split whose pixels take more than this is streamed
SKIP = -100  # a label that cross-entropy ignores


class Images:
    """A split as batches of float images in [0, 1].

    A file that is no longer as it was loaded raises UnreadableImage. But one file must not end days of training: given
    a set of `skipped` files, a streamed split notes it there, and hands over a black image labelled SKIP.
    Files that are needed only `once` are streamed too, so that they are decoded while the network works.
    """

    def __init__(
        self, split: Split, format: Format, device: torch.device, skipped: set[str] | None = None, once: bool = False
    ) -> None:
        self.split, self.format, self.device = split, format, device
        self.labels = torch.tensor(split.labels, device=device)
        self.pixels: Tensor | None = None
        self.skipped: set[str] | None = None  # what is kept must be whole
        if len(split) * math.prod(format.shape) <= RESIDENT_BYTES and (pixels := self._decoded(once)) is not None:
            self.pixels = torch.from_numpy(pixels).to(device)
        self.skipped = skipped

    def batches(self, plan: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """(images, labels) on the device, for each tensor of row numbers in `plan`."""
        if self.pixels is None:
            for pixels, labels in self._read(plan):
                yield _scaled(sent(torch.from_numpy(pixels), self.device)), sent(torch.from_numpy(labels), self.device)
            return
        for rows in plan:
            rows = sent(rows, self.device)
            yield _scaled(self.pixels.index_select(0, rows)), self.labels[rows]

    def _read(self, plan: Sequence[Tensor]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        training = self.device.type == "cpu" and self.skipped is not None  # which leaves no core idle
        return ahead(self._decode, (rows.tolist() for rows in plan), torch.get_num_threads() // 4 if training else None)

    def _decode(self, rows: list[int]) -> tuple[np.ndarray, np.ndarray]:
        channels, height, width = self.format.shape
        pixels, labels = np.zeros((len(rows), height, width, channels), np.uint8), self.split.labels[rows]
        for place, row in enumerate(rows):
            try:
                pixels[place] = self.format.fit(self.split.image(row, self.format.white, self.format.side)).transpose(
                    1, 2, 0
                )
            except UnreadableImage as error:
                if self.skipped is None:
                    raise UnreadableImage(f"{error}. Load the data again.") from error
                self.skipped.add(str(error).removeprefix(f"{self.split.root}{os.sep}"))
                labels[place] = SKIP
        if (labels == SKIP).all() and len(rows) > 4:
            raise UnreadableImage(f"No image of a batch can be read in {self.split.root}. Restore them, and resume.")
        return pixels, labels

    def _decoded(self, once: bool) -> np.ndarray | None:
        """Every image of a small split. Decoding files is slow, so that result is kept on disk."""
        stack, format = self.split.pixels, self.format
        if stack is not None and (stack.shape[1:], self.split.white, None) == (
            (format.height, format.width, format.channels),
            format.white,
            format.crop,
        ):
            return stack
        memo = files.cache_folder() / f"pixels-{files.fingerprint([self.split.sequence, astuple(format)])}.npy"
        if (pixels := files.recall(memo)) is None and not once:
            plan = torch.arange(len(self.split)).split(32)
            pixels = np.concatenate([batch for batch, _ in bar(self._read(plan), "reading images", len(plan))])
            if stack is None:
                files.remember(memo, pixels)
        return pixels


def ahead[T](read: Callable[[list[int]], T], plan: Iterable[list[int]], workers: int | None = None) -> Iterator[T]:
    """`map`, in threads, which Pillow lets run at once. Unlike processes they need no main guard or shared memory."""
    share = files.cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    workers = max(int(os.environ.get("DCNFIS_WORKERS", min(share if workers is None else workers, 16))), 1)
    pending: deque[Future] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for rows in plan:
            pending.append(pool.submit(read, rows))
            if len(pending) > workers:
                yield pending.popleft().result()
        yield from (batch.result() for batch in pending)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """On the device. From pinned memory a copy joins the GPU's queue, where a plain one would wait for it to empty."""
    pinned = device.type == "cuda" and tensor.is_cpu
    return (tensor.contiguous().pin_memory() if pinned else tensor).to(device, non_blocking=pinned)


def scoring_batch(format: Format) -> int:
    """A batch size for passes without gradients, whose activations stay in the processor's caches if they can."""
    least = 32 if torch.accelerator.is_available() else min(max(2 * torch.get_num_threads(), 4), 16)
    return min(max(2**17 // (format.height * format.width), least), 128)


def _scaled(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).float().div_(255)
