"""The FRNN paper's Table 1: its networks, the settings that train them, and records as that table."""

from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from .. import fitting
from ..data.sources import SAMPLE
from ..models import frnn
from ..training.records import Record
from ..training.settings import Settings
from . import protocols, published
from .statistics import spread

HEAD_RATES = {"mnist": 0.2, "cifar10": 0.05, SAMPLE: 0.1}  # the more inputs are lit, the smaller its steps must be
GROUP = ["data", "model", "source", "variant", "protocol"]
MEASURES = ["train_accuracy", "train_loss", "test_accuracy", "test_loss"]

# backbone: (its row of Table 1, how it departs from that row)
NETWORKS = {"conv2d-relu": ("Conv2D+ReLU", ""), "conv2d": ("Conv2D", "")} | {
    frnn.name(layers, constraint, threshold): (row, f"{label}, threshold" if threshold else label)
    for layers, row in [(1, "MaxMin"), (2, "MaxMin (2L)")]
    for threshold in (False, True)
    for constraint, label in [("rescale", "Eq. 1"), ("clip", "clipping")]
}


def settings(profile: str, data: str, backbone: str, seed: int = 0, epochs: int | None = None) -> Settings:
    """`paper` takes Table 1's epochs. The paper names no optimiser, so that is the one in the authors' later code."""
    recipe = Settings(backbone=backbone, head="dense", seed=seed, normalise="none", precision="fp32")
    if profile == "paper":
        row = NETWORKS["conv2d-relu" if backbone == "conv2d" else backbone][0]
        length = int(published.frnn().epochs[data, row])
        return replace(recipe, optimiser="sgd", lr=1e-4, schedule="constant", batch_size=8, epochs=epochs or length)
    recipe = replace(recipe, optimiser="adam", batch_size=64, epochs=epochs or (2 if profile == "demo" else 4))
    if data == "cifar10" and backbone.startswith("conv2d"):  # ten points better on a validation split
        return replace(recipe, lr=3e-3, head_rate=0.5)
    return replace(replace(recipe, **fitting.FRNN), head_rate=HEAD_RATES[data])


def runs(source: str, records: Iterable[Record]) -> pd.DataFrame:
    """One row for each record of these networks, at its last epoch. Accuracy is in percent."""
    rows = []
    for record in records:
        data, backbone, last = record.data["name"], record.settings.backbone, record.history[-1]
        if data in HEAD_RATES and backbone in NETWORKS:
            profiles = ["demo"] if data == SAMPLE else ["short", "paper"]
            protocol = protocols.nearest(record, {name: settings(name, data, backbone) for name in profiles})
            if record.settings.head != "dense":
                protocol += f", head={record.settings.head}"
            scores = [last[name] * (100 if "accuracy" in name else 1) for name in MEASURES]
            model, variant = NETWORKS[backbone]
            rows.append(
                [data, model, source, variant, protocol, backbone, record.settings.seed, last["epoch"], *scores]
            )
    return pd.DataFrame(rows, columns=[*GROUP, "backbone", "seed", "epochs", *MEASURES])


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """Mean ± standard deviation (seeds), below the published row of each model."""
    rows = {
        (data, model, "published", "Eq. 1" * ("MaxMin" in model), "paper"): row.map("{:g}".format)
        for (data, model), row in published.frnn().iterrows()
    }
    for key, group in table.groupby(GROUP):
        rows[key] = {name: spread(group[name]) for name in MEASURES} | {"epochs": group.epochs.iloc[0]}
    cells = pd.DataFrame([dict(row) for row in rows.values()], pd.MultiIndex.from_tuples(list(rows), names=GROUP))
    return cells.sort_index(ascending=[False, True, True, True, True]).rename(
        columns=lambda name: name.replace("_", " ")
    )
