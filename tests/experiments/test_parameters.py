from pathlib import Path

import papermill
import pytest

from dcnfis_lib.experiments.notebook import Profile, convert

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize(
    "typed, kind, expected",
    [
        ("false", bool, False),
        ("1e-3", float, 0.001),
        ("[1,2]", list[int], [1, 2]),
        (3, list[int], [3]),
        ("mnist, 'cifar10'", list[str], ["mnist", "cifar10"]),
        ("none", int | None, None),
    ],
)
def test_what_people_type(typed, kind, expected):
    assert convert(typed, kind) == expected


def test_a_folder_that_papermill_made_a_number_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "2024_01", "1.10", "2024", "007", "7":
        Path(name).mkdir()
    assert [convert(value, str) for value in (202401, 1.1, 2024)] == ["2024_01", "1.10", "2024"]
    for unclear in 7, 8:
        with pytest.raises(ValueError):
            convert(unclear, str)


@pytest.mark.parametrize("typed, kind", [(1.5, int), (True, int), ("no?", bool), ("Demo", Profile), ("[]", list[int])])
def test_what_does_not_fit(typed, kind):
    with pytest.raises(ValueError):
        convert(typed, kind)


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"epohcs": 1}, "Did you mean 'epochs'"),
        ({"batch-size": 1}, "'batch-size'"),
        ({"epochs": "ten"}, "whole number"),
    ],
)
def test_papermill_fails_and_names_the_valid_parameters(tmp_path, parameters, message):
    with pytest.raises(papermill.PapermillExecutionError, match=f"(?s){message}.*profile: one of demo, short, paper"):
        papermill.execute_notebook(NOTEBOOKS[0], tmp_path / "out.ipynb", parameters, progress_bar=False)
