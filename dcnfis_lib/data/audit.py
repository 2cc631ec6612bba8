"""Open every file of a folder once, before training, and remember what was found."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from .. import files, progress
from . import images

VERSION = 1  # of images.read and FACTS; a change makes remembered audits stale
FACTS = np.dtype(
    [
        ("name", "i8"),  # a hash of it
        ("stamp", "i8"),  # a hash of the file's size and time when it was last read whole
        *[("hash", "i8"), ("channels", "u1"), ("height", "u4"), ("width", "u4"), ("brightest", "u1")],
        ("lost", "u4"),  # which audit first found a once readable file unreadable, counting those that found any
    ]
)
CHUNK, SAVE_EVERY = 256, 200  # files in a task, and tasks between saves: an interrupted audit carries on


def audit(root: Path, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """FACTS for each file, and the causes of the failures. Only new, changed and unreadable files are opened.

    A file that has never been readable has no channels. One that has become unreadable keeps its old facts.
    """
    memo = files.cache_folder() / f"audit-{files.fingerprint([VERSION, str(root)])}.npy"
    facts = np.zeros(len(names), FACTS)
    facts["name"] = np.fromiter(map(_hash, names), "i8")
    known = np.load(memo) if memo.exists() else facts[:0]
    rows = pd.Index(known["name"]).get_indexer(facts["name"])
    facts[rows >= 0] = known[rows[rows >= 0]]
    stamps, loss = np.fromiter((_stamp(f"{root}/{name}") for name in names), "i8"), facts["lost"].max() + 1

    def inspect(rows: np.ndarray) -> list[str]:
        causes = []
        for row in rows:
            try:
                pixels = np.atleast_3d(np.asarray(images.read(root / names[row])))
                found = images.pixel_hash(pixels), pixels.shape[2], *pixels.shape[:2], pixels.max()
                facts[row] = facts["name"][row], stamps[row], *found, 0
            except images.UnreadableImage as error:
                causes.append(names[row] + str(error).removeprefix(str(root / names[row])))
                if facts["channels"][row] and not facts["lost"][row]:
                    facts["lost"][row] = loss
        return causes

    pending = np.flatnonzero((facts["stamp"] != stamps) | (facts["lost"] > 0))
    chunks = [pending[start : start + CHUNK] for start in range(0, len(pending), CHUNK)]
    causes: list[str] = []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        bar = progress.bar(pool.map(inspect, chunks), "checking images", len(chunks))
        for number, chunk in enumerate(bar, start=1):
            causes += chunk
            if number % SAVE_EVERY == 0 or number == len(chunks):
                with files.atomically(memo) as scratch:
                    np.save(scratch, facts)
    return facts, causes


def _stamp(path: str) -> int:
    try:
        stat = os.stat(path)  # noqa: PTH116  (a Path for each of a million files is slow)
    except OSError:  # a broken link, which the audit goes on to name
        return -1
    return _hash(f"{stat.st_size} {stat.st_mtime_ns}")


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(text), digest_size=8).digest(), signed=True)
