"""What a person with their own images wants to check: a baseline, doubtful labels, and tables for a spreadsheet."""

import os
import re
from dataclasses import replace
from numbers import Number
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype

from . import files
from .data.dataset import Data, Split
from .data.features import Features
from .evaluation import Evaluation
from .model import Model

NEIGHBOURS, AGREEMENT = 10, 0.8
PER_CLASS, MOST_KNOWN = 500, 50_000  # training images that neighbours are sought among, of a class and in all
MOST_TUNING = 1000  # images that a probe's regularisation is chosen on
BLOCK = 1024  # other images whose features are held at once


def linear_probe(model: Model, data: Data) -> Evaluation:
    """The baseline: a balanced logistic regression on the output of the model's backbone, tuned by cross-validation.

    It learns from the training split, and is scored on the images that `model.evaluate(data, "test")` scores.

    >>> import dcnfis_lib as dc
    >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
    >>> linear_probe(model, data).accuracy > 0.7
    True
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    data.require_classes(model.classes)
    ours = model.evaluate(data, "test")
    train = data.train.take(_firsts(data.train, MOST_KNOWN // len(data.classes)))
    test = data.test.take(pd.Index(data.test.names).get_indexer(ours.names))
    x, held = (
        Features(model.network.features, split, model.format, model.device)
        .embedding(torch.arange(len(split)))
        .cpu()
        .numpy()
        for split in (train, test)
    )
    probe, few = (
        LogisticRegression(class_weight="balanced", max_iter=1000),
        _firsts(train, MOST_TUNING // len(data.classes)),
    )
    if (folds := min(5, int(np.bincount(train.labels).min()))) > 1:
        search = GridSearchCV(probe, {"alpha": np.logspace(3, -2, 6)}, scoring="neg_log_loss", cv=folds, refit=False)
        probe.set_params(**search.fit(x[few], train.labels[few]).best_params_)
    chances = probe.fit(x, train.labels).predict_proba(held)
    return replace(ours, ranked=np.argsort(-chances, axis=1)[:, :5], confidence=chances.max(axis=1))


def _firsts(split: Split, count: int) -> np.ndarray:
    """The rows of that many images of each class, but never fewer than a doubt needs."""
    return split.firsts(max(count, NEIGHBOURS + 1))


def doubtful_labels(model: Model, data: Data) -> pd.DataFrame:
    """Images whose nearest training images mostly carry one other label, the most unanimous first.

    An image is never its own neighbour, and has no more of them than its class has other training images.

    >>> import dcnfis_lib as dc
    >>> model = dc.fit(data := dc.load_data(), epochs=1, verbose=False)
    >>> list(doubtful_labels(model, data))
    ['split', 'row', 'image', 'label', 'neighbours say', 'share']
    """
    from sklearn.neighbors import NearestNeighbors

    features = {
        name: Features(model.network.features, split, model.format, model.device)
        for name, split in {"train": data.train, "test": data.test}.items()
        if len(split)
    }
    known = _firsts(data.train, min(PER_CLASS, MOST_KNOWN // len(data.classes)))
    sizes = np.bincount(data.train.labels[known], minlength=len(data.classes))
    index = NearestNeighbors(n_neighbors=min(NEIGHBOURS + 1, len(known)), metric="cosine")
    index.fit(features["train"].embedding(torch.tensor(known)).cpu().numpy())
    rows = []
    for name, x in features.items():
        split = getattr(data, name)
        blocks = (x.embedding(block).cpu().numpy() for block in torch.arange(len(split)).split(BLOCK))
        for row, near in enumerate(near for one in blocks for near in known[index.kneighbors(one)[1]]):
            label, others = split.labels[row], near[near != row] if name == "train" else near
            votes = np.bincount(data.train.labels[others[: min(NEIGHBOURS, sizes[label] - 1)]], minlength=1)
            if votes.sum() > 1 and votes.argmax() != label and (share := votes.max() / votes.sum()) >= AGREEMENT:
                rows.append([name, row, split.names[row], data.classes[label], data.classes[votes.argmax()], share])
    table = pd.DataFrame(rows, columns=["split", "row", "image", "label", "neighbours say", "share"])
    return table.sort_values("share", ascending=False, kind="stable", ignore_index=True)


def write_csv(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table for a spreadsheet. Text that would run as a formula gets an apostrophe, and a named index is kept.

    >>> write_csv(pd.DataFrame({"label": ["=1+1"]}), "labels.csv")
    >>> Path("labels.csv").read_text("utf-8-sig").split()
    ['label', "'=1+1"]
    """
    flat = table.reset_index(allow_duplicates=True, drop=not any(table.index.names))
    safe = flat.apply(lambda one: one if is_numeric_dtype(one) else one.astype(object).map(_as_text))
    with files.atomically(Path(path).expanduser()) as scratch:
        safe.rename(columns=_as_text).to_csv(scratch, index=False, encoding="utf-8-sig", errors="backslashreplace")


def _as_text(cell: object) -> object:
    return f"'{cell}" if not isinstance(cell, Number) and re.match(r"\s*[=+\-@]", str(cell)) else cell
