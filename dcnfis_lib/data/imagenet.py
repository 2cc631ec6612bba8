"""ILSVRC as people have it, and readable names for its WordNet ids."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ..checks import some
from . import folders, table
from .dataset import Data

NAME, SIZES = "imagenet", (1_281_167, 50_000, 1000)  # training images, validation images, classes
WNID = re.compile(r"n\d{8}")
SOLUTION = "LOC_val_solution.csv"


def load_folder(root: Path, name: str) -> Data:
    """Class folders, which may be ImageNet's: Kaggle's nesting and its flat val/ are understood."""
    nested = (
        place / "CLS-LOC" for place in (root, root / "Data", root / "ILSVRC" / "Data", *root.glob("*/ILSVRC/Data"))
    )
    root = next((place for place in nested if (place / "train").is_dir()), None) or folders.unwrap(root)
    wnids = (root / "train").is_dir() and any(WNID.fullmatch(path.name) for path in folders.subfolders(root / "train"))
    if wnids and (root / "val").is_dir() and not folders.subfolders(root / "val"):
        rows = pd.concat([folders.classes(root, root / "train").assign(split="train"), _flat_validation(root)])
    else:
        rows = folders.table(root, name)
    data = table.from_files(name, rows, root)
    return replace(data, classes=_class_names(data.classes)) if all(map(WNID.fullmatch, data.classes)) else data


def is_complete(data: Data) -> bool:
    """Whether this is all of ILSVRC, give or take its unreadable files."""
    missing = SIZES[0] - len(data.train), SIZES[1] - len(data.test)
    return len(data.classes) == SIZES[2] and min(missing) >= 0 and sum(missing) <= len(data.unreadable) <= 1000


def _flat_validation(root: Path) -> pd.DataFrame:
    path = next((place / SOLUTION for place in (root, *root.parents[:3]) if (place / SOLUTION).exists()), None)
    if path is None:
        raise ValueError(
            f"{root / 'val'} has no class folders, and there is no {SOLUTION} beside or above it to label its images. "
            "Add that file from Kaggle, or sort the images into val/<wnid>/."
        )
    try:
        sheet = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", dtype=str, skipinitialspace=True)
        sheet = sheet.rename(columns=lambda column: column.strip().lower())[["imageid", "predictionstring"]].dropna()
    except (ValueError, KeyError, csv.Error) as error:
        raise ValueError(f"{path} must be UTF-8 and start with the header ImageId,PredictionString: {error}") from error
    # A prediction string lists boxes, "wnid x y x y ...", which are all of one class.
    pairs = {(image.strip(), boxes.split()[0]) for image, boxes in sheet.itertuples(index=False)}
    if len(labels := dict(pairs)) < len(pairs):
        torn = sorted(image for image, wnid in pairs if labels[image] != wnid)
        raise ValueError(f"{path} gives more than one class to:\n{some(torn)}")
    images = sorted(file for file in (root / "val").iterdir() if folders.wanted(file.name))
    if unlabelled := [file.name for file in images if file.stem not in labels]:
        raise ValueError(f"{path} has no row for {len(unlabelled)} images of val/:\n{some(unlabelled)}")
    rows = sorted((labels[file.stem], f"val/{file.name}") for file in images)
    return pd.DataFrame(rows, columns=["label", "image"]).assign(split="test")


def _class_names(wnids: list[str]) -> list[str]:
    """Such as "tench (n01440764)". The id stays, because ILSVRC has two cranes and two maillots."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    lemmas = {wnid: info.label_name_to_description(wnid) for wnid in info.label_names()}
    return [f"{lemmas[wnid].split(',')[0]} ({wnid})" if wnid in lemmas else wnid for wnid in wnids]
