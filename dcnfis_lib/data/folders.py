"""Data sets that come as one folder of images per class."""

import os
import unicodedata
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from . import images
from .audit import audit
from .dataset import HELD, HELD_OUT, Data, Split

TRAIN = ("train", "training")
CLUTTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r")
NOT_IMAGES = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".yaml", ".yml", ".ipynb", ".py", ".aae", ".xmp")

Listing = dict[str, list[str]]  # class: its files' paths below the root


def load_folder(root: Path, name: str) -> Data:
    folders = {folder.name.lower(): folder.name for folder in subfolders(root)}
    train = next((folders[key] for key in TRAIN if key in folders), None)
    held = [folders[key] for key in HELD if key in folders]
    if train and subfolders(root / train):
        classes = {folder: {path.name for path in subfolders(root / folder)} for folder in [train, *held]}
        labelled = sorted(filter(classes.get, held), key=lambda folder: classes[folder].isdisjoint(classes[train]))
        test = next(iter(labelled), None)  # test/unknown/ yields to a val/ that has the real classes
        if ignored := sorted(set(folders.values()) - {train, test}):
            warnings.warn(f"{name}: not used: {', '.join(f'{folder}/' for folder in ignored)}", stacklevel=3)
        return from_listings(root, name, listing(root, train), None if test is None else listing(root, test))
    if held and subfolders(root / held[0]):  # otherwise "test" or "train" is just the name of a class
        raise ValueError(f"{root} has {held[0]}/ but no train/. It holds: {', '.join(folders.values())}.")
    return from_listings(root, name, listing(root, ""), None)


def from_listings(root: Path, name: str, train: Listing, test: Listing | None) -> Data:
    listings = [train] if test is None else [train, test]
    paths = [path for part in listings for members in part.values() for path in members]
    facts, unreadable = audit(root, paths)
    if unreadable:
        warnings.warn(f"{name}: left out {len(unreadable)} unreadable files:\n{some(unreadable)}", stacklevel=4)
    found = sorted({label for part in listings for label in part})
    numbers = {label: number for number, label in enumerate(found)}
    labels = np.concatenate([np.full(len(v), numbers[k]) for part in listings for k, v in part.items()])
    readable = (facts["channels"] > 0) & (facts["lost"] == 0)
    in_train = np.arange(len(paths)) < sum(map(len, train.values()))
    if len(missing := np.setdiff1d(labels, labels[readable & in_train])):
        places = [f"{found[label]!r}, as in {paths[np.argmax(labels == label)]}" for label in missing]
        raise ValueError(f"{name}: these classes have no readable training image. Add some, or remove:\n{some(places)}")
    images.require_visible(name, facts["brightest"].max())
    whole, ever = Split(np.array(paths, dtype=object), labels, facts["hash"], root=root), facts["channels"] > 0
    if test is None:  # cut as if nothing were lost, so that a damaged file moves no other across the split
        in_train[ever] = ~whole.take(ever).held_out(HELD_OUT)

    def with_files(kept: np.ndarray) -> Data:
        sizes = np.unique(facts[kept][["height", "width"]]).tolist()
        size, channels = sizes[0] if len(sizes) == 1 else None, int(facts["channels"][kept].max())
        return Data(name, found, whole.take(kept & in_train), whole.take(kept & ~in_train), channels, size, unreadable)

    losses = np.unique(facts["lost"][facts["lost"] > 0])[::-1]
    return replace(with_files(readable), earlier=[with_files(readable | (facts["lost"] >= loss)) for loss in losses])


def some(lines: list[str], most: int = 20) -> str:
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "\n".join(f"  {line}" for line in lines[:most] + more)


def wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in CLUTTER and not name.lower().endswith(NOT_IMAGES)


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir() and wanted(entry.name))


def unwrap(root: Path) -> Path:
    """Step into the lone folder that zipping or unzipping puts around a data set."""
    while len(inside := subfolders(root)) == 1 and subfolders(inside[0]):
        root = inside[0]
    return root


def listing(root: Path, part: str) -> Listing:
    found: Listing = {}
    for folder in subfolders(root / part):
        members = []
        for parent, folders, names in os.walk(folder, followlinks=True):
            folders[:] = filter(wanted, folders)
            prefix = Path(parent).relative_to(root).as_posix()
            members += [f"{prefix}/{name}" for name in names if wanted(name)]
        if members:
            found.setdefault(unicodedata.normalize("NFC", folder.name), []).extend(sorted(members))
        elif part.lower() not in HELD:
            warnings.warn(f"{folder.relative_to(root)}/ has no images, so it is not a class.", stacklevel=4)
    if not found:
        raise ValueError(f"{root / part} has no class folders with images. Put each class's images in its own folder.")
    if loose := sorted(path.name for path in (root / part).iterdir() if path.is_file() and wanted(path.name)):
        warnings.warn(f"Left out {len(loose)} files that are in no class folder:\n{some(loose)}", stacklevel=4)
    return found
