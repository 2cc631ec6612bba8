"""Section VI-C: what subtracting the mean image does."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from ...training.records import Record
from .. import published, table_i
from ..statistics import interval
from .evidence import PROFILES, measured
from .verdicts import NO, Claim, exceeds, or_not_run, written


def claims(records: list[Record]) -> list[Claim]:
    return [*_ghost_and_gain(), *_fit(records)]


def _ghost_and_gain() -> Iterator[Claim]:
    for backbone in "resnet29", "lenet":
        ghosts, gains = [], []
        for profile, rows in measured("ghost"):
            twins = rows[rows.backbone == backbone].pivot(index="seed", columns="twin", values=["ghost", "accuracy"])
            if twins.shape[1] == 4 and len(twins := twins.dropna()):
                change = twins.xs("without", axis=1, level=1) - twins.xs("with the mean subtracted", axis=1, level=1)
                ghost, gain, basis = (
                    interval(-change.ghost),
                    interval(change.accuracy),
                    f"{profile}, {len(twins)} pairs",
                )
                ghosts.append((written(ghost), basis, exceeds(ghost)))
                gains.append((written(gain), basis, NO if gain.high < 0.4 else exceeds(gain)))
        yield from or_not_run("Figure 11", f"{backbone}: subtracting the mean adds a ghost", "by eye", ghosts)
        yield from or_not_run("Section VI-C", f"{backbone}: dropping the mean gains 0.4 points", "+0.40", gains)


def _fit(records: list[Record]) -> Iterator[Claim]:
    fits = [
        (
            _but_for_the_mean(record),
            record.settings.normalise,
            record.settings.seed,
            100 * record.history[-1]["train_accuracy"],
        )
        for record in records
        if (record.data["name"], record.settings.backbone, record.settings.head)
        == ("fashion-mnist", "resnet29", "fuzzy")
    ]
    table, results = pd.DataFrame(fits, columns=["protocol", "normalise", "seed", "accuracy"]), []
    for protocol, rows in table[table.protocol.str.fullmatch(PROFILES)].groupby("protocol"):
        twins = rows.pivot(index="seed", columns="normalise", values="accuracy").reindex(columns=["none", "pixel-mean"])
        if (gain := interval(twins["none"] - twins["pixel-mean"])).n:
            results.append((written(gain), f"{protocol}, {gain.n:.0f} pairs", exceeds(gain)))
    fitted = [published.confusion(twin).to_numpy() for twin in (False, True)]
    paper = 100 * (fitted[0].trace() / fitted[0].sum() - fitted[1].trace() / fitted[1].sum())
    yield from or_not_run("Tables IV, V", "resnet29 fits better without the mean", f"{paper:+.2f}", results)


def _but_for_the_mean(record: Record) -> str:
    """A run's protocol, the same for both twins."""
    twins = (replace(record, settings=replace(record.settings, normalise=kind)) for kind in ("none", "pixel-mean"))
    return min(map(table_i.protocol, twins), key=len)
