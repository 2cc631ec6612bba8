import shutil

import pytest
import torchvision

from dcnfis_lib import load_data
from dcnfis_lib.data import folders

TENCH, CRANE, OTHER_CRANE = WNIDS = "n01440764", "n02012849", "n03126707"
NAMES = ["tench (n01440764)", "crane (n02012849)", "crane (n03126707)"]
SORTED = {f"{part}/{wnid}": 2 for part in ("train", "val") for wnid in WNIDS}


@pytest.fixture
def kaggle(tree, tmp_path):
    """The same images as SORTED, laid out as Kaggle's download is. Returns its root and the sorted copy's digest."""
    root, images = tmp_path / "kaggle", tmp_path / "kaggle/ILSVRC/Data/CLS-LOC"
    shutil.copytree(original := tree(SORTED), images)
    rows = ["ImageId,PredictionString"]
    for number, path in enumerate(sorted(images.glob("val/*/*.png"), reverse=True)):
        path.rename(images / f"val/ILSVRC2012_val_{number:08}.JPEG")
        rows.append(f"ILSVRC2012_val_{number:08},{path.parent.name} 1 2 3 4 {path.parent.name} 5 6 7 8 ")
    for wnid in WNIDS:
        (images / "val" / wnid).rmdir()
    for folder in images / "test", root / "ILSVRC/Annotations/CLS-LOC/train", root / "ILSVRC/ImageSets":
        folder.mkdir(parents=True)
    (root / "LOC_val_solution.csv").write_text("\n".join(rows) + "\n")
    return root, load_data(original).digest


def test_wnids_get_names_and_keep_their_order(tree):
    assert load_data(tree(SORTED)).classes == NAMES


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inside", ["", "ILSVRC", "ILSVRC/Data", "ILSVRC/Data/CLS-LOC"])
def test_kaggles_layout_from_any_level(kaggle, inside):
    data = load_data(kaggle[0] / inside)
    assert (data.classes, data.digest) == (NAMES, kaggle[1])


def test_a_solution_saved_by_a_spreadsheet(kaggle):
    path = kaggle[0] / "LOC_val_solution.csv"
    path.write_text(path.read_text().replace(",", ";") + ";\n", encoding="utf-8-sig", newline="\r\n")
    assert load_data(kaggle[0]).digest == kaggle[1]


@pytest.mark.parametrize(
    "edit, message",
    [
        (None, "no LOC_val_solution.csv"),
        (lambda rows: rows[:-1], "(?s)no row for 1 images.*00000005"),
        (lambda rows: rows[1:], "header"),
        (lambda rows: [*rows, f"ILSVRC2012_val_00000000,{TENCH} 1 2 3 4"], "more than one class"),
    ],
)
def test_a_flat_val_is_never_guessed_at(kaggle, edit, message):
    path = kaggle[0] / "LOC_val_solution.csv"
    rows = path.read_text().splitlines()
    path.write_text("\n".join(edit(rows))) if edit else path.unlink()
    with pytest.raises(ValueError, match=message):
        load_data(kaggle[0])


def test_imagenette_by_name(tree, monkeypatch):
    def download(self):
        root = tree({f"{part}/{wnid}": 2 for part in ("train", "val") for wnid in (TENCH, "n02102040")})
        for path in list(root.rglob("*.png")):
            path.rename(path.with_suffix(".JPEG"))
        shutil.copytree(root, self._size_root)

    monkeypatch.setattr(torchvision.datasets.Imagenette, "_download", download)
    assert load_data("Imagenette").classes == ["tench (n01440764)", "English springer (n02102040)"]


def test_complete_ilsvrc_is_recognised_despite_an_unreadable_image(tree, monkeypatch):
    monkeypatch.setattr(folders, "IMAGENET_SIZES", (6, 6, 3))
    (root := tree(SORTED)).joinpath(f"val/{TENCH}/0.png").write_bytes(b"")
    with pytest.warns(match="unreadable"):
        assert load_data(root).name == "imagenet"
    root.joinpath(f"val/{TENCH}/0.png").unlink()
    assert load_data(root).name == "pets"
