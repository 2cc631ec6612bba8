"""The training speed of each of the papers' networks, as the lines of data/results/speeds.csv."""

from collections.abc import Iterator

import numpy as np
import torch

from dcnfis_lib import experiments
from dcnfis_lib.data import STANDARD
from dcnfis_lib.data.arrays import from_arrays
from dcnfis_lib.experiments.notebook import definitions
from dcnfis_lib.training import hardware


def run(device: torch.device) -> Iterator[str]:
    table_i, imagenet = definitions("02_benchmarks"), definitions("04_imagenet")
    recipes = {key: table_i.recipe("short", *key) for key in table_i.SHORT}
    recipes["imagenet", "xception"] = imagenet.recipe("paper", "end-to-end")
    recipes["imagenet", "frozen xception"] = imagenet.recipe("paper", "fine-tuning")
    machine = f"{hardware.describe(device)} with {torch.get_num_threads()} thread(s)"
    yield "data,backbone,images_per_second,hardware"
    for (name, backbone), settings in recipes.items():
        classes, channels = STANDARD[name].sizes[2:] if name in STANDARD else (1000, 3)
        side = 28 if channels == 1 else 32
        pair = np.ones((classes, side, side, channels)), np.arange(classes)
        rate = experiments.images_per_second(from_arrays(name, pair, pair), settings, device)
        yield f"{name},{backbone},{rate:.1f},{machine}"
