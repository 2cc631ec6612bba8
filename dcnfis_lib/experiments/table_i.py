"""Records as Table I: by cell, protocol and head."""

from collections.abc import Collection, Iterable
from dataclasses import asdict

import pandas as pd

from ..data.sources import SAMPLE, STANDARD
from ..data.table import PUBLISHED
from ..progress import duration
from ..training.records import Record
from . import costs, protocols, published, statistics
from .published import HEADS

GROUP = ["data", "backbone", "source", "protocol"]
SHORT = "short(, precision=bf16)?"  # the protocols that count as the short profile


def protocol(record: Record) -> str:
    name, backbone = record.data["name"], record.settings.backbone
    profiles = ["demo" if name == SAMPLE else "short", "paper"]
    label = protocols.nearest(record, {profile: protocols.settings(profile, name, backbone) for profile in profiles})
    if name in STANDARD and PUBLISHED.get(record.data["digest"]) != name:
        return f"{label}, data={record.data['digest'][:6]}"
    return label


def runs(source: str, records: Iterable[Record], heads: Collection[str] = HEADS) -> pd.DataFrame:
    """One row for each record that belongs to Table I, with its test accuracy in percent."""
    rows = []
    for record in records:
        settings, cell = record.settings, (record.data["name"], record.settings.backbone)
        if cell in [*protocols.TABLE_I, (SAMPLE, "lenet")] and settings.head in heads:
            curve = [100 * epoch["test_accuracy"] for epoch in record.history]
            rows.append([*cell, source, protocol(record), settings.head, settings.seed, curve[-1], max(curve), curve])
    table = pd.DataFrame(rows, columns=[*GROUP, "head", "seed", "last", "best", "curve"])
    return _in_order(table.astype({"seed": int, "last": float, "best": float}).sort_values(["protocol", "seed"]))


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """Mean ± standard deviation (seeds) for each head, below the published row of each cell."""
    rows = [
        dict(zip(GROUP, (*cell, "published", "paper"), strict=True))
        | {"epochs": 200}
        | {f"{head}, best epoch": f"{row[head]:.2f} ± {row[f'{head}_std']:.2f} (10)" for head in HEADS}
        for cell, row in published.table_i().iterrows()
    ]
    for key, group in table.groupby(GROUP, sort=False):
        cells = {
            f"{head}, {epoch} epoch": statistics.spread(seeds[epoch])
            for head, seeds in group.groupby("head")
            for epoch in ("last", "best")
        }
        rows.append(dict(zip(GROUP, key, strict=True)) | {"epochs": len(group.curve.iloc[0])} | cells)
    have = set(zip(table.data, table.backbone, strict=True))
    for cell in protocols.TABLE_I:
        if cell not in have:
            rows.append(dict(zip(GROUP, (*cell, "recorded", "not run"), strict=True)) | {"epochs": ""})
    columns = ["epochs", *(f"{head}, {epoch} epoch" for epoch in ("last", "best") for head in HEADS)]
    return _in_order(pd.DataFrame(rows)).set_index(GROUP).reindex(columns=columns).astype(object).fillna("")


def verdicts(table: pd.DataFrame, margin: float, head: str = "fuzzy") -> pd.DataFrame:
    """`head` against dense at the last epoch, paired by seed."""
    rows = {}
    for key, group in table.groupby(GROUP, sort=False):
        dense, other = (group[group["head"] == name].set_index("seed")["last"] for name in ("dense", head))
        rows[key] = asdict(statistics.compare(dense, other, margin, ("dense", head)))
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(list(rows), names=GROUP))


def published_tests() -> pd.DataFrame:
    """The paper's table, with Welch's p recomputed from its means and deviations for ten runs and for five."""
    table = published.table_i()
    summaries = table[["dense", "dense_std", "fuzzy", "fuzzy_std"]].to_numpy().tolist()
    return table.assign(
        **{f"p with {n} runs": [statistics.welch(a, b, c, d, n) for a, b, c, d in summaries] for n in (10, 5)}
    )


def not_run(table: pd.DataFrame) -> pd.DataFrame:
    """The cells that lack a `short` run of either head, with what one run costs and the command for it."""
    short, speeds, rows = table[table.protocol.str.fullmatch(SHORT)], costs.measured(), []
    for data, backbone in protocols.TABLE_I:
        have = set(short["head"][(short.data == data) & (short.backbone == backbone)])
        if missing := [head for head in HEADS if head not in have]:
            rate, sizes = speeds.images_per_second[data, backbone], STANDARD[data].sizes[:2]
            epochs = [protocols.settings(profile, data, backbone).epochs for profile in ("short", "paper")]
            times = [duration(costs.run_seconds(rate, count, *sizes)) for count in epochs]
            options = f"-p datasets {data} -p backbones {backbone} -p heads {','.join(missing)}"
            rows.append([data, backbone, *times, options])
    columns = ["data", "backbone", "one short run", "one paper run", "parameters"]
    return pd.DataFrame(rows, columns=columns).set_index(["data", "backbone"])


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    cells = [*protocols.TABLE_I, (SAMPLE, "lenet")]
    places = pd.Series([cells.index(cell) for cell in zip(table.data, table.backbone, strict=True)], dtype=int)
    return table.iloc[places.argsort(kind="stable")].reset_index(drop=True)
