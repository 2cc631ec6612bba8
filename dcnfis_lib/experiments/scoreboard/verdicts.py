"""A claim of a paper, and the rules that judge one."""

from typing import NamedTuple

import pandas as pd

from ..statistics import interval

YES, NO, OPEN, NOT_RUN = "reproduced", "not reproduced", "inconclusive", "not run"
SLACK = 0.05  # of the published error rate


class Claim(NamedTuple):
    where: str
    claim: str
    published: str
    ours: str = ""
    basis: str = ""  # the seeds and budget behind ours
    verdict: str = NOT_RUN


def or_not_run(where: str, claim: str, paper: object, results: list[tuple[str, str, str]]) -> list[Claim]:
    """A claim for each (ours, basis, verdict), or one that says "not run"."""
    return [Claim(where, claim, str(paper), *result) for result in results or [("", "", NOT_RUN)]]


def reaches(accuracies: pd.Series, published: float, rounding: float = 0) -> str:
    """YES if the mean is no more than SLACK below the published accuracy; NO if its whole 95% interval is."""
    bar, found = published - max(SLACK * (100 - published), rounding), interval(accuracies)
    return YES if found["mean"] >= bar else NO if found["high"] < bar else OPEN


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
