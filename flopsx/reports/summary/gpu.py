"""The sentence about how busy the GPU was, from kernel records."""

from flopsx import units
from flopsx.analysis.op_groups import grouped
from flopsx.analysis.summary import Analyzed
from flopsx.reports.table.folding import common_name
from flopsx.reports.table.rows import label_of


def occupancy(profile: Analyzed) -> list[str]:
    """Returns one line, or none unless kernel records cover all the steps."""
    busy, wall = profile.total.all_phases.busy_seconds, profile.analysis.usage.seconds
    is_partial = any(each.kind == "kernel records ended" for each in profile.caveats)
    if busy is None or not wall or is_partial:
        return []
    whole = max(busy, wall * max(1, profile.environment.device_count))
    line = (
        f"The GPU was busy for {units.duration(busy)} ({busy / whole:.0%}) and idle for "
        f"{units.duration(whole - busy)}."
    )
    alike = grouped(profile.modules, lambda node: (units.block_pattern(node.name), node.type))
    groups = [[profile.total], *alike.values()]
    waits = [sum(node.own.all_phases.device_wait_seconds for node in nodes) for nodes in groups]
    if worst := max(waits):
        index = waits.index(worst)
        name = common_name(node.name for node in groups[index]) if index else None
        line += (
            f" It waited {units.duration(sum(waits))} for the host, most of all for the "
            f"code of {label_of(name)}: {units.duration(worst)}."
        )
    return [line]
