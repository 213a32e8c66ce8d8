"""Runs a job on two CPU ranks, which talk over loopback only.

A job is a module whose `__main__` block calls `serve(function)`. A test calls `launch()`, and
gets what the function returned on each rank.
"""

import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
_RANKS = 2


def torchrun(*arguments):
    """Returns the exit status, and all that was printed."""
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={_RANKS}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("--rdzv-conf=is_host=1", *map(str, arguments)),
    ]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=300)
        except subprocess.TimeoutExpired:
            job.send_signal(signal.SIGTERM)  # unlike a kill, torchrun passes it to the ranks
            raise AssertionError(f"the job hung:\n{job.communicate()[0]}") from None
    return job.returncode, output


def launch(module, folder):
    """The job finds its folder in sys.argv[1]."""
    status, output = torchrun("-m", module, folder)
    assert status == 0, output
    return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(_RANKS)]


def serve(function):
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(function()))
    # A model in a cycle would keep gloo's threads, which abort if they need Python as it exits.
    gc.collect()
