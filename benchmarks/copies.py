"""Near copies: how many are found, how many different images are taken for them, and how the time grows.

python -m benchmarks.copies FOLDER_OR_ZIP ...
"""

import io
import sys
import time

import numpy as np
from PIL import Image

import dcnfis_lib as dc
from dcnfis_lib.data import copies

MOST = 1000
CHANGES = {"JPEG 90": (1, 90), "JPEG 50": (1, 50), "half size, JPEG 75": (0.5, 75), "double size, JPEG 75": (2, 75)}


def _changed(image: Image.Image, zoom: float, quality: int) -> Image.Image:
    image.resize((int(image.width * zoom), int(image.height * zoom))).save(
        file := io.BytesIO(), "JPEG", quality=quality
    )
    return Image.open(file)


def _sketches(pictures: list[Image.Image]) -> np.ndarray:
    return np.stack([copies.sketch(np.atleast_3d(np.asarray(one))).round().astype(np.uint8) for one in pictures])


def found(source: str) -> None:
    data = dc.load_data(source)
    train = data.train.take(data.train.order[:MOST])
    pictures, count = [train.image(row) for row in range(len(train))], len(train)
    originals = _sketches(pictures)
    alone = copies.pairs(originals, train.labels, train.hashes)
    print(f"{data.name}: {len(np.unique(alone))} of {count} images are taken for copies of each other")
    for name, change in CHANGES.items():
        both = np.concatenate([originals, _sketches([_changed(one, *change) for one in pictures])])
        tied = copies.components(2 * count, copies.pairs(both, np.tile(train.labels, 2), np.arange(2 * count)))
        print(f"  {name}: {np.mean(tied[:count] == tied[count:]):.1%} found")


def growth() -> None:
    """On blends of two garments, which crowd together as real images do."""
    train, random = dc.load_data().train, np.random.default_rng(0)
    real = _sketches([train.image(row) for row in range(len(train))]).astype(np.uint16)
    for count in 10_000, 100_000, 1_000_000:
        one, other = random.integers(len(real), size=(2, count))
        blends, start = ((real[one] + real[other]) // 2).astype(np.uint8), time.perf_counter()
        copies.pairs(blends, train.labels[one], np.arange(count))
        print(f"{count:,} images: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        found(argument)
    growth()
