"""Intervals, the tests that turn them into verdicts, and the rows in which a notebook states its verdicts."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from .. import files
from . import evidence

YES, NO, OPEN, NOT_RUN, DRAWN = "holds", "does not hold", "inconclusive", "not run", "only redrawn"
ALPHA = 0.05


def interval(values: ArrayLike, level: float = 1 - ALPHA) -> pd.Series:
    """The mean of the values that are not missing, Student's interval for it, and their number."""
    known = pd.Series(np.asarray(values, float)).dropna()
    mean, reach = known.mean(), stats.t.ppf((1 + level) / 2, len(known) - 1) * known.sem()
    return pd.Series({"mean": mean, "low": mean - reach, "high": mean + reach, "n": len(known)})


def intervals(table: pd.DataFrame) -> pd.DataFrame:
    """`interval` of each column, as a row."""
    return table.apply(interval).T.astype({"n": int})


def spread(values: pd.Series) -> str:
    """Mean ± standard deviation (count)."""
    return f"{values.mean():.2f}{f' ± {values.std():.2f}' if len(values) > 1 else ''} ({len(values)})"


def reaches(accuracies: pd.Series, published: float, slack: float) -> str:
    """YES if the mean is no more than `slack` below the published accuracy; NO if its whole 95% interval is."""
    bar, found = published - slack, interval(accuracies)
    return YES if found["mean"] >= bar else NO if found["high"] < bar else OPEN


def sampling_error(accuracy: float, images: int) -> float:
    """Two binomial standard errors, in points: the slack where a paper gives no deviation of its own."""
    return 2 * (accuracy * (100 - accuracy) / images) ** 0.5


def exceeds(found: pd.Series, bar: float = 0) -> str:
    """YES if the whole interval is above the bar, and NO if it is all at or below it."""
    return YES if found["low"] > bar else NO if found["high"] <= bar else OPEN


def holds(condition: object) -> str:
    return YES if condition else NO


def written(found: pd.Series) -> str:
    """A mean with its interval, if it has one."""
    return f"{found['mean']:+.2f}" + (f" ({found['low']:+.2f} to {found['high']:+.2f})" if found["n"] > 1 else "")


def counted(number: float, thing: str) -> str:
    return f"{number:.0f} {thing}{'s' * bool(number != 1)}"


class Result(NamedTuple):
    ours: str = ""
    basis: str = ""  # the seeds and budget behind ours
    verdict: str = NOT_RUN
    note: str = ""


class Verdicts:
    """One notebook's verdicts. They rest on the complete data sets, so under `demo` on recorded results alone."""

    def __init__(self, notebook: str, topic: str) -> None:
        self.notebook, self.topic = notebook, topic
        self.claims: dict[tuple[str, str], list[dict[str, str]]] = {}  # so that a cell can be run twice

    def add(
        self, where: str, claim: str, published: object, results: Iterable[Result], summary: str, ours: bool = False
    ) -> None:
        """A row for each result, or one that says "not run".

        `summary` is the claim as the scoreboard's summary words it, and several claims may share one. `ours` marks a
        check that neither paper makes.
        """
        about = {"topic": self.topic, "notebook": self.notebook, "whose": "ours" if ours else "the paper's"}
        about |= {"summary": summary, "where": where, "claim": claim, "published": str(published)}
        self.claims[where, claim] = [about | result._asdict() for result in list(results) or [Result()]]

    def illustration(self, where: str, name: str) -> None:
        """A figure that makes no claim."""
        exists = (files.home() / "figures" / f"{name}.png").exists()
        self.add(where, "None", "", [Result(f"figures/{name}.png", "", DRAWN)] * exists, "illustrations")

    def write(self) -> pd.DataFrame:
        """Leave the rows for the scoreboard, unless they are the committed ones, and give them for display."""
        table = pd.DataFrame([row for rows in self.claims.values() for row in rows])
        text, (committed, own) = table.to_json(orient="records", lines=True, force_ascii=False), _paths(self.notebook)
        if committed.exists() and committed.read_text(encoding="utf-8") == text:
            own.unlink(missing_ok=True)
            print("These are the recorded verdicts.")
        else:
            with files.atomically(own) as scratch:
                scratch.write_text(text, encoding="utf-8")
            print("These differ from the recorded verdicts, and take their place on your scoreboard.")
        return table.set_index(["where", "claim"])[["verdict", "published", "ours", "basis", "note"]]


def gathered() -> pd.DataFrame:
    """Every notebook's rows. `source` says whether they are the recorded ones or the user's own."""
    found = {}
    for source, folder in zip(("recorded", "yours"), _paths("*"), strict=True):
        for path in folder.parent.glob("[!.]*.jsonl"):
            found[path.name] = pd.read_json(path, lines=True, dtype=False).assign(source=source)
    return pd.concat([found[name] for name in sorted(found)], ignore_index=True)


def _paths(notebook: str) -> list[Path]:
    return [place / "verdicts" / f"{notebook}.jsonl" for place in (evidence.folder(), files.runs_folder())]
