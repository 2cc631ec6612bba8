"""One scale for a data set, kept with the model."""

import numpy as np
import pytest
import torch
from PIL import Image

import dcnfis_lib as dc

LABELS = np.arange(20) % 2
SHARES = np.random.default_rng(0).random((20, 16, 16)) * np.where(LABELS, 1, 0.003)[:, None, None]  # of white


def folder(root, values, suffix):
    for number, (image, label) in enumerate(zip(values, LABELS, strict=False)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / str(label) / f"{number}.{suffix}")
    return root


@pytest.mark.parametrize(
    "white, dtype, suffix",
    [(255, "f4", "tif"), (4095, "f4", "tif"), (4095, "u2", "png"), (65535, "u2", "pgm"), (255, "f4", "npz")]
    + [(4095, "u2", "npz"), (1, "u1", "npz"), (1, "u1", "png")],
)
def test_dim_images_stay_dim_from_training_to_prediction(tmp_path, white, dtype, suffix):
    values = (SHARES * white).astype(dtype) if white > 1 else (np.where(LABELS, 0.5, 0.0029)[:, None, None] < SHARES)
    values = values.astype(dtype)
    if suffix == "npz":
        np.savez(source := tmp_path / "a.npz", x=values, y=LABELS)
        given = list(values)
    else:
        source = folder(tmp_path / "d", values, suffix)
        given = [source / str(label) / f"{number}.{suffix}" for number, label in enumerate(LABELS)]
    fitted = dc.fit(data := dc.load_data(source), epochs=1, verbose=False)
    fitted.save(tmp_path / "a.safetensors")
    model, expected = dc.load(tmp_path / "a.safetensors"), torch.tensor(values / white).float()[:, None]
    torch.testing.assert_close(model.pixels(given), expected, atol=0.51 / 255, rtol=0)
    assert torch.equal(model.pixels(model.pixels(given)), model.pixels(given))
    assert model.pixels(data.train).sum() + model.pixels(data.test).sum() == pytest.approx(model.pixels(given).sum())


def test_a_dimmer_folder_is_scored_at_the_models_scale(tmp_path):
    model = dc.fit(folder(tmp_path / "a", (SHARES * 4095).astype("u2"), "png"), epochs=1, verbose=False)
    dimmer = dc.load_data(folder(tmp_path / "b", (SHARES * 1000).astype("u2"), "png"))
    assert model.pixels(dimmer.train).max() == pytest.approx(1000 / 4095, abs=0.01)
    assert model.pixels(SHARES[1]).max() > 0.9
    with pytest.raises(ValueError, match="ran from 0 to 4095"):
        model.evaluate(dc.load_data(folder(tmp_path / "c", SHARES[::-1].astype("f4"), "tif")))
    with pytest.raises(ValueError, match="ran from 0 to 4095"):
        model.predict((SHARES[1] * 65535).astype("u2"))


def test_an_8_bit_model_refuses_what_it_would_see_as_black(model, tmp_path):
    Image.fromarray((SHARES[1] * 4095).astype("u2")).save(tmp_path / "deep.png")
    Image.fromarray(mask := (SHARES[1] > 0.5).astype("u1")).save(tmp_path / "mask.png")
    for image in (
        tmp_path / "deep.png",
        Image.open(tmp_path / "deep.png"),
        tmp_path / "mask.png",
        Image.open(tmp_path / "mask.png"),
        mask,
    ):
        with pytest.raises(ValueError, match="scale unclear"):
            model.predict(image)


def test_one_hot_pixel_does_not_darken_a_data_set(tmp_path):
    (values := (SHARES * 4000).astype("u2"))[3, 0, 0] = 65535
    with pytest.raises(ValueError, match="nearly black.*1/3.png"):
        dc.load_data(folder(tmp_path / "d", values, "png"))
