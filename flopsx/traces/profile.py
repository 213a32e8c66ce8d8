"""Reads a trace, and makes a profile of it."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flopsx import units
from flopsx.garbage import gc_paused
from flopsx.reports.formats.progress import progress
from flopsx.result.caveat import HIDDEN_WORK, Caveat, Kind
from flopsx.result.environment import Environment, Trace
from flopsx.result.parts.lines import summed_lines
from flopsx.result.profile import ProfileData
from flopsx.result.ranks import Lifetime, Rank
from flopsx.result.steps import RunTimes
from flopsx.storage.source import Source
from flopsx.traces import device as devices
from flopsx.traces.counts.counting import Counting
from flopsx.traces.host.nesting import nest
from flopsx.traces.host.sweep import Host, Sweep
from flopsx.traces.lines import lines_of
from flopsx.traces.reading.document import Distributed, Document, Header
from flopsx.traces.reading.events import Collector, Events
from flopsx.traces.reading.labels import Role, is_compiled_call
from flopsx.traces.steps import step_fields
from flopsx.traces.tables import Tables, seconds

_LACKS = Kind("trace options", "The trace has no {subject}.")
_NO_TORCH = Kind("no torch", "Nothing is counted, since that needs torch: {subject}")
_COMPILED = Kind(
    HIDDEN_WORK,
    "Within a graph that torch.compile made, a trace has no modules, and fused kernels have no "
    "counts. A live profile has both.",
)
_UNLINKED = Kind(
    "forgotten nodes",
    "Backward nodes whose forward is not in the trace are counted outside any module: {count:,}.",
)
_NO_VALUES = Kind(
    "no values",
    "The trace has no values of arguments, as before torch 2.1. Counts assume the defaults, and "
    "take a convolution's output size from its backward op.",
)


def read_trace(source: Source) -> ProfileData:
    """Raises ValueError, with the cause, for a file that is not a whole trace."""
    try:
        with gc_paused(), progress(f"reading {source.name}") as advance:
            return _read(source, advance)
    except OverflowError:
        raise ValueError(f"{source.name} is damaged: a time or an id is out of range") from None
    except MemoryError:
        raise ValueError(f"{source.name} is too large for the memory that is left") from None


def _read(source: Source, advance: Callable[[float], None]) -> ProfileData:
    document, collector = Document(source), Collector()
    for decoded in document:
        collector.add(decoded)
        advance(0.55 * source.position / max(1, source.expected_bytes))
    events, header = collector.events, document.header
    del collector
    if isinstance(header.other, dict) and header.other.get("exporter") == "flopsx":
        raise ValueError(
            f"{source.name} is a timeline that flopsx exported for a viewer, and not a profile or "
            "a torch.profiler trace. Save the profile under a name that does not end in .trace.json"
        )
    if not (events.host or events.work):
        raise ValueError(
            f"{source.name} has no ops or kernels of torch.profiler: it is empty, or it is the "
            "trace of another tool"
        )
    nested = nest(events, lambda share: advance(0.55 + 0.15 * share))
    counting = Counting(events)
    host = Sweep(events, counting).run(nested, lambda share: advance(0.7 + 0.25 * share))
    start, end = _span(events, host)
    lines = lines_of(events, host.ledger)
    del nested, events.host[:], events.python[:]  # their memory is needed for the device's work
    device = devices.charge(events, host, start, end)
    tables = Tables(host.ledger, counting, events.device_type if events.work else None)
    total, job = tables.total(), header.distributed or Distributed()
    data, compiling = (sum(b - a for a, b in each) / 1e9 for each in (host.loading, host.compiling))
    wall = max(0.0, seconds(end - start) - compiling)
    run = RunTimes(max(0.0, wall - data), data, 0.0, 0.0, compiling, 0.0)
    named = (line._replace(module=tables.name_of_module(module)) for module, line in lines)
    ops = tables.ops()
    trains = not ops or any(op.phase != "forward" for op in ops)
    return ProfileData(
        total=total,
        regions=tables.regions(),
        ops=ops,
        unused_parameters=(),
        steps=len(host.steps) or 1,
        wall_seconds=wall,
        dropped_timings=0,
        environment=_environment(events, header, host, tables),
        collectives=tables.collectives(job.world_size if job.pg_count == 1 else None),
        caveats=tuple(_caveats(events, header, host, counting)),
        lines=summed_lines(named) if events.has_stacks else None,
        run=run if trains else run.as_inference(),
        trace=Trace(
            device.kernels,
            seconds(device.kernel_time),
            device.copies,
            seconds(device.copy_time),
            backlog_seconds=seconds((device.backlog_end or start) - start),
            backlog_busy_seconds=seconds(device.backlog_busy),
            has_steps=bool(host.steps),
            has_stacks=events.has_stacks,
        ),
        **step_fields(host, device, tables, total.all_phases.macs or 0),
        **_rank_fields(events, header, start, end),
    )


def _span(events: Events, host: Host) -> tuple[int, int]:
    """Returns the first and last moment. It also drops a last step in which nothing ran."""
    ends: Sequence[int] = events.host[1::6]
    if len(host.steps) > 1 and host.last_work is not None and host.last_work < host.steps[-1][0]:
        limit = host.steps.pop()[0]
        ends = [end for end in ends if end <= limit]
    start = min(min(events.host[0::6], default=1 << 63), min(events.work[0::5], default=1 << 63))
    return start, max(max(ends, default=start), max(events.work[1::5], default=start))


def _environment(events: Events, header: Header, host: Host, tables: Tables) -> Environment:
    if not events.work:
        return Environment("cpu" if not host.has_autograd_threads else None)
    used = [each for each in header.devices if each.id in events.devices] or header.devices
    # A process can touch a device that it does not work on.
    shares = Counter(events.work[2::5]).values()
    runtime = None
    if type(version := header.hip_version) is int:
        runtime = f"ROCm {version // 10**7}.{version // 10**5 % 100}"
    elif type(version := header.cuda_version) is int:
        runtime = f"CUDA {version // 1000}.{version // 10 % 100}"
    return Environment(
        device_type=events.device_type,
        device_name=" + ".join(sorted({each.name for each in used if each.name})) or None,
        device_count=sum(100 * each >= max(shares) for each in shares),
        tf32_matmul=tables.used_tf32(is_convolution=False),
        tf32_convolution=tables.used_tf32(is_convolution=True),
        runtime_version=runtime,
    )


def _rank_fields(events: Events, header: Header, start: int, end: int) -> dict[str, Any]:
    job = header.distributed
    if not job or job.rank is None or not 0 <= job.rank < (job.world_size or 0):
        return {}
    origin = header.base_nanoseconds / 1e9 + (events.origin or 0.0) / 1e6
    job_id = hashlib.sha256(f"trace {job.backend}".encode()).hexdigest()[:12]
    # A trace does not say whose clock it has, so each rank counts as a machine of its own.
    lifetime = Lifetime(
        f"rank {job.rank}", *(max(0.0, origin + each / 1e9) for each in (start, end))
    )
    return {"rank": Rank(job.rank, job.world_size or 1, job_id), "lifetime": lifetime}


def _caveats(events: Events, header: Header, host: Host, counting: Counting) -> Iterator[Caveat]:
    ops = [label for label in events.labels if label.role is Role.OP]
    has_gpu = bool(header.devices) or host.has_autograd_threads
    lacks = [
        (not ops, "ops", "ProfilerActivity.CPU"),
        (has_gpu and not events.work, "GPU times", "ProfilerActivity.CUDA"),
        (not counting.has_shapes, "counts", "record_shapes=True"),
        (not events.has_stacks, "modules", "with_stack=True"),
        (not host.steps, "steps", "a schedule"),
    ]
    if named := [(what, option) for is_lacking, what, option in lacks if is_lacking]:
        things, options = zip(*named, strict=True)
        yield _LACKS(
            f"{units.join_words(things, 'or')}: give torch.profiler "
            f"{units.join_words(options, 'and')}"
        )
    if counting.import_error and counting.has_shapes:
        yield _NO_TORCH(counting.import_error.removesuffix(".") + ".")
    if counting.counts and not any(each.inputs and each.inputs.values for each in ops):
        yield _NO_VALUES()
    if any(map(is_compiled_call, events.labels)):
        yield _COMPILED()
    if host.unlinked_nodes and host.ledger.top.children:
        yield _UNLINKED(count=host.unlinked_nodes)
