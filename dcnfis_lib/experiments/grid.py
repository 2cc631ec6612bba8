"""Many runs, shared between any number of processes that see the same runs folder.

A process takes whichever run nobody holds. The lock of a killed process is freed by the system, so its run is
resumed by the next one to come by. There is no queue to go stale.
"""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from ..model import Model
from ..progress import duration
from ..training.records import Record
from ..training.runs import Busy, Run
from . import costs


def plan(runs: Sequence[Run]) -> pd.DataFrame:
    """What is left to train, with its time on this machine for one process. Prints the total."""
    rates: dict[tuple, float] = {}
    rows = []
    for run in runs:
        data, settings, seconds = run.data, run.settings, 0.0
        if not run.finished:
            if (kind := (data.digest, replace(settings, seed=0, head="fuzzy", rules_per_class=1))) not in rates:
                rates[kind] = costs.images_per_second(data, settings, run.device)
                if settings.frozen:  # the first such run computes the features for all
                    base_rate = costs.images_per_second(data, settings, run.device, base_pass=True)
                    seconds = (len(data.train) + len(data.test)) / base_rate
            seconds += costs.run_seconds(rates[kind], settings.epochs, len(data.train), len(data.test))
        backbone = f"{'frozen ' * settings.frozen}{settings.backbone}"
        rows.append([data.name, backbone, settings.epochs, 1, int(run.finished), seconds])
    table = pd.DataFrame(rows, columns=["data", "backbone", "epochs", "runs", "finished", "time left"])
    table = table.groupby(["data", "backbone", "epochs"], sort=False).sum()
    left, seconds = len(runs) - table["finished"].sum(), table["time left"].sum()
    cost = f": about {duration(seconds)} for one process" if left else ""
    print(f"{left} of {len(runs)} runs are left to train{cost}.", flush=True)
    return table.assign(**{"time left": table["time left"].map(duration)})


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
