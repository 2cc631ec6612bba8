import json
import multiprocessing
import subprocess
import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient
from torch import nn

import dcnfis_lib as dc
from dcnfis_lib.data import batches, features
from dcnfis_lib.training import Run, hardware, loop
from dcnfis_lib.training.augment import DRAWS
from dcnfis_lib.training.loop import NUMERICS
from dcnfis_lib.training.optimisers import Muon, orthogonalise
from dcnfis_lib.training.records import FORMAT, Record
from dcnfis_lib.training.step import Step

QUICK = dc.Settings(epochs=3, batch_size=64, flip=True, shift=0.1, optimiser="muon", lr=5e-3, precision="fp32")


def before_epoch(monkeypatch, number, action):
    original = loop.train_epoch

    def train_epoch(step, *others):
        if others[-1] + 1 == number:
            action(step.model)
        return original(step, *others)

    monkeypatch.setattr(loop, "train_epoch", train_epoch)


def test_numerics_are_pinned(small):
    """If this fails, results have changed: raise NUMERICS, or short rules' VERSION, and record the runs again."""
    tiny = replace(small, train=small.train.take(slice(32)), test=small.test.take(slice(16)))
    paper = {"optimiser": "adam", "weight_decay": 2e-4, "subpixel": True, "normalise": "pixel-mean", "lr": 1e-3}
    deep = replace(QUICK, backbone="resnet20", epochs=1, batch_size=16, label_smoothing=0.1, weight_decay=0.05)
    runs = [Run(small, QUICK, "cpu"), Run(small, replace(QUICK, head="dense", **paper), "cpu"), Run(tiny, deep, "cpu")]
    runs += [
        Run(small, replace(QUICK, head="anchored"), "cpu"),
        Run(tiny, replace(deep, head="anchored", epochs=3), "cpu"),
    ]
    losses = [run.finish(verbose=False).history[-1]["train_loss"] for run in runs]
    assert (NUMERICS, runs[0].name) == (1, "lenet-fuzzy-seed0-70561d3dcbaf8d1d")
    assert losses == pytest.approx([1.4578, 1.9881, 2.4715, 2.0502, 2.1987], rel=2e-3)


def test_the_loop_equals_a_plain_one(small):
    """With one batch to an epoch, the order of images does not matter."""
    settings = dc.Settings(epochs=3, batch_size=600, optimiser="adam", schedule="constant", normalise="none")
    trained, network = dc.train(small, settings, "cpu", verbose=False), settings.network(small)
    images, labels = trained.pixels(small.train), torch.tensor(small.train.labels)
    optimiser, losses = torch.optim.Adam(network.parameters(), eps=1e-7), []
    for _ in range(3):
        optimiser.zero_grad()
        (loss := nn.functional.cross_entropy(network(images), labels)).backward()
        optimiser.step()
        losses.append(loss.item())
    assert [epoch["train_loss"] for epoch in trained.record.history] == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(trained.network(images), network(images), atol=2e-3, rtol=0)


KILLED = """
import os, signal, dataclasses, torch, dcnfis_lib as dc
torch.set_num_threads({threads})
save, calls = torch.save, []
def die_while_saving(state, path):
    save(state, path)
    if calls:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    calls.append(path)
torch.save = die_while_saving
data = dc.load_data()
data = dataclasses.replace(data, train=data.train.take(slice(600)), test=data.test.take(slice(201)))
dc.train(data, dc.{settings!r})
"""


def test_a_killed_run_resumes_to_the_same_result(small, monkeypatch, tmp_path, capsys, same_weights):
    script = KILLED.format(settings=QUICK, threads=torch.get_num_threads())
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -9
    resumed = dc.train(small, QUICK)
    assert "Resuming after epoch 1." in capsys.readouterr().out
    monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "other"))
    assert same_weights(resumed.network, dc.train(small, QUICK).network)


def test_an_interrupted_run_with_batch_norm_resumes_too(small, monkeypatch, tmp_path, same_weights):
    def interrupt(model):
        raise KeyboardInterrupt

    tiny = replace(small, train=small.train.take(slice(17)), test=small.test.take(slice(4)))
    settings = replace(QUICK, backbone="resnet20", epochs=2, batch_size=8, size=16)
    run = Run(tiny, settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_epoch(patch, 2, interrupt)
        run.finish()
    run.finish()
    monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "other"))
    assert same_weights(run.network(), dc.train(tiny, settings, "cpu").network)


def test_a_finished_run_is_reused_in_any_order_of_images(small, monkeypatch, tmp_path, same_weights):
    shuffled = replace(small, name="copy", train=small.train.take(np.random.default_rng(0).permutation(600)))
    first = dc.train(small, QUICK)
    with monkeypatch.context() as patch:
        patch.delattr(loop, "train")
        assert dc.train(shuffled, QUICK).record == first.record
    monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "other"))
    assert same_weights(first.network, dc.train(shuffled, QUICK).network)


def test_whatever_changes_the_result_changes_the_run(small, model):
    changes = [{}, {"seed": 1}, {"lr": 1e-4}, {"precision": "bf16"}, {"head": "dense"}, {"flip": False}, {"size": 32}]
    runs = [Run(small, replace(QUICK, **change)) for change in changes]
    runs += [Run(small.validation(), QUICK), Run(small, QUICK, start=model.network.features)]
    assert len({run.name for run in runs}) == len(runs)


def test_nan_stops_with_the_cause_and_keeps_the_checkpoint(small, monkeypatch):
    before_epoch(monkeypatch, 2, lambda model: model.head.mu.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="epoch 2.*lr=0.005.*epoch 1 is kept"):
        (run := Run(small, QUICK)).finish()
    weights = torch.load(run.folder / "checkpoint.pt")[0]
    assert all(tensor.isfinite().all() for tensor in weights.values()) and not run.finished


@pytest.mark.parametrize("workers", ["1", "3"])
def test_streaming_equals_keeping_on_the_device(tree, monkeypatch, tmp_path, workers, same_weights):
    data = dc.load_data(tree({"red": 10, "blue": 10}, mixed=True))
    resident = dc.train(data, QUICK)
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    monkeypatch.setenv("DCNFIS_WORKERS", workers)
    monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "other"))
    assert same_weights(resident.network, dc.train(data, QUICK).network)


def test_an_image_lost_while_streaming_costs_no_progress(tree, monkeypatch):
    data = dc.load_data(root := tree({"red": 10, "blue": 10}))
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    before_epoch(monkeypatch, 2, lambda model: (root / data.train.names[0]).unlink())
    with pytest.warns(match=data.train.names[0]):
        record = Run(data, QUICK).finish()
    assert [epoch["train_images"] for epoch in record.history] == [len(data.train) - n for n in (0, 1, 1)]
    assert len(record.skipped) == 1


@pytest.mark.parametrize("resident_bytes", [0, 2**29])
def test_frozen_features_are_computed_once_for_both_heads(small, model, monkeypatch, resident_bytes, same_weights):
    monkeypatch.setattr(features, "CHUNK_BYTES", 100_000)
    monkeypatch.setattr(batches, "RESIDENT_BYTES", resident_bytes)
    settings = dc.Settings(frozen=True, epochs=5, lr=1e-2, batch_size=32)
    for head in "fuzzy", "dense":
        (run := Run(small, replace(settings, head=head), "cpu", start=model.network.features)).finish()
        trained = dc.Model.of(run)
        assert same_weights(trained.network.features, model.network.features)
        assert trained.evaluate(small).accuracy == pytest.approx(trained.record.accuracy, abs=1e-6)
        assert trained.record.accuracy > 0.65
        monkeypatch.delattr(features.Features, "_compute", raising=False)


def test_bf16_trains(small):
    assert Run(small, replace(QUICK, precision="bf16", epochs=2)).finish().accuracy > 0.4


@pytest.mark.parametrize(
    "fast, backbone, expected", [(0, "resnet29", "fp32"), (1, "resnet29", "bf16"), (1, "lenet", "fp32")]
)
@pytest.mark.parametrize("instructions", ["amx_bf16", "avx512_bf16"])
def test_bf16_only_where_it_is_faster(monkeypatch, instructions, fast, backbone, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: fast}, raising=False)
    assert dc.Settings(backbone=backbone).precision_on(torch.device("cpu")) == expected


@pytest.mark.skipif(hardware.choose_device().type == "cpu", reason="needs a GPU")
def test_a_gpu_agrees_with_the_cpu(small, monkeypatch, tmp_path):
    on_gpu = Run(small, QUICK).finish()
    monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "other"))
    assert on_gpu.accuracy == pytest.approx(Run(small, QUICK, "cpu").finish().accuracy, abs=0.03)


def test_training_is_quiet_and_leaves_the_callers_generator_alone(small, capfd):
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        dc.train(small, QUICK)
    out, err = capfd.readouterr()
    assert torch.equal(torch.get_rng_state(), state) and not err
    assert "epoch 1/3" in out and "s left" in out


def test_records_round_trip_and_refuse_a_newer_format(model, tmp_path):
    model.record.write(path := tmp_path / "record.json")
    assert Record.read(path) == model.record
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": FORMAT + 1}))
    with pytest.raises(ValueError, match="record.json.*upgrade"):
        Record.read(path)


def test_normalisation_comes_from_the_training_split(small):
    pixels = small.train.pixels[..., 0] / 255
    for kind, mean, std in ("pixel-mean", pixels.mean(0), 1), ("standard", pixels.mean(), pixels.std()):
        settings = dc.Settings(normalise=kind)
        settings.calibrate(extractor := settings.network(small).features, small)
        np.testing.assert_allclose(extractor.mean[0], mean, atol=1e-6)
        np.testing.assert_allclose(extractor.std, std, atol=1e-6)


def test_the_papers_resnet_schedule():
    rates = [dc.Settings(schedule="resnet").rate((epoch - 1) / 200) for epoch in (1, 80, 81, 120, 121, 160, 161, 200)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4, 1e-5, 1e-5, 1e-6, 1e-6])


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_muon_approaches_the_orthogonal_factor(shape):
    u, _, v = torch.linalg.svd(matrix := torch.randn(shape), full_matrices=False)
    torch.testing.assert_close(u.T @ orthogonalise(matrix[None])[0] @ v.T, torch.eye(8), atol=0.33, rtol=0)


def test_muon_moves_kernels_of_one_shape_as_its_equations_move_each():
    layouts = [torch.channels_last, torch.contiguous_format, torch.channels_last]
    kernels = [torch.randn(6, 4, 3, 3).to(memory_format=layout) for layout in layouts] + [torch.randn(9, 2)]
    optimiser, expected = Muon(kernels, 0.1, 0.5), [kernel.double() for kernel in kernels]
    momenta = [0] * len(kernels)
    for _ in range(3):
        for place, kernel in enumerate(kernels):
            kernel.grad = (place + 1) * torch.randn_like(kernel)
            momenta[place] = 0.9 * momenta[place] + 0.1 * (gradient := kernel.grad.double().flatten(1))
            u, s, v = torch.linalg.svd(0.1 * gradient + 0.9 * momenta[place], full_matrices=False)
            s = s / s.norm()
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            update = 0.2 * max(gradient.shape) ** 0.5 * (u * s @ v).view(kernel.shape)
            expected[place] = 0.95 * expected[place] - 0.1 * update
        optimiser.step()
    torch.testing.assert_close([kernel.double() for kernel in kernels], expected, atol=1e-4, rtol=0)


def test_muon_in_bfloat16_takes_nearly_the_same_step():
    gradient = torch.randn(32, 16, 3, 3, generator=torch.Generator().manual_seed(0))
    full, half = torch.zeros_like(gradient), torch.zeros_like(gradient)
    for kernel in full, half:
        kernel.grad = gradient
        Muon([kernel], 0.1, 0, half=kernel is half).step()
    assert 0 < (half - full).norm() < 0.05 * full.norm()


def test_a_learning_rate_held_in_a_tensor_takes_the_same_steps(small):
    """A CUDA graph needs it so."""
    settings, fabric = replace(QUICK, weight_decay=0.5, head_rate=0.5), hardware.alone(torch.device("cpu"), "fp32")
    batch = torch.rand(64, 1, 28, 28), torch.arange(64) % 10, torch.rand(64, DRAWS), torch.zeros(10)
    steps = {kind: Step(settings.network(small), settings, fabric) for kind in (float, torch.tensor)}
    for kind, step in steps.items():
        for rate in 1e-2, 3e-3:
            step._learn(*batch, rate=kind(rate), images=64)
    torch.testing.assert_close(*(step.model.state_dict() for step in steps.values()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("head", ["fuzzy", "anchored"])
def test_no_step_reads_a_value_from_the_device(small, head, monkeypatch):
    """A tensor on the meta device has no values, so reading one raises. The loss is read between steps."""
    settings, device = replace(QUICK, backbone="resnet20", head=head), torch.device("meta")
    fabric = SimpleNamespace(device=device, world_size=1, global_rank=0, backward=torch.Tensor.backward)
    fabric.setup_module = lambda model: model
    step = Step(settings.network(small), settings, fabric)
    monkeypatch.setattr(loop, "_means", lambda *_: looks.append(1) or {"train_loss": 0})
    for module, name in (loop, "seeded"), (torch, "autocast"):  # neither knows this device
        monkeypatch.setattr(module, name, lambda *_, **__: nullcontext())
    split, looks = (batches.Images(small.train, settings.format(small), device), torch.arange(192)), []
    del step.optimisers[0]  # fused Adam does not know it either, which leaves Muon
    loop.train_epoch(step, split, 0)
    assert len(looks) == 2


@pytest.mark.parametrize("resident_bytes", [0, 2**29])
def test_images_damaged_between_restarts_cost_no_progress(tree, monkeypatch, capsys, resident_bytes):
    def interrupt(model):
        raise KeyboardInterrupt

    monkeypatch.setattr(batches, "RESIDENT_BYTES", resident_bytes)
    whole = dc.load_data(root := tree({"red": 20, "blue": 20}))
    (root / whole.train.names[0]).write_bytes(b"")  # before the run begins
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), pytest.warns(match="unreadable"):
        before_epoch(patch, 3, interrupt)
        dc.train(dc.load_data(root), QUICK)
    for name in whole.train.names[1], whole.test.names[0]:
        (root / name).write_bytes(b"")
        with pytest.warns(match=name):
            data = dc.load_data(root)
    with pytest.warns(match="Skipped 3 images"):
        model = dc.train(data, QUICK)
    assert "Resuming after epoch 2" in capsys.readouterr().out
    fewer = [(len(whole.train) - e["train_images"], len(whole.test) - e["test_images"]) for e in model.record.history]
    assert fewer == [(1, 0), (1, 0), (2, 1)]
    assert data.test.names.tolist() == whole.test.names[1:].tolist()
    assert dc.train(data, QUICK).record == model.record


@pytest.mark.parametrize("resident_bytes", [0, 2**29])
def test_a_file_edited_after_loading_is_never_cached_or_trained_on(tree, model, monkeypatch, runs, resident_bytes):
    monkeypatch.setattr(batches, "RESIDENT_BYTES", resident_bytes)
    data = dc.load_data(root := tree({"red": 10, "blue": 10}))
    original = (path := root / data.train.names[0]).read_bytes()
    path.write_bytes((root / data.train.names[-1]).read_bytes())
    for action in lambda: dc.train(data, QUICK), lambda: model.cached_features(data.train):
        with pytest.raises(ValueError, match=f"{data.train.names[0]}: changed since"):
            action()
    assert not [*runs.glob("cache/pixels*"), *runs.glob("cache/features*/*"), *runs.glob("*/checkpoint.pt")]
    path.write_bytes(original)
    assert not dc.train(data, QUICK).record.skipped


def test_truncated_caches_are_made_again_and_a_truncated_run_says_what_to_do(tree, runs):
    first = dc.train(dc.load_data(root := tree({"red": 10, "blue": 10})), QUICK)
    assert len(caches := list(runs.glob("cache/**/*.npy"))) >= 3
    for number, path in enumerate(caches):
        path.write_bytes(path.read_bytes()[: 200 * (number % 2)])
    assert dc.train(dc.load_data(root), QUICK).rules().equals(first.rules())
    for name in "weights.safetensors", "record.json", "checkpoint.pt":
        (runs / first.record.name / name).write_bytes(b'{"format"')
        (runs / first.record.name / "record.json").unlink() if name == "checkpoint.pt" else None
        with pytest.raises(ValueError, match="[Dd]elete"):
            dc.train(dc.load_data(root), QUICK)


def test_streaming_starts_no_process_and_keeps_few_files_open(tree, model, monkeypatch):
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", None)
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(features, "CHUNK_BYTES", 1)
    monkeypatch.setattr(features, "MOST_OPEN", 3)
    train = dc.load_data(tree({"red": 700, "blue": 700})).train
    stored = features.Features(model.network.features, train, model.format, model.device)
    torch.testing.assert_close(stored[torch.arange(len(train))], model.features(train), atol=1e-4, rtol=0)
    assert len(stored.names) > stored.open.cache_info().currsize == 3


def test_an_image_goes_through_the_backbone_once_whatever_its_split(model, small, monkeypatch):
    model.cached_features(small.train.take(slice(200)))
    computed, compute = [], features.Features._compute
    monkeypatch.setattr(features.Features, "_compute", lambda *given: computed.extend(given[3]) or compute(*given))
    mixed = small.train.take([250, 7, 7, 199, 201, 0])
    torch.testing.assert_close(model.cached_features(mixed), model.features(mixed), atol=1e-4, rtol=0)
    assert computed == [0, 4]


def test_a_record_states_its_profile_which_is_no_part_of_its_name(small):
    plain, stated = dc.train(small, QUICK), dc.train(small, QUICK, profile="short")
    assert plain.record.profile is None and stated.record == replace(plain.record, profile="short")
    assert Run(small, QUICK).record().profile == "short"
    assert Run(small, QUICK, profile="short", seed=1, lr=0.1, epochs=QUICK.epochs).profile == "short, lr=0.1"


STOPPED = """
import os, signal, dcnfis_lib as dc
from dcnfis_lib.training import loop
loop.score = lambda *_: os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
data = dc.load_data().validation(0.9)
dc.fit(data, verbose=False)
"""


def test_stopping_a_run_prints_one_line_in_a_script_and_in_a_kernel():
    job = subprocess.run([sys.executable, "-c", STOPPED], capture_output=True, text=True)
    assert job.returncode and job.stderr.startswith("Stopped. Run the same") and job.stderr.count("\n") == 1
    cell = nbformat.v4.new_code_cell(STOPPED)
    NotebookClient(nbformat.v4.new_notebook(cells=[cell]), allow_errors=True).execute()
    assert [output.traceback for output in cell.outputs] == [job.stderr.splitlines()]
