"""python -m dcnfis_lib.experiments publish | rescore"""

import argparse
from dataclasses import replace
from pathlib import Path

from .. import files, load, load_data
from . import recorded


def publish(arguments: argparse.Namespace) -> None:
    copied = recorded.publish(arguments.runs)
    print(*(path.relative_to(files.home()) for path in copied), f"Published {len(copied)} files.", sep="\n")


def rescore(arguments: argparse.Namespace) -> None:
    model = load(arguments.model)
    data = load_data(arguments.data or model.record.data["name"])
    if data.digest != model.record.data["digest"]:
        raise ValueError(f"The model was not recorded on these images ({data}).")
    evaluation = model.evaluate(replace(data, train=data.test), "train")  # every image, as the record counts them
    print(f"{model}: {evaluation}; recorded {model.record.accuracy:.2%}.")
    if round(abs(evaluation.accuracy - model.record.accuracy) * len(data.test)) > 1:  # a tie can fall either way
        raise ValueError("The score differs from the record.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m dcnfis_lib.experiments")
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("publish", help="copy finished records to data/results/ and figures to figures/")
    command.add_argument("runs", nargs="*", type=Path, help="run folders; by default, all on the papers' data sets")
    command.set_defaults(action=publish)
    command = commands.add_parser("rescore", help="score a saved model again, and compare that with its record")
    command.add_argument("model", type=Path)
    command.add_argument("data", nargs="?", help="a name or a path; by default, the name in the record")
    command.set_defaults(action=rescore)
    arguments = parser.parse_args()
    try:
        arguments.action(arguments)
    except (ValueError, OSError) as error:
        parser.exit(1, f"{error}\n")
