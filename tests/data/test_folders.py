import os
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

from dcnfis_lib import load_data
from dcnfis_lib.data import archives, images

SPLIT = {"train/blue": 3, "train/green": 3, "train/red": 3, "val/blue": 2, "val/green": 2, "val/red": 2}


@pytest.mark.filterwarnings("error")
def test_clutter_anywhere_changes_nothing(tree):
    root = tree(SPLIT)
    clean = load_data(root)
    for folder in root, root / "train", root / "train/blue":
        for hidden in ".ipynb_checkpoints", "__MACOSX":
            shutil.copytree(root / "val/red", folder / hidden)
        for name in ".DS_Store", "._x.jpg", "Thumbs.db", "desktop.ini", "notes.txt":
            (folder / name).write_bytes(b"junk")
    assert (load_data(root).classes, load_data(root).digest) == (["blue", "green", "red"], clean.digest)


def test_a_class_missing_from_val_shifts_no_label(tree):
    data = load_data(tree({k: v for k, v in SPLIT.items() if k != "val/green"}))
    assert data.test.labels.tolist() == [0, 0, 2, 2]


def test_a_class_in_val_only_is_named(tree):
    with pytest.raises(ValueError, match="'pink'"):
        load_data(tree(SPLIT | {"val/pink": 1}))


@pytest.mark.parametrize("held", ["val", "Valid", "VALIDATION", "Test"])
def test_names_of_splits(tree, held):
    data = load_data(tree({"Train/red": 3, "Train/blue": 3, f"{held}/red": 1, f"{held}/blue": 1}))
    assert data.test.names.tolist() == [f"{held}/blue/0.png", f"{held}/red/0.png"]


def test_test_is_preferred_to_val_unless_it_has_no_labels(tree):
    with pytest.warns(match="not used: val/"):
        assert len(load_data(tree(SPLIT | {"test/red": 1})).test) == 1
    with pytest.warns(match="not used: test/"):
        assert len(load_data(tree(SPLIT | {"test": 1}, root="flat")).test) == 6


def test_classes_may_be_called_train_and_test(tree):
    assert load_data(tree({"bus": 3, "test": 3, "train": 3})).classes == ["bus", "test", "train"]


@pytest.mark.parametrize("prefix", ["", "train/", "wrapper/inner/"])
def test_no_split_gets_a_stratified_repeatable_one(tree, prefix):
    root = tree({f"{prefix}blue": 40, f"{prefix}green": 12, f"{prefix}red": 3}, mixed=True)
    data = load_data(root)
    assert data.counts().to_numpy().tolist() == [[32, 8], [10, 2], [2, 1]]
    (root / f"{prefix}blue/0.png").rename(root / f"{prefix}blue/z.png")
    assert load_data(root).digest == data.digest


def test_our_own_split_keeps_copies_together(tree):
    root = tree({"red": 10, "blue": 10})
    for path in list(root.glob("*/*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    data = load_data(root)
    assert len(data.test) == 8 and data.duplicates().empty


def test_formats_mixed_in_one_class(tree):
    root = tree(SPLIT)
    kinds = {"grey.png": "L", "palette.png": "P", "alpha.png": "RGBA", "a.gif": "P", "a.bmp": "RGB", "a.tiff": "CMYK"}
    kinds |= {"a.webp": "RGB", "A.JPG": "RGB", "ü ñ.jpeg": "L"}
    for name, mode in kinds.items():
        Image.new("RGB", (30, 20), (120, 120, 120)).convert(mode).save(root / "train/red" / name)
    data = load_data(root)
    added = [row for row, name in enumerate(data.train.names) if name.split("/")[-1] in kinds]
    assert len(added) == len(kinds) and not data.unreadable
    assert all(abs(np.mean(data.train.image(row)) - 120) < 3 for row in added)


def test_damaged_images_are_named_at_once_and_every_time(tree):
    root = tree(SPLIT)
    Image.effect_noise((200, 200), 50).save(cut := root / "train/red/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:5000])
    (root / "val/blue/empty.png").touch()
    for _ in range(2):
        with pytest.warns(match=r"(?s)train/red/cut.jpg: .*truncated.*val/blue/empty.png: empty"):
            data = load_data(root)
        assert (len(data.train), len(data.test), len(data.unreadable)) == (9, 6, 2)


def test_an_image_in_both_splits_is_reported_with_both_names(tree):
    root = tree(SPLIT)
    Image.open(root / "train/red/1.png").save(root / "val/red/copy.bmp")
    with pytest.warns(match="train/red/1.png = val/red/copy.bmp"):
        load_data(root)


def test_a_tree_is_audited_once_and_again_when_it_changes(tree, monkeypatch):
    root, opened, read = tree(SPLIT), [], images.read
    first = load_data(root)
    monkeypatch.setattr(images, "read", lambda path: opened.append(path) or read(path))
    assert load_data(root).digest == first.digest and not opened
    Image.new("RGB", (20, 20)).save(root / "train/red/0.png")
    assert load_data(root).digest != first.digest


@pytest.mark.parametrize(
    "folders, message",
    [
        ({"": 3}, "no class folders"),
        ({"red": 3}, "two classes"),
        ({"red": 1, "blue": 1}, "hold out"),
        ({"val/red": 2, "other/red": 2}, "no train/"),
    ],
)
def test_unusable_trees_say_why(tree, folders, message):
    with pytest.raises(ValueError, match=message):
        load_data(tree(folders))


@pytest.mark.parametrize("separator", ["/", "\\"])
def test_a_zip_equals_its_folder(tree, tmp_path, separator):
    root = tree(SPLIT)
    with zipfile.ZipFile(tmp_path / "pets.ZIP", "w") as archive:
        archive.writestr("__MACOSX/pets/._train", "junk")
        for path in root.rglob("*.png"):
            archive.writestr(separator.join(path.relative_to(tmp_path).parts), path.read_bytes())
    assert load_data(tmp_path / "pets.ZIP").digest == load_data(root).digest


def test_a_zip_stays_inside_its_target(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in "../../one.png", "..\\..\\two.png", f"{tmp_path}/three.png":
            archive.writestr(name, "x")
    target = archives.unpack(tmp_path / "a.zip")
    assert [path.is_relative_to(target) for path in tmp_path.rglob("*.png")] == [True] * 3


def test_oversized_and_damaged_zips_are_refused(tree, tmp_path, monkeypatch):
    path = shutil.make_archive(tmp_path / "pets", "zip", tree(SPLIT))
    monkeypatch.setattr(archives, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="limits"):
        load_data(path)
    os.truncate(path, 500)
    with pytest.raises(ValueError, match="cannot be unpacked"):
        load_data(path)


def test_an_unlabelled_test_folder_yields_to_val(tree):
    with pytest.warns(match="not used: test/"):
        assert len(load_data(tree(SPLIT | {"test/unknown": 1})).test) == 6


@pytest.mark.parametrize("name", ["imagenet", "cifar10"])
def test_a_folder_cannot_pass_for_a_benchmark_by_its_name(tree, name):
    assert load_data(tree(SPLIT, root=name)).name == f"local-{name}"


def test_12_bit_files_are_refused_with_the_cause(tree):
    for number, path in enumerate((root := tree(SPLIT)).rglob("*.png")):
        Image.fromarray(np.full((8, 8), 4095 - number, np.uint16)).save(path)
    with pytest.raises(ValueError, match="12-bit"):
        load_data(root)
