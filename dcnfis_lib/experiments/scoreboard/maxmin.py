"""The FRNN paper's table and figures."""

from collections.abc import Iterator

from ...training.records import Record
from .. import frnn, published
from ..statistics import interval, spread
from .evidence import measured
from .verdicts import Result, Subject, claimed, exceeds, pairs, reaches, written

TABLE = Subject("FRNN", "08_frnn", "its Table 1's accuracies")


def claims(records: list[Record]) -> Iterator[dict[str, str]]:
    runs, table = frnn.runs("", records), published.frnn().test_accuracy
    runs = runs[runs.protocol.isin(["short", "paper"]) & runs.variant.isin(["", "Eq. 1"])]
    for (data, model), paper in table.items():
        results = [
            Result(
                spread(rows.test_accuracy),
                f"{protocol}, {rows.epochs.max():.0f} epochs",
                reaches(rows.test_accuracy, paper, 0.5),
                "Far above the paper: standardising the maps helps most." * bool(rows.test_accuracy.mean() > paper + 5),
            )
            for protocol, rows in runs[(runs.data == data) & (runs.model == model)].groupby("protocol")
        ]
        yield from claimed(TABLE, "FRNN Table 1", f"{model} on {data}: accuracy", paper, results)
    for data, claim, bar, side in (
        ("mnist", "MaxMin is within a point of the CNN on mnist", -1, 1),
        ("cifar10", "The CNN is ahead of MaxMin on cifar10", 0, -1),
    ):
        results = []
        for protocol, rows in runs[runs.data == data].groupby("protocol"):
            seeds = rows.pivot(index="seed", columns="model", values="test_accuracy")
            if {"MaxMin", "Conv2D+ReLU"} <= set(seeds):
                gap = interval(side * (seeds["MaxMin"] - seeds["Conv2D+ReLU"]))
                results.append(Result(written(gap), f"{protocol}, {pairs(gap.n)}", exceeds(gap, bar)))
        paper = side * (table[data, "MaxMin"] - table[data, "Conv2D+ReLU"])
        yield from claimed(
            TABLE._replace(gist=claim.replace("The", "the")), "FRNN section 3", claim, f"{paper:+d}", results
        )
    for figure, data in ("FRNN Figure 2", "cifar10"), ("FRNN Figure 3", "mnist"):
        for method in "Grad-CAM", "gradient x input", "integrated gradients":
            key = "MaxMin's lead", data, method
            leads = [
                (profile, rows.set_index(["network", "data", "method"]).loc[key]) for profile, rows in measured("frnn")
            ]
            results = [
                Result(written(one), f"{profile}, {one.n:.0f} images, 1 seed", exceeds(one)) for profile, one in leads
            ]
            subject = TABLE._replace(gist=f"MaxMin explains better on {data}")
            yield from claimed(subject, figure, f"{subject.gist}: {method}", "by eye", results)
