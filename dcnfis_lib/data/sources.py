"""`load_data`: from a name or a path to a data set."""

import os
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from .. import files
from . import archives, arrays, folders, imagenet
from .dataset import Data

SAMPLE, IMAGENETTE = "fashion-sample", "imagenette"
FASHION = ["T-shirt/Top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


@dataclass(frozen=True)
class Standard:
    torchvision: str  # the class that downloads it
    sizes: tuple[int, int, int, int]  # training images, test images, classes, channels
    digest: str  # recognises a copy in any format


STANDARD = {
    "mnist": Standard("MNIST", (60_000, 10_000, 10, 1), "b0af69da9a7bf308365ec320"),
    "fashion-mnist": Standard("FashionMNIST", (60_000, 10_000, 10, 1), "1d771aa7e25519561a5e1698"),
    "cifar10": Standard("CIFAR10", (50_000, 10_000, 10, 3), "8dbc8ae81fba161966cad676"),
    "cifar100": Standard("CIFAR100", (50_000, 10_000, 100, 3), "e9f5879b7c014e30c9253747"),
}


def load_data(source: str | os.PathLike[str] = SAMPLE) -> Data:
    """Load a data set by name, or from a folder, a .zip of one, or an .npz. See docs/data.md."""
    path = Path(source).expanduser()
    names = {_letters(name): name for name in [SAMPLE, *STANDARD, IMAGENETTE]}
    if not path.exists():
        if isinstance(source, str) and len(path.parts) == 1 and _letters(source) in names:
            return load_named(names[_letters(source)])
        raise FileNotFoundError(f"{path.absolute()} does not exist, and is not one of {', '.join(names.values())}.")
    data = _load_path(path)
    if data.name not in STANDARD and len(twins := data.duplicates()):
        pairs = [f"{train} = {test}" for train, test in twins.itertuples(index=False)]
        warnings.warn(
            f"{data.name}: {len(pairs)} held-out images are also training images, which flatters the accuracy:\n"
            f"{folders.some(pairs)}",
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
    path = path.resolve()
    if path.is_dir():
        data = _load_directory(path, path.name)
    elif path.suffix.lower() == ".zip":
        data = _load_directory(archives.unpack(path), path.stem)
    elif path.suffix.lower() == ".npz":
        data = arrays.load_npz(path)
    else:
        raise ValueError(f"{path} is not a folder, a .zip or an .npz. Unpack any other archive and pass the folder.")
    for name, standard in STANDARD.items():
        if standard.digest == data.digest:
            return _named(data, name)
    if imagenet.is_complete(data):
        return _named(data, imagenet.NAME)
    # Results are filed under these names, so a folder cannot have one just by being called so.
    reserved = data.name.removesuffix("-validation") in [SAMPLE, imagenet.NAME, *STANDARD]
    return _named(data, f"local-{data.name}") if reserved else data


def _load_directory(folder: Path, name: str) -> Data:
    for place in folder, folder / "raw":
        if arrays.has_idx(place):
            return replace(arrays.load_idx(place), name=name)
    for standard, unpacked in ("cifar10", "cifar-10-batches-py"), ("cifar100", "cifar-100-python"):
        if folder.name == unpacked:
            return _from_torchvision(standard, folder.parent, download=False)
    return imagenet.load_folder(folder, name)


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
        return imagenet.load_folder(root / "imagenette2-320", name)
    source = getattr(torchvision.datasets, STANDARD[name].torchvision)
    parts = [source(root, train=train, download=download) for train in (True, False)]
    train, test = ((np.asarray(part.data), np.asarray(part.targets)) for part in parts)
    return _named(arrays.from_arrays(name, train, test, None if name == "mnist" else parts[0].classes), name)


def _named(data: Data, name: str) -> Data:
    numbered = name == "fashion-mnist" and data.classes == list("0123456789")
    earlier = [_named(version, name) for version in data.earlier]
    return replace(data, name=name, classes=list(FASHION) if numbered else data.classes, earlier=earlier)


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())
