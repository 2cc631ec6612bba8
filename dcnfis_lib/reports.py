"""What a person with their own images wants to check: doubtful labels, and every prediction in a spreadsheet."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from . import files
from .data.dataset import Data
from .model import Model

NEIGHBOURS, AGREEMENT = 10, 0.8
PER_CLASS = 500  # training images that neighbours are sought among


def doubtful_labels(model: Model, data: Data) -> pd.DataFrame:
    """Images whose nearest training images mostly carry one other label, the most unanimous first.

    An image is never its own neighbour, and has no more of them than its class has other training images.
    """
    from sklearn.neighbors import NearestNeighbors

    features = {name: model.cached_features(getattr(data, name)).cpu().numpy() for name in ("train", "test")}
    readable = np.flatnonzero(~np.isnan(features["train"][:, 0]))
    known = pd.Series(readable).groupby(data.train.labels[readable]).head(PER_CLASS).to_numpy()
    sizes = np.bincount(data.train.labels[known], minlength=len(data.classes))
    index = NearestNeighbors(n_neighbors=min(NEIGHBOURS + 1, len(known)), metric="cosine").fit(features["train"][known])
    rows = []
    for name, x in features.items():
        split, present = getattr(data, name), np.flatnonzero(~np.isnan(x[:, 0]))
        for row, near in zip(present, known[index.kneighbors(x[present], return_distance=False)], strict=True):
            label, others = split.labels[row], near[near != row] if name == "train" else near
            votes = np.bincount(data.train.labels[others[: min(NEIGHBOURS, sizes[label] - 1)]], minlength=1)
            if votes.sum() > 1 and votes.argmax() != label and (share := votes.max() / votes.sum()) >= AGREEMENT:
                rows.append([name, row, split.names[row], data.classes[label], data.classes[votes.argmax()], share])
    table = pd.DataFrame(rows, columns=["split", "row", "image", "label", "neighbours say", "share"])
    return table.sort_values("share", ascending=False, kind="stable", ignore_index=True)


def write_csv(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """For a spreadsheet: text that it would run as a formula gets a leading apostrophe."""
    safe = table.replace(r"^(\s*[=+\-@])", r"'\1", regex=True)
    with files.atomically(Path(path).expanduser()) as scratch:
        safe.to_csv(scratch, index=False, encoding="utf-8-sig", errors="backslashreplace")
