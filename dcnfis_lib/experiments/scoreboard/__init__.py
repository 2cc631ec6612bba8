"""Every table, figure and testable claim of both papers, judged from the committed results and the user's own."""

from collections.abc import Iterator

import pandas as pd

from .. import recorded
from . import accuracy, cost, evidence, explanations, maxmin, mean
from .verdicts import YES, Claim, or_not_run

ILLUSTRATIONS = {
    "Figure 1": "fig01_architecture",
    "Figure 2": "fig02_guided_backpropagation",
    "Figure 5": "fig05_tshirt_dress",
    "Figure 9": "fig09_sleeveless",
    "Figure 12": "fig12_mean_image",
    "FRNN Figure 1": "frnn_fig01_activations",
}


def claims() -> pd.DataFrame:
    records = evidence.records()
    parts = cost.claims(), accuracy.claims(records), explanations.claims(), mean.claims(), maxmin.claims(records)
    return pd.DataFrame([claim for part in (*parts, _illustrations()) for claim in part])


def _illustrations() -> Iterator[Claim]:
    for where, name in ILLUSTRATIONS.items():
        results = [(f"figures/{name}.png", "drawn, not tested", YES)] if recorded.figure(name).exists() else []
        yield from or_not_run(where, "An illustration is redrawn", "", results)
