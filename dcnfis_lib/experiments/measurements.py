"""Tables measured on finished models: what the scoreboard needs besides the runs' own records."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from .. import files
from ..training import records

FORMAT = 1


@dataclass(frozen=True, eq=False)
class Measurement:
    topic: str
    about: dict[str, Any]  # what was measured
    runs: list[str]  # whose models were used
    environment: dict[str, Any]
    table: pd.DataFrame

    @property
    def name(self) -> str:
        return f"{self.topic}-{files.fingerprint(self.about)}"

    @property
    def evidence(self) -> int:
        """Grows with the seeds (rows) and the images (a column `n`) behind it."""
        return len(self.table) + int(self.table["n"].sum() if "n" in self.table else 0)

    def path(self, folder: Path) -> Path:
        return folder / "measurements" / f"{self.name}.json"

    def supersedes(self, folder: Path) -> bool:
        """Whether it should replace the folder's measurement of the same thing. A smaller trial does not."""
        return not self.path(folder).exists() or self.evidence >= self.read(self.path(folder)).evidence

    @property
    def committed(self) -> bool:
        return records.is_committed(self.environment)

    def write(self, path: Path) -> None:
        rows = json.loads(self.table.to_json(orient="records", double_precision=6))
        with files.atomically(path) as scratch:
            scratch.write_text(records.as_lines({"format": FORMAT} | vars(self) | {"table": rows}, "table"), "utf-8")

    @classmethod
    def read(cls, path: Path) -> "Measurement":
        try:
            fields = records.parse(path.read_text(encoding="utf-8-sig"), FORMAT)
            return cls(**fields | {"table": pd.DataFrame(fields["table"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} cannot be read as a measurement: {error}") from error


def keep(topic: str, table: pd.DataFrame, used: Iterable[records.Record], **about: Any) -> None:
    """Write a table, with its named index as columns, to the runs folder. `publish` copies it from there."""
    flat, runs = table.reset_index(drop=not any(table.index.names)), sorted(record.name for record in used)
    measurement = Measurement(topic, about, runs, records.environment(torch.device("cpu")), flat)
    if measurement.supersedes(files.runs_folder()):
        measurement.write(measurement.path(files.runs_folder()))


def within(folder: Path, topic: str = "*") -> list[Measurement]:
    return [Measurement.read(path) for path in sorted((folder / "measurements").glob(f"{topic}-{'?' * 16}.json"))]
