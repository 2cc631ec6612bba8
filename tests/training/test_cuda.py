from dataclasses import replace

import pytest
import torch
from torch import nn

import dcnfis_lib as dc
from dcnfis_lib.data import batches
from dcnfis_lib.training import Run, hardware, loop
from dcnfis_lib.training.step import Step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

QUICK = dc.Settings(epochs=3, batch_size=64, flip=True, shift=0.1, optimiser="muon", lr=5e-3, weight_decay=0.1)
CHANGES = {
    "lenet": {},
    "resampled": {"head": "dense", "optimiser": "adam", "rotate": 0.05, "balance": True, "head_rate": 0.5},
    "resnet": {"backbone": "resnet20", "label_smoothing": 0.1},
    "short rules": {"head": "anchored", "optimiser": "adamw"},
    "maxmin": {"backbone": "maxmin-2l", "head": "dense", "optimiser": "sgd", "normalise": "none", "lr": 1e-4},
    "maxmin by Adam": {"backbone": "maxmin-2l", "head": "dense", "optimiser": "adam", "normalise": "none", "lr": 1e-4},
}


@pytest.fixture(autouse=True, params=["0", "1"], ids=["launched", "graphs"])
def graphs(request, monkeypatch):
    monkeypatch.setenv("DCNFIS_GRAPHS", request.param)
    return request.param == "1"


def prepared(data, settings, device="cuda"):
    device = hardware.choose_device(device)
    step = Step(settings.network(data), settings, hardware.alone(device, settings.precision_on(device)))
    return step, (batches.Images(data.train, settings.format(data), device), torch.arange(len(data.train)))


def losses(step, split):
    return [loop.train_epoch(step, split, epoch)["train_loss"] for epoch in range(step.settings.epochs)]


@pytest.mark.parametrize("graphs", ["1"], indirect=True)
@pytest.mark.parametrize("name", CHANGES)
def test_replayed_steps_equal_launched_ones(small, name, monkeypatch):
    def launch(step, batch, rate):
        return step._learn(*batch, rate=torch.full([], rate, device="cuda"), images=len(batch[0]))

    step, split = prepared(small, settings := replace(QUICK, **CHANGES[name]))
    replayed = losses(step, split)
    assert (step.graph is None) == (settings.optimiser == "sgd")
    monkeypatch.setattr(Step, "_record", launch)
    plain, _ = prepared(small, settings)
    assert replayed == pytest.approx(losses(plain, split), rel=1e-5)
    torch.testing.assert_close(step.model.state_dict(), plain.model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CHANGES)
def test_the_losses_are_the_cpus(small, name):
    settings = replace(QUICK, **CHANGES[name], precision="fp32")
    assert losses(*prepared(small, settings)) == pytest.approx(losses(*prepared(small, settings, "cpu")), rel=0.02)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", ["resnet", "maxmin by Adam"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_step_waits_for_the_device(small, name, streamed, monkeypatch):
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0 if streamed else 2**29)
    step, split = prepared(small, replace(QUICK, **CHANGES[name]))
    loop.train_epoch(step, split, 0)
    monkeypatch.setattr(loop, "_means", lambda *_: {"train_loss": 0})  # the look at the loss, between steps
    torch.cuda.set_sync_debug_mode("error")
    try:
        loop.train_epoch(step, split, 1)
        with pytest.raises(RuntimeError, match="synchronizing"):
            split[0].labels[0].item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def stopped(run, monkeypatch, after):
    def train_epoch(step, split, epoch):
        if epoch == after:
            raise KeyboardInterrupt
        return original(step, split, epoch)

    original = loop.train_epoch
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "train_epoch", train_epoch)
        run.finish()


def test_a_resumed_run_equals_an_unbroken_one(small, monkeypatch, tmp_path, same_weights):
    stopped(run := Run(small, QUICK, "cuda", backbone="resnet20"), monkeypatch, after=1)
    run.finish()
    monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "other"))
    (unbroken := Run(small, QUICK, "cuda", backbone="resnet20")).finish()
    assert same_weights(run.network(), unbroken.network())


def test_a_run_moves_between_the_gpu_and_the_cpu(small, monkeypatch, tmp_path):
    stopped(Run(small, QUICK, "cuda"), monkeypatch, after=1)
    stopped(Run(small, QUICK, "cpu"), monkeypatch, after=2)
    moved = Run(small, QUICK, "cuda").finish()
    monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "other"))
    expected = Run(small, QUICK, "cpu").finish().history[-1]["test_loss"]
    assert len(moved.environments) == 2 and moved.history[-1]["test_loss"] == pytest.approx(expected, rel=0.02)


def test_a_users_module_runs_at_every_step(small):
    calls = []

    class Counting(nn.Flatten):
        def forward(self, x):
            calls.append(x.is_cuda)
            return super().forward(x)

    losses(*prepared(small, replace(QUICK, backbone=Counting)))
    assert sum(calls) == 3 * 10


def test_compiled_steps_equal_plain_ones(small, graphs, monkeypatch):
    plain = losses(*prepared(small, QUICK))
    monkeypatch.setenv("DCNFIS_COMPILE", "1")
    step, split = prepared(small, QUICK)
    assert losses(step, split) == pytest.approx(plain, rel=0.02) and step.compiled and bool(step.graph) == graphs
