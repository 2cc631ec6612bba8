"""Two CPU processes on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import dcnfis_lib as dc
from dcnfis_lib.experiments.imagenet import END_TO_END, FINE_TUNING, Experiment
from dcnfis_lib.training import torchrun
from dcnfis_lib.training.loop import Trainer
from dcnfis_lib.training.runs import Run

# 131 training images leave a last batch of 3, and 201 held-out ones do not divide between two processes.
SETTINGS = dc.Settings(epochs=3, batch_size=64, flip=True, rotate=0.05, shift=0.1, precision="fp32")
PROGRAM = f"""
import dataclasses, os, pathlib, signal, sys, torch, dcnfis_lib as dc
from dcnfis_lib import files
from dcnfis_lib.training.loop import Trainer
folder, rank = pathlib.Path(sys.argv[1]), os.environ["RANK"]
train_epoch, atomically = Trainer.train_epoch, files.atomically
def watched(self, feed, epoch):
    if epoch == 1 and sys.argv[2] == "kill":
        torch.distributed.barrier()  # the first checkpoint is written
        if rank == "1":
            os.kill(os.getpid(), signal.SIGKILL)
    result = train_epoch(self, feed, epoch)
    torch.save([p.grad for p in self.learner.parameters()], folder / f"gradients-{{rank}}-{{epoch}}.pt")
    return result
def logged(path):
    (folder / f"writer-{{rank}}").touch()
    return atomically(path)
Trainer.train_epoch, files.atomically = watched, logged
data = dc.load_data()
data = dataclasses.replace(data, train=data.train.take(slice(131)), test=data.test.take(slice(201)))
dc.train(data, dc.{SETTINGS!r}, "cpu")
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return [str(tmp_path / "program.py"), str(tmp_path)]


@pytest.fixture
def run(small):
    return Run(replace(small, train=small.train.take(slice(131))), SETTINGS, "cpu")


def test_two_processes_with_a_kill_equal_one(program, run, tmp_path, monkeypatch, capsys):
    with pytest.raises(RuntimeError, match="SIGKILL"):
        torchrun.launch([*program, "kill"], 2)
    assert not run.finished
    torchrun.launch([*program, "live"], 2)
    printed, record = capsys.readouterr().out, run.record()
    assert printed.count("Resuming after epoch 1.") == printed.count("epoch 3/3") == 1
    assert [path.name for path in tmp_path.glob("writer-*")] == ["writer-0"]
    assert [(epoch["train_images"], epoch["test_images"]) for epoch in record.history] == [(131, 201)] * 3
    assert record.accuracy == pytest.approx(dc.Model.of(run).evaluate(run.data).accuracy, abs=1e-6)
    assert [environment["processes"] for environment in record.environments] == [2]

    train_epoch, compared = Trainer.train_epoch, []

    def compare(self, feed, epoch):
        result = train_epoch(self, feed, epoch)
        for rank in 0, 1:
            theirs = torch.load(tmp_path / f"gradients-{rank}-{epoch}.pt")
            torch.testing.assert_close(theirs, [p.grad for p in self.learner.parameters()], rtol=1e-3, atol=2e-5)
        compared.append(epoch)
        return result

    monkeypatch.setattr(Trainer, "train_epoch", compare)
    monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "alone"))
    alone = dc.train(run.data, SETTINGS, "cpu")
    torch.testing.assert_close(run.network().state_dict(), alone.network.state_dict(), atol=1e-4, rtol=0)
    assert compared == [0, 1, 2]


def test_two_nodes_work_through_both_stages(tree):
    """Each node makes the notebook's call. The base has batch norm, and the frozen stage shares out its features."""
    changes = {"epochs": 2, "size": 32}
    source = str(tree({"red": 22, "blue": 21}))
    experiment = Experiment("demo", source, "test_resnet", [END_TO_END, FINE_TUNING], ["fuzzy"], [0], changes, "cpu")
    with socket.create_server(("127.0.0.1", 0)) as free:
        rendezvous = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: experiment.launch(1, 2, rendezvous), range(2)))
    runs = experiment.ready()
    assert [(run.settings.head, run.settings.frozen) for run in runs] == [
        ("fuzzy", False),
        ("dense", False),
        ("fuzzy", True),
    ]
    for run in runs:
        model = dc.Model.of(run)
        assert model.record.environments[0]["processes"] == 2
        assert model.record.accuracy == pytest.approx(model.evaluate(run.data).accuracy, abs=1e-6)


def test_two_processes_score_the_settled_rules_that_are_saved(small, tmp_path, capsys):
    halves = {"x_train": small.train.pixels, "y_train": small.train.labels % 2}
    np.savez(data := tmp_path / "two.npz", **halves, x_test=small.test.pixels, y_test=small.test.labels % 2)
    settings = replace(SETTINGS, backbone="resnet20", head="anchored", epochs=1, size=16)
    script = tmp_path / "settle.py"
    script.write_text(f"import dcnfis_lib as dc; dc.train(dc.load_data({str(data)!r}), dc.{settings!r}, 'cpu')")
    torchrun.launch([str(script)], 2)
    assert capsys.readouterr().out.count("With the rules settled") == 1
    model = dc.Model.of(run := Run(dc.load_data(data), settings, "cpu"))
    loss = cross_entropy(model.head(model.features(run.data.test)), torch.tensor(run.data.test.labels))
    assert model.record.history[-1]["test_loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_several_nodes_need_a_rendezvous():
    with pytest.raises(ValueError, match="rendezvous"):
        torchrun.launch(["program.py"], 1, nodes=2)
