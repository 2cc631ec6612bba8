"""A frozen base's features: computed once, kept on disk, and shared by every head, seed and process."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from .. import files, progress
from ..data.batches import RESIDENT_BYTES, SCALES, SKIP, Images, detail, scoring_batch
from ..data.dataset import Split
from ..data.images import Format
from ..models.network import evaluating

CHUNK = 4096  # images in a file: the most that a kill loses


class Features:
    """A Source of features, which also keeps each image's `detail`. Under torchrun, the processes share the work."""

    def __init__(
        self, extractor: nn.Module, split: Split, format: Format, device: torch.device, verbose: bool = False
    ) -> None:
        self.device, self.labels = device, torch.tensor(split.labels, device=device)
        self.skipped: set[str] = set()
        key = files.fingerprint([weights_digest(extractor), astuple(format), split.sequence, SCALES])
        chunks = torch.arange(len(split)).split(CHUNK)
        paths = [files.cache_folder() / f"features-{key}" / f"{number}.npy" for number in range(len(chunks))]
        together = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank, world = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if together else (0, 1)
        if missing := [number for number in range(rank, len(chunks), world) if not paths[number].exists()]:
            images = Images(split, format, device, forgiving=True)
            self._compute(extractor, images, {paths[number]: chunks[number] for number in missing}, verbose)
            self.skipped = images.skipped
        if together:
            torch.distributed.barrier()
        self.chunks = [np.load(path if path.exists() else _with_gaps(path), mmap_mode="r") for path in paths]
        small = sum(chunk.nbytes for chunk in self.chunks) <= RESIDENT_BYTES
        self.resident = torch.from_numpy(np.concatenate(self.chunks)).to(device) if small else None

    @torch.no_grad()
    def _compute(self, extractor: nn.Module, images: Images, work: dict[Path, Tensor], verbose: bool) -> None:
        plans = {path: rows.split(scoring_batch(images.format)) for path, rows in work.items()}
        whole = [batch for plan in plans.values() for batch in plan]
        batches = iter(progress.bar(images.batches(whole), "features", len(whole), verbose))
        with evaluating(extractor.to(self.device)):
            for path, plan in plans.items():
                parts = []
                for _ in plan:
                    inputs, labels = next(batches)
                    both = torch.cat([extractor(inputs), detail(inputs)], dim=1)
                    parts.append(both.masked_fill(labels[:, None] == SKIP, torch.nan).cpu())
                chunk = torch.cat(parts)
                with files.atomically(_with_gaps(path) if chunk.isnan().any() else path) as scratch:
                    np.save(scratch, chunk.numpy())

    def __getitem__(self, rows: Tensor) -> Tensor:
        """NaN for an image that could not be read."""
        return self._stored(rows)[:, :-SCALES].contiguous()

    def detail(self, rows: Tensor) -> Tensor:
        return self._stored(rows)[:, -SCALES:]

    def _stored(self, rows: Tensor) -> Tensor:
        if self.resident is not None:
            return self.resident[rows.to(self.device)]
        stored = np.stack([self.chunks[row // CHUNK][row % CHUNK] for row in rows.tolist()])
        return torch.from_numpy(stored).to(self.device)

    def batches(self, plan: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in plan:
            features = self[rows]
            gaps = features[:, 0].isnan()
            yield features.masked_fill(gaps[:, None], 0), self.labels[rows.to(self.device)].masked_fill(gaps, SKIP)


def _with_gaps(path: Path) -> Path:
    """Where a chunk goes when some of its images could not be read. The next run computes it again."""
    return path.with_suffix(".gaps.npy")


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
