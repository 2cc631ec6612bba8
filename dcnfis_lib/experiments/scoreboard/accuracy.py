"""The DCNFIS paper's Tables I to III."""

from collections.abc import Iterator

import pandas as pd

from ...training.records import Record
from .. import published, table_i, table_ii, table_iii
from ..statistics import interval, spread
from .evidence import measured
from .verdicts import Claim, exceeds, or_not_run, pairs, reaches, written

MARGIN = 0.5  # points within which two models count as equally accurate
PROFILES = f"{table_i.SHORT}|paper"  # the protocols that count


def claims(records: list[Record]) -> list[Claim]:
    runs = table_i.runs("", records)
    runs = runs[runs.protocol.str.fullmatch(PROFILES)]
    return [*_table_i(runs), *_table_ii(records), *_cifar100_lead(runs), *_table_iii(records)]


def _table_i(runs: pd.DataFrame) -> Iterator[Claim]:
    for (data, backbone), paper in published.table_i().iterrows():
        cell, name = runs[(runs.data == data) & (runs.backbone == backbone)], f"{backbone} on {data}"
        groups = [
            (f"{protocol}, {len(rows.curve.iloc[0])} epochs", rows) for protocol, rows in cell.groupby("protocol")
        ]
        for head in published.HEADS:
            scores = [(basis, rows["last"][rows["head"] == head]) for basis, rows in groups]
            results = [(spread(last), basis, reaches(last, paper[head])) for basis, last in scores if len(last)]
            yield from or_not_run("Table I", f"{name}: the {head} head's accuracy", paper[head], results)
        results = []
        for basis, rows in groups:
            if (found := table_i.verdicts(rows, MARGIN).iloc[0]).pairs:
                gap = written(found.rename({"difference": "mean", "pairs": "n"}))
                results.append((gap, f"{basis}, {pairs(found.pairs)}", exceeds(found, -MARGIN)))
        yield from or_not_run("Table I", f"{name}: fuzzy is as accurate", f"{paper.fuzzy - paper.dense:+.2f}", results)


def _table_ii(records: list[Record]) -> Iterator[Claim]:
    clustered = dict(measured("clustering")).get("short", pd.DataFrame(columns=table_ii.COLUMNS))
    cells, paper = table_ii.ours(records, clustered), published.table_ii()
    for data in "mnist", "fashion-mnist", "cifar10":
        here = cells[cells.data == data]
        for method in [*table_ii.DEEP.values(), *table_ii.DEEP]:
            results = [
                (spread(rows.accuracy), f"short, {base}", reaches(rows.accuracy, paper[data][method]))
                for base, rows in here[here.method == method].groupby("backbone")
            ]
            yield from or_not_run("Table II", f"{method} on {data}: accuracy", paper[data][method], results)
        seeds, results = here.pivot(index="seed", columns="method", values="accuracy"), []
        if {"DCNFIS", *table_ii.DEEP.values()} <= set(seeds):
            rival = seeds.drop(columns="DCNFIS").mean().idxmax()
            lead = interval(seeds.DCNFIS - seeds[rival])
            results = [(f"{written(lead)} on {rival}", f"short, {pairs(lead.n)}", exceeds(lead))]
        lead = f"{paper[data].DCNFIS - paper[data][table_ii.TRAINED[1:]].max():+.2f}"
        yield from or_not_run("Table II", f"DCNFIS leads the trained methods on {data}", lead, results)


def _cifar100_lead(runs: pd.DataFrame) -> Iterator[Claim]:
    """Nothing else in this column of Table II can be trained, so the paper's backbone meets the best quoted figure."""
    paper = published.table_ii()
    quoted = paper.cifar100.drop("DCNFIS").max()
    runs = runs[(runs.data == "cifar100") & (runs.backbone == "wrn-28-12") & (runs["head"] == "fuzzy")]
    leads = [(protocol, interval(rows["last"] - quoted)) for protocol, rows in runs.groupby("protocol")]
    results = [(written(one), f"{protocol}, wrn-28-12 ({one.n:.0f})", exceeds(one)) for protocol, one in leads]
    lead = f"{paper.cifar100.DCNFIS - quoted:+.2f}"
    yield from or_not_run("Table II", "DCNFIS leads the quoted methods on cifar100", lead, results)


def _table_iii(records: list[Record]) -> Iterator[Claim]:
    runs = table_iii.runs("", filter(table_iii.belongs, records))
    runs = runs[runs.what == table_iii.REAL]
    for (stage, epoch), paper in published.table_iii().iterrows():
        here = runs[(runs.stage == stage) & (runs.epoch == epoch)].drop_duplicates(["head", "seed"])
        tops = {head: here[here["head"] == head].set_index("seed")["top-1"] for head in published.HEADS}
        for head, top in tops.items():
            results = [(spread(top), f"paper, {epoch} epochs", reaches(top, paper[head]))] if len(top) else []
            yield from or_not_run("Table III", f"{stage}, epoch {epoch}: the {head} head's top-1", paper[head], results)
        if (lead := paper.fuzzy - paper.dense) > 0:
            gap = interval(tops["fuzzy"] - tops["dense"])
            results = [(written(gap), f"paper, {pairs(gap.n)}", exceeds(gap))] if gap.n else []
            yield from or_not_run("Table III", f"{stage}, epoch {epoch}: fuzzy beats dense", f"{lead:+.2f}", results)
