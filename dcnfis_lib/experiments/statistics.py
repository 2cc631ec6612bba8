"""Is the fuzzy head as accurate as the dense one?"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

ALPHA = 0.05


@dataclass(frozen=True)
class Comparison:
    pairs: int
    difference: float  # fuzzy less dense
    low: float  # the 90% interval, which makes two one-sided tests at ALPHA
    high: float
    welch_p: float
    verdict: str


def welch(mean_a: float, std_a: float, mean_b: float, std_b: float, n: int) -> float:
    """The two-sided p of the t-test for unequal variances, from summaries of n runs each."""
    return float(stats.ttest_ind_from_stats(mean_a, std_a, n, mean_b, std_b, n, equal_var=False).pvalue)


def compare(dense: pd.Series, fuzzy: pd.Series, margin: float) -> Comparison:
    """Accuracies indexed by seed. Only seeds that both heads have are used.

    "equivalent" needs the whole interval inside the margin, and "better" the whole interval beyond it.
    """
    if not margin > 0:
        raise ValueError(f"The equivalence margin must be above zero, not {margin}.")
    gaps = (fuzzy - dense).dropna()
    if len(gaps) < 2:
        reason = "one seed" if len(gaps) else "no pair"
        return Comparison(len(gaps), gaps.mean(), np.nan, np.nan, np.nan, f"no verdict: {reason}")
    reach = stats.t.ppf(1 - ALPHA, len(gaps) - 1) * gaps.sem()
    low, high = gaps.mean() - reach, gaps.mean() + reach
    if -margin < low and high < margin:
        verdict = "equivalent"
    else:
        verdict = "dense is better" if high < -margin else "fuzzy is better" if low > margin else "inconclusive"
    a, b = dense.loc[gaps.index], fuzzy.loc[gaps.index]
    return Comparison(
        len(gaps), gaps.mean(), low, high, welch(a.mean(), a.std(), b.mean(), b.std(), len(gaps)), verdict
    )


def spread(values: pd.Series) -> str:
    """Mean ± standard deviation (count)."""
    return f"{values.mean():.2f}{f' ± {values.std():.2f}' if len(values) > 1 else ''} ({len(values)})"
