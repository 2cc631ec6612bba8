"""One image, from however it was saved to the pixels that a network takes."""

import hashlib
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile

from . import scale

with suppress(ImportError):
    import pillow_avif  # noqa: F401  (for builds of Pillow without AVIF, such as conda-forge's)

FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
GREY_MODES = ("1", "L", "LA", "La")
UPRIGHT = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))  # by EXIF orientation
BANDS = "its last channel does not look like transparency. Keep one band or three"

Picture = str | os.PathLike[str] | Image.Image | np.ndarray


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

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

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


def read(picture: Picture, white: int | None = None) -> Image.Image:
    """An upright, opaque, 8-bit image in mode L or RGB. `white` is the scale of deeper pixels, if it is known."""
    if isinstance(picture, np.ndarray):
        return shown(opaque(scale.to_uint8(channels_last(picture[None]), white))[0])
    if isinstance(picture, Image.Image):
        opened = isinstance(picture, ImageFile.ImageFile)
        if isinstance(picture, ImageFile.ImageFile) and (cause := _misread(picture, chosen=True)):
            raise UnreadableImage(cause)
        values = _values(picture)
        return shown(values if values.dtype == np.uint8 and not opened else scale.to_uint8(values, white, file=True))
    values = decode(picture)
    try:
        return shown(scale.to_uint8(values, white, file=True))
    except ValueError as error:
        raise ValueError(f"{picture}: {error}") from None


def shown(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def decode(path: str | os.PathLike[str]) -> np.ndarray:
    """A file's upright, opaque pixels at their own depth: [height, width, 1 or 3]."""
    try:
        with Image.open(Path(path).expanduser(), formats=FORMATS) as image:
            if cause := _misread(image):
                raise ValueError(cause)
            return _values(image)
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


def _values(image: Image.Image) -> np.ndarray:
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
    return np.stack([_values(Image.fromarray(image)) for image in stack])


def listed(images: object, format: Format, stack: bool = True) -> list[Picture]:
    """One picture, a stack of them or any iterable of them, as a list of paths and PIL images.

    An array [3, height, width] is a `stack` of three images for a grey network, and one image for any other.
    """
    white, tensor = format.white, isinstance(images, torch.Tensor)
    if isinstance(images, torch.Tensor):
        images = (images.float() if images.is_floating_point() else images).detach().cpu().numpy()
    if isinstance(images, np.ndarray) and images.dtype.kind not in "OU":
        if images.shape[1:] in [(math.prod(format.shape),), (format.height * format.width, format.channels)]:
            raise ValueError(f"{list(images.shape)} looks like flat rows of pixels. Reshape each row to an image.")
        planes = len(images) in (3, 4) and not (stack and format.channels == 1) if images.ndim == 3 else False
        if images.ndim == 2 or planes or (images.ndim == 3 and images.shape[2] <= 4):
            images = images[None]
        images = channels_last(images)
        if images.dtype.kind == "f" and images.max() <= scale.SLACK and (tensor or white != 255):
            white = 1  # as `Model.pixels` gives them. Only a model of floats in 0-255 may have seen such dim ones
        return [shown(image) for image in opaque(scale.to_uint8(images, white))]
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
    if (
        pixels.dtype.kind in "ui"
        and pixels.dtype != np.uint8
        and scale.WHITES[-2] + 16 < pixels.max() <= scale.WHITES[-1]
    ):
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
