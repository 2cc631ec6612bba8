"""The training speed of each of the papers' networks, as the lines of dcnfis_lib/experiments/tables/speeds.csv."""

from collections.abc import Iterator

import numpy as np
import torch

from dcnfis_lib.data.arrays import from_arrays
from dcnfis_lib.data.sources import STANDARD
from dcnfis_lib.experiments import costs, protocols
from dcnfis_lib.training import hardware


def run(device: torch.device) -> Iterator[str]:
    yield "data,backbone,images_per_second,hardware"
    machine = f"{hardware.describe(device)} with {torch.get_num_threads()} thread(s)"
    for name, backbone in protocols.TABLE_I:
        *_, classes, channels = STANDARD[name].sizes
        side = 28 if channels == 1 else 32
        pair = np.random.default_rng(0).random((200, side, side, channels)), np.arange(200) % classes
        rate = costs.images_per_second(
            from_arrays(name, pair, pair), protocols.settings("short", name, backbone), device
        )
        yield f"{name},{backbone},{rate:.4g},{machine}"
