"""Which side an image is on, and which images `evaluate` calls held out."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.spatial.distance import pdist

import dcnfis_lib as dc
from dcnfis_lib.data import copies
from dcnfis_lib.data.arrays import from_arrays


def photograph(seed, side=120):
    cells = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((side, side), Image.Resampling.BICUBIC)


@pytest.mark.parametrize("seed", range(5))
def test_an_image_keeps_its_side_as_the_data_grow(seed):
    x, y = np.random.default_rng(seed).integers(0, 256, (900, 16, 16), dtype=np.uint8), np.arange(900) % 3
    small, large = (from_arrays("a", (x[:count], y[:count])) for count in (150, 900))
    assert set(small.test.names) <= set(large.test.names) and set(small.train.names) <= set(large.train.names)
    assert large.counts().test.between(40, 80).all()


@pytest.mark.parametrize("side", [70, 200])
def test_resized_copies_join_their_originals_and_move_none(tmp_path, side):
    for number in range(60):
        (folder := tmp_path / "d" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        photograph(number).save(folder / f"{number}.png")
    before = dc.load_data(tmp_path / "d")
    for path in list(tmp_path.glob("d/*/*.png")):
        Image.open(path).resize((side, side)).save(path.with_suffix(".jpg"), quality=60)
    expected = {name[:-3] + suffix for name in before.test.names for suffix in ("png", "jpg")}
    assert set(dc.load_data(tmp_path / "d").test.names) == expected


def test_the_search_finds_what_brute_force_does():
    pictures = [photograph(seed % 150, side) for seed, side in enumerate([120] * 150 + [50] * 50)]
    sketches = np.stack([copies.sketch(np.asarray(one)) for one in pictures]).round().astype(np.uint8)
    close = np.transpose(np.triu_indices(200, 1))[pdist(sketches[:, :-3]) / copies.SIDE < 5]
    found = copies.pairs(sketches, np.zeros(200), np.arange(200))
    assert len(close) == 50 and {*map(frozenset, found.tolist())} == {*map(frozenset, close.tolist())}


def test_a_fixed_cameras_images_are_not_all_copies():
    random, scene = np.random.default_rng(0), np.asarray(photograph(0, 48)) * 0.8
    x = (scene + random.uniform(0, 12, (60, 48, 48, 3))).astype(np.uint8)
    assert len(set(from_arrays("a", (x, np.arange(60) % 2)).train.groups)) > 40


@pytest.mark.parametrize("patients", [2, 3, 12, 40])
def test_a_group_stays_on_one_side_of_every_cut(tree, patients):
    paths = sorted(tree({"red": 60, "blue": 60}).rglob("*.png"))
    table = pd.DataFrame({"file": map(str, paths), "class": [path.parent.name for path in paths]})
    data = dc.load_data(table := table.assign(patient=np.arange(120) % patients))
    patient = table.set_index("file").patient
    cuts = [(data.train.names, data.test.names)]
    if patients > 3:
        aside, tuning = data.train.calibration(19), data.validation()
        cuts += [(data.train.names[aside], data.train.names[~aside]), (tuning.train.names, tuning.test.names)]
    for one, other in cuts:
        assert len(one) and len(other) and not set(patient[one]) & set(patient[other])


def test_a_near_copy_across_a_given_split_is_reported_and_not_scored(tmp_path):
    for number in range(16):
        (folder := tmp_path / "d" / ("train" if number < 12 else "val") / "ab"[number % 2]).mkdir(0o777, True, True)
        photograph(number).save(folder / f"{number}.png")
    photograph(2, 64).save(tmp_path / "d/val/a/again.jpg")
    with pytest.warns(match="train/a/2.png = val/a/again.jpg"):
        data = dc.load_data(tmp_path / "d")
    scored = dc.fit(data, "lenet", epochs=1, verbose=False).evaluate(data).names
    assert set(data.test.names) - set(scored) == {"val/a/again.jpg"}


def test_evaluate_scores_every_new_image_and_no_other(tree, tmp_path):
    data = dc.load_data(tree({"red": 15, "blue": 15}))
    dc.fit(data, epochs=1, verbose=False).save(tmp_path / "a.safetensors")
    model = dc.load(tmp_path / "a.safetensors")
    assert model.evaluate(data).names.tolist() == data.test.names.tolist()
    grown = dc.load_data(tree({"red/new": 10}))
    assert set(model.evaluate(grown).names) == {*data.test.names, *(f"red/new/{n}.png" for n in range(10))}
    assert f"{len(data.train)} of them training images" in repr(model.evaluate(grown, "all"))
    assert dc.load(tmp_path / "a.safetensors", data=grown).rules().images.sum() == len(data.train)
    for folders in {"red": 7, "blue": 6}, {"red": 4}, {"red": 1}:
        later = dc.load_data(tree(folders, str(folders)))
        assert len(model.evaluate(later).predictions) == sum(folders.values())
    moved = pd.DataFrame({"image": [data.train.root / name for name in data.train.names[:5]], "label": "blue"})
    with pytest.raises(ValueError, match="none is held out"):
        model.evaluate(dc.load_data(moved))


def test_a_saved_model_knows_copies_of_its_training_images(tmp_path):
    for number in range(40):
        for root, side, suffix in [("first", 120, "png")] * (number < 30) + [("later", 80, "jpg")]:
            (folder := tmp_path / root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            photograph(number, side).save(folder / f"{number}.{suffix}")
    dc.fit(first := dc.load_data(tmp_path / "first"), "lenet", epochs=1, verbose=False).save(tmp_path / "a.safetensors")
    later = dc.load_data(tmp_path / "later")
    new = {*later.train.names, *later.test.names} - {name[:-3] + "jpg" for name in first.train.names}
    assert set(dc.load(tmp_path / "a.safetensors").evaluate(later).names) == new


def test_a_blank_frame_ties_no_patients_together(tree):
    paths = sorted(tree({"red": 30, "blue": 30}).rglob("*.png"))
    for path in paths[::3]:
        Image.new("RGB", (20, 20)).save(path)
    table = pd.DataFrame({"image": paths, "label": [path.parent.name for path in paths], "group": np.arange(60) // 3})
    with pytest.warns(match="copies"):
        data = dc.load_data(table)
    assert len(dc.fit(data, epochs=1, verbose=False).evaluate(data).names) == len(data.test) * 2 // 3 > 0
