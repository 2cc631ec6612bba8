import csv
import os
import stat
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch

import dcnfis_lib as dc
from dcnfis_lib import reports
from dcnfis_lib.experiments.notebook import definitions


@pytest.mark.parametrize("head", ["fuzzy", "anchored", "dense"])
def test_a_saved_model_holds_no_image_and_no_name_but_the_classes(tree, tmp_path, head):
    data = dc.load_data(tree({"red/Jane Doe": 8, "blue": 8}, "secret ward"))
    model = dc.fit(data, head=head, epochs=2, verbose=False)
    replace(model, record=replace(model.record, skipped=["red/Jane Doe/9.png"])).save(
        path := tmp_path / "a.safetensors"
    )
    assert not [word for word in (b"secret", b"Jane", b".png", os.fsencode(tmp_path)) if word in path.read_bytes()]
    assert not [name for name, tensor in safetensors.torch.load_file(path).items() if tensor.dtype == torch.uint8]
    assert dc.load(path).predict(data.test).equals(model.predict(data.test))
    assert (
        dc.load(path, data=data).explain(data.test.image(0))._repr_png_()
        == model.explain(data.test.image(0))._repr_png_()
    )


@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_a_replaced_file_keeps_its_readers(model, tmp_path, mode):
    for write in model.save, lambda path: reports.write_csv(model.rules(), path):
        (path := tmp_path / "private").touch()
        path.chmod(mode)
        write(path)
        assert stat.S_IMODE(path.stat().st_mode) == mode and path.stat().st_size


def test_a_spreadsheet_gets_text_and_the_named_index(tmp_path):
    table = pd.DataFrame({"=1+1": [-2.5], "file": [Path("@a.png")]}, pd.Index(["+cat"], name="-class"))
    reports.write_csv(table, tmp_path / "a.csv")
    rows = list(csv.reader((tmp_path / "a.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert rows == [["'-class", "'=1+1", "file"], ["'+cat", "-2.5", "'@a.png"]]


def test_an_output_folder_is_always_new_and_inside_its_parent(tmp_path):
    new_folder = definitions("10_your_images").new_folder
    made = [new_folder(tmp_path / "out", name) for name in ("pets", "pets", "../pets", "..")]
    assert [path.relative_to(tmp_path / "out").as_posix() for path in made] == ["pets", "pets-2", "_pets", "data"]
