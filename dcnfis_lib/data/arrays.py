"""Data sets that come as arrays: .npz files and IDX files."""

import gzip
import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from . import images, table
from .dataset import Data

Pair = tuple[np.ndarray, np.ndarray]  # images, labels

# Keras' and MedMNIST's keys. The first pair found is used.
TRAIN_KEYS = ("x_train", "y_train"), ("train_images", "train_labels"), ("images", "labels"), ("x", "y")
HELD = "test", "testing", "val", "valid", "validation"
TEST_KEYS = tuple(keys for part in HELD for keys in [(f"x_{part}", f"y_{part}"), (f"{part}_images", f"{part}_labels")])


def from_arrays(name: str, train: Pair, test: Pair | None = None, classes: list[str] | None = None) -> Data:
    """Labels are numbers or names. `classes` names the numbers 0, 1, 2, ..."""
    pairs = {"train": train} | ({} if test is None else {"test": test})
    if empty := [part for part, (pixels, _) in pairs.items() if not pixels.size]:
        raise ValueError(f"{name}: the {empty[0]} split is empty.")
    numbers, values = pd.factorize(np.concatenate([_labels(part, *pair) for part, pair in pairs.items()]), sort=True)
    if classes is not None and not set(values.tolist()) <= set(range(len(classes))):
        raise ValueError(f"{name}: {len(classes)} class names need labels from 0 to {len(classes) - 1}.")
    stacks = [images.channels_last(pixels) for pixels, _ in pairs.values()]
    if len(shapes := {stack.shape[1:] for stack in stacks}) > 1:
        raise ValueError(f"{name}: the training and held-out images differ in shape: {sorted(shapes)}.")
    places = [(f"{part}[{place}]", part) for part, (pixels, _) in pairs.items() for place in range(len(pixels))]
    rows = pd.DataFrame(places, columns=["image", "split"]).assign(label=numbers)
    names = [table.text(value if classes is None else classes[value]) for value in values.tolist()]
    return table.from_stacks(name, rows if test else rows.drop(columns="split"), names, stacks)


def _labels(part: str, pixels: np.ndarray, labels: np.ndarray) -> np.ndarray:
    if labels.shape not in ((len(pixels),), (len(pixels), 1)):
        raise ValueError(
            f"The {len(pixels)} {part} images need one label each, shaped (n,) or (n, 1), not {labels.shape}. "
            "Turn one-hot labels into numbers with argmax; several labels for one image are not supported."
        )
    if labels.dtype.kind in "SU":
        return np.array([table.text(label) for label in labels.ravel().tolist()])
    if (labels != np.round(labels)).any():
        raise ValueError(f"The {part} labels must be whole numbers or names.")
    return labels.ravel().astype(np.int64)


def load_npz(path: Path) -> Data:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is damaged, or is not an .npz file.")
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {key.lower(): file[key] for key in file}
    except ValueError as error:
        raise ValueError(f"{path} holds Python objects, which are unsafe to load. Save plain arrays.") from error
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from error

    def find(choices: tuple[tuple[str, str], ...]) -> Pair | None:
        for x, y in choices:
            if (x in arrays) != (y in arrays):
                raise ValueError(f"{path} needs both {x} and {y}, and holds {', '.join(arrays)}.")
            if x in arrays:
                return arrays.pop(x), arrays.pop(y)
        return None

    if (train := find(TRAIN_KEYS)) is None:
        expected = " or ".join(f"{x} and {y}" for x, y in TRAIN_KEYS)
        raise ValueError(f"{path} holds {', '.join(arrays)}. Expected {expected}.")
    classes, test = arrays.pop("classes").tolist() if "classes" in arrays else None, find(TEST_KEYS)
    if arrays:
        warnings.warn(f"{path.name}: not used: {', '.join(arrays)}", stacklevel=4)
    return from_arrays(path.stem, train, test, classes)


def has_idx(folder: Path) -> bool:
    return bool(_idx_files(folder, "train-images"))


def load_idx(folder: Path) -> Data:
    """The four files of an MNIST-like data set, gzipped or not."""
    train, test = ((_idx(folder, f"{part}-images"), _idx(folder, f"{part}-labels")) for part in ("train", "t10k"))
    return from_arrays(folder.name, train, test)


def _idx_files(folder: Path, stem: str) -> list[Path]:
    return sorted(path for path in folder.glob(f"{stem}?idx?-ubyte*") if path.is_file())


def _idx(folder: Path, stem: str) -> np.ndarray:
    if not (paths := _idx_files(folder, stem)):
        raise FileNotFoundError(f"{folder} has no {stem} IDX file.")
    try:
        content = gzip.decompress(paths[0].read_bytes()) if paths[0].suffix == ".gz" else paths[0].read_bytes()
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (ValueError, IndexError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{paths[0]} is damaged: {error}") from error
