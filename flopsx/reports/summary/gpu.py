"""What kernel records tell of the GPU as a whole."""

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.reports.table.folding import common_name
from flopsx.reports.table.rows import label_of
from flopsx.result.node import Node
from flopsx.units import block_pattern


def occupancy(profile: Analyzed) -> list[str]:
    """One line, or none without kernel records that cover all the steps."""
    busy, wall = profile.total.all_phases.busy_seconds, profile.analysis.usage.seconds
    if (
        busy is None
        or not wall
        or any(each.kind == "kernel records ended" for each in profile.caveats)
    ):
        return []
    whole = max(busy, wall * max(1, profile.environment.device_count))
    line = (
        f"The GPU was busy for {units.duration(busy)} ({busy / whole:.0%}) and idle for "
        f"{units.duration(whole - busy)}."
    )
    alike: dict[tuple[str | None, str], list[Node]] = {(None, ""): [profile.total]}
    for node in profile.modules:
        alike.setdefault((block_pattern(node.name), node.type), []).append(node)
    waits = {
        key: sum(node.own.all_phases.device_wait_seconds for node in nodes)
        for key, nodes in alike.items()
    }
    worst = max(waits, key=waits.__getitem__)
    if waits[worst]:
        name = worst[0] and common_name(node.name for node in alike[worst])
        line += (
            f" It waited {units.duration(sum(waits.values()))} for the host, most of all for the "
            f"code of {label_of(name)}: {units.duration(waits[worst])}."
        )
    return [line]
