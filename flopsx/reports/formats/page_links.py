"""Finds the rows of the page that findings and slow steps link to."""

import re
from typing import Any

from flopsx import units
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.summary import Analyzed
from flopsx.reports.formats.page_data import nodes_of
from flopsx.reports.table.rows import OUTSIDE, label_of
from flopsx.units import describe_shapes, where

Target = dict[str, Any]

# A finding without a module links to the row for work outside any module if it has such a kind.
_OUTSIDE_KINDS = (
    "outside",
    "optimizer",
    "loading",
    "communication",
    "straggler",
    "out of memory",
    "growth",
)


def target_of(profile: Analyzed, finding: Finding) -> Target | None:
    if finding.kind == "spread" and finding.type:
        nodes = [n for n, node in enumerate(profile.modules, 1) if node.type == finding.type]
        return _target(finding.type, f"×{len(nodes)}", nodes=nodes, isOwn=True, by="class")
    if finding.op and (found := _ops(profile, finding)):
        return found
    if finding.region is not None:
        for number, node in enumerate(profile.regions, 1 + len(profile.modules)):
            if node.name == finding.region:
                return _target(node.name, node.type, nodes=[number])
    if finding.kind == "optimizer state" and profile.modules:
        return module_target(profile, profile.modules[0].name)
    if finding.module is None:
        return _target(OUTSIDE, nodes=[0], isOwn=True) if finding.kind in _OUTSIDE_KINDS else None
    target = module_target(profile, finding.module)
    return target and target | {"phase": finding.phase}


def module_target(profile: Analyzed, module: str) -> Target | None:
    if not (numbers := _numbers(profile, module)):
        return None
    first = nodes_of(profile)[numbers[0]]
    return _target(label_of(module) if module else first.type, first.type, nodes=numbers)


def _numbers(profile: Analyzed, module: str) -> list[int]:
    """Returns the page's number for the named module, or the numbers of the blocks of a pattern."""
    pattern = re.compile(r"[0-9]+".join(map(re.escape, module.split("*"))))
    names = list(enumerate((node.name for node in profile.modules), 1))
    named = [number for number, name in names if name == module]
    return named or [number for number, name in names if pattern.fullmatch(name)]


def _ops(profile: Analyzed, finding: Finding) -> Target | None:
    is_spread = finding.kind == "spread"
    modules: set[str | None] = {None}
    if finding.module is not None:
        modules = {profile.modules[n - 1].name for n in _numbers(profile, finding.module)}
    ops = [
        number
        for number, op in enumerate(profile.ops)
        if op.name == finding.op
        and finding.phase in (None, op.phase)
        and (is_spread or (op.module in modules and finding.shapes in (None, op.shapes)))
    ]
    if not ops:
        return None
    if is_spread:
        return _target(f"{finding.op}", ops=ops, by="op")
    shapes = describe_shapes(finding.shapes or ())
    detail = f"{shapes} {finding.phase or ''}".strip()
    return _target(f"{finding.op} {where(finding.module)}", detail, ops=ops)


def _target(name: str, detail: str = "", **fields: Any) -> Target:
    return {"name": units.printable(name), "detail": units.printable(detail), "by": "tree"} | fields
