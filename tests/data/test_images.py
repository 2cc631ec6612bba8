import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from dcnfis_lib.data import images

RAMP = np.tile(np.arange(256, dtype=np.uint8), (8, 1))


@pytest.mark.parametrize(
    "name, values",
    [
        ("a.png", RAMP.astype(np.uint16) * 257),
        ("a.tif", RAMP.astype(np.uint16) * 257),
        ("a.tif", RAMP / np.float32(255)),
    ],
)
def test_a_deep_ramp_stays_a_ramp(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(images.read(tmp_path / name), RAMP)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_every_orientation_is_pillows(tmp_path, name, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    Image.effect_noise((9, 5), 50).save(tmp_path / name, exif=exif)
    assert np.array_equal(images.read(tmp_path / name), ImageOps.exif_transpose(Image.open(tmp_path / name)))


def test_an_odd_exif_tag_is_no_obstacle(tmp_path):
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc", 0)  # text where a number belongs
    Image.new("L", (9, 5)).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert images.read(tmp_path / "a.jpg").size == (5, 9)


def test_avif(tmp_path):
    Image.new("RGB", (16, 16), (90, 90, 90)).save(tmp_path / "a.avif")
    assert abs(np.mean(images.read(tmp_path / "a.avif")) - 90) < 3


def tiff(path, values, **changes):
    """An uncompressed TIFF [height, width, bands], written by the specification."""
    height, width, bands = values.shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: 2 if bands > 2 else 1, 273: 8, 277: bands}
    tags |= {278: height, 279: values.nbytes} | {int(tag[1:]): value for tag, value in changes.items()}
    entries = b"".join(struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in sorted(tags.items()))
    head = b"II*\0" + struct.pack("<I", 8 + values.nbytes)
    path.write_bytes(head + values.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4))
    return path


NOISE = np.random.default_rng(0).integers(1, 255, (16, 16, 4), dtype=np.uint8)


@pytest.mark.parametrize(
    "values, tags, cause",
    [
        (NOISE, {}, "does not look like transparency"),
        (NOISE, {"t338": 0}, "does not look like transparency"),
        (NOISE[..., :3].astype("u2") * 257, {"t284": 2}, "planar"),
        (NOISE[..., :1].astype("u2") * 257, {"t262": 0}, "inverted"),
        (NOISE[..., :1], {"t339": 2}, "signed"),
        (NOISE[..., :3].astype("u2") * 16, {}, "top 8 of 16 bits"),
    ],
)
def test_what_pillow_would_misread_is_refused_by_name(tmp_path, values, tags, cause):
    assert np.array_equal(images.read(tiff(tmp_path / "plain.tif", NOISE[..., :3].astype("u2") * 257)), NOISE[..., :3])
    with pytest.raises(images.UnreadableImage, match=f"odd.tif.*{cause}"):
        images.read(tiff(tmp_path / "odd.tif", values, **tags))


def test_stacks_and_run_length_bitmaps_are_refused_by_name(tmp_path):
    page = Image.fromarray(NOISE[..., 0])
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page])
    page.save(tmp_path / "a.bmp")
    (content := bytearray((tmp_path / "a.bmp").read_bytes()))[30] = 1
    (tmp_path / "a.bmp").write_bytes(content)
    for name, cause in ("a.tif", "stack of pages"), ("a.bmp", "run-length"):
        with pytest.raises(images.UnreadableImage, match=f"{name}.*{cause}"):
            images.read(tmp_path / name)


@pytest.mark.parametrize(
    "shape", [(50, 784), (1, 784), (784,), (50, 784, 1), (64, 64, 13), (28, 28, 4), (2, 28, 28, 7)]
)
def test_doubtful_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="[Rr]eshape|channels"):
        images.listed(np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8), images.Format(1, 28, 28))


def test_exif_orientation(tmp_path):
    upright, exif = Image.fromarray(RAMP), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif, quality=100)
    np.testing.assert_allclose(np.asarray(images.read(tmp_path / "a.jpg"), float), RAMP, atol=1)


@pytest.mark.parametrize("mode, name", [("RGBA", "a.png"), ("LA", "a.png"), ("P", "a.gif"), ("RGBA", "a.webp")])
def test_transparency_is_composited_on_white(tmp_path, mode, name):
    image = Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    image.putpixel((0, 0), (0, 0, 0, 255))
    (image if mode == "P" else image.convert(mode)).save(tmp_path / name, lossless=True)
    pixels = np.asarray(images.read(tmp_path / name))
    assert (pixels[0, 0] == 0).all() and (pixels[1:] == 255).all()


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, monkeypatch):
    Image.fromarray(RAMP).save(tmp_path / "huge.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(images.UnreadableImage, match="huge.png.*exceeds limit"):
        images.read(tmp_path / "huge.png")


def test_every_form_of_an_array_is_the_same_image():
    rgb = np.random.default_rng(0).integers(0, 256, (9, 7, 3), dtype=np.uint8)
    chw = torch.from_numpy(rgb).permute(2, 0, 1)
    for form in rgb, rgb / 255, rgb.astype(float), rgb.astype(int), rgb[None], chw, chw[None] / 255, [rgb]:
        (picture,) = images.listed(form, images.Format(3, 9, 7))
        assert np.array_equal(images.read(picture), rgb)


@pytest.mark.parametrize("values", [[-1.0, 1.0], [0.0, np.nan], [0.0, 4.0], [0.0, 1000.0]])
def test_pixels_of_unclear_range_are_refused(values):
    with pytest.raises(ValueError, match="0-1 or 0-255"):
        images.read(np.resize(values, (8, 8)))


def test_crop_takes_the_centre_without_distortion():
    pixels = np.zeros((100, 300), np.uint8)
    pixels[25:75, 125:175] = 255
    fitted = images.Format(1, 20, 20, crop=1.0, interpolation="nearest").fit(Image.fromarray(pixels))[0]
    assert np.array_equal(fitted, np.pad(np.full((10, 10), 255), 5))
