"""A file that is not a valid profile is refused with the cause, and without filling the memory."""

import gzip
import json
import subprocess
import sys

import pytest

import flopsx
from flopsx.storage.document import dumps
from tests.helpers import ROOT
from tests.result.old_files import OLD_FILES
from tests.result.samples import FORMAT_1

OLD = FORMAT_1.read_text()
NEW = dumps(flopsx.load(OLD_FILES / "training.json"))


def edited(change, text=OLD):
    document = json.loads(text)
    change(document)
    return json.dumps(document).encode()


def new(*path, to):
    """The file of format 2 with another value at this path."""

    def change(part):
        for key in path[:-1]:
            part = part[key]
        part[path[-1]] = to

    return edited(change, NEW)


OTHER_FILES = [
    (b"", "is empty"),
    (b'{"traceEvents": []}', "no ops or kernels"),
    (b'["flopsx-profile"]', "not a flopsx profile"),
    (b"\x80\x04\x95pickle", "not a flopsx profile"),
    (gzip.compress(NEW.encode())[:-20], "truncated"),
    (b'{"format": "flopsx-profile", "x": ' + b"[" * 100_000, "damaged.*nest too deeply"),
    (edited(lambda d: d.update(version=3)), "format 3.*upgrade"),
    (edited(lambda d: d.update(version=3, ops=0)), "format 3.*upgrade"),
    (new("version", to=3), "format 3.*upgrade"),
    *((new("version", to=each), "no valid format version") for each in (0, "2", 1.5, True, None)),
    (new("version", to=1), "nodes must be a list"),
    (edited(lambda d: d.update(version=2)), "must be"),
]
FORMAT_1_FILES = [
    (OLD[:2000].encode(), "truncated"),
    (edited(lambda d: d.pop("steps")), "steps is missing"),
    (edited(lambda d: d.pop("ops")), "ops is missing"),
    (edited(lambda d: d.update(wall_seconds=float("nan"))), "wall_seconds must be"),
    (edited(lambda d: d["ops"][1].update(macs="5")), r"ops\[1\].macs must be"),
    (edited(lambda d: d["ops"][1].update(module="gone")), r"ops\[1\].module"),
    (edited(lambda d: d["nodes"][2].update(parent=2)), r"nodes\[2\].parent"),
    (edited(lambda d: d["nodes"][2]["forward"].update(flops=-1)), r"forward.flops must"),
    (edited(lambda d: d["nodes"][2].pop("forward")), "forward is missing"),
    (edited(lambda d: d["nodes"].append(5)), r"nodes\[5\] must be an object"),
    (edited(lambda d: d["ops"][1].update(macs=10**61)), r"ops\[1\].macs must be a whole"),
    (edited(lambda d: d["ops"][1].update(macs=1e20)), r"ops\[1\].macs must be a whole"),
    (edited(lambda d: d["ops"][1].update(calls=True)), r"calls must be .*, not True"),
    (edited(lambda d: d["ops"][1].update(phase="\udc80")), r"ops\[1\].phase must be one of"),
    (edited(lambda d: d["ops"][1].update(shapes=[[1, -1]])), r"shapes\[0\]\[1\] must"),
    (edited(lambda d: d.update(steps="\udc80")), "steps must be a whole number"),
    (edited(lambda d: d.update(notes="abc")), "notes must be a list"),
    (edited(lambda d: d["ops"][1].pop("name")), r"ops\[1\].name is missing"),
    (edited(lambda d: d.update(wall_seconds=1e-300)), "must be a number.*not 1e-300"),
    (edited(lambda d: d.update(wall_seconds=1e300)), "wall_seconds must be a number"),
    (edited(lambda d: d["peaks"].update(flops=[["a"]])), r"flops\[0\] must be a list of 2"),
    (edited(lambda d: d.update(transfers=[{"name": "x"}])), "transfers has a row"),
]
FORMAT_2_FILES = [
    *((NEW[:length].encode(), "truncated") for length in (40, 2000, -3)),
    (edited(lambda d: d.pop("steps"), NEW), "steps is missing"),
    (edited(lambda d: d.pop("nodes"), NEW), "nodes is missing"),
    (edited(lambda d: d["ops"].pop("name"), NEW), r"ops\[0\].name is missing"),
    (edited(lambda d: d["nodes"]["calls"].pop(), NEW), r"nodes\[4\].calls is missing"),
    (edited(lambda d: d["nodes"]["calls"].append(1), NEW), r"nodes\[5\].parent is missing"),
    (new("ops", "host_seconds", to=[]), r"ops\[0\].host_seconds is missing"),
    (new("ops", to=[]), "ops must be an object"),
    (new("ops", "macs", to=7), "ops.macs must be a list"),
    (new("nodes", to={}), "nodes must begin with the total"),
    *(
        (new("ops", "macs", 1, to=each), r"ops\[1\].macs must be a whole number")
        for each in ("5", -1, 0.5, 1e20, 10**61, True, None, [], "\udc80")
    ),
    *(
        (new("ops", "host_seconds", 1, to=each), r"ops\[1\].host_seconds must be a number")
        for each in (-1.0, 1e-300, 1e300, float("nan"), float("inf"))
    ),
    (new("ops", "macs", 1, to="@").replace(b'"@"', b"9" * 5000), "ops.macs cannot be read"),
    (new("ops", "name", 1, to="@").replace(b"@", b"\xff"), "ops.name .*(UTF-8|Unicode)"),
    (new("ops", "shapes", 1, to=[[1, -1]]), r"ops\[1\].shapes\[0\]\[1\] must"),
    (new("ops", "module", 1, to="gone"), r"ops\[1\].module is not the name of a node"),
    (new("ops", "phase", 1, to="sideways"), r"ops\[1\].phase must be one of"),
    *((new("nodes", "parent", 2, to=each), r"nodes\[2\].parent") for each in (2, 3, 99, -1, None)),
    (new("nodes", "parent", 0, to=0), "nodes must begin with the total"),
    (new("regions", "parent", to=[0]), "regions have no parent"),
    (new("nodes", "name", 3, to="first"), "two nodes have the same name"),
    (new("memory", "by_kind", "buffers", to=-1), "memory.by_kind.buffers must be"),
    (new("hardware", "flops", 0, 1, to=0), "hardware.flops must be above 0"),
    (new("run", to=[1.0]), "run must be a list of 6"),
    (new("timelines", 0, "tracks", 0, "starts", to=[]), "timeline is damaged"),
]


@pytest.mark.parametrize(
    ("content", "message"),
    OTHER_FILES + FORMAT_1_FILES + FORMAT_2_FILES,
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(content, message, tmp_path):
    (tmp_path / "p.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"p.json .*{message}"):
        flopsx.load(tmp_path / "p.json")


def test_an_oversized_file_is_refused(tmp_path, monkeypatch):
    with open(tmp_path / "p.json", "wb") as file:
        file.truncate(10**11)
    with pytest.raises(ValueError, match=r"over 256 MB.*FLOPSX_MAX_PROFILE_MB"):
        flopsx.load(tmp_path / "p.json")
    monkeypatch.setenv("FLOPSX_MAX_PROFILE_MB", "0")
    with pytest.raises(ValueError, match="over 0 MB"):
        flopsx.load(FORMAT_1)


def test_the_limit_on_size_also_limits_the_nodes(tmp_path, monkeypatch):
    (tmp_path / "p.json").write_text(flat(1001))
    monkeypatch.setenv("FLOPSX_MAX_PROFILE_MB", "1")
    with pytest.raises(ValueError, match=r"1,001 nodes.*FLOPSX_MAX_PROFILE_MB"):
        flopsx.load(tmp_path / "p.json")
    monkeypatch.setenv("FLOPSX_MAX_PROFILE_MB", "2")
    assert len(flopsx.load(tmp_path / "p.json").modules) == 1000


def chain(text, depth):
    """The file with a chain of this many more modules below its last one."""
    document = json.loads(text)
    nodes, names = document["nodes"], [f"layer{number}" for number in range(depth)]
    if document["version"] == 1:
        last = len(nodes) - 1
        nodes += [nodes[last] | {"name": name, "parent": last + n} for n, name in enumerate(names)]
    else:
        last = len(nodes["name"]) - 1
        added = {"name": names, "parent": range(last, last + depth)}
        for key, column in nodes.items():
            column += added.get(key) or column[-1:] * depth
    return json.dumps(document)


def flat(count):
    """A file of format 2 with this many modules, each in as few bytes as it can be."""
    zeros = ("calls", "params", "trainable_params", "active_params", "param_bytes")
    nodes = {key: [0] * count for key in zeros} | {"type": [""] * count}
    nodes |= {"name": list(map(str, range(count))), "parent": [None] + [0] * (count - 1)}
    return json.dumps(json.loads(NEW) | {"nodes": nodes, "regions": {}, "ops": {}})


def with_ops(text, ops):
    return json.dumps(json.loads(text) | {"ops": "HERE"}).replace('"HERE"', ops)


def report_within_800_mb(text, folder):
    path = folder / "p.json"
    path.write_text(text)
    code = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (800 * 10**6,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from flopsx.cli.main import main
sys.exit(main(["report", {str(path)!r}]))
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    path.unlink()
    return run.returncode, run.stderr


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: with_ops(OLD, "[" + "{}," * 15_000_000 + "{}]"), "far more values"),
        (lambda: with_ops(OLD, "[" + "{}," * 1_500_000 + "{}]"), "ops[0].name is missing"),
        (lambda: with_ops(NEW, '{"shapes":[' + "[]," * 15_000_000 + "[]]}"), "far more values"),
        (lambda: with_ops(NEW, '{"calls":[' + "1," * 9_000_000 + "1]}"), "ops[0].name is missing"),
        (lambda: with_ops(NEW, '{"shapes":' + "[" * 10**6 + "]" * 10**6 + "}"), "nest too deeply"),
        (lambda: NEW[:-3] + ',"x":[' + '"aten::native_layer_norm",' * 4_000_000, "truncated"),
        (lambda: '{"traceEvents":[' + '{"ph":"X"},' * 4_000_000 + "{}]}", "no ops or kernels"),
        (lambda: flat(1_000_000), "1,000,000 nodes"),
        (lambda: chain(OLD, 25_000), "nest 25,002 deep"),
        (lambda: chain(NEW, 25_000), "nest 25,002 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_huge_bad_file_is_refused_in_little_time_and_memory(make, cause, tmp_path):
    status, errors = report_within_800_mb(make(), tmp_path)
    assert (status, cause in errors, "Traceback" in errors) == (2, True, False), errors


def test_the_deepest_tree_that_is_accepted_can_be_reported(tmp_path):
    assert report_within_800_mb(chain(NEW, 6300), tmp_path) == (0, "")
