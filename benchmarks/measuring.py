"""Timers and memory gauges."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from dcnfis_lib import Settings
from dcnfis_lib.network import Network
from dcnfis_lib.training import hardware, loop
from dcnfis_lib.training.step import Step


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def medians(works: list[Callable[[], object]], rounds: int) -> list[float]:
    """Median seconds of each, after a warm-up. They take turns, so that drift in the machine's speed cancels."""
    times = [[seconds(work) for work in works] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def epoch_of(network: Network, settings: Settings, split: loop.Rows, device: torch.device) -> Callable[[], object]:
    """A function that trains for one epoch, not a run's first, with the library's loop."""
    step = Step(network, settings, hardware.alone(device, settings.precision_on(device)))
    return lambda: loop.train_epoch(step, split, 1)


def alone[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call in a fresh process, which has its own peak memory and allocator settings."""
    context, threads = multiprocessing.get_context("spawn"), (torch.get_num_threads(),)
    with ProcessPoolExecutor(1, context, initializer=_use_threads, initargs=threads) as pool:
        return pool.submit(function, *arguments).result()


def _use_threads(threads: int) -> None:
    torch.set_num_threads(threads)


def peak_megabytes() -> float:
    if sys.platform == "linux":  # getrusage would count the peak of the process that started this one
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
