"""Start torchrun from a notebook. Forking the kernel instead hangs once it has run threaded work."""

import os
import subprocess
import sys
import tempfile

from .. import checks, files

PATIENCE = 3600  # seconds for the other hosts, which may still be checking their images; torchrun would wait 60


def launch(program: list[str], processes: int, nodes: int = 1, rendezvous: str | None = None) -> None:
    """Run `python *program` in `processes` on this host, relay what it prints, and raise if it fails."""
    checks.within("processes", processes, 1, whole=True)
    checks.within("nodes", nodes, 1, whole=True)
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
