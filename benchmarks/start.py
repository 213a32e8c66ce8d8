"""How much later a Python process that runs no model starts under `flopsx run`."""

import os
import statistics
import subprocess
import sys
import time

PROGRAMS = {"pass": 200, "import torch": 20}  # and their numbers of pairs


def seconds_of(program: str, variables: dict[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)
    return time.perf_counter() - began


def main() -> None:
    if "FLOPSX_JOB" not in os.environ:
        os.execv(sys.executable, [sys.executable, "-m", "flopsx", "run", "-m", __spec__.name])
    plain = os.environ | {"PYTHONPATH": os.environ["PYTHONPATH"].partition(os.pathsep)[2]}
    for program, count in PROGRAMS.items():
        pairs = [[seconds_of(program, x) for x in (plain, dict(os.environ))] for _ in range(count)]
        delay = statistics.median(watched - alone for alone, watched in pairs)
        ratio = statistics.median(watched / alone for alone, watched in pairs)
        print(f"{program}: {delay * 1e3:+.1f} ms, {ratio:.3f} times as long")


if __name__ == "__main__":
    main()
