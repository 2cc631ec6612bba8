"""python -m dcnfis_lib.experiments publish | rescore"""

import argparse
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .. import files
from ..data import STANDARD, load_data
from ..data.folders import IMAGENET
from ..model import load
from ..training.records import Record
from .evidence import Measurement, finished, folder, improves, stated, within


def publish(runs: Sequence[Path] = ()) -> list[Path]:
    """Copy the records of these run folders into the repository.

    By default that is every finished run on the papers' data sets, with what notebooks measured, drew and judged.
    Nothing is copied if uncommitted code made any of them. A record that is already there is never replaced.
    """
    found = [Record.read(Path(run) / "record.json") for run in runs]
    if not runs:
        ours = [*STANDARD, IMAGENET]
        found = [record for record in finished() if record.data["name"].removesuffix("-validation") in ours]
    found = [replace(record, profile=record.profile and stated(record)) for record in found]
    targets = {
        folder() / ("tuning" if record.data["name"].endswith("-validation") else "") / f"{record.name}.json": record
        for record in found
    }
    new: dict[Path, Record | Measurement] = {path: record for path, record in targets.items() if not path.exists()}
    if not runs:
        new |= {one.path(folder()): one for one in within(files.runs_folder()) if improves(one)}
    if refused := [record.name for record in new.values() if not record.committed]:
        raise ValueError(
            f"Nothing was published, because uncommitted code made these: {', '.join(refused)}. "
            "Commit, delete them from the runs folder and make them again, or name the runs to publish."
        )
    for path, record in new.items():
        record.write(path)
    copied = list(new)
    for kind, place in {} if runs else {"figures": files.home(), "verdicts": folder()}.items():
        for path in sorted((files.runs_folder() / kind).glob("[!.]*")):
            with files.atomically(target := place / kind / path.name) as scratch:
                shutil.copyfile(path, scratch)
            copied.append(target)
    return copied


def rescore(path: Path, source: str | None = None) -> None:
    model = load(path)
    data = load_data(source or model.record.data["name"])
    if data.digest != model.record.data["digest"]:
        raise ValueError(f"The model was not recorded on these images ({data}).")
    evaluation = model.evaluate(replace(data, train=data.test), "train")  # every image, as the record counts them
    print(f"{model}: {evaluation}; recorded {model.record.accuracy:.2%}.")
    if round(abs(evaluation.accuracy - model.record.accuracy) * len(data.test)) > 1:  # a tie can fall either way
        raise ValueError("The score differs from the record.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m dcnfis_lib.experiments")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("publish", help="copy finished records to data/results/ and figures to figures/")
    command.add_argument("runs", nargs="*", type=Path, help="run folders; by default, all on the papers' data sets")
    command = commands.add_parser("rescore", help="score a saved model again, and compare that with its record")
    command.add_argument("model", type=Path)
    command.add_argument("data", nargs="?", help="a name or a path; by default, the name in the record")
    arguments = parser.parse_args()
    try:
        if arguments.command == "rescore":
            rescore(arguments.model, arguments.data)
        else:
            copied = [path.relative_to(files.home()) for path in publish(arguments.runs)]
            print(*copied, f"Published {len(copied)} files.", sep="\n")
    except (ValueError, OSError) as error:
        parser.exit(1, f"{error}\n")
