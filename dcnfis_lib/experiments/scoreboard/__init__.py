"""Every table, figure and testable claim of both papers, judged from the committed results and the user's own."""

from collections.abc import Iterator

import pandas as pd

from .. import recorded
from . import accuracy, cost, evidence, explanations, maxmin, mean
from .verdicts import DRAWN, NO, NOT_RUN, OPEN, YES, Result, Subject, claimed

ILLUSTRATIONS = {
    "Figure 1": ("01_fuzzy_head", "fig01_architecture"),
    "Figure 2": ("01_fuzzy_head", "fig02_guided_backpropagation"),
    "Figure 9": ("06_umap", "fig09_sleeveless"),
    "Figure 12": ("07_mean_subtraction", "fig12_mean_image"),
    "FRNN Figure 1": ("08_frnn", "frnn_fig01_activations"),
}


def claims() -> pd.DataFrame:
    records = evidence.records()
    parts = accuracy.claims(records), cost.claims(), explanations.claims(), mean.claims(), maxmin.claims(records)
    return pd.DataFrame([claim for part in (*parts, _illustrations()) for claim in part])


def summary(table: pd.DataFrame) -> list[str]:
    """Lines of Markdown to quote, in which each subject stands once. One failure outweighs any number of successes."""
    main, table = table[table.gist == accuracy.MAIN.gist].iloc[0], table[table.gist != accuracy.MAIN.gist]
    papers, ours = (table[table.whose == whose] for whose in ("the paper's", "ours"))
    run = papers[papers.verdict != NOT_RUN]
    failed, held = (run.gist.isin(run.gist[run.verdict == verdict]) for verdict in (NO, YES))
    unsure, frnn = run.gist.isin(run.gist[run.verdict == OPEN]), run.topic == maxmin.TABLE.topic

    def gists(rows: pd.DataFrame, verdict: str, count: str = "") -> str:
        counts = (rows.verdict == verdict).groupby(rows.gist, sort=False).agg(["sum", "size"])
        named = [f"{gist} ({count} {k} of {n} tests)" if k < n else gist for gist, k, n in counts.itertuples() if k]
        return "; ".join(named) or "nothing"

    return [
        f"**The main claim, that the fuzzy head is as accurate as the dense one: {main.verdict}.** "
        + f"Fuzzy less dense is {main.ours} points, over {main.basis}. {main.note}" * (main.verdict != NOT_RUN),
        f"**Also holds for DCNFIS:** {gists(run[~(failed | unsure | frnn)], YES)}.",
        f"**Holds for FRNN:** {gists(run[~(failed | unsure) & frnn], YES)}.",
        f"**Does not hold:** {gists(run, NO, 'fails')}.",
        f"**Holds in part, and is otherwise inconclusive:** {gists(run[unsure & ~failed], YES, 'passes')}.",
        f"**Inconclusive:** {gists(run[~(failed | held)], OPEN)}.",
        f"**Not run:** {gists(papers, NOT_RUN, 'lacks')}.",
        f"**Our own checks reject these statements**, which are not the papers': {gists(ours, NO, 'fails')}.",
        f"{(papers.verdict == DRAWN).sum()} illustrations make no claim; they are only redrawn, and are counted apart.",
    ]


def _illustrations() -> Iterator[dict[str, str]]:
    for where, (notebook, name) in ILLUSTRATIONS.items():
        results = [Result(f"figures/{name}.png", "", DRAWN)] if recorded.figure(name).exists() else []
        yield from claimed(Subject("Illustrations", notebook, "illustrations"), where, "None", "", results)
