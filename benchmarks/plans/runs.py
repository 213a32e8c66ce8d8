"""Reads measured jobs, and gives each the options of `flopsx model` that describe it."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.plans.kernels import Row, read
from flopsx.facade import Profile
from flopsx.planning.planner import runner_for
from flopsx.planning.request import MASTER, Request, check
from flopsx.planning.runner import Runner, as_user_error

PLAYBOOK = "playbook"
SOURCES = ("llm-foundry", "torchtitan", "torchtune", PLAYBOOK)
# The few constants of a whole step were chosen on these models' runs. All others are held out.
FITTED = ("mpt-125m", "mpt-760m", "mpt-3b", "mpt-13b", "mpt-70b", "nanotron-1.34b")
_DTYPES = {"mixed": "mixed", "bf16": "bfloat16", "bf16-master": MASTER}
_CARDS = {"H100 96GB HBM2e 500W": "H100 SXM,bandwidth=2.4T,memory=96GiB"}
_WITHOUT_OPTION = ("offload", "inside backward", "not packed", "async TP", "splits further")


class Run(NamedTuple):
    source: str
    row: Row
    request: Request

    @property
    def card(self) -> str:
        return _CARDS.get(self.row["card"], self.row["card"])

    @property
    def is_held_out(self) -> bool:
        return self.row["model"] not in FITTED


def runs(folder: Path, source: str) -> Iterator[Run]:
    """Leaves out jobs with selective or unknown checkpointing, 8-bit products or offloading."""
    for row in read(folder / "runs" / f"{source}.csv"):
        is_plain = not any(words in (row["note"] or "") for words in _WITHOUT_OPTION)
        if not (
            is_plain and row["checkpointing"] in ("none", "full") and row["precision"] in _DTYPES
        ):
            continue
        request = Request(
            str(folder / "runs" / "configs" / row["model"]),
            batch=row["micro_batch"],
            seq=row["seq"],
            train=True,
            dtype=_DTYPES[row["precision"]],
            optimizer="adamw",
            checkpoint=row["checkpointing"] == "full",
            shard=row["sharding"] if row["gpus"] > 1 else None,
            accumulate=row["grad_accum"],
            sequence_parallel=row["tp"] > 1,
            # MPT's trainer has a loss kernel that keeps no float32 logits.
            fused_loss=source == "llm-foundry" or "chunked loss" in (row["note"] or ""),
            compile=bool(row["compiled"]),
            **{name: row[name] for name in ("gpus", "tp", "pp", "cp")},
        )
        yield Run(source, row, request)


def planned(run: Run) -> Profile:
    """Raises ValueError for a job that is refused."""
    check(run.request)
    with as_user_error("planning"):
        return runner_of(run).run(run.request)


def runner_of(run: Run) -> Runner:
    return _runner(run.request.name, run.row["seq"])


@cache
def _runner(name: str, seq: int) -> Runner:
    """All these jobs used FlashAttention, and MPT has a position for each token."""
    config = json.loads(Path(name, "config.json").read_bytes())
    config["attn_implementation"] = "flash_attention_2"
    config |= {"n_positions": seq} if "n_positions" in config else {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return runner_for(Request(folder), lambda doing: contextlib.nullcontext())
