"""Open every file of a data set once, before training, and remember what was found."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from .. import files, progress
from . import copies, images, scale

VERSION = 3  # of images.decode and FACTS; a change makes remembered audits stale
KINDS = ["byte", "16-bit", "float"]
FACTS = np.dtype(
    [
        ("name", "i8"),  # a hash of it
        ("stamp", "i8"),  # `images.stamp`, when the file was last read whole
        *[("hash", "i8"), ("height", "u4"), ("width", "u4"), ("channels", "u1"), ("bytes", "u8")],
        *[("kind", "u1"), ("low", "f4"), ("high", "f4")],
        ("sketch", "u1", copies.LENGTH),  # with `high` as 255, if the pixels are deeper than 8 bits
        ("since", "u4"),  # which audit first listed it
        ("lost", "u4"),  # which audit first found a once readable file unreadable, counting those that found any
    ]
)
CHUNK, SAVE_EVERY = 32, 2000  # files in a task, and tasks between saves: an interrupted audit carries on


def audit(root: Path, name: str, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """FACTS for each file, and the causes of the failures. Only new, changed and unreadable files are opened.

    A file that has never been readable has no channels. One that has become unreadable keeps its old facts.
    """
    memo = files.cache_folder() / f"audit-{files.fingerprint([VERSION, str(root), name])}.npy"
    facts = np.zeros(len(names), FACTS)
    facts["name"] = np.fromiter(map(images.short_hash, names), "i8")
    if (known := files.recall(memo)) is not None:
        rows = pd.Index(known["name"]).get_indexer(facts["name"])
        facts["since"] = known["since"].max() + 1
        facts[rows >= 0] = known[rows[rows >= 0]]
    stamps = np.fromiter((images.stamp(os.path.join(root, path)) for path in names), "i8")  # noqa: PTH118
    loss = facts["lost"].max() + 1

    def inspect(rows: np.ndarray) -> list[str]:
        causes = []
        for row in rows:
            try:
                facts[row] = facts["name"][row], stamps[row], *_facts(root / names[row]), facts["since"][row], 0
            except images.UnreadableImage as error:
                causes.append(names[row] + str(error).removeprefix(str(root / names[row])))
                if facts["channels"][row] and not facts["lost"][row]:
                    facts["lost"][row] = loss
        return causes

    pending = np.flatnonzero((facts["stamp"] != stamps) | (facts["lost"] > 0))
    chunks = [pending[start : start + CHUNK] for start in range(0, len(pending), CHUNK)]
    causes: list[str] = []
    with ThreadPoolExecutor(min(files.cores(), 16)) as pool:
        bar = progress.bar(pool.map(inspect, chunks), "checking images", len(chunks))
        for number, chunk in enumerate(bar, start=1):
            causes += chunk
            if number % SAVE_EVERY == 0 or number == len(chunks):
                files.remember(memo, facts)
    return facts, causes


def _facts(path: Path) -> tuple:
    pixels = images.decode(path)
    kind, low, high = scale.kind_of(pixels, file=True), pixels.min(), pixels.max()
    sketch = np.nan_to_num(copies.sketch(pixels) * (255 / high if kind != "byte" and high > 0 else 1))
    levels = np.rint(sketch).clip(0, 255)
    return images.pixel_hash(pixels), *pixels.shape, path.stat().st_size, KINDS.index(kind), low, high, levels
