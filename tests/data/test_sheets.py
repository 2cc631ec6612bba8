import pandas as pd
import pytest

from dcnfis_lib import load_data

SPLIT = {"train/blue": 3, "train/red": 3, "val/blue": 2, "val/red": 2}


@pytest.fixture
def root(tree):
    return tree(SPLIT)


@pytest.fixture
def table(root):
    paths = sorted(path.relative_to(root) for path in root.rglob("*.png"))
    return pd.DataFrame([(p.as_posix(), p.parts[1], p.parts[0]) for p in paths], columns=["image", "label", "split"])


def sheet(root, content, encoding="utf-8"):
    (root / "labels.csv").write_bytes(content.encode(encoding))
    return load_data(root / "labels.csv")


SAVED = {
    "clean": lambda text: text,
    "semicolons and a mark": lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n"),
    "tabs and backslashes": lambda text: text.replace(",", "\t").replace("/", "\\"),
    "a title and empty rows": lambda text: "Pets, 2024;;\n;;\n" + text.replace(",", ";").replace("\n", "\n;;\n\n"),
    "other names": lambda text: text.replace("image,label,split", "File Name, CLASS ,Subset").replace(
        ",val", ", Valid "
    ),
    "spare columns": lambda text: "sep=,\n" + "".join(f",{line},,\n" for line in text.splitlines()),
    "a title like a header": lambda text: "Photos, classes\n" + text.replace(",", ";"),
    "all quoted": lambda text: "\n".join('"' + line.replace(",", '";"') + '"' for line in text.splitlines()),
    "a split by its values": lambda text: text.replace("split", "dataset"),
    "a split by a flag": lambda text: (
        text.replace("split", "is_valid").replace(",val", ",True").replace(",train", ",0")
    ),
    "a row twice": lambda text: text + "./" + text.splitlines()[1],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("edit", SAVED.values(), ids=SAVED)
def test_a_sheet_as_people_save_it_equals_the_folder(root, table, edit):
    data = sheet(root, edit(table.to_csv(index=False, lineterminator="\n")))
    assert (data.classes, data.digest) == (["blue", "red"], load_data(root).digest)


def test_a_dataframe_equals_the_folder(root, table, monkeypatch):
    absolute = table.assign(image=[root / image for image in table.image], label=table.label.astype("category"))
    monkeypatch.chdir(root)
    for form in table, absolute, table.set_index("image"), table.sample(frac=1, random_state=0):
        assert load_data(form).digest == load_data(root).digest


def test_labels_stay_as_they_are_written(root, table):
    assert sheet(root, table.replace({"blue": "007", "red": "NA"}).to_csv()).classes == ["007", "NA"]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("image,label", "a,b", "no header"),
        ("label,split", "class,category", "could be in 'class' or 'category'"),
        ("blue/1.png,blue,train", "blue/1.png,,train", "(?s)have no label.*row 3"),
        ("blue/1.png,blue,train", "blue/1.png,Blue,train", "differ only in case"),
        ("blue/1.png,blue,train", "blue/1.png,blue,2", "(?s)must be train, val or test.*row 3"),
        ("blue/1.png,blue,train", "blue/1,blue,train", "(?s)name no file.*row 3"),
        ("blue/1.png,blue,train", "blue/0.png,red,train", "(?s)disagree.*row 2.*row 3"),
        ("blue/1.png,blue,train", "blue/1.png,blue, dark,train", "row 3 has more cells"),
        ("blue/1.png,blue,train", 'blue/1.png,"blue,train', "unclosed or stray quote"),
        ("blue/1.png,blue,train", "blue/1.png,#N/A,train", "have no label"),
        ("split", "group,patient_nr", "could be in 'group' or 'patient_nr'"),
        ("blue", "bl\u00e5", "not UTF-8"),
    ],
)
def test_an_unclear_sheet_names_the_cause(root, table, old, new, message):
    with pytest.raises(ValueError, match=message):
        sheet(root, table.to_csv(index=False).replace(old, new), "cp1252")


def test_a_group_cannot_lie_in_both_given_splits(root, table):
    with pytest.raises(ValueError, match="(?s)both splits.*'p0'"):
        sheet(root, table.assign(Patient_ID=[f"p{n % 7}" for n in range(10)]).to_csv())
