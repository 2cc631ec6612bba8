"""A frozen base's features: computed once, kept on disk, and shared by every head, seed and process."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from .. import files, progress
from ..data.batches import RESIDENT_BYTES, SCALES, Images, detail, scoring_batch
from ..data.dataset import Split
from ..data.images import Format
from ..models.network import evaluating

CHUNK, MOST_CHUNKS = 4096, 64  # images in a file, which a kill loses; and files, each of which stays open


class Features:
    """A Source of features, which also keeps each image's `detail`. Under torchrun, the processes share the work."""

    def __init__(
        self, extractor: nn.Module, split: Split, format: Format, device: torch.device, verbose: bool = False
    ) -> None:
        self.device, self.labels = device, torch.tensor(split.labels, device=device)
        self.size = max(CHUNK, -(-len(split) // MOST_CHUNKS))
        key = files.fingerprint([weights_digest(extractor), astuple(format), split.sequence, SCALES, self.size])
        rows = torch.arange(len(split)).split(self.size)
        work = {files.cache_folder() / f"features-{key}" / f"{number}.npy": one for number, one in enumerate(rows)}
        images = cache(lambda: Images(split, format, device))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            share = list(work.items())[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
            self._chunks(extractor, images, dict(share), verbose)
            torch.distributed.barrier()
        self.chunks = self._chunks(extractor, images, work, verbose)
        self.resident = None
        if sum(chunk.nbytes for chunk in self.chunks) <= RESIDENT_BYTES:
            self.resident, self.chunks = torch.from_numpy(np.concatenate(self.chunks)).to(device), []

    def _chunks(
        self, extractor: nn.Module, images: Callable[[], Images], work: dict[Path, Tensor], verbose: bool
    ) -> list[np.ndarray]:
        found = {path: files.recall(path, mapped=True) for path in work}
        if missing := {path: rows for path, rows in work.items() if found[path] is None}:
            found |= self._compute(extractor, images(), missing, verbose)
        return [chunk for chunk in found.values() if chunk is not None]

    @torch.no_grad()
    def _compute(
        self, extractor: nn.Module, images: Images, work: dict[Path, Tensor], verbose: bool
    ) -> Iterator[tuple[Path, np.ndarray]]:
        plans = {path: rows.split(scoring_batch(images.format)) for path, rows in work.items()}
        whole = [batch for plan in plans.values() for batch in plan]
        batches = (batch for batch in progress.bar(images.batches(whole), "features", len(whole), verbose))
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


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
