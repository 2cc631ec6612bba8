"""Where the project's files live, and how they are written."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it is wholly on disk, so a kill leaves the old file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
