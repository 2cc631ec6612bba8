"""Table II: fuzzy clustering on pixels and on a dense network's features, beside the other fuzzy methods."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.dataset import Data
from ..models import clustering
from ..training.records import Record
from . import frnn, published, table_i
from .statistics import spread

# What the paper leaves open. Notebook 03 gives the reasons.
CLUSTERS_PER_CLASS, FUZZIFIER, COMPONENTS, ROUNDS = 10, 1.1, 30, 30

DEEP = {"FCM": "Deep_FCM", "GK": "Deep_GK"}
COLUMNS = ["method", "data", "backbone", "seed", "accuracy"]
TRAINED = ["DCNFIS", *DEEP.values(), "FRNN", *DEEP]


def accuracy(method: str, train: Tensor, test: Tensor, data: Data, seed: int) -> float:
    """Percent correct on the test split, of "FCM" or "GK" fitted to the training split's pixels or features."""
    train, test, labels = train.cpu()[data.train.order], test.cpu(), torch.tensor(data.train.labels[data.train.order])
    if method == "GK":
        from sklearn.decomposition import PCA

        pca = PCA(min(COMPONENTS, *train.shape), random_state=seed).fit(train.numpy())
        train, test = (torch.from_numpy(pca.transform(x.numpy())).double() for x in (train, test))
    count = CLUSTERS_PER_CLASS * len(data.classes)
    clusters = clustering.cluster(train, count, FUZZIFIER, method == "GK", seed, ROUNDS)
    return 100 * float(np.mean(clustering.classify(clusters, train, labels, test).numpy() == data.test.labels))


def backbones(records: Iterable[Record]) -> dict[str, str]:
    """For each data set, the largest backbone that has a `short` run of both heads."""
    table = table_i.runs("", records)
    heads = table[table.protocol.str.fullmatch(table_i.SHORT)].groupby(["data", "backbone"], sort=False)["head"]
    return dict(heads.nunique().loc[lambda count: count == 2].index)  # Table I's order is from small to large


def ours(records: list[Record], clustered: pd.DataFrame) -> pd.DataFrame:
    """One row for each seed of each trained cell, on the largest backbone whose features have been clustered."""
    done = set(zip(clustered.data, clustered.backbone, strict=True))
    comparable = backbones(record for record in records if (record.data["name"], record.settings.backbone) in done)
    chosen, deep, fuzzy = backbones(records) | comparable, table_i.runs("", records, ["fuzzy"]), frnn.runs("", records)
    deep = deep[deep.protocol.str.fullmatch(table_i.SHORT) & (deep.backbone == deep.data.map(chosen))]
    # Table II takes the better of the FRNN paper's two networks for each data set.
    quoted = fuzzy.backbone == fuzzy.data.map({"mnist": "maxmin-2l", "cifar10": "maxmin"})
    parts = [
        deep.assign(method="DCNFIS", accuracy=deep["last"]),
        fuzzy[quoted & (fuzzy.protocol == "short")].assign(method="FRNN", accuracy=lambda rows: rows.test_accuracy),
        clustered[(clustered.backbone == "pixels") | (clustered.backbone == clustered.data.map(chosen))],
    ]
    # A seed counts once, though each backbone's measurement repeats the pixels', and a run may be in two precisions.
    return pd.concat([part[COLUMNS] for part in parts]).drop_duplicates(["method", "data", "seed"], ignore_index=True)


def summary(cells: pd.DataFrame) -> pd.DataFrame:
    """Every published row, each followed by ours if we train that method."""
    rows = {}
    for method, paper in published.table_ii().iterrows():
        source = "published" if method in TRAINED else "quoted, not re-run"
        rows[method, source] = paper.map("{:g}".format).mask(paper.isna(), "")
        if method in TRAINED:
            rows[method, "ours"] = pd.Series("not run", paper.index).mask(paper.isna(), "")
            for data, seeds in cells[cells.method == method].groupby("data"):
                rows[method, "ours"][data] = f"{spread(seeds.accuracy)}, {seeds.backbone.iloc[0]}"
    return pd.DataFrame(rows).T.rename_axis(["method", "source"])
