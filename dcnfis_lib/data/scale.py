"""Which pixel value is white: decided once for a data set, kept with the model, and applied to every image."""

import numpy as np
import pandas as pd

WHITES = (1, 255, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
DARK = 16  # of 255; an image with no brighter pixel is black to the eye
SLACK = 1.001  # for floats that were rounded past their white
ADVICE = "Give the pixels in 0-1 or 0-255, without normalising them."


def choose(name: str, ranges: pd.DataFrame, files: bool) -> int | None:
    """A data set's white, from a row for each image: its `image`, `split`, `kind`, `low` and `high`.

    The result is the least of WHITES that no pixel exceeds, or None if `guess` reads each image so by itself.
    """
    if len(wrong := ranges[~((ranges.low >= 0) & (ranges.high <= WHITES[-1]))]):
        first = wrong.iloc[0]
        raise ValueError(f"{name}: the pixels of {first.image} run from {first.low:g} to {first.high:g}. {ADVICE}")
    deep = ranges[ranges.kind != "byte"]
    scaled = deep if len(deep) else ranges  # beside deeper images, 8-bit ones are plainly in 0-255
    white, top = _least(scaled.high.max()), scaled.loc[scaled.high.idxmax()]
    for column in "split", "kind":
        peaks = scaled.groupby(column).high.max()
        if len(dim := peaks[(peaks > 0) & (peaks.map(_least) * DARK <= white)]):
            raise ValueError(
                f"{name} is on two scales: its {dim.index[0]} images reach {dim.iloc[0]:g}, but {top.image} reaches "
                f"{top.high:g}. Give all the pixels one scale."
            )
    if (usual := scaled.high.quantile(0.9 if len(deep) else 1)) * 255 <= DARK * white:
        raise ValueError(
            f"{name} is nearly black: its images reach about {usual:g} of {white}, and the brightest, {top.image}, "
            f"{top.high:g}. {ADVICE}"
        )
    if not len(deep):
        return 1 if white == 1 else None
    plain = all(guess(kind, high) == white for kind, high in zip(deep.kind, deep.high, strict=True) if high)
    return None if plain and not files and white <= 255 else white


def guess(kind: str, high: float) -> int | None:
    """The white of pixels that come with no scale, or None if their brightest value leaves it in doubt."""
    if not high or (kind == "byte" and high > 1):
        return 255
    if kind == "float" and high <= SLACK:
        return 1
    if DARK < high <= 255 and kind != "16-bit":
        return 255
    return WHITES[-1] if WHITES[-2] < high <= WHITES[-1] and kind != "float" else None


def kind_of(values: np.ndarray, file: bool = False) -> str:
    if values.dtype.kind not in "buif":
        raise ValueError(f"Pixels must be numbers, not {values.dtype}.")
    if values.dtype.kind in "bf":
        return "float"
    return "byte" if values.dtype == np.uint8 else "16-bit" if file else "integer"


def to_uint8(values: np.ndarray, white: int | None, file: bool = False) -> np.ndarray:
    """The values in 0-255. Without a `white`, their range must show their scale."""
    kind = kind_of(values, file)
    if kind == "byte" and white is not None and (white > 1 or values.max() > 1):
        return values
    low, high = float(values.min()), float(values.max())
    level = 1 if values.dtype == bool else white or guess(kind, high)
    if file and white and white > 255 and 0 < high <= SLACK and kind == "float":
        level = None  # these would be wholly black, and are far more likely to be in 0-1
    if level is None or not (low >= 0 and high <= level * SLACK):
        trained = (
            f"The model's images ran from 0 to {white}." if white else f"That leaves their scale unclear. {ADVICE}"
        )
        raise ValueError(f"The pixels run from {low:g} to {high:g}. {trained}")
    if kind == "byte" and level == 255:
        return values
    return np.rint(values.astype(np.float32) * (255 / level)).clip(0, 255).astype(np.uint8)


def _least(high: float) -> int:
    return next(white for white in WHITES if high <= white * SLACK)
