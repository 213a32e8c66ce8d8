"""Applies the rule that names a hang's culprits to dumps of NCCL's flight recorder.

The folder has a NAME.json.gz for each hang, which maps each rank to its dump, and an
expected.json with the ranks into which the faults were injected.
"""

import argparse
import gzip
import json
from pathlib import Path
from typing import Any

from flopsx.combine.ranks.hangs import diagnose
from flopsx.reports.summary.hang import describe_hang
from flopsx.result.parts.hang import Call, GroupState, RankState


def state_of(rank: int, dump: dict[str, Any], finished: dict[str, int]) -> RankState:
    """A dump has only unfinished collectives. `finished` numbers the groups that have none."""
    if not (entries := [each for each in dump.get("entries", ()) if not each["is_p2p"]]):
        return RankState(rank, 180, "silent")
    groups = []
    for name, config in dump["pg_config"].items():
        calls = [
            Call(each["collective_seq_id"], each["profiling_name"].partition(":")[2])
            for each in entries
            if each["process_group"][0] == name
        ]
        reached = calls[0].number if calls else finished.get(name, 0)
        groups.append(GroupState(name, tuple(json.loads(config["ranks"])), reached, tuple(calls)))
    groups.sort(key=lambda each: each.name != entries[0]["process_group"][0])
    return RankState(rank, 180, "device", groups=tuple(groups))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    wrong = 0
    for name, case in json.loads((folder / "expected.json").read_text())["cases"].items():
        dumps = json.loads(gzip.decompress((folder / f"{name}.json.gz").read_bytes()))
        entries = (each for dump in dumps.values() for each in dump.get("entries", ()))
        finished: dict[str, int] = {}
        for each in (each for each in entries if not each["is_p2p"]):
            group, before = each["process_group"][0], each["collective_seq_id"] - 1
            finished[group] = min(before, finished.get(group, before))
        hang = diagnose([state_of(int(rank), dump, finished) for rank, dump in dumps.items()])
        is_right = hang is not None and list(hang.ranks) == case["culprits"]
        wrong += not is_right
        print(f"{name}: {'right' if is_right else 'WRONG'}. {describe_hang(hang) if hang else ''}")
    return wrong


if __name__ == "__main__":
    raise SystemExit(main())
