"""Unpack a zip of a data set, once."""

import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from filelock import FileLock

from .. import files

MAX_BYTES = 200 * 10**9  # ILSVRC unpacks to about 160 GB
MAX_FILES = 5_000_000


def unpack(path: Path) -> Path:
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
