"""The committed records, measurements and figures, and the one step that adds to them."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from .. import files
from ..data import imagenet
from ..data.sources import STANDARD
from ..training.records import Record
from . import measurements
from .measurements import Measurement


def folder() -> Path:
    return files.home() / "data" / "results"


def records(tuning: bool = False) -> list[Record]:
    """Those scored on test sets, or those scored on validation splits."""
    return [Record.read(path) for path in sorted((folder() / "tuning" if tuning else folder()).glob("*.json"))]


def table(topic: str) -> pd.DataFrame:
    """The rows of the committed measurements of one topic under the `short` profile."""
    if not (found := [one.table for one in measurements.within(folder(), topic) if one.about["profile"] == "short"]):
        raise FileNotFoundError(f"{folder()} has no measurement of {topic}. Run this notebook in the repository.")
    return pd.concat(found, ignore_index=True)


def report(topic: str, measured: pd.DataFrame, used: Iterable[Record], profile: str) -> pd.DataFrame:
    """What a notebook has measured. Under `demo` the recorded rows follow it; otherwise it is kept for `publish`."""
    shown = {"live": measured}
    if profile == "demo":
        shown["recorded"] = table(topic).set_index(measured.index.names)
    else:
        measurements.keep(topic, measured, used, profile=profile)
    return pd.concat(shown, names=["source"])


def figure(name: str) -> Path:
    return files.home() / "figures" / f"{name}.png"


def live() -> list[Record]:
    """Every finished run in the runs folder."""
    return [Record.read(path) for path in sorted(files.runs_folder().glob("*/record.json"))]


def improves(measurement: Measurement) -> bool:
    """Whether it should take the committed one's place.

    Label smoothing distorts rules and maps. So every run behind it must be known to have none, unless smoothing is its
    subject or it measures accuracy alone.
    """
    if measurement.topic not in ("causes", "clustering"):
        plain = {record.name for record in records() + live() if not record.settings.label_smoothing}
        if not set(measurement.runs) <= plain:
            return False
    return measurement.supersedes(folder())


def publish(runs: Sequence[Path] = ()) -> list[Path]:
    """Copy the records of these run folders into the repository.

    By default that is every finished run on the papers' data sets, with what notebooks measured and drew.
    Nothing is copied if uncommitted code made any of them. A record that is already there is never replaced.
    """
    found = [Record.read(Path(run) / "record.json") for run in runs]
    if not runs:
        ours = [*STANDARD, imagenet.NAME]
        found = [record for record in live() if record.data["name"].removesuffix("-validation") in ours]
    targets = {
        folder() / ("tuning" if record.data["name"].endswith("-validation") else "") / f"{record.name}.json": record
        for record in found
    }
    new: dict[Path, Record | Measurement] = {path: record for path, record in targets.items() if not path.exists()}
    if not runs:
        new |= {one.path(folder()): one for one in measurements.within(files.runs_folder()) if improves(one)}
    if refused := [record.name for record in new.values() if not record.committed]:
        raise ValueError(
            f"Nothing was published, because uncommitted code made these: {', '.join(refused)}. "
            "Commit, delete them from the runs folder and make them again, or name the runs to publish."
        )
    for path, record in new.items():
        record.write(path)
    copied = list(new)
    for drawn in [] if runs else sorted((files.runs_folder() / "figures").glob("*.png")):
        with files.atomically(target := figure(drawn.stem)) as scratch:
            shutil.copyfile(drawn, scratch)
        copied.append(target)
    return copied
