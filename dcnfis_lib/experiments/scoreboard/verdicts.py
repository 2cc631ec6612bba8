"""A claim, and the rules that judge one. Notebook 11 gives their reasons."""

import math
from typing import NamedTuple

import pandas as pd

from ..statistics import interval

YES, NO, OPEN, NOT_RUN, DRAWN = "holds", "does not hold", "inconclusive", "not run", "only redrawn"


class Subject(NamedTuple):
    """What several claims have in common."""

    topic: str
    notebook: str
    gist: str  # as the summary names it
    whose: str = "the paper's"

    def ours(self, gist: str) -> "Subject":
        """For a check that no paper makes."""
        return self._replace(gist=gist, whose="ours")


class Result(NamedTuple):
    ours: str = ""
    basis: str = ""  # the seeds and budget behind ours
    verdict: str = NOT_RUN
    note: str = ""


def claimed(subject: Subject, where: str, claim: str, paper: object, results: list[Result]) -> list[dict[str, str]]:
    """A row for each result, or one that says "not run"."""
    about = subject._asdict() | {"where": where, "claim": claim, "published": str(paper)}
    return [about | result._asdict() for result in results or [Result()]]


def reaches(accuracies: pd.Series, published: float, slack: float) -> str:
    """YES if the mean is no more than `slack` below the published accuracy; NO if its whole 95% interval is."""
    bar, found = published - slack, interval(accuracies)
    return YES if found["mean"] >= bar else NO if found["high"] < bar else OPEN


def sampling_error(accuracy: float, images: int) -> float:
    """Two binomial standard errors, in points: the slack where a paper gives no deviation of its own."""
    return 2 * math.sqrt(accuracy * (100 - accuracy) / images)


def exceeds(found: pd.Series, bar: float = 0) -> str:
    """YES if the whole interval is above the bar, and NO if it is all at or below it."""
    return YES if found["low"] > bar else NO if found["high"] <= bar else OPEN


def every(verdicts: pd.Series) -> str:
    return NO if (verdicts == NO).any() else YES if (verdicts == YES).all() else OPEN


def holds(condition: object) -> str:
    return YES if condition else NO


def written(found: pd.Series) -> str:
    """A mean with its interval, if it has one."""
    return f"{found['mean']:+.2f}" + (f" ({found['low']:+.2f} to {found['high']:+.2f})" if found["n"] > 1 else "")


def pairs(count: float) -> str:
    return f"{count:.0f} pair{'s' * bool(count != 1)}"
