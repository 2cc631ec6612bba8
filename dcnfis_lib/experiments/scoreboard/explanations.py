"""Sections III-C, VI-A and VI-B: medoids, saliency and the features' layout."""

from collections.abc import Iterator

import pandas as pd
from scipy import stats

from ...explaining.methods import GUIDED
from ..case_study import AUTHORS, OURS
from ..statistics import ALPHA
from .evidence import measured
from .verdicts import NO, OPEN, YES, Result, Subject, claimed, every, exceeds, holds, written

MEDOIDS = Subject("Medoids", "05_medoids_and_saliency", "each rule's medoid is of its class")
MAPS = Subject("Saliency maps", "05_medoids_and_saliency", "guided backpropagation has the best RISE score")
LAYOUT = Subject("The features' layout", "06_umap", "features separate the classes")
Rows = Iterator[dict[str, str]]


def claims() -> Rows:
    yield from (*_medoids(), *_maps(), *_layout())


def _seeds(rows: pd.DataFrame) -> str:
    return f"{len(rows)} seed{'s' * (len(rows) > 1)}"


def _medoids() -> Rows:
    found = [
        (f"{profile}, {model}", one) for profile, rows in measured("medoids") for model, one in rows.groupby("model")
    ]
    for _, rows in measured("causes"):
        undone = rows[rows.recipe.str.startswith("paper")].groupby("data")
        found += [(f"paper, LeNet on {data}", one) for data, one in undone]
    results, agreeing = [], []
    for basis, rows in found:
        counts, basis = rows["fitting medoids"], f"{basis}, {_seeds(rows)}"
        verdict, note = holds((counts == 10).all()), ""
        if verdict == NO and "lenet" in basis.lower():
            verdict, note = OPEN, "The paper names no backbone for Figure 3, and its case study uses a ResNet."
        results.append(Result(", ".join(f"{count:.0f}" for count in counts) + " of 10", basis, verdict, note))
        agreeing.append(Result(f"{rows.agreement.mean():.0%}", basis, holds(rows.agreement.mean() >= 0.95)))
    for backbone in "ResNet29", "LeNet":
        subject, own = (
            MEDOIDS._replace(gist=f"{MEDOIDS.gist} in {backbone}"),
            [r for r in results if backbone in r.basis],
        )
        yield from claimed(subject, "Figures 3, 4", "Each rule's medoid is an image of its class", "10 of 10", own)
    subject = MEDOIDS.ours("the largest ω is the prediction for 95% of images")._replace(notebook="09_faithful_rules")
    yield from claimed(subject, "Algorithm 2", "The largest ω is the prediction's, for 19 images in 20", "", agreeing)


def _above(topic: str, compared: str, bar: float) -> list[Result]:
    """Whether the row `compared` of a table of intervals exceeds the bar."""
    found = [
        (profile, one) for profile, rows in measured(topic) for _, one in rows[rows.compared == compared].iterrows()
    ]
    return [Result(written(one), f"{profile}, {one.n:.0f} images", exceeds(one, bar)) for profile, one in found]


def _beside_pixels(topic: str, chance: float, enough: float) -> list[Result]:
    results = []
    for profile, rows in measured(topic):
        maps, pixels = (rows.set_index("compared").loc[name] for name in ("saliency", "pixels"))
        verdict = YES if maps.low > enough else NO if maps.high <= chance else OPEN
        ours, note = f"{maps['mean']:.0%} ({maps.low:.0%} to {maps.high:.0%})", f"Raw pixels give {pixels['mean']:.0%}."
        results.append(Result(ours, f"{profile}, {maps.n:.0f} images", verdict, note))
    return results


def _maps() -> Rows:
    results = []
    for profile, rows in measured("rise"):
        leads = rows[rows.measure == "guided's lead"].set_index("method")
        closest, verdict = leads["mean"].idxmin(), every(leads.apply(exceeds, axis=1))
        ours = f"{written(leads.loc[closest])} on {closest}"
        note = (
            "Guided backpropagation is given the best of its forms. The paper names neither its rivals nor the model."
        )
        results.append(Result(ours, f"{profile}, ResNet29, {rows.n.max()} images", verdict, note))
    claim = "Guided backpropagation has the best RISE score"
    yield from claimed(MAPS._replace(gist=f"{MAPS.gist} on our ResNet29"), "Section III-C", claim, "no figure", results)
    results = []
    for _, rows in measured("causes"):
        for data, one in rows[rows.recipe.str.startswith("paper")].groupby("data"):
            leads, basis = one["guided's lead"], f"paper, LeNet on {data}, {_seeds(one)}"
            verdict = holds(leads.iloc[0] > 0) if len(leads) > 1 and (leads > 0).nunique() == 1 else OPEN
            results.append(Result(", ".join(map("{:+.2f}".format, leads)), basis, verdict, "On Grad-CAM or occlusion."))
    yield from claimed(MAPS._replace(gist=f"{MAPS.gist} on LeNet"), "Section III-C", claim, "no figure", results)

    subject, claim = MAPS._replace(gist="classes have maps of their own"), "A map tells its image's class (chance: 0.1)"
    results = _beside_pixels("likeness", 0.1, 0.1)
    yield from claimed(subject, "Section VI-A", claim, '"class discriminativeness" in Figure 4', results)
    yield from _line()
    subject = MAPS._replace(gist="a mistake's map resembles the predicted class's medoid")
    claim = "A mistake's map is nearer the predicted class's medoid than the true class's (chance: 0.5)"
    yield from claimed(subject, "Figure 6", claim, "each of 18 selected", _beside_pixels("resemblance", 0.5, 0.9))
    subject = MAPS._replace(gist="a correct image's map is very similar to its medoid's")
    apart = _above("similarity", "own less others", 0)
    results = [
        own._replace(verdict=own.verdict if own.verdict == YES else NO if gap.verdict == NO else OPEN)
        for own, gap in zip(_above("similarity", "own", 0.5), apart, strict=True)
    ]
    claim = "A correct image's map correlates with its medoid's (above 0.5)"
    yield from claimed(subject, "Figure 7", claim, '"very similar"', results)

    subject, claim = (
        MAPS.ours("maps say more than pixels"),
        "Mistakes resemble the predicted medoid more often in maps than in pixels",
    )
    yield from claimed(subject, "Figure 6", claim, "", _above("resemblance", "saliency less pixels", 0))
    for measure, gist in (
        ("other class", "with the class asked for"),
        ("randomised head", "when the head is randomised"),
    ):
        results = []
        for profile, rows in measured("sanity"):
            for _, one in rows[(rows.measure == measure) & rows.method.str.startswith(GUIDED)].iterrows():
                verdict = YES if one.high < 0.5 else NO if one.low >= 0.5 else OPEN
                start = AUTHORS if one.method.endswith(AUTHORS) else OURS
                results.append(Result(written(one), f"{profile}, {one.n:.0f} images", verdict, start))
        claim = f"An image's guided map changes {gist} (correlation below 0.5)"
        yield from claimed(MAPS.ours(f"a guided map changes {gist}"), "Section VI-A", claim, "", results)


def _line() -> Rows:
    """The paper reads its claim off two medoids. A verdict needs them to agree with their classes."""
    results, control = [], []
    for profile, rows in measured("line"):
        for (yellow, start), one in rows.set_index("compared").groupby(["yellow", "start"], sort=False):
            gap, medoids = one.loc["Dress less T-shirt"], one["mean"][["Dress's medoid", "T-shirt's medoid"]]
            verdict = exceeds(gap) if (exceeds(gap) == YES) == (medoids.iloc[0] > medoids.iloc[1]) else OPEN
            basis, note = f"{profile}, {gap.n:.0f} pairs of images", f"Yellow is {yellow}; {start}."
            results.append(
                Result(written(gap), basis, verdict, note + " The medoids: {:.0f} against {:.0f}.".format(*medoids))
            )
            asked = one.loc["Dress less Dress as T-shirt"]
            control.append(Result(written(asked), f"{profile}, {asked.n:.0f} images", exceeds(asked), note))
    if len({one.verdict for one in results}) > 1:  # the second reading of yellow was added after seeing the first
        results = [one._replace(verdict=OPEN, note=f"{one.note} The readings of yellow disagree.") for one in results]
    subject = MAPS._replace(gist="Figure 5's line tells Dress from T-shirt")
    yield from claimed(subject, "Figure 5", "Dress has a longer yellow line than T-shirt (pixels)", "by eye", results)
    claim = "A dress's line is longer in its map for Dress than in its map for T-shirt"
    yield from claimed(MAPS.ours("Figure 5's line depends on the class asked for"), "Figure 5", claim, "", control)


def _layout() -> Rows:
    results = []
    for profile, rows in measured("separation"):
        pixels, features = (rows.set_index("space").loc[space] for space in ("pixels", "features"))
        ours = f"silhouette {features.silhouette:.2f} against {pixels.silhouette:.2f}"
        results.append(Result(ours, f"{profile}, 1 seed", holds((features > pixels).all())))
    yield from claimed(LAYOUT, "Figure 8", "Features separate the classes better than pixels", "by eye", results)

    results = []
    for profile, rows in measured("tops"):
        verdict, note = holds(stats.binom.cdf(correct := rows.correct[0], 32, 31 / 32) >= ALPHA), ""
        if verdict == NO and profile != "paper":
            verdict, note = OPEN, "They are training images, which 15 epochs fit less closely than the paper's 200."
        results.append(Result(f"{correct} of 32", f"{profile}, 1 seed", verdict, note))
    subject = LAYOUT._replace(gist="sleeveless tops are classified correctly")
    yield from claimed(subject, "Section VI-B", "Sleeveless tops are classified correctly", "31 of 32", results)

    lobe, tight = (
        LAYOUT._replace(gist="sleeveless tops form a lobe away from the medoid"),
        LAYOUT.ours("sleeveless tops cluster in feature space"),
    )
    for subject, topic, measure, claim in (
        (lobe, "layout", "distance to the medoid", "lie away from the medoid in UMAP's layout"),
        (lobe, "layout", "distance to each other", "lie together in UMAP's layout"),
        (tight, "lobe", "distance to the medoid", "lie away from the medoid in the features themselves"),
        (tight, "lobe", "distance to each other", "lie together in the features themselves"),
    ):
        tests = [(profile, rows.set_index("measure").loc[measure]) for profile, rows in measured(topic)]
        results = [
            Result(
                f"{one.observed:.2f} against {one['by chance']:.2f}, p = {one.p:.4f}",
                f"{profile}, 32 images, 1 seed",
                YES if one.p < ALPHA else NO if one.p > 1 - ALPHA else OPEN,
            )
            for profile, one in tests
        ]
        yield from claimed(subject, "Figure 10", f"Sleeveless tops {claim}", "by eye" * (subject is lobe), results)
