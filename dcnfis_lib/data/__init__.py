"""`load_data`: from a name or a path to a data set. Every source fills one table, which is then split."""

import os
import re
import shutil
import tempfile
import warnings
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock
from numpy.typing import ArrayLike
from torch.utils.data import Dataset

from .. import files
from ..messages import some
from . import arrays, folders, sheets, table
from .dataset import Data

MAX_BYTES = 200 * 10**9  # ILSVRC unpacks to about 160 GB
MAX_FILES = 5_000_000

SAMPLE, IMAGENETTE = "fashion-sample", "imagenette"
FASHION = ["T-shirt/Top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


@dataclass(frozen=True)
class Standard:
    torchvision: str  # the class that downloads it
    sizes: tuple[int, int, int, int]  # training images, test images, classes, channels


STANDARD = {
    "mnist": Standard("MNIST", (60_000, 10_000, 10, 1)),
    "fashion-mnist": Standard("FashionMNIST", (60_000, 10_000, 10, 1)),
    "cifar10": Standard("CIFAR10", (50_000, 10_000, 10, 3)),
    "cifar100": Standard("CIFAR100", (50_000, 10_000, 100, 3)),
}
PUBLIC = (SAMPLE, folders.IMAGENET, *STANDARD)  # results are filed under these names, so only the real data get them


type Source = str | os.PathLike[str] | pd.DataFrame | tuple | Dataset


def load_data(source: Source | ArrayLike = SAMPLE, labels: ArrayLike | None = None) -> Data:
    """Load labelled images, and hold about a fifth of them out unless they come with a split. See docs/data.md.

    `source` is a folder of class folders, a .zip of one, an .npz, a CSV file or DataFrame with the columns `image` and
    `label` (and optionally `split` and `group`), or a name: "fashion-sample", "mnist", "fashion-mnist", "cifar10",
    "cifar100" or "imagenette". It may also be images in memory with their `labels`, the pair (images, labels), a
    PyTorch Dataset of such pairs, or (training data, held-out data) in either form.

    >>> load_data("fashion-sample")
    fashion-sample: 10,000 training and 2,000 held-out images, 10 classes, 28x28, grey
    >>> load_data(np.random.default_rng(0).random((40, 16, 16)), ["cat", "dog"] * 20).classes
    ['cat', 'dog']
    """
    if labels is not None and isinstance(source, str | os.PathLike | pd.DataFrame | Dataset):
        raise ValueError("Only images in memory take `labels`. A folder, table or Dataset has its own.")
    if isinstance(source, pd.DataFrame):
        data = _recognised(table.from_files("table", sheets.tidy("The table", source, Path.cwd()), Path.cwd()))
    elif not isinstance(source, str | os.PathLike):
        data = _recognised(arrays.from_memory(source if labels is None else (source, labels)))
    elif (path := Path(source).expanduser()).exists():
        data = _load_path(path)
    else:
        names = {_letters(name): name for name in [SAMPLE, *STANDARD, IMAGENETTE]}
        if isinstance(source, str) and len(path.parts) == 1 and _letters(source) in names:
            return load_named(names[_letters(source)])
        raise FileNotFoundError(f"{path.absolute()} does not exist, and is not one of {', '.join(names.values())}.")
    if data.name not in STANDARD and len(twins := data.duplicates()):
        pairs = [f"{train} = {test}" for train, test in twins.itertuples(index=False)]
        warnings.warn(
            f"{data.name}: {len(pairs)} held-out images are copies of training images, exact or near. They flatter "
            f"the accuracy that training prints, and `evaluate` leaves them out:\n{some(pairs)}",
            stacklevel=2,
        )
    return data


def load_named(name: str) -> Data:
    if name == SAMPLE:
        return replace(arrays.load_npz(Path(__file__).parent / "sample" / f"{SAMPLE}.npz"), classes=list(FASHION))
    folder = files.data_folder()
    copies = folder / name, folder / f"{name}.npz", folder / f"{name}.zip", Path("/usr/share/datasets") / name
    if (copy := next((path for path in copies if path.exists()), None)) is None:
        return _download(name, folder)
    data = _load_path(copy)
    if name == IMAGENETTE:
        return data
    sizes = len(data.train), len(data.test), len(data.classes), data.channels
    if sizes != STANDARD[name].sizes or (data.name in STANDARD and data.name != name):
        raise ValueError(f"{copy} is not the complete {name}. It holds {data}.")
    return _named(data, name)


def _load_path(path: Path) -> Data:
    beside, path = path.absolute().parent, path.resolve()
    if path.is_dir():
        return _recognised(_load_directory(path, path.name))
    if path.suffix.lower() == ".zip":
        return _recognised(_load_directory(unpack(path), path.stem))
    if path.suffix.lower() == ".npz":
        return _recognised(arrays.load_npz(path))
    if path.suffix.lower() in sheets.SUFFIXES:
        rows = sheets.tidy(path.name, sheets.read(path), beside)
        return _recognised(table.from_files(f"{beside.name}-{path.stem}", rows, beside))
    raise ValueError(
        f"{path} is not a folder, a .zip, an .npz or a .csv. Unpack any other archive, and save a workbook as CSV."
    )


def _recognised(data: Data) -> Data:
    if name := table.PUBLISHED.get(data.digest) or (folders.is_imagenet(data) and folders.IMAGENET):
        return _named(data, name)
    return _named(data, f"local-{data.name}") if data.name.removesuffix("-validation") in PUBLIC else data


def _load_directory(folder: Path, name: str) -> Data:
    place = folder
    while True:  # down through lone folders
        if idx := next(filter(arrays.has_idx, [place, place / "raw"]), None):
            return replace(arrays.load_idx(idx), name=name)
        if standard := {"cifar-10-batches-py": "cifar10", "cifar-100-python": "cifar100"}.get(place.name):
            try:
                return _from_torchvision(standard, place.parent, download=False)
            except RuntimeError as error:
                raise ValueError(f"{place} is incomplete or damaged. Unpack {standard} again.") from error
        if len(inside := folders.subfolders(place)) != 1:
            return folders.load_folder(folder, name)
        place = inside[0]


def _download(name: str, folder: Path) -> Data:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / f".{name}.lock"):
            return _from_torchvision(name, folder / "torchvision", download=True)
    except (OSError, RuntimeError) as error:
        raise FileNotFoundError(
            f"{name} could not be downloaded. Connect to the internet, or put a copy (class folders, IDX files, "
            f"a .zip or an .npz) at {folder / name}. The cause: {str(error).strip().splitlines()[-1]}"
        ) from error


def _from_torchvision(name: str, root: Path, download: bool) -> Data:
    import torchvision

    if name == IMAGENETTE:
        torchvision.datasets.Imagenette(root, size="320px", download=download)
        return folders.load_folder(root / "imagenette2-320", name)
    source = getattr(torchvision.datasets, STANDARD[name].torchvision)
    parts = [source(root, train=train, download=download) for train in (True, False)]
    train, test = ((np.asarray(part.data), np.asarray(part.targets)) for part in parts)
    return _named(arrays.from_arrays(name, train, test, None if name == "mnist" else parts[0].classes), name)


def _named(data: Data, name: str) -> Data:
    """Copies of Fashion-MNIST number its classes, or spell them in their own ways."""
    spelt = {_letters(label): label for label in FASHION} | dict(zip("0123456789", FASHION, strict=True))
    fashion = name in ("fashion-mnist", SAMPLE)
    return replace(data, name=name, classes=[spelt.get(_letters(c), c) if fashion else c for c in data.classes])


def _letters(name: str) -> str:
    return re.sub(r"[-_ /]", "", name.lower())


def holds_files(source: str | os.PathLike[str]) -> bool:
    return (path := Path(source).expanduser()).is_dir() or path.suffix.lower() == ".zip"


def files_in(source: str | os.PathLike[str]) -> tuple[list, list]:
    """The paths and names of the files that may be images in a folder or a .zip, at any depth."""
    path = Path(source).expanduser()
    root = path if path.is_dir() else unpack(path)
    names = sorted((place / name).relative_to(root).as_posix() for place, found in folders.walk(root) for name in found)
    names = [name for name in names if "/." not in f"/{name}"]  # hidden folders
    if not names:
        raise ValueError(f"{path.absolute()} holds no images.")
    return [f"{root}/{name}" for name in names], names


def unpack(path: Path) -> Path:
    """Unpack a zip into the cache, once."""
    try:
        with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
            members = archive.infolist()
            target = files.cache_folder() / f"zip-{files.fingerprint([(m.filename, m.CRC) for m in members])}"
            files.make_for_runs(target.parent)
            with FileLock(target.with_suffix(".lock")):
                seal = target.with_suffix(".seal")
                if not seal.exists() or seal.read_bytes() != _state(target):
                    shutil.rmtree(target, ignore_errors=True)
                    _extract(archive, target)
                    seal.write_bytes(_state(target))
            return target
    except UnicodeDecodeError as error:
        raise ValueError(f"The names in {path} are not UTF-8. Unzip it and pass the folder.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # RuntimeError: a password, or Deflate64
        raise ValueError(f"{path} cannot be unpacked: {error}") from error


def _state(folder: Path) -> bytes:
    """Changes if any unpacked file is edited, added or removed."""
    stats = ((path.relative_to(folder).as_posix(), path.stat()) for path in sorted(folder.rglob("*")) if path.is_file())
    return files.fingerprint([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]).encode()


def _extract(archive: zipfile.ZipFile, target: Path) -> None:
    members = archive.infolist()
    size, room = sum(member.file_size for member in members), min(MAX_BYTES, shutil.disk_usage(target.parent).free)
    if size > room or len(members) > MAX_FILES:
        raise ValueError(
            f"{archive.filename} unpacks to {size / 1e9:.1f} GB in {len(members):,} files. The limits are "
            f"{MAX_BYTES / 1e9:.0f} GB, {MAX_FILES:,} files and the free disk space. Unzip it and pass the folder."
        )
    for member in members:
        member.filename = member.filename.replace("\\", "/")  # as Windows PowerShell writes them
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        (Path(scratch) / "all").mkdir()
        archive.extractall(Path(scratch) / "all", members)  # drops ".." and leading "/", and makes no links
        (Path(scratch) / "all").rename(target)
