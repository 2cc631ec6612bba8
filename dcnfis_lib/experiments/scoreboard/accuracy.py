"""The DCNFIS paper's Tables I to III."""

from collections.abc import Iterator

import pandas as pd

from ...data.imagenet import SIZES
from ...training.records import Record
from .. import published, table_i, table_ii, table_iii
from ..statistics import ALPHA, interval, spread
from .evidence import measured
from .verdicts import OPEN, YES, Result, Subject, claimed, exceeds, holds, pairs, reaches, sampling_error, written

MAIN = Subject("Fuzzy against dense heads", "02_benchmarks", "the fuzzy head is as accurate")
TABLE_II = Subject("Other fuzzy methods", "03_fuzzy_methods", "Table II's accuracies are reached")
TABLE_III = Subject("ImageNet", "04_imagenet", "Table III, on ImageNet")
PROFILES = f"{table_i.SHORT}|paper"  # the protocols that count
MISPRINTS = {0.462: 0.0462, 0.381: 0.0381}  # among Table I's deviations
TEST_IMAGES = 10_000


def claims(records: list[Record]) -> list[dict[str, str]]:
    runs = table_i.runs("", records)
    runs = runs[runs.protocol.str.fullmatch(PROFILES)]
    runs = runs.assign(protocol=runs.protocol.str.split(",").str[0]).drop_duplicates([*table_i.GROUP, "head", "seed"])
    return [*_main(runs), *_table_i(runs), *_table_ii(records), *_cifar100_lead(runs), *_table_iii(records)]


def _main(runs: pd.DataFrame) -> list[dict[str, str]]:
    """Each experiment counts once. The margin is the largest deficit that the paper itself calls no difference."""
    paper, results = published.table_i(), []
    margin = (paper.dense - paper.fuzzy)[~paper.significant].max()
    if len(runs):
        gaps = table_i.verdicts(runs, margin).dropna(subset="difference").sort_values("pairs", kind="stable")
        found = interval(gaps.difference.groupby(["data", "backbone"]).last(), 1 - 2 * ALPHA)
        basis = f"{found.n:.0f} of Table I's {len(paper)} experiments"
        note = f"The margin is {margin:.2f}."
        ran = gaps.groupby(["data", "backbone"]).size().index
        if losses := sum(paper.significant & ~paper.index.isin(ran)):
            note += f" The paper itself finds a significant loss in {losses} of the deep networks that we have not run."
        results = [Result(written(found), basis, exceeds(found, -margin), note)] * bool(found.n)
    theirs = f"{(paper.fuzzy - paper.dense).mean():+.2f}"
    return claimed(MAIN, "Table I", "The fuzzy head does not reduce accuracy", theirs, results)


def _table_i(runs: pd.DataFrame) -> Iterator[dict[str, str]]:
    for (data, backbone), paper in published.table_i().iterrows():
        cell, name = runs[(runs.data == data) & (runs.backbone == backbone)], f"{backbone} on {data}"
        groups = [
            (protocol, f"{protocol}, {len(rows.curve.iloc[0])} epochs", rows)
            for protocol, rows in cell.groupby("protocol")
        ]
        deep = backbone not in ("lenet", "resnet20", "resnet29")
        subject = MAIN._replace(
            gist="Table I's ResNet164 and Wide ResNets" if deep else "Table I's accuracies are reached"
        )
        for head in published.HEADS:
            slack, results = 2 * MISPRINTS.get(paper[f"{head}_std"], paper[f"{head}_std"]), []
            for protocol, basis, rows in groups:
                epoch = "best" if protocol == "paper" else "last"  # like with like: the paper's are best epochs
                if len(scores := rows[epoch][rows["head"] == head]):
                    results.append(
                        Result(spread(scores), f"{basis}, {epoch} epoch", reaches(scores, paper[head], slack))
                    )
            yield from claimed(subject, "Table I", f"{name}: the {head} head's accuracy", paper[head], results)
        results = []
        for _, basis, rows in groups:
            if (found := table_i.verdicts(rows, 1).iloc[0]).pairs:
                gap = written(found.rename({"difference": "mean", "pairs": "n"}))
                verdict = holds(found.difference >= 0 or found.welch_p >= ALPHA) if found.pairs > 1 else OPEN
                note = f"Welch's p = {found.welch_p:.2f}" if found.pairs > 1 else "One pair gives no test."
                results.append(Result(gap, f"{basis}, {pairs(found.pairs)}", verdict, note))
        subject = subject if deep else MAIN._replace(gist="no significant loss in single experiments")
        theirs = f"{paper.fuzzy - paper.dense:+.2f}" + ", significant" * bool(paper.significant)
        yield from claimed(subject, "Table I", f"{name}: fuzzy is not significantly worse", theirs, results)


def _table_ii(records: list[Record]) -> Iterator[dict[str, str]]:
    clustered = dict(measured("clustering")).get("short", pd.DataFrame(columns=table_ii.COLUMNS))
    cells, paper = table_ii.ours(records, clustered), published.table_ii()
    for data in "mnist", "fashion-mnist", "cifar10":
        here = cells[cells.data == data]
        for method in [*table_ii.DEEP.values(), *table_ii.DEEP]:
            theirs, results = paper[data][method], []
            for base, rows in here[here.method == method].groupby("backbone"):
                verdict, note = reaches(rows.accuracy, theirs, sampling_error(theirs, TEST_IMAGES)), ""
                if verdict != YES and base == "lenet":
                    dense = published.table_i().dense[data]
                    verdict = OPEN
                    note = (
                        "Ours clusters LeNet's features, with untuned settings. The paper names no backbone here; its "
                        f"LeNet scores {dense['lenet']:.0f}, and its deep ones {dense.drop('lenet').min():.0f} or more."
                    )
                elif rows.accuracy.mean() > theirs + 5:
                    note = "Far above the paper's figure, which states no settings. That makes DCNFIS's lead smaller."
                elif verdict != YES:
                    note = "The paper gives no settings for the clustering, and ours are untuned."
                results.append(Result(spread(rows.accuracy), f"short, {base}", verdict, note))
            yield from claimed(TABLE_II, "Table II", f"{method} on {data}: accuracy", theirs, results)
        seeds, results = here.pivot(index="seed", columns="method", values="accuracy"), []
        if {"DCNFIS", *table_ii.DEEP.values()} <= set(seeds):
            rival = seeds.drop(columns="DCNFIS").mean().idxmax()
            lead = interval(seeds.DCNFIS - seeds[rival])
            results = [Result(f"{written(lead)} on {rival}", f"short, {pairs(lead.n)}", exceeds(lead))]
        lead = f"{paper[data].DCNFIS - paper[data][table_ii.TRAINED[1:]].max():+.2f}"
        subject = TABLE_II._replace(gist="DCNFIS leads the other fuzzy methods")
        yield from claimed(subject, "Table II", f"DCNFIS leads the trained methods on {data}", lead, results)
    for method, row in paper.drop(table_ii.TRAINED).iterrows():
        figures = ", ".join(f"{accuracy:g} on {data}" for data, accuracy in row.dropna().items())
        subject = TABLE_II._replace(gist="the ten methods that Table II quotes from other papers")
        yield from claimed(subject, "Table II", f"{method}: accuracy", figures, [])


def _cifar100_lead(runs: pd.DataFrame) -> Iterator[dict[str, str]]:
    """Nothing else in this column of Table II can be trained, so the paper's backbone meets the best quoted figure."""
    paper = published.table_ii()
    quoted = paper.cifar100.drop("DCNFIS").max()
    runs = runs[(runs.data == "cifar100") & (runs.backbone == "wrn-28-12") & (runs["head"] == "fuzzy")]
    leads = [(protocol, interval(rows["last"] - quoted)) for protocol, rows in runs.groupby("protocol")]
    results = [Result(written(one), f"{protocol}, wrn-28-12 ({one.n:.0f})", exceeds(one)) for protocol, one in leads]
    subject, lead = TABLE_II._replace(gist="DCNFIS's lead on CIFAR-100"), f"{paper.cifar100.DCNFIS - quoted:+.2f}"
    yield from claimed(subject, "Table II", "DCNFIS leads the quoted methods on cifar100", lead, results)


def _table_iii(records: list[Record]) -> Iterator[dict[str, str]]:
    runs = table_iii.runs("", filter(table_iii.belongs, records))
    runs = runs[runs.what == table_iii.REAL]
    for (stage, epoch), paper in published.table_iii().iterrows():
        here, name = runs[(runs.stage == stage) & (runs.epoch == epoch)], f"{stage}, epoch {epoch}"
        here = here.drop_duplicates(["head", "seed"])
        tops = {head: here[here["head"] == head].set_index("seed")["top-1"] for head in published.HEADS}
        for head, top in tops.items():
            slack = sampling_error(paper[head], SIZES[1])
            results = [Result(spread(top), "paper", reaches(top, paper[head], slack))] if len(top) else []
            yield from claimed(TABLE_III, "Table III", f"{name}: the {head} head's top-1", paper[head], results)
        if (lead := paper.fuzzy - paper.dense) > 0:
            gap = interval(tops["fuzzy"] - tops["dense"])
            results = [Result(written(gap), f"paper, {pairs(gap.n)}", exceeds(gap))] if gap.n else []
            yield from claimed(TABLE_III, "Table III", f"{name}: fuzzy beats dense", f"{lead:+.2f}", results)
