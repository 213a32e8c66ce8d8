"""Programs unpack, slice and compare the public named tuples, so these keep their items."""

import copy
import json
import pickle
from dataclasses import replace

import pytest

import flopsx
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.utilization import Usage
from flopsx.combine.diff import Change, Figures
from flopsx.result.ceilings import Peaks
from flopsx.result.environment import Environment
from flopsx.result.op import Op, UncountedOp
from flopsx.result.ranks import Collective, Job, PartlyUsed, Rank, RankTime, Spread, Straggler
from flopsx.result.rollup import combine_rows
from flopsx.result.unused import UnusedParameter
from tests.result.samples import FORMAT_1, small

ITEMS = {
    Op: "name module phase dtype device shapes accuracy calls macs flops bytes masked_macs "
    "host_seconds device_seconds",
    UncountedOp: "name calls host_seconds device_seconds",
    Finding: "kind share text module op shapes",
    Job: "world_size ranks spreads stragglers partly_used",
    Figures: "time flops macs bytes params",
    Change: "name before after",
    Collective: "name module phase group_size calls bytes host_seconds device_seconds",
    Rank: "number world_size job_id stages",
    RankTime: "rank seconds",
    Spread: "module ranks fastest median slowest",
    Straggler: "rank lost_seconds share module module_seconds",
    PartlyUsed: "name size used_on unused_on",
    Peaks: "source flops bandwidth",
    UnusedParameter: "name size reason steps_used steps",
    Usage: "seconds flops bytes model_seconds hardware_seconds lack",
    Environment: "device_type device_name device_count cpu_threads tf32_matmul tf32_convolution "
    "flopsx_version torch_version python_version runtime_version counting_rules",
}
LATER = [
    (Op, "kernel_seconds", None),
    (Op, "shared_seconds", None),
    (Op, "predicted_seconds", None),
    (UncountedOp, "kernel_seconds", None),
    (Finding, "type", None),
    (Finding, "region", None),
    (Finding, "phase", None),
    (Job, "waits_for_data", ()),
    (Figures, "memory", None),
    (Figures, "kernel_seconds", None),
]


@pytest.mark.parametrize("kind", ITEMS)
def test_each_has_its_released_items(kind):
    names = tuple(ITEMS[kind].split())
    assert kind._fields == kind.__match_args__ == names
    assert kind(*names) == kind._make(names) == names
    assert kind(*names)._asdict() == {name: name for name in names}
    with pytest.raises(TypeError):
        kind(*names, "more")


@pytest.mark.parametrize(("kind", "name", "default"), LATER)
def test_a_later_field_is_an_attribute_and_no_item(kind, name, default):
    items = tuple(ITEMS[kind].split())
    plain, rich = kind(*items), kind(*items, **{name: 7})
    assert (getattr(plain, name), getattr(rich, name)) == (default, 7)
    assert (rich == items, items == rich, rich != items) == (True, True, False)
    assert (tuple(rich), tuple(rich._asdict()), hash(rich)) == (items, items, hash(items))
    assert (rich == plain, rich != plain, len({rich, plain})) == (False, True, 2)
    assert rich._replace(**{name: default}) == plain
    assert plain._replace(**{name: 7}) == rich
    assert repr(rich) == f"{repr(plain)[:-1]}, {name}=7)"

    changed = rich._replace(**{items[0]: "other"})
    assert (type(changed), changed[0], getattr(changed, name)) == (kind, "other", 7)
    pickles = [pickle.dumps(rich, protocol) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]
    for twin in (copy.copy(rich), copy.deepcopy(rich), *map(pickle.loads, pickles)):
        assert (type(twin), twin, getattr(twin, name)) == (kind, items, 7)


def test_they_are_immutable_and_refuse_unknown_fields():
    op = UncountedOp("a", 1, 1.0, None, kernel_seconds=2.0)
    for name in ("calls", "kernel_seconds", "colour"):
        with pytest.raises(AttributeError, match=name):
            setattr(op, name, 3)
    with pytest.raises(AttributeError):
        del op.kernel_seconds
    with pytest.raises((TypeError, ValueError), match="colour"):
        op._replace(colour=3)
    with pytest.raises(TypeError, match="colour"):
        UncountedOp(*op, colour=3)


def test_rows_with_one_key_add_up_their_later_fields():
    rows = [UncountedOp("a", 1, 1.0, None, kernel_seconds=each) for each in (None, 2.0, 0.5)]
    (total,) = combine_rows(UncountedOp, rows)
    assert (total, total.kernel_seconds) == (("a", 3, 3.0, None), 2.5)


def test_a_fresh_profile_unpacks_as_released():
    profile = small()
    assert {len(op) for op in profile.ops} == {14}
    assert {len(finding) for finding in profile.analysis.findings} == {6}


def test_later_fields_are_saved_merged_and_compared(tmp_path):
    plain = flopsx.load(FORMAT_1)
    first = plain.ops[0]._replace(name="mystery", accuracy="uncounted", calls=3)
    plain = replace(plain, ops=(first,))
    rich = replace(plain, ops=(first._replace(kernel_seconds=2.0, shared_seconds=0.0),))
    assert rich != plain
    assert rich.uncounted == (("mystery", 3, first.host_seconds, first.device_seconds),)
    assert rich.uncounted[0].seconds == 2.0

    paths = [tmp_path / f"{number}.json" for number in range(2)]
    for number, path in enumerate(paths):
        replace(rich, rank=Rank(number, 2, "j")).save(path)
    (record,) = json.loads(paths[0].read_text())["ops"]
    assert list(record) == [*ITEMS[Op].split(), "kernel_seconds", "shared_seconds"]
    assert flopsx.load(paths[0]).ops == rich.ops

    merged = flopsx.merge(paths)
    assert merged == flopsx.merge(map(flopsx.load, paths)) == pickle.loads(pickle.dumps(merged))
    (op,) = merged.ops
    assert (op.kernel_seconds, op.shared_seconds, op.predicted_seconds) == (4.0, 0.0, None)
    (change,) = flopsx.diff(rich, merged).ops
    assert change.values("kernel_seconds") == (2.0 / rich.steps, 4.0 / rich.steps)

    late = replace(merged, job=merged.job._replace(waits_for_data=(RankTime(1, 0.5),)))
    late.save(paths[0])
    assert flopsx.load(paths[0]) == late != merged
    assert flopsx.load(paths[0]).job.waits_for_data[0].seconds == 0.5
