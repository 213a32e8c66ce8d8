"""Every column of the reports, declared once.

A format names the columns of its layout by their keys, and `layout()` adds each `listed` column
that the profile has. A metric of `Cost` is a column without being named here.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Literal

from flopsx import units
from flopsx.reports.table.rows import Row, row_of
from flopsx.result.cost import COST_METRICS, Cost
from flopsx.result.metrics import METRICS, Metric, Unit, clock_of, is_too_short_for_events, rate_of
from flopsx.result.node import Node, own_memory
from flopsx.result.profile import ProfileData

AT_LEAST = ">"  # marks a time that is a lower bound
_LEAST_HOST_SHARE = 0.05


@dataclass(frozen=True)
class Column:
    """A column of a table. `key` is its name in `--sort`, in a CSV file and in a diff.

    `value` gives a row's figure, or None if it is unknown. A column that is not `per_phase`
    describes the row's modules. A `listed` column appears in every report of a profile that has a
    value for it. `graph` is the title of the column's flame graph, if it has one.
    """

    key: str
    title: str
    unit: Unit | Literal["text"]
    value: Callable[[Row], Any]
    per_phase: bool = True
    listed: bool = False
    graph: str | None = None

    def show(self, value: Any) -> str:
        if self.unit == "text":
            return "n/a" if value is None else str(value)
        return units.duration(value) if self.unit == "seconds" else units.count(value)


def _of_metric(metric: Metric) -> Column:
    return Column(
        metric.name,
        metric.title,
        metric.unit,
        attrgetter(f"cost.{metric.name}"),
        listed=metric.listed,
        graph=metric.title if metric.listed or metric.name == "flops" else None,
    )


def _time(row: Row) -> float | None:
    """Returns the row's measured time, or its predicted time on the meta device."""
    seconds = row.cost.seconds
    return row.cost.predicted_seconds if seconds is None else seconds


def time_source(cost: Cost) -> str:
    is_untimed = cost.seconds is None and cost.predicted_seconds is not None
    return "predicted_seconds" if is_untimed else clock_of(cost)


def is_predicted(profile: ProfileData) -> bool:
    return time_source(profile.total.all_phases) == "predicted_seconds"


def _bytes_per_second(row: Row) -> float | None:
    return rate_of(row.cost.bytes, row.cost)


def _of_memory(key: str, title: str, figure: str, graph: str | None = None) -> Column:
    def value(row: Row) -> int | None:
        sizes = [
            own_memory(node, figure) if row.is_own else getattr(node.memory, figure)
            for node in row.nodes
            if node.memory
        ]
        return sum(filter(None, sizes)) if sizes else None

    return Column(key, title, "bytes", value, per_phase=False, listed=True, graph=graph)


def _of_size(key: str, title: str, unit: Unit = "count") -> Column:
    def value(row: Row) -> int | None:
        if row.params is None:
            return None
        below = [child for node in row.nodes for child in node.children] if row.is_own else []
        size = attrgetter(key)
        return max(0, int(sum(map(size, row.nodes)) - sum(map(size, below))))

    return Column(key, title, unit, value, per_phase=False)


def _output_shapes(row: Row) -> str | None:
    """Returns the output shapes of the row's modules, or "various" if they differ."""
    found = {node.output_shapes for node in row.nodes if node.output_shapes}
    return "various" if len(found) > 1 else units.describe_shapes(found.pop()) if found else None


MEMORY = (
    _of_memory("memory", "memory", "at_peak_bytes", graph="memory"),
    _of_memory("activation_bytes", "activations", "activation_bytes", graph="activations"),
    _of_memory("gradient_bytes", "gradients", "gradient_bytes"),
    _of_memory("optimizer_bytes", "optimizer", "optimizer_bytes"),
)
COLUMNS = {
    column.key: column
    for column in (
        Column("name", "name", "text", attrgetter("name"), per_phase=False),
        Column("detail", "detail", "text", attrgetter("detail"), per_phase=False),
        Column("depth", "depth", "count", attrgetter("depth"), per_phase=False),
        Column("time", "time", "seconds", _time, graph="time"),
        *map(_of_metric, COST_METRICS),
        Column(
            "params", "params", "count", attrgetter("params"), per_phase=False, graph="parameters"
        ),
        Column("calls", "calls", "count", attrgetter("calls"), per_phase=False),
        Column("syncs", "syncs", "count", attrgetter("syncs"), per_phase=False),
        Column("rate", "FLOP/s", "count", attrgetter("cost.flops_per_second")),
        Column("byte_rate", "B/s", "count", _bytes_per_second),
        Column("bound", "bound", "text", attrgetter("bound")),
        *MEMORY,
        Column("output_shapes", "output", "text", _output_shapes, per_phase=False),
        _of_size("trainable_params", "trainable"),
        _of_size("active_params", "active"),
        _of_size("param_bytes", "weights", "bytes"),
    )
}
_WORK = (
    *("flops", "bytes", "seconds", "launch_seconds"),
    *(metric.name for metric in COST_METRICS if metric.listed),
)
SORT_KEYS = (
    *("time", "flops", "macs", "bytes", "params", "calls", "syncs", "name"),
    *(column.key for column in COLUMNS.values() if column.listed),
)


# A column may be named by its key, by its heading, or by a common synonym.
_SPELLINGS = {
    **{column.title.lower(): key for key, column in COLUMNS.items()},
    **dict.fromkeys(("shape", "shapes", "output_shape", "outputs"), "output_shapes"),
    **{"type": "detail", "class": "detail", "parameters": "params", "seconds": "time"},
    **{key: key for key in COLUMNS},
}


def keys_of(names: str | Iterable[str]) -> tuple[str, ...]:
    """Returns the column keys for a list of names, or for one string with commas."""
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(each, str) for each in given):
        raise TypeError(f"columns must be names, such as 'params,macs', not {names!r}")
    words = [word.strip() for each in given for word in each.split(",") if word.strip()]
    keys = [_SPELLINGS.get(re.sub(r"[- ]", "_", word.lower())) for word in words]
    if None in keys or not keys:
        problem = f"no column is named {words[keys.index(None)]!r}" if keys else "no columns"
        raise ValueError(f"{problem}: choose from {', '.join(COLUMNS)}")
    return tuple(dict.fromkeys(filter(None, keys)))


def asked_for(keys: Iterable[str]) -> list[Column]:
    """Returns the columns with these keys, always with the name column first."""
    return [COLUMNS[key] for key in dict.fromkeys(["name", *keys])]


def layout(profile: ProfileData, *keys: str) -> list[Column]:
    """Returns the columns with these keys, then the listed ones. The main time appears once."""
    whole = row_of([profile.total])
    clock = time_source(whole.cost)
    named = {*keys, clock} if "time" in keys else set(keys)
    # Where kernels are too short for events, the wait for the host is what tells modules apart.
    extra = [clock, *["device_wait_seconds"] * is_too_short_for_events(whole.cost)]
    extra += ["host_seconds"] * (device_clock(whole.cost) is not None and _has_host_rows(profile))
    more = [each for each in COLUMNS.values() if each.listed or each.key in extra]
    return [COLUMNS[key] for key in keys] + [
        each for each in more if each.key not in named and each.value(whole) is not None
    ]


def graphs(profile: ProfileData) -> list[Column]:
    """Returns the columns that a flame graph's widths can stand for."""
    time, *others = [each for each in layout(profile, "time", "flops", "params") if each.graph]
    return [replace(time, graph="predicted time") if is_predicted(profile) else time, *others]


def device_clock(cost: Cost) -> Metric | None:
    """Returns the metric that the cost's time comes from, or None if that is host time."""
    clock = clock_of(cost)
    return None if clock == "host_seconds" else METRICS[clock]


def _has_host_rows(profile: ProfileData) -> bool:
    """Whether a module or a region, such as one around loading, spent long without the GPU."""
    costs = (node.all_phases for node in (*profile.modules, *profile.regions))
    seconds = (cost.host_seconds or 0.0 for cost in costs if device_clock(cost) is None)
    return max(seconds, default=0.0) > _LEAST_HOST_SHARE * (profile.wall_seconds or 0.0)


def on_one_clock(column: Column, total: Node) -> Column:
    """Keeps a time and its rates to the profile's clock, so that none of them is the host's."""
    clock = time_source(total.all_phases)
    if clock == "host_seconds" or column.key not in ("time", "rate", "byte_rate"):
        return column
    time = COLUMNS[clock].value
    if column.key == "time":
        return replace(column, title=METRICS[clock].title, value=time)
    return replace(column, value=lambda row: None if time(row) is None else column.value(row))


def as_lower_bound(column: Column) -> Column:
    """Marks the heading of the FLOP rate, for a table that has no summary to say "at least"."""
    return replace(column, title=f"≥{column.title}") if column.key == "rate" else column


def has_work(cost: Cost) -> bool:
    return any(getattr(cost, name) for name in _WORK)
