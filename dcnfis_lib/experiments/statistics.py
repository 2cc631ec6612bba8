"""Intervals, and whether one model is as accurate as another."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from .published import HEADS

ALPHA = 0.05


@dataclass(frozen=True)
class Comparison:
    pairs: int
    difference: float  # the other less the reference
    low: float  # the 90% interval, which makes two one-sided tests at ALPHA
    high: float
    welch_p: float
    verdict: str


def welch(mean_a: float, std_a: float, mean_b: float, std_b: float, n: int) -> float:
    """The two-sided p of the t-test for unequal variances, from summaries of n runs each."""
    return float(stats.ttest_ind_from_stats(mean_a, std_a, n, mean_b, std_b, n, equal_var=False).pvalue)


def interval(values: ArrayLike, level: float = 1 - ALPHA) -> pd.Series:
    """The mean of the values that are not missing, Student's interval for it, and their number."""
    known = pd.Series(np.asarray(values, float)).dropna()
    mean, reach = known.mean(), stats.t.ppf((1 + level) / 2, len(known) - 1) * known.sem()
    return pd.Series({"mean": mean, "low": mean - reach, "high": mean + reach, "n": len(known)})


def intervals(table: pd.DataFrame) -> pd.DataFrame:
    """`interval` of each column, as a row."""
    return table.apply(interval).T.astype({"n": int})


def compare(reference: pd.Series, other: pd.Series, margin: float, names: tuple[str, str] = HEADS) -> Comparison:
    """Accuracies indexed by seed. Only seeds that both have are used.

    "equivalent" needs the whole interval inside the margin, and "better" the whole interval beyond it.
    """
    if not margin > 0:
        raise ValueError(f"The equivalence margin must be above zero, not {margin}.")
    gaps = (other - reference).dropna()
    if len(gaps) < 2:
        reason = "one seed" if len(gaps) else "no pair"
        return Comparison(len(gaps), gaps.mean(), np.nan, np.nan, np.nan, f"no verdict: {reason}")
    low, high = interval(gaps, 1 - 2 * ALPHA)[["low", "high"]]
    if -margin < low and high < margin:
        verdict = "equivalent"
    elif high < -margin or low > margin:
        verdict = f"{names[int(low > margin)]} is better"
    else:
        verdict = "inconclusive"
    a, b = reference.loc[gaps.index], other.loc[gaps.index]
    return Comparison(
        len(gaps), gaps.mean(), low, high, welch(a.mean(), a.std(), b.mean(), b.std(), len(gaps)), verdict
    )


def spread(values: pd.Series) -> str:
    """Mean ± standard deviation (count)."""
    return f"{values.mean():.2f}{f' ± {values.std():.2f}' if len(values) > 1 else ''} ({len(values)})"
