"""The papers' own figures, in percent."""

from pathlib import Path

import pandas as pd

TABLES = Path(__file__).parent / "tables"
HEADS = ("dense", "fuzzy")  # that the paper compares


def table_i() -> pd.DataFrame:
    """As printed, misprints included. `significant` is the paper's own mark."""
    return pd.read_csv(TABLES / "table1.csv", index_col=["data", "backbone"])


def authors_logs() -> pd.DataFrame:
    """Fashion-MNIST test accuracy by epoch: the mean of five runs at batch 32, logged in rkluzinski/research-2019."""
    return pd.read_csv(TABLES / "logs.csv", index_col=["backbone", "head"])


def table_iii() -> pd.DataFrame:
    """Top-1 accuracy of Xception on ILSVRC's validation set."""
    return pd.read_csv(TABLES / "table3.csv", index_col=["stage", "epoch"])


def table_ii() -> pd.DataFrame:
    """The paper gives most rows only a reference's number, which follows our name for the method. FRNN is its [87]."""
    return pd.read_csv(TABLES / "table2.csv", index_col="method")


def confusion(mean_subtracted: bool) -> pd.DataFrame:
    """Table IV or Table V: counts on Fashion-MNIST's training set."""
    table = pd.read_csv(TABLES / f"table{4 if mean_subtracted else 5}.csv", index_col="true")
    return table.rename_axis(columns="predicted")


def frnn() -> pd.DataFrame:
    """The FRNN paper's Table 1, which gives accuracy to the nearest percent."""
    return pd.read_csv(TABLES / "frnn.csv", index_col=["data", "model"])


# The FRNN authors' later figures for CIFAR-10, with clipping in place of Eq. 1 (EmanuelOverflow/AFRNN).
FRNN_CLIPPED = {"MaxMin": 49.0, "MaxMin (2L)": 50.0}
