"""What tables and verdicts rest on: run records and measurements, both the committed ones and the user's own."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from .. import files
from ..training.loop import NUMERICS
from ..training.records import Record, as_lines, environment, is_committed, parse
from ..training.settings import Settings

FORMAT = 1  # of a measurement


def folder() -> Path:
    return files.home() / "data" / "results"


def published(name: str, *index: str) -> pd.DataFrame:
    """One of the papers' own tables. data/published/README.md describes them."""
    return pd.read_csv(files.home() / "data" / "published" / f"{name}.csv", index_col=list(index))


def recorded(tuning: bool = False) -> list[Record]:
    """The committed records: those scored on test sets, or those scored on validation splits."""
    return [Record.read(path) for path in sorted((folder() / "tuning" if tuning else folder()).glob("*.json"))]


def finished() -> list[Record]:
    """Every finished run in the runs folder."""
    return [Record.read(path) for path in sorted(files.runs_folder().glob("*/record.json"))]


def records() -> list[Record]:
    """Both. A run of the user's takes the place of the same committed one, if it was made under a profile."""
    return list({record.name: record for record in recorded() + finished() if record.profile}.values())


def stated(record: Record) -> str:
    """A run's profile. If its recipe was edited, that is followed by how it differs from the recorded runs'."""
    recipe = _recipes(folder()).get(_experiment(record), record.settings)
    return ", ".join([record.profile or "no profile", *record.settings.departures(recipe)])


def protocol(record: Record) -> str:
    """All that sets a run apart from others of its data and backbone, so that unlike runs are never averaged."""
    precision = ", precision=bf16" * (record.settings.precision == "bf16")
    return stated(record) + precision + f", numerics={record.numerics}" * (record.numerics != NUMERICS)


def is_recorded(settings: Settings) -> bool:
    """Whether some committed run has this recipe, so that we know what accuracy to expect of it."""
    return any(not settings.departures(recipe) for recipe in _recipes(folder()).values())


def _experiment(record: Record) -> tuple:
    return record.profile, record.data["name"], record.settings.backbone, record.settings.frozen


@cache
def _recipes(committed: Path) -> dict[tuple, Settings]:
    return {_experiment(one): one.settings for one in map(Record.read, committed.glob("*.json")) if one.profile}


@dataclass(frozen=True, eq=False)
class Measurement:
    """A table that a notebook measured on finished models. docs/runs.md describes the format."""

    topic: str
    about: dict[str, Any]  # what was measured
    runs: list[str]  # whose models were used
    environment: dict[str, Any]
    table: pd.DataFrame

    @property
    def name(self) -> str:
        return f"{self.topic}-{files.fingerprint(self.about)}"

    @property
    def size(self) -> int:
        """Grows with the seeds (rows) and the images (a column `n`) behind it."""
        return len(self.table) + int(self.table["n"].sum() if "n" in self.table else 0)

    def path(self, folder: Path) -> Path:
        return folder / "measurements" / f"{self.name}.json"

    def supersedes(self, folder: Path) -> bool:
        """Whether it should replace the folder's measurement of the same thing. A smaller trial does not."""
        return not self.path(folder).exists() or self.size >= self.read(self.path(folder)).size

    @property
    def committed(self) -> bool:
        return is_committed(self.environment)

    def write(self, path: Path) -> None:
        rows = json.loads(self.table.to_json(orient="records", double_precision=6))
        with files.atomically(path) as scratch:
            scratch.write_text(as_lines({"format": FORMAT} | vars(self) | {"table": rows}, "table"), "utf-8")

    @classmethod
    def read(cls, path: Path) -> "Measurement":
        try:
            fields = parse(path.read_text(encoding="utf-8-sig"), FORMAT)
            return cls(**fields | {"table": pd.DataFrame(fields["table"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} cannot be read as a measurement: {error}") from error


def keep(topic: str, table: pd.DataFrame, used: Iterable[Record], **about: Any) -> None:
    """Write a table, with its named index as columns, to the runs folder. `publish` copies it from there."""
    flat, runs = table.reset_index(drop=not any(table.index.names)), sorted(record.name for record in used)
    measurement = Measurement(topic, about, runs, environment(torch.device("cpu")), flat)
    if measurement.supersedes(files.runs_folder()):
        measurement.write(measurement.path(files.runs_folder()))


def within(folder: Path, topic: str = "*") -> list[Measurement]:
    return [Measurement.read(path) for path in sorted((folder / "measurements").glob(f"{topic}-{'?' * 16}.json"))]


def recorded_table(topic: str) -> pd.DataFrame:
    """The rows of the committed measurements of one topic under the `short` profile."""
    if not (found := [one.table for one in within(folder(), topic) if one.about["profile"] == "short"]):
        raise FileNotFoundError(f"{folder()} has no measurement of {topic}. Run this notebook in the repository.")
    return pd.concat(found, ignore_index=True)


def report(topic: str, measured: pd.DataFrame, used: Iterable[Record], profile: str) -> pd.DataFrame:
    """What a notebook has measured. Under `demo` the recorded rows follow it; otherwise it is kept for `publish`."""
    shown = {"live": measured}
    if profile == "demo":
        shown["recorded"] = recorded_table(topic).set_index(measured.index.names)
    else:
        keep(topic, measured, used, profile=profile)
    return pd.concat(shown, names=["source"])


def improves(measurement: Measurement) -> bool:
    """Whether it should take the committed one's place.

    Label smoothing distorts rules and maps. So every run behind it must be known to have none, unless smoothing is its
    subject or it measures accuracy alone.
    """
    if measurement.topic not in ("causes", "clustering"):
        plain = {record.name for record in recorded() + finished() if not record.settings.label_smoothing}
        if not set(measurement.runs) <= plain:
            return False
    return measurement.supersedes(folder())


def measured(topic: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """(profile, rows). A user's measurement takes the place of the committed one of the same thing."""
    own = [one for one in within(files.runs_folder(), topic) if improves(one)]
    found = {one.name: one for one in within(folder(), topic) + own}.values()
    for profile in sorted({one.about["profile"] for one in found}, reverse=True):
        yield profile, pd.concat([one.table for one in found if one.about["profile"] == profile], ignore_index=True)
