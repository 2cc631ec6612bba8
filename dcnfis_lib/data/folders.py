"""The table that a folder of class folders describes. A layout that could mean something else is refused."""

import csv
import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import NoReturn

import pandas as pd
from PIL import Image

from ..messages import some
from .dataset import Data
from .table import from_files, text

ROLES = {
    "train": r"train(ing)?",
    "test": r"test(ing)?",
    "val": r"val|valid|validation|validate|dev|eval(uation)?|holdout",
}
HELD = ("test", "val")  # by preference
FILLER = r"(data)?sets?|data|images?|imgs?|photos?|pictures?|split|files|samples"
NO_CLASS = rf"{FILLER}|.*unlabell?ed.*|(to)?pred(ict(ions?)?)?|inference|jpegimages"
ANNOTATIONS = r"masks|labels|annotations?|segmentations?|groundtruth|thumbnails"
CLUTTER = (
    r"__macosx|__pycache__|@eadir|\$recycle\.bin|thumbs\.db|desktop\.ini|icon\r|\._.*|\.(ipynb_checkpoints|git|hg|svn"
    r"|dvc|venv|idea|vscode|\w*_?cache|thumbnails|trash.*|appledouble|spotlight-v100|fseventsd|temporaryitems)"
)
NOT_IMAGES = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".yaml", ".yml", ".ipynb", ".py", ".aae", ".xmp", ".xlsx")

IMAGENET, IMAGENET_SIZES = "imagenet", (1_281_167, 50_000, 1000)  # training images, validation images, classes
WNID = re.compile(r"n\d{8}")
SOLUTION = "LOC_val_solution.csv"


def load_folder(root: Path, name: str) -> Data:
    """Class folders, which may be ImageNet's: Kaggle's nesting and its flat val/ are understood."""
    nested = (
        place / "CLS-LOC" for place in (root, root / "Data", root / "ILSVRC" / "Data", *root.glob("*/ILSVRC/Data"))
    )
    root = next((place for place in nested if (place / "train").is_dir()), None) or unwrap(root)
    wnids = (root / "train").is_dir() and any(WNID.fullmatch(path.name) for path in subfolders(root / "train"))
    if wnids and (root / "val").is_dir() and not subfolders(root / "val"):
        rows = pd.concat([classes(root, root / "train").assign(split="train"), _flat_validation(root)])
    else:
        rows = _rows(root, name)
    data = from_files(name, rows, root)
    return replace(data, classes=_class_names(data.classes)) if all(map(WNID.fullmatch, data.classes)) else data


def _rows(root: Path, name: str) -> pd.DataFrame:
    folders = {folder.name: folder for folder in subfolders(root)}
    splits = {key: folder for key, folder in folders.items() if role(key, loosely=True) and subfolders(folder)}
    if not splits:
        rows = classes(root, root)
        for key in folders:
            # A train may be a vehicle, and among many classes a test tube is one of them.
            if role(key, loosely=len(folders) <= 10) in HELD or (role(key) and key.lower() != "train"):
                _refuse(root, f"{key}/ is named like a split, but has no class folders")
        return rows
    if not (train := _split(root, splits, "train")):
        _refuse(root, f"{next(iter(splits))}/ was taken for a held-out split, but there is no train/ of class folders")
    rows = classes(root, unwrap(splits[train]))
    known = set(rows.label)
    splits = {key: folder if key == train else unwrap(folder, known) for key, folder in splits.items()}
    held = [found for kind in HELD if (found := _split(root, splits, kind))]
    held.sort(key=lambda key: known.isdisjoint(text(path.name) for path in subfolders(splits[key])))
    unused = [key for key in folders if key not in [train, *held[:1]] and next(walk(folders[key]), None)]
    if not held and (others := [key for key in unused if role(key, loosely=True) not in HELD]):
        _refuse(root, f"{train}/ was taken for the training split, which leaves {others[0]}/ unexplained")
    if unused:
        warnings.warn(f"{name}: not used: {', '.join(f'{key}/' for key in unused)}", stacklevel=4)
    if not held:
        return rows
    return pd.concat([rows.assign(split="train"), classes(root, splits[held[0]]).assign(split="test")])


def role(name: str, loosely: bool = False) -> str | None:
    """The split that a name such as "Training_set" stands for. `loosely`, so does "seg_train"."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    candidates = words if loosely else ["".join(words)]
    found = [
        r for r, form in ROLES.items() if any(re.fullmatch(f"({FILLER})?({form})({FILLER})*", w) for w in candidates)
    ]
    return found[0] if len(found) == 1 else None


def _split(root: Path, splits: dict[str, Path], kind: str) -> str | None:
    found = [key for key in splits if role(key) == kind] or [key for key in splits if role(key, loosely=True) == kind]
    if len(found) > 1:
        _refuse(root, f"{found[0]}/ and {found[1]}/ could each be the {kind} split")
    return found[0] if found else None


def classes(root: Path, folder: Path) -> pd.DataFrame:
    """`image` and `label` for the class folders in `folder`. A class's own subfolders belong to it."""
    inner: dict[str, set[str]] = {}
    rows, top = [], len(folder.parts)
    for path in subfolders(folder):
        label, places = text(path.name), dict(walk(path))
        for hidden in [place for place in places if any(part.startswith(".") for part in place.parts[top:])]:
            if any(Path(name).suffix.lower() in Image.registered_extensions() for name in places.pop(hidden)):
                _refuse(root, f"{hidden.relative_to(root)}/ is hidden, but holds images")
        if not places and not label.startswith("."):
            warnings.warn(f"{path.relative_to(root)}/ has no images, so it is not a class.", stacklevel=5)
        for place, names in places.items():
            prefix = place.relative_to(root).as_posix()
            if mask := _mask(names):
                _refuse(root, f"{prefix}/{mask} looks like the mask of another image")
            rows += [(f"{prefix}/{name}", label) for name in names]
            inner.setdefault(label, set()).update(map(text, place.parts[top + 1 :]))
    if not rows:
        _refuse(root, f"{folder.name}/ has no class folders with images")
    if problem := _doubt(inner):
        _refuse(root, f"the folders in {folder.name}/ were taken for classes, but {problem}")
    _name_loose_files(folder)
    return pd.DataFrame(sorted(rows), columns=["image", "label"])


def _name_loose_files(folder: Path) -> None:
    if loose := sorted(path.name for path in folder.iterdir() if path.is_file() and wanted(path.name)):
        warnings.warn(f"Left out {len(loose)} files that are in no class folder:\n{some(loose)}", stacklevel=6)


def _mask(names: list[str]) -> str | None:
    stems = {name.rpartition(".")[0] for name in names}
    found = (re.match(r"(.+)[_. -](mask|seg|segmentation|gt|label)\b", name, re.IGNORECASE) for name in names)
    return next((one.string for one in found if one and one[1] in stems), None)


def _doubt(inner: dict[str, set[str]]) -> str | None:
    """Why these folders, each with the names of the folders below it, may not be classes."""
    for label, below in inner.items():
        if re.fullmatch(f"{NO_CLASS}|{ANNOTATIONS}", _letters(label)):
            return f"{label}/ is not named like one"
        for name in sorted(below - {label}):
            if name in inner or role(name) or re.fullmatch(f"{ANNOTATIONS}|mask|label|gt", _letters(name)):
                return f"{label}/ holds {name}/, which looks like another class, a split or annotations"
    counts = Counter(name for below in inner.values() for name in below)
    shared = {label: common for label, below in inner.items() if len(common := {n for n in below if counts[n] > 1}) > 1}
    for one, other in combinations(shared, 2):
        if len(both := sorted(shared[one] & shared[other])) > 1:
            return f"{one}/ and {other}/ both hold {both[0]}/ and {both[1]}/, which may be the real classes"
    return None


def _refuse(root: Path, problem: str) -> NoReturn:
    raise ValueError(
        f"The layout of {root} is unclear: {problem}. It holds:\n"
        f"{some([f'{path.name}/' for path in subfolders(root)] or ['no folder'], 10)}\n"
        "Arrange the images as <class>/, or as train/<class>/ and test/<class>/. Or say what each one is, in a CSV "
        "file of `image` and `label`, or like this:\n"
        f"  files = sorted(pathlib.Path({str(root)!r}).rglob('*.jpg'))  # only the labelled images\n"
        "  labels = [file.parent.name for file in files]  # or file.name.split('.')[0]\n"
        "  data = dc.load_data(pandas.DataFrame({'image': files, 'label': labels}))  # may have 'split' and 'group'"
    )


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def wanted(name: str) -> bool:
    """Whether a file may be an image."""
    return not (name.startswith(".") or name.lower().endswith(NOT_IMAGES) or re.fullmatch(CLUTTER, name.lower()))


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and not re.fullmatch(CLUTTER, e.name.lower()))


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Each folder that holds images, with their names."""
    if (real := folder.resolve()) in above:
        raise ValueError(f"{folder} is a link to a folder above it. Remove the link.")
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if not entry.is_dir() and wanted(entry.name)]
    if names:
        yield folder, names
    for inner in subfolders(folder):
        yield from walk(inner, (*above, real))


def unwrap(root: Path, known: Collection[str] = ()) -> Path:
    """Step into the lone folder that zipping or unzipping puts around a data set, unless it is a `known` class."""
    while len(inside := subfolders(root)) == 1 and subfolders(inside[0]) and text(inside[0].name) not in known:
        _name_loose_files(root)
        root = inside[0]
    return root


def is_imagenet(data: Data) -> bool:
    """Whether this is all of ILSVRC, give or take its unreadable files."""
    missing = IMAGENET_SIZES[0] - len(data.train), IMAGENET_SIZES[1] - len(data.test)
    return len(data.classes) == IMAGENET_SIZES[2] and min(missing) >= 0 and sum(missing) <= len(data.unreadable) <= 1000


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
    images = sorted(file for file in (root / "val").iterdir() if wanted(file.name))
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
