"""Every table, figure and testable claim of both papers, judged from the committed results and the user's own."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from .. import files
from ..training.records import Record
from . import frnn, measurements, published, recorded, table_i, table_ii, table_iii
from .statistics import interval, spread
from .verdicts import NO, NOT_RUN, OPEN, YES, Claim, every, exceeds, holds, reaches, written

MARGIN = 0.5  # points within which two models count as equally accurate
PROFILES = f"{table_i.SHORT}|paper"
ILLUSTRATIONS = {
    "Figure 1": "fig01_architecture",
    "Figure 2": "fig02_guided_backpropagation",
    "Figure 5": "fig05_tshirt_dress",
    "Figure 9": "fig09_sleeveless",
    "Figure 12": "fig12_mean_image",
    "FRNN Figure 1": "frnn_fig01_activations",
}


def claims() -> pd.DataFrame:
    records = list({record.name: record for record in recorded.records() + recorded.live()}.values())
    parts = _table_i(records), _table_ii(records), _table_iii(records), _explanations(), _mean(records), _frnn(records)
    return pd.DataFrame([claim for part in (*parts, _illustrations()) for claim in part])


def _measured(topic: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """(profile, rows). A user's measurement stands in for the committed one of the same thing."""
    own = [one for one in measurements.within(files.runs_folder(), topic) if one.supersedes(recorded.folder())]
    found = {one.name: one for one in measurements.within(recorded.folder(), topic) + own}.values()
    for profile in sorted({one.about["profile"] for one in found}, reverse=True):
        yield profile, pd.concat([one.table for one in found if one.about["profile"] == profile], ignore_index=True)


def _or_not_run(where: str, claim: str, paper: object, results: list[tuple[str, str, str]]) -> list[Claim]:
    """A claim for each (ours, basis, verdict), or one that says "not run"."""
    return [Claim(where, claim, str(paper), *result) for result in results or [("", "", NOT_RUN)]]


def _table_i(records: list[Record]) -> Iterator[Claim]:
    runs = table_i.runs("", records)
    runs = runs[runs.protocol.str.fullmatch(PROFILES)]
    for (data, backbone), paper in published.table_i().iterrows():
        cell, name = runs[(runs.data == data) & (runs.backbone == backbone)], f"{backbone} on {data}"
        groups = [
            (f"{protocol}, {len(rows.curve.iloc[0])} epochs", rows) for protocol, rows in cell.groupby("protocol")
        ]
        for head in published.HEADS:
            scores = [(basis, rows["last"][rows["head"] == head]) for basis, rows in groups]
            results = [(spread(last), basis, reaches(last, paper[head])) for basis, last in scores if len(last)]
            yield from _or_not_run("Table I", f"{name}: the {head} head's accuracy", paper[head], results)
        results = []
        for basis, rows in groups:
            if (found := table_i.verdicts(rows, MARGIN).iloc[0]).pairs:
                gap = written(found.rename({"difference": "mean", "pairs": "n"}))
                results.append((gap, f"{basis}, {found.pairs} pairs", exceeds(found, -MARGIN)))
        yield from _or_not_run("Table I", f"{name}: fuzzy is as accurate", f"{paper.fuzzy - paper.dense:+.2f}", results)


def _table_ii(records: list[Record]) -> Iterator[Claim]:
    clustered = dict(_measured("clustering")).get("short", pd.DataFrame(columns=table_ii.COLUMNS))
    cells, paper = table_ii.ours(records, clustered), published.table_ii()
    for data in "mnist", "fashion-mnist", "cifar10":
        here = cells[cells.data == data]
        for method in [*table_ii.DEEP.values(), *table_ii.DEEP]:
            results = [
                (spread(rows.accuracy), f"short, {base}", reaches(rows.accuracy, paper[data][method]))
                for base, rows in here[here.method == method].groupby("backbone")
            ]
            yield from _or_not_run("Table II", f"{method} on {data}: accuracy", paper[data][method], results)
        seeds, results = here.pivot(index="seed", columns="method", values="accuracy"), []
        if {"DCNFIS", *table_ii.DEEP.values()} <= set(seeds):
            rival = seeds.drop(columns="DCNFIS").mean().idxmax()
            lead = interval(seeds.DCNFIS - seeds[rival])
            results = [(f"{written(lead)} on {rival}", f"short, {lead.n:.0f} pairs", exceeds(lead))]
        lead = f"{paper[data].DCNFIS - paper[data][table_ii.TRAINED[1:]].max():+.2f}"
        yield from _or_not_run("Table II", f"DCNFIS leads the trained methods on {data}", lead, results)


def _table_iii(records: list[Record]) -> Iterator[Claim]:
    runs = table_iii.runs("", filter(table_iii.belongs, records))
    runs = runs[runs.what == table_iii.REAL]
    for (stage, epoch), paper in published.table_iii().iterrows():
        for head in published.HEADS:
            top = runs["top-1"][(runs.stage == stage) & (runs.epoch == epoch) & (runs["head"] == head)]
            results = [(spread(top), f"paper, {epoch} epochs", reaches(top, paper[head]))] if len(top) else []
            yield from _or_not_run(
                "Table III", f"{stage}, epoch {epoch}: the {head} head's top-1", paper[head], results
            )


def _explanations() -> Iterator[Claim]:
    results = [
        (f"{row['fitting medoids']:.0f} of 10", f"{profile}, {row.model}, 1 seed", holds(row["fitting medoids"] == 10))
        for profile, rows in _measured("medoids")
        for _, row in rows.iterrows()
    ]
    yield from _or_not_run("Figures 3, 4", "Each rule's medoid is an image of its class", "10 of 10", results)

    results = []
    for profile, rows in _measured("rise"):
        leads = rows[rows.measure == "guided's lead"].set_index("method")
        closest = leads["mean"].idxmin()
        verdict = every(leads.apply(exceeds, axis=1))
        results.append((f"{written(leads.loc[closest])} on {closest}", f"{profile}, {rows.n.max()} images", verdict))
    yield from _or_not_run("Section III-C", "Guided backpropagation has the best RISE score", "no figure", results)

    for where, topic, compared, claim, bar in (
        ("Figure 6", "resemblance", "saliency", "A mistake's map is nearer the predicted class's medoid (share)", 0.5),
        ("Figure 6", "resemblance", "saliency less pixels", "A mistake's map does so more often than its pixels", 0),
        ("Figure 7", "likeness", "saliency", "A correct image's map is nearest its own class's medoid (share)", 0.5),
    ):
        shares = [(profile, rows.set_index("compared").loc[compared]) for profile, rows in _measured(topic)]
        results = [(written(one), f"{profile}, {one.n:.0f} images", exceeds(one, bar)) for profile, one in shares]
        yield from _or_not_run(where, claim, "by eye", results)

    results = []
    for profile, rows in _measured("separation"):
        pixels, features = (rows.set_index("space").loc[space] for space in ("pixels", "features"))
        ours = f"silhouette {features.silhouette:.2f} against {pixels.silhouette:.2f}"
        results.append((ours, f"{profile}, 1 seed", holds((features > pixels).all())))
    yield from _or_not_run("Figure 8", "Features separate the classes better than pixels", "by eye", results)

    for measure, claim in ("distance to the medoid", "lie away from the medoid"), ("distance to each other", "cluster"):
        tests = [(profile, rows.set_index("measure").loc[measure]) for profile, rows in _measured("lobe")]
        results = [
            (
                f"{one.observed:.2f} against {one['by chance']:.2f}, p = {one.p:.4f}",
                f"{profile}, 32 images, 1 seed",
                YES if one.p < 0.05 else NO if one.p > 0.95 else OPEN,
            )
            for profile, one in tests
        ]
        yield from _or_not_run("Figure 10", f"Sleeveless tops {claim}", "by eye", results)


def _mean(records: list[Record]) -> Iterator[Claim]:
    for backbone in "resnet29", "lenet":
        ghosts, gains = [], []
        for profile, rows in _measured("ghost"):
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
        yield from _or_not_run("Figure 11", f"{backbone}: subtracting the mean adds a ghost", "by eye", ghosts)
        yield from _or_not_run("Section VI-C", f"{backbone}: dropping the mean gains 0.4 points", "+0.40", gains)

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
    yield from _or_not_run("Tables IV, V", "resnet29 fits better without the mean", f"{paper:+.2f}", results)


def _but_for_the_mean(record: Record) -> str:
    """A run's protocol, the same for both twins."""
    twins = (replace(record, settings=replace(record.settings, normalise=kind)) for kind in ("none", "pixel-mean"))
    return min(map(table_i.protocol, twins), key=len)


def _frnn(records: list[Record]) -> Iterator[Claim]:
    runs, table = frnn.runs("", records), published.frnn().test_accuracy
    runs = runs[runs.protocol.isin(["short", "paper"]) & runs.variant.isin(["", "Eq. 1"])]
    for (data, model), paper in table.items():
        results = [
            (
                spread(rows.test_accuracy),
                f"{protocol}, {rows.epochs.max():.0f} epochs",
                reaches(rows.test_accuracy, paper, 0.5),
            )
            for protocol, rows in runs[(runs.data == data) & (runs.model == model)].groupby("protocol")
        ]
        yield from _or_not_run("FRNN Table 1", f"{model} on {data}: accuracy", paper, results)
    for data, claim, bar, side in (
        ("mnist", "MaxMin is within a point of the CNN on mnist", -1, 1),
        ("cifar10", "The CNN is ahead of MaxMin on cifar10", 0, -1),
    ):
        results = []
        for protocol, rows in runs[runs.data == data].groupby("protocol"):
            seeds = rows.pivot(index="seed", columns="model", values="test_accuracy")
            if {"MaxMin", "Conv2D+ReLU"} <= set(seeds):
                gap = interval(side * (seeds["MaxMin"] - seeds["Conv2D+ReLU"]))
                results.append((written(gap), f"{protocol}, {gap.n:.0f} pairs", exceeds(gap, bar)))
        paper = side * (table[data, "MaxMin"] - table[data, "Conv2D+ReLU"])
        yield from _or_not_run("FRNN section 3", claim, f"{paper:+d}", results)
    for figure, data in ("FRNN Figure 2", "cifar10"), ("FRNN Figure 3", "mnist"):
        for method in "Grad-CAM", "gradient x input", "integrated gradients":
            key = "MaxMin's lead", data, method
            leads = [
                (profile, rows.set_index(["network", "data", "method"]).loc[key]) for profile, rows in _measured("frnn")
            ]
            results = [(written(one), f"{profile}, {one.n:.0f} images, 1 seed", exceeds(one)) for profile, one in leads]
            yield from _or_not_run(figure, f"MaxMin explains better on {data}: {method}", "by eye", results)


def _illustrations() -> Iterator[Claim]:
    for where, name in ILLUSTRATIONS.items():
        results = [(f"figures/{name}.png", "drawn, not tested", YES)] if recorded.figure(name).exists() else []
        yield from _or_not_run(where, "An illustration is redrawn", "", results)
