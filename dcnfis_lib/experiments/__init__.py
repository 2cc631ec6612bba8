"""What several notebooks share. This module trains their runs, and says beforehand how long that will take.

Any number of processes that see the same runs folder can share a list of runs. Each takes whichever run nobody holds.
The system frees the lock of a killed process, so the next one resumes its run. There is no queue to go stale.
"""

import pickle
import sys
import tempfile
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
import torch

from ..data.dataset import Data
from ..messages import duration, resumable
from ..model import Model
from ..training import Busy, Run, hardware, loop
from ..training.records import Record
from ..training.settings import Settings
from ..training.step import Step

SCORING = 1 / 3  # of the cost of training on an image
LONG_STEP = 2.0  # seconds


@resumable()
def plan(runs: Sequence[Run]) -> pd.DataFrame:
    """What is left to train, with its time on this machine for one process. Prints the total."""
    rates: dict[tuple, float] = {}
    rows = []
    for run in runs:
        data, settings, seconds = run.data, run.settings, 0.0
        if not run.finished:
            if (
                kind := (data.digest, replace(settings, seed=0, head="fuzzy", rules_per_class=1, clauses=5))
            ) not in rates:
                rates[kind] = images_per_second(data, settings, run.device)
                if settings.frozen:  # the first such run computes the features for all
                    pass_rate = images_per_second(data, settings, run.device, features=True)
                    seconds = (len(data.train) + len(data.test)) / pass_rate
            seconds += run_seconds(rates[kind], settings.epochs, len(data.train), len(data.test))
        backbone = f"{'frozen ' * settings.frozen}{settings.named().backbone}"
        rows.append([data.name, backbone, settings.epochs, 1, int(run.finished), seconds])
    table = pd.DataFrame(rows, columns=["data", "backbone", "epochs", "runs", "finished", "time left"])
    table = table.groupby(["data", "backbone", "epochs"], sort=False).sum()
    left, seconds = len(runs) - table["finished"].sum(), table["time left"].sum()
    cost = f": about {duration(seconds)} for one process" if left else ""
    print(f"{left} of {len(runs)} runs are left to train{cost}.", flush=True)
    return table.assign(**{"time left": table["time left"].map(duration)})


@resumable()
def work_through(runs: Sequence[Run], wait: bool = True, verbose: bool = True) -> list[Record]:
    """Train what nobody else is training, then `wait` for the rest. Returns the records of the finished runs.

    A run that diverges does not hold up the others: its error is raised after them.
    """
    failures: dict[str, str] = {}
    for patient in False, wait:  # the second pass also picks up what a process dropped meanwhile
        for run in runs:
            if run.finished or run.name in failures:
                continue
            try:
                print(f"{run.finish(verbose, wait=patient).accuracy:.2%} held out: {run}", flush=True)
            except Busy:
                pass
            except FloatingPointError as error:
                failures[run.name] = f"{run}. {error}"
    if failures:
        raise FloatingPointError("\n".join(failures.values()))
    return [run.record() for run in runs if run.finished]


def models(runs: Sequence[Run], verbose: bool = True) -> list[Model]:
    """Print the plan, train what is missing, and give every run's model."""
    plan(runs)
    work_through(runs, verbose=verbose)
    return [Model.of(run) for run in runs]


@resumable()
def together(runs: Sequence[Run], processes: int = 1, nodes: int = 1, rendezvous: str | None = None) -> None:
    """Finish each run in turn, with `processes` on each of `nodes` hosts. Every host makes the same call."""
    if processes == nodes == 1:
        for run in runs:
            run.finish()
        return
    with tempfile.TemporaryDirectory() as private:
        (path := Path(private) / "runs").write_bytes(pickle.dumps(runs))
        program = "import pickle, sys\nfor run in pickle.load(open(sys.argv[1], 'rb')): run.finish()"
        hardware.torchrun(["--no-python", sys.executable, "-c", program, str(path)], processes, nodes, rendezvous)


def images_per_second(data: Data, settings: Settings, device: torch.device, features: bool = False) -> float:
    """Speed here and now, without the reading of files: of training, or of the one pass through a frozen backbone."""
    try:
        return _rate(_step(data, settings, device, features), settings.batch_size)
    finally:
        torch.cuda.empty_cache()  # torchrun's processes may be about to need this GPU


def _step(data: Data, settings: Settings, device: torch.device, features: bool) -> Callable[[int], object]:
    plain = replace(settings, head="fuzzy", rules_per_class=1, clauses=5) if settings.pretrained else settings
    network = replace(plain, pretrained=False).network(data).to(device)
    shape = (network.n_features,) if settings.frozen and not features else settings.format(data).shape
    noise = torch.rand(settings.batch_size, *shape, generator=torch.Generator()).to(device)
    if features:
        return torch.no_grad()(lambda size: network.features.eval()(noise[:size]).cpu())
    inputs: Any = SimpleNamespace(labels=torch.arange(len(noise), device=device) % 2)
    inputs.batches = lambda plan: ((noise[rows], inputs.labels[rows]) for rows in plan)
    step = Step(network, settings, hardware.alone(device, settings.precision_on(device)))
    step.compiled = None  # an estimate is not worth minutes of compiling
    return lambda size: loop.train_epoch(step, (inputs, torch.arange(size)), 1)


def _rate(step: Callable[[int], object], batch: int) -> float:
    """A batch that is slow, or too large for one device, is extrapolated from smaller ones."""
    timings: list[tuple[int, float]] = [(0, 0.0)]
    for size in sorted({max(batch // part, 2) for part in (32, 8, 1)}):
        try:
            first = timeit.timeit(partial(step, size), number=1)
        except torch.OutOfMemoryError:
            if len(timings) == 1:
                raise
            break
        timings.append((size, min(timeit.repeat(partial(step, size), number=1, repeat=1 if first > 0.1 else 5))))
        if len(timings) > 2 and timings[-1][1] > LONG_STEP:
            break
    (small, quick), (large, slow) = timings[-2:]
    return batch / (slow + max(slow - quick, 0) / (large - small) * (batch - large))


def run_seconds(rate: float, epochs: int, train: int, test: int) -> float:
    return epochs * (train + SCORING * test) / rate
