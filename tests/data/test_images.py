import numpy as np
import pytest
import torch
from PIL import Image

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
        (picture,) = images.listed(form, grey=False)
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
