"""One image, from however it was saved to the pixels that a network takes."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
GREY_MODES = ("1", "L", "LA", "La")

Picture = str | os.PathLike[str] | Image.Image | np.ndarray


class UnreadableImage(ValueError):
    pass


@dataclass(frozen=True)
class Format:
    """What a network takes. Without `crop` the whole image is resized; with it, that share of the centre."""

    channels: int
    height: int
    width: int
    crop: float | None = None
    interpolation: str = "bilinear"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def fit(self, image: Image.Image) -> np.ndarray:
        """uint8 pixels, [channels, height, width]."""
        image = image.convert("L" if self.channels == 1 else "RGB")
        box = None
        if self.crop:
            scale = self.crop * min(image.width / self.width, image.height / self.height)
            left, top = max(image.width - scale * self.width, 0) / 2, max(image.height - scale * self.height, 0) / 2
            box = (left, top, image.width - left, image.height - top)
        image = image.resize((self.width, self.height), Image.Resampling[self.interpolation.upper()], box)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def read(picture: Picture) -> Image.Image:
    """An upright, opaque, 8-bit image in mode L or RGB."""
    if isinstance(picture, np.ndarray):
        pixels = to_uint8(channels_last(picture[None]))[0]
        return _plain(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
    if isinstance(picture, Image.Image):
        return _plain(picture)
    try:
        with Image.open(Path(picture).expanduser(), formats=FORMATS) as image:
            return _plain(image)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"{picture}: empty, or not one of {', '.join(FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UnreadableImage(f"{picture}: {getattr(error, 'strerror', None) or error}") from error


def listed(images: object, grey: bool) -> list[Picture]:
    """One picture, a stack of them or any iterable of them, as a list.

    An array [3, height, width] is three images for a `grey` network, and one for any other.
    """
    if isinstance(images, torch.Tensor):
        images = (images.float() if images.is_floating_point() else images).detach().cpu().numpy()
    if isinstance(images, np.ndarray) and images.dtype.kind not in "OU":
        if images.ndim == 2 or (images.ndim == 3 and (images.shape[2] <= 4 or (len(images) == 3 and not grey))):
            images = images[None]
        return list(to_uint8(channels_last(images)))
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images]
    if not isinstance(images, Iterable) or isinstance(images, bytes):
        raise TypeError(f"An image is a path, a PIL image or an array, not {type(images).__name__}.")
    if not (pictures := [picture for image in images for picture in listed(image, grey=False)]):
        raise ValueError("No image was given.")
    return pictures


def _plain(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips these to white
        values = np.asarray(image)
        return Image.fromarray(to_uint8(values, white=65535 if image.mode.startswith("I;16") else None))
    mode = "L" if image.mode in GREY_MODES else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def white_level(*arrays: np.ndarray) -> int:
    """The value that stands for white in these arrays: 1, 255 or 65535."""
    dtype = np.result_type(*arrays)
    if dtype.kind not in "buif":
        raise ValueError(f"Pixels must be numbers, not {dtype}.")
    if dtype == np.uint8:
        return 255
    low, high = np.min([a.min() for a in arrays]), np.max([a.max() for a in arrays])
    if dtype.kind in "bf" and low >= 0 and high <= 1.001:
        return 1
    if low >= 0 and high <= 255 and (high > 16 or dtype.kind != "f"):
        return 255
    if low >= 0 and high <= 65535 and dtype.kind != "f":
        return 65535
    raise ValueError(f"Pixels run from {low:g} to {high:g}. Give them in 0-1 or 0-255, without normalising them.")


def require_visible(name: str, brightest: int) -> None:
    """Refuse a data set that is black to the eye. Rescaling by its own range would not carry over to new images."""
    if brightest <= 16:
        raise ValueError(
            f"{name} is nearly black: its brightest pixel is {brightest} of 255. 12-bit data in 16-bit files look like "
            "this. Scale the pixels to fill 0-255 or 0-65535, and do the same to the images that you predict."
        )


def to_uint8(values: np.ndarray, white: int | None = None) -> np.ndarray:
    white = white or white_level(values)
    if values.dtype == np.uint8:
        return values
    return np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)


def channels_last(images: np.ndarray) -> np.ndarray:
    """A stack of images as [images, height, width, channels]."""
    if images.ndim == 3 and images.size:
        return images[..., None]
    if images.ndim == 4 and images.size and images.shape[3] <= 4:
        return images
    if images.ndim == 4 and images.size and images.shape[1] <= 4:
        return images.transpose(0, 2, 3, 1)
    raise ValueError(f"An image is [height, width], with up to 4 channels first or last, not {list(images.shape[1:])}.")


def pixel_hash(pixels: np.ndarray) -> int:
    """64 bits that identify an image [height, width, ...] whatever file it came from."""
    content = repr(pixels.shape[:2]).encode() + pixels.tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
