"""The training speed of each of the papers' networks, as the lines of dcnfis_lib/experiments/tables/speeds.csv."""

from collections.abc import Iterator

import numpy as np
import torch

from dcnfis_lib.data.arrays import from_arrays
from dcnfis_lib.data.sources import STANDARD
from dcnfis_lib.experiments import costs, imagenet, protocols
from dcnfis_lib.training import hardware


def run(device: torch.device) -> Iterator[str]:
    cells = {cell: protocols.settings("short", *cell) for cell in protocols.TABLE_I}
    cells["imagenet", "xception"] = imagenet.settings("paper", imagenet.END_TO_END)
    cells["imagenet", "frozen xception"] = imagenet.settings("paper", imagenet.FINE_TUNING)
    machine = f"{hardware.describe(device)} with {torch.get_num_threads()} thread(s)"
    yield "data,backbone,images_per_second,hardware"
    for (name, backbone), settings in cells.items():
        classes, channels = STANDARD[name].sizes[2:] if name in STANDARD else (1000, 3)
        side = 28 if channels == 1 else 32
        pair = np.ones((classes, side, side, channels)), np.arange(classes)
        rate = costs.images_per_second(from_arrays(name, pair, pair), settings, device)
        yield f"{name},{backbone},{rate:.1f},{machine}"
