"""Open every file of a folder once, before training, and remember what was found."""

import hashlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from .. import files
from . import images

VERSION = 1  # of images.read; a change makes remembered audits stale
FACTS = np.dtype([("hash", "i8"), ("channels", "u1"), ("height", "u4"), ("width", "u4")])
CHUNK, SAVE_EVERY = 256, 200  # files in a task, and tasks between saves: an interrupted audit carries on


def audit(root: Path, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """FACTS for each file (no channels where it is unreadable), and the causes of the failures.

    The result is kept under a digest of the files' names, sizes and times, so an unchanged tree is only listed.
    """
    listing = hashlib.sha256(f"{VERSION} {root}".encode())
    for name in names:
        try:
            stat = os.stat(f"{root}/{name}")  # noqa: PTH116  (a Path for each of a million files is slow)
            listing.update(os.fsencode(f"{name} {stat.st_size} {stat.st_mtime_ns}\n"))
        except OSError:  # a broken link, which the audit names
            listing.update(os.fsencode(f"{name}\n"))
    memo = files.cache_folder() / f"audit-{listing.hexdigest()[:24]}.npy"
    facts = np.load(memo) if memo.exists() else np.zeros(len(names), FACTS)

    def inspect(rows: np.ndarray) -> list[str]:
        causes = []
        for row in rows:
            try:
                pixels = np.atleast_3d(np.asarray(images.read(root / names[row])))
                facts[row] = images.pixel_hash(pixels), pixels.shape[2], *pixels.shape[:2]
            except images.UnreadableImage as error:
                causes.append(names[row] + str(error).removeprefix(str(root / names[row])))
        return causes

    pending = np.flatnonzero(facts["channels"] == 0)  # failures are tried again: their cause may have passed
    chunks = [pending[start : start + CHUNK] for start in range(0, len(pending), CHUNK)]
    causes: list[str] = []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        results = pool.map(inspect, chunks)
        bar = tqdm(results, "Checking images", len(chunks), leave=False, file=sys.stdout, delay=10, mininterval=10)
        for number, chunk in enumerate(bar, start=1):
            causes += chunk
            if number % SAVE_EVERY == 0 or (number == len(chunks) and len(causes) < len(pending)):
                with files.atomically(memo) as scratch:
                    np.save(scratch, facts)
    return facts, causes
