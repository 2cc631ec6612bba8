"""A split as batches of images or of features: kept on the device when small, and streamed from disk when large."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .. import files
from ..messages import bar
from ..network import Extractor, evaluating, weights_digest
from ..novelty import SCALES, detail
from .dataset import Split
from .images import Format, UnreadableImage

RESIDENT_BYTES = 2**29  # a split whose pixels take more than this is streamed
SKIP = -100  # a label that cross-entropy ignores
CHUNK, MOST_CHUNKS = 4096, 64  # images in a file, which a kill loses; and files, each of which stays open


class Images:
    """A split as batches of float images in [0, 1].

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
        """(images, labels) on the device, for each tensor of row numbers in `plan`."""
        if self.pixels is None:
            for pixels, labels in self._read(plan):
                yield _scaled(torch.from_numpy(pixels).to(self.device)), torch.from_numpy(labels).to(self.device)
            return
        for rows in plan:
            rows = rows.to(self.device)
            yield _scaled(self.pixels.index_select(0, rows)), self.labels[rows]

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
            plan = torch.arange(len(self.split)).split(32)
            pixels = np.concatenate([batch for batch, _ in bar(self._read(plan), "reading images", len(plan))])
            if stack is None:
                files.remember(memo, pixels)
        return pixels


class Features:
    """A split's features and each image's `detail`: computed once, kept on disk, and shared by every head and seed.

    Under torchrun, the processes share the work.
    """

    def __init__(self, extractor: Extractor, split: Split, format: Format, device: torch.device) -> None:
        self.device, self.labels = device, torch.tensor(split.labels, device=device)
        self.size = max(CHUNK, -(-len(split) // MOST_CHUNKS))
        key = files.fingerprint(
            [weights_digest(extractor) + extractor.code, astuple(format), split.sequence, SCALES, self.size]
        )
        rows = torch.arange(len(split)).split(self.size)
        work = {files.cache_folder() / f"features-{key}" / f"{number}.npy": one for number, one in enumerate(rows)}
        images = cache(lambda: Images(split, format, device))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            share = list(work.items())[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
            self._chunks(extractor, images, dict(share))
            torch.distributed.barrier()
        self.chunks = self._chunks(extractor, images, work)
        self.resident = None
        if sum(chunk.nbytes for chunk in self.chunks) <= RESIDENT_BYTES:
            self.resident, self.chunks = torch.from_numpy(np.concatenate(self.chunks)).to(device), []

    def _chunks(self, extractor: Extractor, images: Callable[[], Images], work: dict[Path, Tensor]) -> list[np.ndarray]:
        found = {path: files.recall(path, mapped=True) for path in work}
        if missing := {path: rows for path, rows in work.items() if found[path] is None}:
            found |= self._compute(extractor, images(), missing)
        return [chunk for chunk in found.values() if chunk is not None]

    @torch.no_grad()
    def _compute(
        self, extractor: Extractor, images: Images, work: dict[Path, Tensor]
    ) -> Iterator[tuple[Path, np.ndarray]]:
        plans = {path: rows.split(scoring_batch(images.format)) for path, rows in work.items()}
        whole = [batch for plan in plans.values() for batch in plan]
        batches = (batch for batch in bar(images.batches(whole), "features", len(whole)))
        with evaluating(extractor.to(self.device)):
            for path, plan in plans.items():
                parts = [torch.cat([extractor(x), detail(x)], dim=1).cpu() for x, _ in islice(batches, len(plan))]
                files.remember(path, chunk := torch.cat(parts).numpy())
                yield path, chunk if (kept := files.recall(path, mapped=True)) is None else kept

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self._stored(rows)[:, :-SCALES].contiguous()

    def detail(self, rows: Tensor) -> Tensor:
        return self._stored(rows)[:, -SCALES:]

    def _stored(self, rows: Tensor) -> Tensor:
        if self.resident is not None:
            return self.resident[rows.to(self.device)]
        stored = np.stack([self.chunks[row // self.size][row % self.size] for row in rows.tolist()])
        return torch.from_numpy(stored).to(self.device)

    def batches(self, plan: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self[rows], self.labels[rows.to(self.device)]) for rows in plan)


def scoring_batch(format: Format) -> int:
    """A batch size for passes without gradients, whose activations stay small at any image size."""
    return min(max(2**17 // (format.height * format.width), 16), 128)


def _scaled(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).float().div_(255)
