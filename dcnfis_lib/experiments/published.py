"""The papers' own figures, in percent."""

from pathlib import Path

import pandas as pd

TABLES = Path(__file__).parent / "tables"


def table_i() -> pd.DataFrame:
    """As printed, misprints included. `significant` is the paper's own mark."""
    return pd.read_csv(TABLES / "table1.csv", index_col=["data", "backbone"])


def authors_logs() -> pd.DataFrame:
    """Fashion-MNIST test accuracy by epoch: the mean of five runs at batch 32, logged in rkluzinski/research-2019."""
    return pd.read_csv(TABLES / "logs.csv", index_col=["backbone", "head"])


def table_iii() -> pd.DataFrame:
    """Top-1 accuracy of Xception on ILSVRC's validation set."""
    return pd.read_csv(TABLES / "table3.csv", index_col=["stage", "epoch"])
