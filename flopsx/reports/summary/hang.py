"""The sentences about a hang, which open its report."""

from collections.abc import Sequence

from flopsx import units
from flopsx.result.parts.hang import Hang
from flopsx.result.ranks import describe_ranks

# What the culprit does, for one rank and for several.
_CAUSES = {
    "died": ("died", "died"),
    "exited": ("has exited", "have exited"),
    "silent": ("does not answer", "do not answer"),
    "loading": ("is stuck in its data loader", "are stuck in their data loaders"),
    "device": ("has a stuck GPU stream", "have stuck GPU streams"),
}
_STUCK, _LATE = ("is stuck", "are stuck"), ("never arrived, and is", "never arrived")
_SILENT = "A silent process is stopped or gone, or in native code that holds Python's global lock."


def describe_hang(hang: Hang) -> str:
    lasted = f"No progress for {units.describe_seconds(hang.seconds)}."
    waiting, where = hang.waiting_ranks, _place(hang)
    group = f" of group {hang.group}" if hang.group else ""
    if hang.cause == "unknown":
        who = _wait(waiting) if waiting else "the process waits"
        advice = (
            "If there are other ranks, `flopsx merge --partial` on all files names the culprit."
        )
        return f"Hang: {who} in a collective{where}. {lasted} {advice}"
    if hang.cause == "mismatch":
        sides = ", but ".join(f"{describe_ranks(r)} called {call}" for call, r in hang.mismatch)
        place = f" Rank {hang.rank} is{where}." if where else ""
        return f"Hang: ranks called different collectives{group}: {sides}.{place} {lasted}"
    who = describe_ranks(hang.ranks) if hang.ranks else "the program"
    verb = _CAUSES.get(hang.cause, _LATE if hang.collective and where else _STUCK)[
        len(hang.ranks) > 1
    ]
    sentences = [f"Hang: {who} {verb}{where if len(hang.ranks) < 2 else ''}."]
    if where and len(hang.ranks) > 1:
        sentences.append(f"Rank {hang.rank} is{where}.")
    direct = hang.in_collective or waiting
    if direct:
        within = f" in {hang.collective}{group}" if hang.collective else ""
        sentences.append(f"{_wait(direct).capitalize()}{within}.")
    if others := sorted(set(waiting) - set(direct)):
        sentences.append(f"{_wait(others).capitalize()} in other groups.")
    return " ".join([*sentences, lasted, *[_SILENT] * (hang.cause == "silent")])


def _wait(ranks: Sequence[int]) -> str:
    return f"{describe_ranks(ranks)} {'wait' if len(ranks) > 1 else 'waits'}"


def _place(hang: Hang) -> str:
    parts = [f"in {hang.op}"] if hang.op else []
    if hang.module is not None:
        parts.append(units.where(hang.module) + (f" ({hang.phase})" if hang.phase else ""))
    elif hang.phase:
        parts.append(f"in the {hang.phase} phase")
    if hang.file:
        parts.append(f"at {hang.file}:{hang.line}")
    return "".join(f" {part}" for part in parts)
