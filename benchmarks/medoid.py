"""The memory that one very large cluster's medoid takes."""

from collections.abc import Iterator

import torch

from dcnfis_lib import medoids

from .measuring import alone, peak_megabytes, seconds, verdict


def run(device: torch.device) -> Iterator[str]:
    extra, time = alone(_measure)
    yield f"60,000 x 256 in one cluster: {extra:.0f} MB extra (target 1,000: {verdict(extra < 1000)}), {time:.0f} s"


def _measure() -> tuple[float, float]:
    features, clusters = torch.randn(60_000, 256), torch.zeros(60_000, dtype=torch.long)
    before = peak_megabytes()
    time = seconds(lambda: medoids(features, clusters))
    return peak_megabytes() - before, time
