"""Packs a profile for the page, whose scripts add up the rows of any view from its parts."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from flopsx import units
from flopsx.analysis.op_groups import describe_ops, like_ops
from flopsx.analysis.roofline import BOUNDS
from flopsx.analysis.summary import Analyzed
from flopsx.reports.summary.remarks import peaks_used
from flopsx.reports.table import columns
from flopsx.reports.table.columns import COLUMNS, Column, has_work, layout
from flopsx.reports.table.folding import child_groups, number_builds, short_name
from flopsx.reports.table.rows import OUTSIDE, Row, cost_of, inputs_of, row_of
from flopsx.reports.table.view import View
from flopsx.result.cost import PHASES, Cost
from flopsx.result.grouping import grouped, sum_by_key
from flopsx.result.metrics import MOST_LAUNCH_SHARE, is_too_short_for_events
from flopsx.result.node import Node
from flopsx.result.op import Op

ALL_PHASES = "all phases"
SHARED = "~"

_KEYS = ("name", "params", "calls", "macs", "flops", "bytes", "time", "rate", "bound")
# profile.js computes these columns itself.
_DERIVED = ("name", "detail", "depth", "time", "rate", "byte_rate", "bound")


class _Numbering(dict[Any, int]):
    """Numbers each new key, so that names and counts that repeat are written only once."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]


def nodes_of(profile: Analyzed) -> list[Node]:
    """Returns all nodes, in the order in which the page numbers them."""
    return [profile.total, *profile.modules, *profile.regions]


def _phase_choices(profile: Analyzed, view: View) -> dict[str, tuple[str, ...]]:
    busy = [phase for phase in PHASES if has_work(getattr(profile.total, phase))]
    choices = {ALL_PHASES: PHASES, **{phase: (phase,) for phase in busy}}
    return choices | {_phase_choice(view): view.summed_phases}


def pack(profile: Analyzed, view: View) -> dict[str, Any]:
    whole = row_of([profile.total])
    shown = _shown_columns(profile, view, whole)
    sizes = [each for each in columns.graphs(profile) if each.value(whole)] or [COLUMNS["time"]]
    sort = "time" if view.sort == columns.time_source(whole.cost) else view.sort
    waits = [COLUMNS["device_wait_seconds"]] * is_too_short_for_events(whole.cost)
    needed = [*layout(profile, *_KEYS), *shown, *waits, COLUMNS[sort or "time"]]
    packed = list({each.key: each for each in [*shown, *needed]}.values())
    packer = _Packer(profile, [each for each in packed if each.key not in _DERIVED])
    nodes, ops = list(packer.nodes()), list(packer.ops())
    deepest = max((each.name.count(".") + 1 for each in profile.modules), default=0)
    peaks = profile.analysis.peaks
    return {
        "start": {
            "by": "tree" if view.by == "line" else view.by,
            "phase": _phase_choice(view),
            "depth": view.depth,
            "search": view.name or "",
            "all": view.min_share == 0 and not view.fold,
            "sort": sort,
            "reversed": False,
            "order": "time",
            "size": next((each for each in sizes if each.key == sort), sizes[0]).key,
        },
        # These two settings apply while the page's "All rows" is off.
        "fold": view.fold or view.min_share == 0,
        "leastShare": view.min_share or (0 if view.min_share == 0 and view.fold else None),
        "depths": sorted({*range(deepest), view.depth or 0}),
        "allPhases": ALL_PHASES,
        "phaseChoices": _phase_choices(profile, view),
        "phases": PHASES,
        "columns": [
            {
                "key": each.key,
                "title": columns.on_one_clock(each, profile.total).title,
                "unit": each.unit,
                "perPhase": each.per_phase,
                "isShown": each in shown,
            }
            for each in packed
        ],
        "largeBy": [each.key for each in (*sizes, *waits)],
        "graphs": [{"key": each.key, "title": each.graph} for each in sizes],
        "work": ["flops", "bytes", "time", *(each.key for each in packer.costs if each.listed)],
        "isPredicted": columns.is_predicted(profile),
        "clock": packer.clock,
        "mostHidden": MOST_LAUNCH_SHARE,
        "atLeast": columns.AT_LEAST,
        "costs": [each.key for each in packer.costs],
        "figures": [each.key for each in packer.figures],
        "bounds": BOUNDS,
        "sharedMark": SHARED,
        "nodes": nodes,
        "regions": len(profile.regions),
        "folds": dict(_folds(profile)),
        "ops": ops,
        "waits": _waits(profile, packer.clock),
        "opKinds": [_describe_kind(profile, op) for op in packer.kinds],
        "strings": list(map(units.printable, packer.strings)),
        "vectors": list(packer.vectors),
        "roofline": {
            "peaks": list(peaks_used(profile).items()),
            "bandwidth": peaks.bandwidth if peaks else None,
        },
    }


def _waits(profile: Analyzed, clock: str) -> dict[int, dict[str, float]]:
    """Returns the seconds that collectives add to each node's own time, by phase."""
    numbers = {None: 0} | {node.name: number for number, node in enumerate(profile.modules, 1)}
    # With kernel records, the collectives' kernels are among the ops.
    rows = profile.collectives if clock in ("host_seconds", "device_seconds") else ()
    return {
        numbers.get(module, 0): sum_by_key((n.phase, getattr(n, clock) or 0.0) for n in own)
        for module, own in grouped(rows, lambda row: row.module).items()
    }


def _phase_choice(view: View) -> str:
    return " + ".join(view.summed_phases) if view.phases else ALL_PHASES


def _shown_columns(profile: Analyzed, view: View, whole: Row) -> list[Column]:
    """Returns the requested columns, or else the usual ones that are not empty."""
    if view.columns:
        return [
            each for each in columns.asked_for(view.columns) if each.key not in ("detail", "depth")
        ]
    roofline = profile.analysis.roofline
    nodes = (profile.total, *profile.modules)
    is_bound = any(any(roofline.split(node, phase, True)[1:]) for node in nodes for phase in PHASES)
    known = whole._replace(bound="any" if is_bound else None)
    return [
        each
        for each in layout(profile, *_KEYS)
        if each.value(known) is not None and (each.value(known) or not each.listed)
    ]


class _Packer:
    """Packs nodes and ops as lists of indices into `strings`, `vectors` and `kinds`.

    A vector holds either one phase's `costs` and then the seconds of each bound, or the `figures`
    that do not depend on a phase.
    """

    def __init__(self, profile: Analyzed, wanted: Sequence[Column]) -> None:
        self._profile = profile
        self._roofline = profile.analysis.roofline
        self._numbers = {id(node): number for number, node in enumerate(nodes_of(profile))}
        self.strings, self.vectors, self.kinds = _Numbering(), _Numbering(), _Numbering()
        whole = profile.total.all_phases
        self.clock = columns.time_source(whole)
        times = [self.clock, *["launch_seconds"] * (whole.launch_seconds is not None)]
        per_phase = [*(each for each in wanted if each.per_phase), *map(COLUMNS.get, times)]
        self.costs = list({each.key: each for each in per_phase if each}.values())
        self.figures = [each for each in wanted if not each.per_phase]
        self._known_costs: dict[tuple[Cost, tuple[float, ...]], int] = {}

    def nodes(self) -> Iterator[list[Any]]:
        """Yields each node's parent, name, type and label, then its whole and own vectors."""
        profile, total = self._profile, self._profile.total
        parents = {id(child): node for node in (total, *profile.modules) for child in node.children}
        for node in nodes_of(profile):
            parent = parents.get(id(node))
            is_region = parent is None and node is not total
            vectors = [self._figures(node, is_own, is_region) for is_own in (False, True)]
            vectors += [
                self._costs(getattr(part, phase), self._roofline.split(node, phase, is_own))
                for phase in PHASES
                for part, is_own in ((node, False), (node.own, True))
            ]
            label = short_name(node, parent) if parent and parent is not total else node.name
            names = (OUTSIDE, "", "") if node is total else (node.name, node.type, label)
            number = self._numbers[id(parent)] if parent else None
            yield [number, *(self.strings[each] for each in names), *vectors]

    def ops(self) -> Iterator[list[Any]]:
        """Yields each op's node, kind, roofline point, calls, costs and roofline time."""
        profile, roofline = self._profile, self._roofline
        numbers = {None: 0} | {node.name: self._numbers[id(node)] for node in profile.modules}
        points: dict[int, int] = {}
        for ops in like_ops(profile.ops):
            points |= dict.fromkeys(map(id, ops), self.strings[describe_ops(ops)])
        kept = {"name", "phase", "dtype", "device", "shapes", "accuracy"}
        blank: dict[str, Any] = dict.fromkeys(set(Op._fields) - kept)
        for op in profile.ops:
            kind = self.kinds[op._replace(**blank)]
            costs = self._costs(cost_of(op), roofline.op_seconds_by_bound(op))
            least = _short(roofline.least_seconds(op) or 0)
            yield [numbers[op.module], kind, points[id(op)], op.calls, costs, least]

    def _figures(self, node: Node, is_own: bool, is_region: bool) -> int:
        row = row_of([node], PHASES[:1], is_own)
        if is_region:
            row = row._replace(params=None)
        elif is_own and node is self._profile.total:
            row = row._replace(params=None, calls=None)
        return self._vector(each.value(row) for each in self.figures)

    def _costs(self, cost: Cost, split: Sequence[float]) -> int:
        key = (cost, tuple(split))
        if (number := self._known_costs.get(key)) is None:
            row = Row("", "", None, None, cost, None)
            number = self._vector([*(each.value(row) for each in self.costs), *split])
            self._known_costs[key] = number
        return number

    def _vector(self, values: Iterable[Any]) -> int:
        return self.vectors[tuple(map(_short, values))]


def _short(value: Any) -> Any:
    return (float(f"{value:.7g}") or 0) if isinstance(value, float) else value


def _folds(profile: Analyzed) -> Iterator[tuple[int, list[tuple[str, list[int]]]]]:
    """Yields the number of each module whose children fold, with the rows' labels and children."""
    builds = number_builds(profile.total)
    for number, node in enumerate(profile.modules, 1):
        if len(groups := child_groups([node], builds)) < len(node.children):
            places = {id(child): place for place, child in enumerate(node.children)}
            rows = [(label, [places[id(child)] for child in some]) for label, some in groups]
            yield number, [(units.printable(label), some) for label, some in rows]


def _describe_kind(profile: Analyzed, op: Op) -> dict[str, Any]:
    is_on_device = profile.analysis.roofline.is_on_device(op)
    shape = inputs_of(op)
    details = [
        shape,
        op.phase,
        "" if is_on_device else f"on {op.device}",
        "" if op.accuracy == "exact" else op.accuracy,
    ]
    return {
        "name": units.printable(op.name),
        "shape": units.printable(shape),
        "detail": units.printable(" ".join(filter(None, details))),
        "phase": op.phase,
        "isOnDevice": is_on_device,
        "isUncounted": op.accuracy == "uncounted",
    }
