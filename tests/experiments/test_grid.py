import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from filelock import FileLock

import dcnfis_lib as dc
from dcnfis_lib import experiments
from dcnfis_lib.data import STANDARD
from dcnfis_lib.data.arrays import from_arrays
from dcnfis_lib.data.batches import Images
from dcnfis_lib.experiments.notebook import definitions
from dcnfis_lib.training import Run, hardware, loop
from dcnfis_lib.training.step import Step

table_i = definitions("02_benchmarks")

# Each worker logs every epoch that it completes. The first dies in its second epoch, once both hold a run.
WORKER = """
import dataclasses, os, pathlib, signal, sys, time, torch, dcnfis_lib as dc
from dcnfis_lib import experiments
from dcnfis_lib.training import Run, loop
torch.set_num_threads(1)
me, folder, original = sys.argv[1], pathlib.Path(sys.argv[2]), loop.train_epoch
def train_epoch(step, split, epoch):
    (folder / f"{me}.ready").touch()
    while len(list(folder.glob("*.ready"))) < 2:
        time.sleep(0.05)
    if me == "victim" and epoch == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with open(folder / f"{me}.log", "a") as log:
        print(step.settings.seed, epoch, file=log)
    return original(step, split, epoch)
loop.train_epoch = train_epoch
data = dc.load_data()
data = dataclasses.replace(data, train=data.train.take(slice(600)), test=data.test.take(slice(201)))
assert len(experiments.work_through([Run(data, dc.Settings(epochs=3, seed=seed)) for seed in range(4)])) == 4
"""


def test_two_processes_and_a_kill_train_every_epoch_exactly_once(tmp_path):
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, name, tmp_path]) for name in ("victim", "survivor")]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [-9, 0]
    finally:
        for worker in workers:
            worker.kill()
    victim, survivor = ((tmp_path / f"{name}.log").read_text().splitlines() for name in ("victim", "survivor"))
    assert len(victim) == 1
    assert Counter(victim + survivor) == Counter(f"{seed} {epoch}" for seed in range(4) for epoch in range(3))


def test_without_waiting_a_held_run_is_left_to_its_holder(small):
    runs = [Run(small, dc.Settings(epochs=1, seed=seed)) for seed in range(2)]
    with FileLock(runs[0].folder / "lock"):
        assert [record.settings.seed for record in experiments.work_through(runs, wait=False)] == [1]
    assert experiments.plan(runs)[["runs", "finished"]].to_numpy().tolist() == [[2, 1]]


def test_a_diverging_run_is_reported_after_the_others(small):
    runs = [Run(small, dc.Settings(epochs=1, lr=lr)) for lr in (1e30, 1e-3)]
    with pytest.raises(FloatingPointError, match="diverged"):
        experiments.work_through(runs)
    assert [run.finished for run in runs] == [False, True]


@pytest.mark.parametrize("head", ["dense", "fuzzy"])
@pytest.mark.parametrize("name, backbone", table_i.SHORT)
def test_optimiser_steps_through_each_of_the_twenty_models(name, backbone, head):
    *_, classes, channels = STANDARD[name].sizes
    side, cpu = 28 if channels == 1 else 32, torch.device("cpu")
    pair = np.random.default_rng(0).random((classes, side, side, channels)), np.arange(classes)
    data = from_arrays(name, pair, pair)
    settings = replace(table_i.recipe("paper", name, backbone), head=head, flip=False, shift=0.0, lr=1e-5)
    network = settings.network(data)
    kernels = {key: p.detach().clone() for key, p in network.named_parameters() if p.ndim > 1}
    fabric, split = hardware.alone(cpu, "fp32"), (Images(data.train, settings.format(data), cpu), torch.arange(2))
    step = Step(network, settings, fabric)
    first, second = (loop.train_epoch(step, split, epoch)["train_loss"] for epoch in range(2))
    assert second < first
    assert not [key for key, before in kernels.items() if torch.equal(before, network.get_parameter(key))]
