"""Section VI-C: what subtracting the mean image does."""

from collections.abc import Iterator

import pandas as pd

from .. import published
from ..case_study import AUTHORS
from ..statistics import interval
from .evidence import measured
from .verdicts import NO, Result, Subject, claimed, exceeds, pairs, written

GAIN = 0.4  # points of test accuracy


def claims() -> Iterator[dict[str, str]]:
    tables = [published.confusion(subtracted).to_numpy() for subtracted in (True, False)]
    before, after = (100 * table.trace() / table.sum() for table in tables)
    for where, column, side, claim, paper in (
        ("Figure 11", "ghost", -1, "subtracting the mean adds a ghost", "by eye"),
        ("Figure 11", f"ghost, {AUTHORS}", -1, f"subtracting the mean adds a ghost, from {AUTHORS}", "by eye"),
        ("Section VI-C", "accuracy", 1, f"dropping the mean gains {GAIN} points", f"{GAIN:+.2f}"),
        ("Tables IV, V", "training accuracy", 1, "dropping it fits the training set better", f"{after - before:+.2f}"),
    ):
        gist = claim.split(",")[0].replace("dropping it", "dropping the mean")
        subject = Subject("Mean subtraction", "07_mean_subtraction", gist)
        for backbone, whose, theirs in ("resnet29", subject, paper), ("lenet", subject.ours(f"on LeNet, {gist}"), ""):
            results = []
            for profile, rows in measured("ghost"):
                if (found := interval(side * _change(rows[rows.backbone == backbone], column))).n:
                    verdict = NO if column == "accuracy" and found.high < GAIN else exceeds(found)
                    note = "One pair gives no interval." if found.n == 1 else ""
                    results.append(Result(written(found), f"{profile}, {pairs(found.n)}", verdict, note))
            yield from claimed(whose, where, f"{backbone}: {claim}", theirs, results)


def _change(rows: pd.DataFrame, column: str) -> pd.Series:
    """For each seed, the twin without the subtraction less the twin with it."""
    twins = rows.reindex(columns=["seed", "twin", column]).pivot(index="seed", columns="twin", values=column)
    return twins.reindex(columns=["with the mean subtracted", "without"]).diff(axis=1)["without"]
