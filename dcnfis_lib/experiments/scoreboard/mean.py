"""Section VI-C: what subtracting the mean image does."""

from collections.abc import Iterator

import pandas as pd

from .. import published
from ..statistics import interval
from .evidence import measured
from .verdicts import NO, Claim, exceeds, or_not_run, pairs, written

GAIN = 0.4  # points of test accuracy


def claims() -> Iterator[Claim]:
    tables = [published.confusion(subtracted).to_numpy() for subtracted in (True, False)]
    before, after = (100 * table.trace() / table.sum() for table in tables)
    for where, column, side, claim, paper in (
        ("Figure 11", "ghost", -1, "subtracting the mean adds a ghost", "by eye"),
        ("Section VI-C", "accuracy", 1, f"dropping the mean gains {GAIN} points", f"{GAIN:+.2f}"),
        ("Tables IV, V", "training accuracy", 1, "dropping it fits the training set better", f"{after - before:+.2f}"),
    ):
        for backbone, name, theirs in ("resnet29", "resnet29", paper), ("lenet", "lenet, our stand-in", ""):
            results = []
            for profile, rows in measured("ghost"):
                if (found := interval(side * _change(rows[rows.backbone == backbone], column))).n:
                    verdict = NO if column == "accuracy" and found.high < GAIN else exceeds(found)
                    results.append((written(found), f"{profile}, {pairs(found.n)}", verdict))
            yield from or_not_run(where, f"{name}: {claim}", theirs, results)


def _change(rows: pd.DataFrame, column: str) -> pd.Series:
    """For each seed, the twin without the subtraction less the twin with it."""
    twins = rows.reindex(columns=["seed", "twin", column]).pivot(index="seed", columns="twin", values=column)
    return twins.reindex(columns=["with the mean subtracted", "without"]).diff(axis=1)["without"]
