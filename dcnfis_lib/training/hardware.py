"""Which device trains, in which precision, and with how many processes."""

import logging
import os
import subprocess
import sys
import tempfile
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from .. import files

if TYPE_CHECKING:
    from lightning.fabric import Fabric


PATIENCE = 3600  # seconds for the other hosts, which may still be checking their images; torchrun would wait 60
PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed"}


def choose_device(device: str = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kinds = [kind for kind, there in available.items() if there]
    kind, _, index = str(kinds[0] if device == "auto" else device).partition(":")
    if kind not in kinds or (index and not (index.isdigit() and int(index) < max(torch.cuda.device_count(), 1))):
        raise ValueError(f"The device {device!r} is not available. This machine has: auto, {', '.join(kinds)}.")
    return torch.device(kind, int(index or os.environ.get("LOCAL_RANK", "0"))) if kind == "cuda" else torch.device(kind)


def has_fast_bf16(device: torch.device) -> bool:
    """Tensor cores from Ampere on, and CPUs with bfloat16 instructions. Elsewhere it is emulated."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and any(map(_processor().get, ["amx_bf16", "avx512_bf16"]))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = f"{_processor().get('cpu_name') or 'CPU'} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{cpu}, MPS" if device.type == "mps" else cpu


def _processor() -> dict[str, Any]:
    """What PyTorch knows of the CPU. A GPU machine's own, older PyTorch may know nothing."""
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


@cache
def launch(device: torch.device, precision: str) -> "Fabric":
    """This process's part in a job that torchrun started, or else a job of its own."""
    if not torch.distributed.is_available() or not torch.distributed.is_torchelastic_launched():
        return alone(device, precision)
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from lightning.fabric.strategies import DDPStrategy

    strategy = DDPStrategy(
        find_unused_parameters=True,  # a bias that batch norm cancels gets no gradient
        timeout=timedelta(days=1),  # the others may wait while the first process reads every image
    )
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ["WORLD_SIZE"]) // local
    fabric = _fabric(
        device, precision, strategy=strategy, devices=local, num_nodes=nodes, plugins=TorchElasticEnvironment()
    )
    fabric.launch()
    return fabric


def alone(device: torch.device, precision: str) -> "Fabric":
    """One process. Naming the environment keeps Fabric from joining Slurm's tasks into one job."""
    from lightning.fabric.plugins.environments import LightningEnvironment

    devices = [device.index] if device.type == "cuda" else 1
    return _fabric(device, precision, devices=devices, plugins=LightningEnvironment())


def _fabric(device: torch.device, precision: str, **options: Any) -> "Fabric":
    from lightning.fabric import Fabric

    for name in "fabric", "pytorch":  # they announce the precision on stderr
        logging.getLogger(f"lightning.{name}.utilities.rank_zero").setLevel(logging.WARNING)
    return Fabric(accelerator=device.type, precision=PRECISIONS[precision], **options)


def torchrun(program: list[str], processes: int, nodes: int = 1, rendezvous: str | None = None) -> None:
    """Run `python *program` in `processes` on this host, relay what it prints, and raise if it fails.

    Forking a notebook's kernel instead would hang once that has run threaded work.
    """
    if nodes > 1 and not rendezvous:
        raise ValueError("Several nodes need a rendezvous: the host:port of the first one.")
    options = [f"--nproc-per-node={processes}", f"--nnodes={nodes}", "--rdzv-backend=c10d", "--rdzv-id=dcnfis"]
    options += [f"--rdzv-endpoint={rendezvous or '127.0.0.1:0'}"]
    options += [f"--rdzv-conf=read_timeout={PATIENCE},join_timeout={PATIENCE}"]
    environment = os.environ | {"DCNFIS_RUNS": str(files.runs_folder()), "PYTHONUNBUFFERED": "1"}
    if (rendezvous or "127.0.0.1").startswith(("127.", "localhost")):
        options.append("--local-addr=127.0.0.1")
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    command = [sys.executable, "-m", "torch.distributed.run", *options, *program]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment) as job,
    ):
        try:
            for line in job.stdout or []:
                print(line, end="", flush=True)
        except BaseException:
            job.terminate()  # torchrun passes this on to its processes
            raise
        if job.wait():
            errors.seek(0)
            raise RuntimeError(
                f"torchrun failed. Run again to resume from the last whole epoch.\n{errors.read()[-12000:]}"
            )
