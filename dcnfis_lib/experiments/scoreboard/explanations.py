"""Sections III-C, VI-A and VI-B: medoids, saliency and the features' layout."""

from collections.abc import Iterator

import pandas as pd

from ...explaining.saliency import GUIDED
from .evidence import measured
from .verdicts import NO, OPEN, YES, Claim, every, exceeds, holds, or_not_run, reaches, written


def claims() -> Iterator[Claim]:
    results = [
        (f"{row['fitting medoids']:.0f} of 10", f"{profile}, {row.model}, 1 seed", holds(row["fitting medoids"] == 10))
        for profile, rows in measured("medoids")
        for _, row in rows.iterrows()
    ]
    yield from or_not_run("Figures 3, 4", "Each rule's medoid is an image of its class", "10 of 10", results)

    results = []
    for profile, rows in measured("rise"):
        leads = rows[rows.measure == "guided's lead"].set_index("method")
        closest = leads["mean"].idxmin()
        verdict = every(leads.apply(exceeds, axis=1))
        results.append((f"{written(leads.loc[closest])} on {closest}", f"{profile}, {rows.n.max()} images", verdict))
    yield from or_not_run("Section III-C", "Guided backpropagation has the best RISE score", "no figure", results)

    results = []
    for profile, rows in measured("sanity"):
        one = rows.set_index(["measure", "method"]).loc["other class", GUIDED]
        verdict = YES if one.high < 0.5 else NO if one.low >= 0.5 else OPEN
        results.append((f"correlation {written(one)}", f"{profile}, {one.n:.0f} images", verdict))
    yield from or_not_run("Section VI-A", "Maps are class discriminative", "by eye", results)

    for where, topic, compared, claim, bar in (
        ("Figure 6", "resemblance", "saliency", "A mistake's map is nearer the predicted class's medoid (share)", 0.5),
        ("Figure 6", "resemblance", "saliency less pixels", "A mistake's map does so more often than its pixels", 0),
        ("Figure 7", "likeness", "saliency", "A correct image's map is nearest its own class's medoid (share)", 0.5),
    ):
        shares = [(profile, rows.set_index("compared").loc[compared]) for profile, rows in measured(topic)]
        results = [(written(one), f"{profile}, {one.n:.0f} images", exceeds(one, bar)) for profile, one in shares]
        yield from or_not_run(where, claim, "by eye", results)

    results = []
    for profile, rows in measured("separation"):
        pixels, features = (rows.set_index("space").loc[space] for space in ("pixels", "features"))
        ours = f"silhouette {features.silhouette:.2f} against {pixels.silhouette:.2f}"
        results.append((ours, f"{profile}, 1 seed", holds((features > pixels).all())))
    yield from or_not_run("Figure 8", "Features separate the classes better than pixels", "by eye", results)

    results = [
        (f"{row.correct} of 32", f"{profile}, 1 seed", reaches(pd.Series([100 * row.correct / 32]), 100 * 31 / 32))
        for profile, rows in measured("tops")
        for _, row in rows.iterrows()
    ]
    yield from or_not_run("Section VI-B", "Sleeveless tops are classified correctly", "31 of 32", results)

    for measure, claim in ("distance to the medoid", "lie away from the medoid"), ("distance to each other", "cluster"):
        tests = [(profile, rows.set_index("measure").loc[measure]) for profile, rows in measured("lobe")]
        results = [
            (
                f"{one.observed:.2f} against {one['by chance']:.2f}, p = {one.p:.4f}",
                f"{profile}, 32 images, 1 seed",
                YES if one.p < 0.05 else NO if one.p > 0.95 else OPEN,
            )
            for profile, one in tests
        ]
        yield from or_not_run("Figure 10", f"Sleeveless tops {claim}", "by eye", results)
