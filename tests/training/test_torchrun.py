"""Two CPU processes on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import timm
import torch
from torch.nn.functional import cross_entropy

import dcnfis_lib as dc
from dcnfis_lib import experiments
from dcnfis_lib.training import Run, loop
from dcnfis_lib.training.hardware import torchrun

# 131 training images leave a last batch of 3, and 201 held-out ones do not divide between two processes.
SETTINGS = dc.Settings(epochs=3, batch_size=64, flip=True, rotate=0.05, shift=0.1, precision="fp32")
PROGRAM = f"""
import dataclasses, os, pathlib, signal, sys, torch, dcnfis_lib as dc
from dcnfis_lib import files
from dcnfis_lib.training import loop
folder, rank = pathlib.Path(sys.argv[1]), os.environ["RANK"]
train_epoch, atomically = loop.train_epoch, files.atomically
def watched(step, split, epoch):
    if epoch == 1 and sys.argv[2] == "kill":
        torch.distributed.barrier()  # the first checkpoint is written
        if rank == "1":
            os.kill(os.getpid(), signal.SIGKILL)
    result = train_epoch(step, split, epoch)
    torch.save([p.grad for p in step.model.parameters()], folder / f"gradients-{{rank}}-{{epoch}}.pt")
    return result
def logged(path):
    if not path.is_relative_to(files.cache_folder()):  # the processes share the work of filling that
        (folder / f"writer-{{rank}}").touch()
    return atomically(path)
loop.train_epoch, files.atomically = watched, logged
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
        torchrun([*program, "kill"], 2)
    assert not run.finished
    torchrun([*program, "live"], 2)
    printed, record = capsys.readouterr().out, run.record()
    assert printed.count("Resuming after epoch 1.") == printed.count("epoch 3/3") == 1
    assert [path.name for path in tmp_path.glob("writer-*")] == ["writer-0"]
    assert [(epoch["train_images"], epoch["test_images"]) for epoch in record.history] == [(131, 201)] * 3
    assert record.accuracy == pytest.approx(dc.Model.of(run).evaluate(run.data).accuracy, abs=1e-6)
    assert [environment["processes"] for environment in record.environments] == [2]

    train_epoch, compared = loop.train_epoch, []

    def compare(step, split, epoch):
        result = train_epoch(step, split, epoch)
        for rank in 0, 1:
            theirs = torch.load(tmp_path / f"gradients-{rank}-{epoch}.pt")
            torch.testing.assert_close(theirs, [p.grad for p in step.model.parameters()], rtol=1e-3, atol=2e-5)
        compared.append(epoch)
        return result

    monkeypatch.setattr(loop, "train_epoch", compare)
    monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "alone"))
    alone = dc.train(run.data, SETTINGS, "cpu")
    torch.testing.assert_close(run.network().state_dict(), alone.network.state_dict(), atol=1e-4, rtol=0)
    assert compared == [0, 1, 2]


def test_two_nodes_work_through_both_stages(tree):
    """Each node makes the notebook's call. The backbone has batch norm, and a frozen one's features are shared out."""
    data = dc.load_data(tree({"red": 22, "blue": 21}))
    settings = dc.Settings(backbone="test_resnet", epochs=2, size=32, batch_size=16)
    runs = [
        Run(data, settings, "cpu"),
        Run(data, replace(settings, frozen=True), "cpu", start=settings.network(data).features),
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        rendezvous = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: experiments.together(runs, 1, 2, rendezvous), range(2)))
    for run in runs:
        model = dc.Model.of(run)
        assert model.record.environments[0]["processes"] == 2
        assert model.record.accuracy == pytest.approx(model.evaluate(run.data).accuracy, abs=1e-6)


def test_two_processes_find_concepts_and_score_the_rules_that_are_saved(tree, tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), tmp_path / "weights", safe_serialization=True)
    root, options = tree({"red": 12, "blue": 12}), {"backbone": f"local-dir:{tmp_path / 'weights'}", "size": 64}
    (script := tmp_path / "short.py").write_text(f"import dcnfis_lib as dc; dc.fit({str(root)!r}, **{options})")
    torchrun([str(script)], 2)
    model, data = dc.fit(root, **options), dc.load_data(root)
    loss = cross_entropy(model.head(model.features(data.test)), torch.tensor(data.test.labels))
    assert model.record.environments[0]["processes"] == 2
    assert model.record.history[-1]["test_loss"] == pytest.approx(loss.item(), abs=1e-3)


def test_several_nodes_need_a_rendezvous():
    with pytest.raises(ValueError, match="rendezvous"):
        torchrun(["program.py"], 1, nodes=2)
