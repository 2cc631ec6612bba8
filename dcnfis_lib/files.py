"""Where the project's files live, and how they are written."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

PACKAGE = Path(__file__).resolve().parent


def checkout() -> Path | None:
    """The repository that this package runs from, or None for an installed copy."""
    return PACKAGE.parent if _is_repository(PACKAGE.parent) else None


def home() -> Path:
    """That repository; for an installed copy, the one that we are working in, or else the working folder."""
    return checkout() or next(filter(_is_repository, Path.cwd().parents), Path.cwd())


def _is_repository(folder: Path) -> bool:
    return (folder / "environment.yml").exists() and (folder / PACKAGE.name).is_dir()


def runs_folder() -> Path:
    return Path(os.environ.get("DCNFIS_RUNS") or home() / "runs").expanduser().absolute()


def data_folder() -> Path:
    return Path(os.environ.get("DCNFIS_DATA") or home() / "data").expanduser().absolute()


def cache_folder() -> Path:
    return runs_folder() / "cache"


def fingerprint(value: object) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it is wholly on disk, so a kill leaves the old file.

    The new file is open to those who could read the old one, and to nobody else.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch, old = path.with_name(f".{uuid.uuid4().hex}{path.suffix}"), path.stat() if path.exists() else None
    try:
        scratch.touch(0o600 if old else 0o666)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if old:
            scratch.chmod(old.st_mode & (0o777 if scratch.stat().st_gid == old.st_gid else 0o707))
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def make_for_runs(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"{folder} cannot be made ({error.strerror}). Set DCNFIS_RUNS to a writable folder.") from error


def remember(path: Path, array: np.ndarray) -> None:
    """Cache an array, if there is room for it and the right to write."""
    with suppress(OSError), atomically(path) as scratch:
        np.save(scratch, array)


def recall(path: Path, mapped: bool = False) -> np.ndarray | None:
    """A cached array, or None if it is missing or damaged."""
    try:
        return np.load(path, mmap_mode="r" if mapped else None)
    except (OSError, ValueError, EOFError):
        return None
