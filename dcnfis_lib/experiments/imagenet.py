"""Section V-B: Xception on ImageNet, fine-tuned and end to end, by one process or by many."""

import json
import sys
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, get_args

from .. import checks
from ..data.dataset import Data
from ..data.sources import SAMPLE, load_data
from ..models.backbones import SMALL
from ..training import torchrun
from ..training.runs import Run
from ..training.settings import Settings
from .parameters import Profile

FINE_TUNING, END_TO_END = STAGES = "fine-tuning", "end-to-end"
REHEARSAL_IMAGES = 400, 200  # training and held-out

_AUGMENTED = {"rotate": 0.05, "shift": 0.1, "flip": True, "zoom": (-0.15, -0.05), "fill": "reflect"}
_PAPER: dict[str, dict[str, Any]] = {
    FINE_TUNING: {"epochs": 200, "schedule": "imagenet", "pretrained": True, "frozen": True},
    END_TO_END: {"epochs": 400, "schedule": "imagenet-extended", **_AUGMENTED},
}
_DEPARTURES: dict[tuple[str, str], dict[str, Any]] = {
    ("short", FINE_TUNING): {"epochs": 20, "schedule": "one-cycle", "lr": 3e-3},
    ("short", END_TO_END): {"epochs": 80, "precision": "auto"},
    ("demo", FINE_TUNING): {"epochs": 20, "size": 71, "pretrained": False},
    ("demo", END_TO_END): {"epochs": 4, "size": 71, "batch_size": 16},
}


def settings(profile: str, stage: str, backbone: str = "xception", **changes: Any) -> Settings:
    checks.one_of("profile", profile, get_args(Profile))
    checks.one_of("stage", stage, STAGES)
    common: dict[str, Any] = {
        "backbone": backbone,
        "crop": backbone not in SMALL,
        "batch_size": 64,
        "optimiser": "adam",
        "lr": 1e-3,
        "precision": "fp32",
    }
    return Settings(**common | _PAPER[stage] | _DEPARTURES.get((profile, stage), {}) | changes)


@dataclass(frozen=True)
class Experiment:
    """The runs behind Table III. It is plain data, so that torchrun's processes can be handed it."""

    profile: str
    source: str | None  # for load_data
    backbone: str
    stages: list[str]
    heads: list[str]
    seeds: list[int]
    changes: dict[str, Any]  # to the profile's settings
    device: str = "auto"

    @cached_property
    def data(self) -> Data:
        if self.source is None and self.profile != "demo":
            raise ValueError(f"The {self.profile} profile needs data: -p data /path/to/ILSVRC, imagenette or a folder.")
        data = load_data(self.source or SAMPLE)
        if self.profile != "demo":
            return data
        splits = zip((data.train, data.test), REHEARSAL_IMAGES, strict=True)
        train, test = (split.take(split.order[:count]) for split, count in splits)  # that order is as good as random
        return replace(data, name=f"{data.name}-rehearsal", train=train, test=test)

    def settings(self, stage: str, head: str = "dense", seed: int = 0) -> Settings:
        return settings(self.profile, stage, self.backbone, head=head, seed=seed, **self.changes)

    def ready(self) -> list[Run]:
        """The runs that can start now. Making them fetches any pretrained weights, so a lack of those stops us early.

        A rehearsal has no pretrained base: it freezes that of its own dense end-to-end run, once that is finished.
        """
        runs = {}
        for seed in self.seeds:
            for stage in self.stages:
                base = None
                if self.profile == "demo" and stage == FINE_TUNING:
                    donor = Run(self.data, self.settings(END_TO_END, "dense", seed), self.device)
                    runs[donor.name] = donor
                    if not donor.finished:
                        continue
                    base = donor.network().features
                for head in self.heads:
                    run = Run(self.data, self.settings(stage, head, seed), self.device, base)
                    runs[run.name] = run
        return list(runs.values())

    def train(self) -> list[Run]:
        """Finish every run in this process, or take this process's part under torchrun."""
        runs: list[Run] = []
        while len(ready := self.ready()) > len(runs):
            for run in ready:
                if run.name not in {done.name for done in runs}:
                    run.finish()
            runs = ready
        return runs

    def launch(self, processes: int = 1, nodes: int = 1, rendezvous: str | None = None) -> list[Run]:
        """`train`, with `processes` on each of `nodes` hosts. Every host makes the same call."""
        if processes == nodes == 1:
            return self.train()
        torchrun.launch(["-m", __name__, json.dumps(asdict(self))], processes, nodes, rendezvous)
        return self.ready()


if __name__ == "__main__":
    Experiment(**json.loads(sys.argv[1])).train()
