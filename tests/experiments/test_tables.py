from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest

import dcnfis_lib as dc
from dcnfis_lib import files, plots
from dcnfis_lib.data.sources import STANDARD
from dcnfis_lib.data.table import PUBLISHED
from dcnfis_lib.experiments import protocols, recorded, table_i
from dcnfis_lib.experiments.__main__ import rescore


@pytest.fixture
def record(model):
    """A record of LeNet on MNIST whose test accuracy goes from 99% to `last`."""

    def make(last=0.9, profile="short", name="mnist", modified=False, **changes):
        return replace(
            model.record,
            name=f"run-{name}-{modified}",
            settings=protocols.settings(profile, "mnist", "lenet", precision="fp32", **changes),
            data={"name": name, "digest": next(digest for digest, known in PUBLISHED.items() if known == "mnist")},
            environments=[{"commit": "abc", "modified": modified}],
            history=[{"test_accuracy": 0.99}, {"test_accuracy": last}],
        )

    return make


@pytest.mark.parametrize("cell", protocols.TABLE_I)
def test_the_profiles_keep_their_promises(cell):
    paper = protocols.settings("paper", *cell)
    assert (paper.epochs, paper.batch_size, paper.optimiser, paper.lr) == (200, 128, "adam", 1e-3)
    assert paper.augments == (cell[0] != "mnist")
    assert paper.rate(180 / 200) == pytest.approx(1e-3 if cell[1] == "lenet" else 1e-6)
    assert protocols.settings("short", *cell).epochs <= 40


def test_selecting_cells():
    assert protocols.cells("short", ["cifar10"], ["lenet", "resnet164"]) == [
        ("cifar10", "lenet"),
        ("cifar10", "resnet164"),
    ]
    for arguments in ("short", ["mnist"], ["resnet29"]), ("demo", ["cifar10"], None):
        with pytest.raises(ValueError, match="no cell"):
            protocols.cells(*arguments)


def test_unlike_runs_are_never_averaged(record):
    records = [record(0.90), record(0.92, seed=1), record(0.5, lr=0.5), record(0.7, "paper", epochs=10, batch_size=32)]
    table = table_i.summary(table_i.runs("live", records)).reset_index()
    live = table[table.source == "live"].set_index("protocol")
    expected = {
        "short": "91.00 ± 1.41 (2)",
        "short, lr=0.5": "50.00 (1)",
        "paper, epochs=10, batch_size=32": "70.00 (1)",
    }
    assert live["fuzzy, last epoch"].to_dict() == expected
    assert live["fuzzy, best epoch"]["short"] == "99.00 ± 0.00 (2)"
    assert (table.protocol == "not run").sum() == 9


def test_a_cell_is_not_run_until_both_heads_are(record):
    assert table_i.not_run(table_i.runs("live", [record()])).parameters.iloc[0].endswith("lenet -p heads dense")
    assert len(table_i.not_run(table_i.runs("live", [record(), record(head="dense")]))) == 9


def test_publish_copies_benchmarks_and_figures_and_refuses_uncommitted_code(record, runs, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "home", lambda: tmp_path)
    for one in record(), record(name="mnist-validation"), record(name="private"), record(modified=True):
        one.write(runs / one.name / "record.json")
    plots.architecture().keep("fig01")
    with pytest.raises(ValueError, match="uncommitted code made these: run-mnist-True"):
        recorded.publish()
    assert not recorded.folder().exists()
    (runs / "run-mnist-True/record.json").unlink()
    recorded.publish()
    assert recorded.records() == [record()] and recorded.records(tuning=True) == [record(name="mnist-validation")]
    assert (tmp_path / "figures/fig01.png").exists()


def test_every_committed_record_opens_and_is_whole():
    records = recorded.records() + recorded.records(tuning=True)
    assert records
    for record in records:
        assert record.committed and not record.skipped and len(record.history) == record.settings.epochs
        if record.data["name"] in STANDARD:
            assert PUBLISHED[record.data["digest"]] == record.data["name"]


def test_the_shipped_model_opens_whole_and_is_the_recorded_one(sample):
    model = dc.load(files.home() / "data/models/resnet29_fashion.safetensors")
    assert model.record in recorded.records() and model.record.settings.normalise == "none"
    assert model.rules().images.sum() == 60_000 and len(model.gallery.thumbnails) == model.rules().medoid.count()
    some = replace(sample, test=sample.test.take(slice(500)))
    assert model.evaluate(some).accuracy == pytest.approx(model.record.accuracy, abs=0.03)
    assert model.explain(sample.test.image(0)).label == "Ankle boot"
    assert model.rules().medoid_class.tolist() == model.classes and not model.record.settings.label_smoothing
    assert model.record.accuracy >= 0.944, "the paper's figure"


def test_rescore_holds_a_model_to_its_record(model, small, tmp_path, capsys):
    splits = {"train": small.train, "test": small.test}
    arrays = {f"{x}_{name}": a for name, s in splits.items() for x, a in [("x", s.pixels), ("y", s.labels)]}
    np.savez(data := tmp_path / "small.npz", **arrays, classes=small.classes)
    arguments = Namespace(model=tmp_path / "a.safetensors", data=data)
    model.save(arguments.model)
    rescore(arguments)
    assert f"recorded {model.record.accuracy:.2%}" in capsys.readouterr().out
    replace(model, record=replace(model.record, history=[{"test_accuracy": 0.99}])).save(arguments.model)
    with pytest.raises(ValueError, match="differs"):
        rescore(arguments)
