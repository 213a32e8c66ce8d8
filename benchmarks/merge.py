"""Time and memory for `flopsx merge` on 1,024 ranks of a model of 1,000 modules.

One training step of a Llama is profiled for real. Each rank's file is that profile with all its
times scattered, and one rank is made slow in one module, which the merge must find.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import flopsx
from flopsx.launch.handover import Handover, Status
from flopsx.result.ranks import Rank
from flopsx.storage.document import dumps

MOST_SECONDS = 20
MOST_BYTES = 1e9
SLOW_MODULE = "model.layers.40.mlp.up_proj"
TOKENS = 8


def save_one_step(path: Path) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=77, vocab_size=512, **sizes))
    ids = torch.zeros(1, TOKENS, dtype=torch.long)
    flopsx.measure(model, ids, {"labels": ids}, backward=True).save(path)


def write_ranks(
    profile: flopsx.Profile, folder: Path, ranks: int, slow: int, uneven: bool
) -> list[Path]:
    one = json.loads(dumps(replace(profile, rank=Rank(0, ranks, "benchmark"))))
    scatter = random.Random(0).uniform

    def scattered(table: dict[str, list[Any]]) -> dict[str, list[Any]]:
        times = (name for name in table if name.endswith("host_seconds"))
        return table | {name: [each * scatter(0.9, 1) for each in table[name]] for name in times}

    paths = [folder / f"p.rank{rank}.json" for rank in range(ranks)]
    for rank, path in enumerate(paths):
        nodes, ops = scattered(one["nodes"]), scattered(one["ops"])
        delay = one["wall_seconds"] * (rank == slow)
        nodes["own.forward.host_seconds"][nodes["name"].index(SLOW_MODULE)] += delay
        if uneven:
            ops["shapes"] = [
                [[rank + TOKENS, *shapes[0][1:]], *shapes[1:]]
                if shapes and shapes[0][:1] == [TOKENS]
                else shapes
                for shapes in ops["shapes"]
            ]
        document = one | {"nodes": nodes, "ops": ops, "wall_seconds": one["wall_seconds"] + delay}
        document["rank"] = Rank(rank, ranks, "benchmark")
        path.write_text(json.dumps(document, separators=(",", ":")))
    return paths


def hand_over(folder: Path, ranks: int) -> None:
    """Stands in for the agents of a job under `flopsx run`."""
    handover, now = Handover(os.environ["FLOPSX_JOB"]), time.time()
    for rank in range(ranks):
        pid = 2**30 + rank  # no process has it
        os.link(folder / f"p.rank{rank}.json", handover.profile_of(pid))
        handover.write_status(Status(pid, now, now, now, True, Rank(rank, ranks, "benchmark")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--uneven", action="store_true", help="give each rank shapes of its own")
    parser.add_argument("--one-step", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--launcher", action="store_true", help="let `flopsx run` merge the files")
    parser.add_argument("--hand-over", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.hand_over:
        return hand_over(options.hand_over, options.ranks)
    if options.one_step:
        return save_one_step(options.one_step)
    slow = options.ranks * 2 // 3
    with tempfile.TemporaryDirectory() as name:
        one, job = Path(name, "one.json"), Path(name, "job.json")
        # In a child, since the merge's peak memory would start from this process's own.
        subprocess.run([sys.executable, "-m", "benchmarks.merge", "--one-step", one], check=True)
        profile = flopsx.load(one)
        paths = write_ranks(profile, Path(name), options.ranks, slow, options.uneven)
        print(
            f"{len(paths):,} ranks, each of {len(profile.modules):,} modules and "
            f"{len(profile.ops):,} op rows; {sum(p.stat().st_size for p in paths) / 1e9:.2f} GB",
            flush=True,
        )
        command = [sys.executable, "-m", "flopsx", "merge", "-o", str(job), *map(str, paths)]
        if options.launcher:
            agents = ["-m", "benchmarks.merge", "--hand-over", name, f"--ranks={options.ranks}"]
            command = [sys.executable, "-m", "flopsx", "run", "-q", "-o", str(job), *agents]
        started = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        seconds, peak = time.perf_counter() - started, usage.ru_maxrss * 1024
        if status:
            sys.exit("the merge failed")
        merged = flopsx.load(job)

    print(f"merged in {seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU time)")
    print(f"peak memory: {peak / 1e6:.0f} MB")
    stragglers = [(each.rank, each.module) for each in merged.job.stragglers] if merged.job else []
    macs = options.ranks * (profile.total.all_phases.macs or 0)
    if stragglers != [(slow, SLOW_MODULE)] or merged.total.all_phases.macs != macs:
        sys.exit(f"the merged profile is wrong; its stragglers are {stragglers}")
    if seconds > MOST_SECONDS or peak > MOST_BYTES:
        sys.exit(f"over the limit of {MOST_SECONDS} s and {MOST_BYTES / 1e9:.0f} GB")


if __name__ == "__main__":
    main()
