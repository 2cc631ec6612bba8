"""The committed records and figures, and the one step that adds to them."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from .. import files
from ..data import imagenet
from ..data.sources import STANDARD
from ..training.records import Record


def folder() -> Path:
    return files.home() / "data" / "results"


def records(tuning: bool = False) -> list[Record]:
    """Those scored on test sets, or those scored on validation splits."""
    return [Record.read(path) for path in sorted((folder() / "tuning" if tuning else folder()).glob("*.json"))]


def publish(runs: Sequence[Path] = ()) -> list[Path]:
    """Copy the records of these run folders into the repository, with the figures that notebooks kept.

    By default that is every finished run on the papers' data sets; runs on other data go only when named.
    Nothing is copied if uncommitted code made any of them. A record that is already there is never replaced.
    """
    found = [Record.read(Path(run) / "record.json") for run in runs]
    if not runs:
        ours = [*STANDARD, imagenet.NAME]
        everything = map(Record.read, sorted(files.runs_folder().glob("*/record.json")))
        found = [record for record in everything if record.data["name"].removesuffix("-validation") in ours]
    targets = {
        folder() / ("tuning" if record.data["name"].endswith("-validation") else "") / f"{record.name}.json": record
        for record in found
    }
    new = {path: record for path, record in targets.items() if not path.exists()}
    if refused := [record.name for record in new.values() if not record.committed]:
        raise ValueError(
            f"Nothing was published, because uncommitted code made these runs: {', '.join(refused)}. "
            "Commit, delete their folders and train them again, or name the runs to publish."
        )
    for path, record in new.items():
        record.write(path)
    copied = list(new)
    for figure in sorted((files.runs_folder() / "figures").glob("*.png")):
        with files.atomically(target := files.home() / "figures" / figure.name) as scratch:
            shutil.copyfile(figure, scratch)
        copied.append(target)
    return copied
