import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dcnfis_lib.experiments.notebook import definitions

statistics = definitions("02_benchmarks")


@pytest.mark.parametrize("seed", range(30))
def test_compare_equals_scipy_and_two_one_sided_tests(seed):
    random = np.random.default_rng(seed)
    dense = pd.Series(random.normal(90, 0.3, random.integers(2, 10)))
    fuzzy = dense + random.normal(random.uniform(-1, 1), 0.2, len(dense))
    result = statistics.compare(dense, fuzzy[::-1], margin=0.5)
    assert (result["low"], result["high"]) == pytest.approx(stats.ttest_rel(fuzzy, dense).confidence_interval(0.9))
    assert result["Welch's p"] == pytest.approx(stats.ttest_ind(fuzzy, dense, equal_var=False).pvalue)

    def shown(side, bound):
        return stats.ttest_1samp(fuzzy - dense, bound, alternative=side).pvalue < 0.05

    assert (result["verdict"] == "equivalent") == (shown("greater", -0.5) and shown("less", 0.5))
    assert (result["verdict"] == "dense is better") == shown("less", -0.5)
    assert (result["verdict"] == "fuzzy is better") == shown("greater", 0.5)


def test_one_seed_gives_no_verdict():
    result = statistics.compare(pd.Series({0: 90.0, 1: 91.0}), pd.Series({1: 91.1, 2: 50.0}), 0.5)
    assert (result["n"], result["verdict"]) == (1, "no verdict") and np.isnan(result["Welch's p"])
