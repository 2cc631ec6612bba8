"""One image, from however it was saved to the pixels that a network takes.

Which pixel value is white is decided once for a data set, kept with the model, and applied to every image.
"""

import hashlib
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import ExifTags, Image, ImageFile

FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
GREY_MODES = ("1", "L", "LA", "La")
UPRIGHT = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))  # by EXIF orientation
BANDS = "its last channel does not look like transparency. Keep one band or three"

Picture = str | os.PathLike[str] | Image.Image | np.ndarray

WHITES = (1, 255, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
DARK = 16  # of 255; an image with no brighter pixel is black to the eye
SLACK = 1.001  # for floats that were rounded past their white
LARGE, REDUCED = 2_000_000, 320  # a JPEG of more pixels is decoded at a half, quarter or eighth, but no smaller a side
ADVICE = "Give the pixels in 0-1 or 0-255, without normalising them."


class UnreadableImage(ValueError):
    pass


@dataclass(frozen=True)
class Format:
    """What a network takes. The whole image is resized, unless `crop` names a share of its centre."""

    channels: int
    height: int
    width: int
    crop: float | None = None
    interpolation: str = "bilinear"
    squash: bool = False  # crop that share of each side, whatever the image's proportions
    white: int | None = None  # the training images' scale, if it was not a usual one
    reduced: bool = False  # whether a large JPEG is decoded at a reduced size. Files before format 3 say no

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def side(self) -> int | None:
        """The least side that files need be decoded at."""
        return math.ceil(max(self.height, self.width) / (self.crop or 1)) if self.reduced else None

    def fit(self, image: Image.Image) -> np.ndarray:
        """uint8 pixels, [channels, height, width]."""
        image = image.convert("L" if self.channels == 1 else "RGB")
        box = None
        if self.crop:
            zoom = min(image.width / self.width, image.height / self.height)
            width, height = image.size if self.squash else (zoom * self.width, zoom * self.height)
            left, top = max(image.width - self.crop * width, 0) / 2, max(image.height - self.crop * height, 0) / 2
            box = (left, top, image.width - left, image.height - top)
        image = image.resize((self.width, self.height), Image.Resampling[self.interpolation.upper()], box)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def read(picture: Picture, white: int | None = None, side: int | None = None) -> Image.Image:
    """An upright, opaque, 8-bit image in mode L or RGB. `white` is the scale of deeper pixels, if it is known."""
    if isinstance(picture, np.ndarray):
        return shown(opaque(to_uint8(channels_last(picture[None]), white))[0])
    if isinstance(picture, Image.Image):
        opened = isinstance(picture, ImageFile.ImageFile)
        if isinstance(picture, ImageFile.ImageFile) and (cause := _misread(picture, chosen=True)):
            raise UnreadableImage(cause)
        values = values_of(picture)
        return shown(values if values.dtype == np.uint8 and not opened else to_uint8(values, white, file=True))
    values = decode(picture, side)[0]
    try:
        return shown(to_uint8(values, white, file=True))
    except ValueError as error:
        raise ValueError(f"{picture}: {error}") from None


def shown(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def decode(path: str | os.PathLike[str], side: int | None = None) -> tuple[np.ndarray, tuple[int, int]]:
    """A file's upright, opaque pixels at their own depth, [height, width, 1 or 3], and its full height and width.

    Given the `side` that is needed, a LARGE JPEG is decoded at a reduced size, which is several times as fast.
    """
    try:
        with Image.open(Path(path).expanduser(), formats=FORMATS) as image:
            if cause := _misread(image):
                raise ValueError(cause)
            full = image.size
            if side and math.prod(full) > LARGE:
                image.draft(None, (max(side, REDUCED),) * 2)
            values = values_of(image)
            tall = values.shape[0] > values.shape[1]
            return values, (max(full), min(full)) if tall else (min(full), max(full))
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"{path}: empty, or not a kind of {', '.join(FORMATS)} that Pillow reads") from error
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file, decoders raise errors of every family
        raise UnreadableImage(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _misread(image: ImageFile.ImageFile, chosen: bool = False) -> str | None:
    """Why Pillow would return other pixels than the file holds, if it would. The caller may have `chosen` a page."""
    if image.format == "BMP" and image.info.get("compression") in (1, 2):
        return "Pillow misreads run-length encoded bitmaps. Save it as PNG"
    if tags := getattr(image, "tag_v2", None):
        name, bands = ExifTags.Base, tags.get(ExifTags.Base.SamplesPerPixel, 1)
        deep = max(tags.get(name.BitsPerSample, [1])) > 8
        if deep and (
            (bands > 1 and tags.get(name.PlanarConfiguration) == 2) or tags.get(name.PhotometricInterpretation) == 0
        ):
            return "Pillow misreads planar and inverted TIFFs of more than 8 bits. Save it as PNG"
        if not deep and 2 in tags.get(name.SampleFormat, []):
            return "Pillow misreads TIFFs of signed bytes. Save it as PNG"
        if bands > len(set(image.getbands()) - {"X"}) or (image.mode in ("LA", "RGBA") and not _is_alpha(image)):
            return BANDS
        if getattr(image, "is_animated", False) and not chosen:
            size = image.size
            image.seek(1)
            if image.size == size:  # a smaller page is only a preview
                return "it is a stack of pages or bands. Save each image on its own"
            image.seek(0)
    truncated = image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in image.tile)
    if truncated and image.format != "BMP" and 0 < np.asarray(image)[..., :3].max() < 64:
        return "Pillow keeps the top 8 of 16 bits of colour, which are nearly black here. Scale it to fill its range"
    return None


def _is_alpha(pixels: Image.Image | np.ndarray) -> bool:
    """Transparency is mostly clear or opaque, or else even. A measured band, such as near infrared, is neither."""
    last = np.asarray(pixels)[..., -1]
    return bool(last.min() == last.max() or np.isin(last, [0, 255]).mean() >= 0.5)


def values_of(image: Image.Image) -> np.ndarray:
    image.load()
    with suppress(Exception):  # damaged EXIF data leave the pixels as they are
        if (turn := UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(turn)
    if not image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip those to white
        mode = "L" if image.mode in GREY_MODES else "RGB"
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image if image.mode == mode else image.convert(mode)
    return np.atleast_3d(np.asarray(image))


def opaque(stack: np.ndarray) -> np.ndarray:
    """[images, height, width, channels], with any second or fourth channel composited as transparency."""
    if stack.shape[3] in (1, 3):
        return stack
    if stack.dtype != np.uint8 or not _is_alpha(stack):
        raise ValueError(f"An image has {stack.shape[3]} channels, and {BANDS}.")
    return np.stack([values_of(Image.fromarray(image)) for image in stack])


def from_tensor(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy()


def listed(images: object, format: Format, stack: bool = True) -> list[Picture]:
    """One picture, a stack of them or any iterable of them, as a list of paths and PIL images.

    An array [3, height, width] is a `stack` of three images for a grey network, and one image for any other.
    """
    white, tensor = format.white, isinstance(images, torch.Tensor)
    if isinstance(images, torch.Tensor):
        images = from_tensor(images)
    if isinstance(images, np.ndarray) and images.dtype.kind not in "OU":
        if images.shape[1:] in [(math.prod(format.shape),), (format.height * format.width, format.channels)]:
            raise ValueError(f"{list(images.shape)} looks like flat rows of pixels. Reshape each row to an image.")
        planes = len(images) in (3, 4) and not (stack and format.channels == 1) if images.ndim == 3 else False
        if images.ndim == 2 or planes or (images.ndim == 3 and images.shape[2] <= 4):
            images = images[None]
        images = channels_last(images)
        if images.dtype.kind == "f" and images.max() <= SLACK and (tensor or white != 255):
            white = 1  # as `Model.pixels` gives them. Only a model of floats in 0-255 may have seen such dim ones
        return [shown(image) for image in opaque(to_uint8(images, white))]
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images]
    if not isinstance(images, Iterable) or isinstance(images, bytes):
        raise TypeError(f"An image is a path, a PIL image or an array, not {type(images).__name__}.")
    if not (pictures := [picture for image in images for picture in listed(image, format, stack=False)]):
        raise ValueError("No image was given.")
    return pictures


def channels_last(images: np.ndarray) -> np.ndarray:
    """A stack of images as [images, height, width, channels]."""
    stack = images[..., None] if images.ndim == 3 else images
    if stack.ndim == 4 and stack.shape[3] > 4:
        stack = stack.transpose(0, 2, 3, 1)
    if stack.ndim != 4 or not stack.size or stack.shape[3] > 4:
        raise ValueError(
            f"An image is [height, width], with up to 4 channels first or last, not {[*images.shape[1:]]}."
        )
    if (narrow := min(stack.shape[1:3])) < (16 if images.ndim == 3 else 5) and max(stack.shape[1:3]) > 2 * narrow:
        raise ValueError(
            f"{[*images.shape]} looks like rows of pixels or many bands, not like images. "
            "Reshape it to [images, height, width, 1 or 3]."
        )
    return stack


def pixel_hash(pixels: np.ndarray) -> int:
    """64 bits that identify an image [height, width, ...] whatever file it came from."""
    if pixels.dtype.kind in "ui" and pixels.dtype != np.uint8 and WHITES[-2] + 16 < pixels.max() <= WHITES[-1]:
        pixels = np.rint(pixels / 257).astype(np.uint8)  # only one scale fits these, so they equal their 8-bit twin
    canonical = pixels if pixels.dtype == np.uint8 else pixels.astype("<f4")
    return short_hash(repr(pixels.shape[:2]).encode() + canonical.tobytes())


def short_hash(content: bytes | str) -> int:
    content = os.fsencode(content)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def stamp(path: str) -> int:
    """Changes whenever the file may have."""
    try:
        stat = os.stat(path)  # noqa: PTH116  (a Path for each of a million files is slow)
    except OSError:  # a broken link, which the audit goes on to name
        return -1
    return short_hash(f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")


def choose_white(name: str, ranges: pd.DataFrame, files: bool) -> int | None:
    """A data set's white, from a row for each image: its `image`, `split`, `kind`, `low` and `high`.

    The result is the least of WHITES that no pixel exceeds, or None if `guess_white` reads each image so by itself.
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
    plain = all(guess_white(kind, high) == white for kind, high in zip(deep.kind, deep.high, strict=True) if high)
    return None if plain and not files and white <= 255 else white


def guess_white(kind: str, high: float) -> int | None:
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
    level = 1 if values.dtype == bool else white or guess_white(kind, high)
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
