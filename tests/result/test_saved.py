import json
import os
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import pandas
import pytest
import torch
from torch import nn

import flopsx
from flopsx.result.caveat import Caveat
from flopsx.storage.files import check_writable
from tests.helpers import ROOT, assert_consistent, batch, linear, observe, run_python
from tests.result.samples import FORMAT_1, awkwardly_named, retimed, small


def huge_on_meta():
    with torch.device("meta"):
        return flopsx.measure(linear(2**20 + 1, 2**20 + 1), torch.ones(2**25 + 1, 2**20 + 1))


def times_only():
    model = linear()
    return observe(lambda: model(batch()), model, detail="module")


@pytest.mark.parametrize(
    "make",
    [
        small,
        awkwardly_named,
        huge_on_meta,
        times_only,
        lambda: observe(lambda: None),
        lambda: retimed(small(), lambda op: 1 / 3, waiting=0.1).with_peaks("H100 SXM"),
        lambda: replace(small(), notes=("\udc80 層",)),
        lambda: replace(small(), caveats=(Caveat("lost", 3, "first", "Three were lost."),)),
    ],
)
def test_a_loaded_profile_equals_the_original(make, tmp_path):
    profile = make()
    profile.save(tmp_path / "p.json")
    loaded = flopsx.load(tmp_path / "p.json")
    assert loaded == profile
    assert str(loaded) == str(profile)
    for suffix in ("html", "csv", "md", "txt", "speedscope.json"):
        loaded.save(tmp_path / f"p.{suffix}")
        assert "totals of" in (tmp_path / f"p.{suffix}").read_text()
    assert len(os.listdir(tmp_path)) == 6


def test_a_model_deeper_than_the_recursion_limit_is_saved(tmp_path):
    model = inner = linear()
    for _ in range(1200):
        model = nn.ModuleList([model])
    with flopsx.profile(model) as profiler:
        inner(batch())
    profiler.result().save(tmp_path / "p.json")
    assert flopsx.load(tmp_path / "p.json").modules[-1].forward.macs == 512


def test_format_1_still_loads():
    profile = flopsx.load(FORMAT_1)
    assert_consistent(profile)
    assert (profile.steps, profile["first"].forward.macs, profile["second"].params) == (2, 1024, 32)
    assert profile["step"].calls == 2
    assert [each.name for each in profile.unused_parameters] == ["spare.weight"]
    assert dict(profile.peaks.flops) == {"float32": 100e9}


def test_the_device_versions_and_rules_are_saved(tmp_path):
    small().save(tmp_path / "p.json")
    saved = json.loads((tmp_path / "p.json").read_text())["environment"]
    assert (saved["device_type"], saved["torch_version"]) == ("cpu", torch.__version__)
    assert saved["flopsx_version"] == flopsx.__version__
    assert saved["device_name"]
    assert "2 × MACs" in saved["counting_rules"]


def edited(change):
    document = json.loads(FORMAT_1.read_text())
    change(document)
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (FORMAT_1.read_bytes()[:2000], "truncated"),
        (b'{"traceEvents": []}', "not a flopsx profile"),
        (b'["flopsx-profile"]', "not a flopsx profile"),
        (b"\x80\x04\x95pickle", "not a flopsx profile"),
        (b"\x1f\x8b\x08", "compressed"),
        (b'{"format": "flopsx-profile", "x": ' + b"[" * 100_000, "damaged"),
        (edited(lambda d: d.update(version=2)), "format 2.*upgrade"),
        (edited(lambda d: d.pop("steps")), "steps is missing"),
        (edited(lambda d: d.update(wall_seconds=float("nan"))), "wall_seconds must be"),
        (edited(lambda d: d["ops"][1].update(macs="5")), r"ops\[1\].macs must be"),
        (edited(lambda d: d["ops"][1].update(module="gone")), r"ops\[1\].module"),
        (edited(lambda d: d["nodes"][2].update(parent=2)), r"nodes\[2\].parent"),
        (edited(lambda d: d["nodes"][2]["forward"].update(flops=-1)), r"forward.flops must"),
        (edited(lambda d: d["ops"][1].update(macs=10**61)), r"ops\[1\].macs must be a whole"),
        (edited(lambda d: d["ops"][1].update(macs=1e20)), r"ops\[1\].macs must be a whole"),
        (edited(lambda d: d["ops"][1].update(calls=True)), r"calls must be .*, not True"),
        (edited(lambda d: d["ops"][1].update(phase="\udc80")), r"ops\[1\].phase must be one of"),
        (edited(lambda d: d["ops"][1].update(shapes=[[1, -1]])), r"shapes\[0\]\[1\] must"),
        (edited(lambda d: d.update(steps="\udc80")), "steps must be a whole number"),
        (edited(lambda d: d["ops"][1].pop("name")), r"ops\[1\].name is missing"),
        (edited(lambda d: d.update(wall_seconds=1e-300)), "must be a number.*not 1e-300"),
        (edited(lambda d: d.update(wall_seconds=1e300)), "wall_seconds must be a number"),
        (edited(lambda d: d["peaks"].update(flops=[["a"]])), r"flops\[0\] must be a list of 2"),
        (edited(lambda d: d.update(version=2, ops=0)), "format 2.*upgrade"),
    ],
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings_and_unknown_keys_are_read(encoding, tmp_path):
    text = edited(lambda d: d["nodes"][1].update(added_later=1)).decode()
    (tmp_path / "p.json").write_text(text, encoding)
    assert flopsx.load(tmp_path / "p.json") == flopsx.load(FORMAT_1)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    (tmp_path / "p.json").write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        flopsx.load(FORMAT_1).save(tmp_path / "p.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_links_and_pipes_are_written_through(tmp_path):
    profile = flopsx.load(FORMAT_1)
    (tmp_path / "link.json").symlink_to(tmp_path / "real.json")
    profile.save(tmp_path / "link.json")
    assert flopsx.load(tmp_path / "real.json") == profile

    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=profile.save, args=[tmp_path / "pipe"])
    writer.start()
    assert flopsx.load(tmp_path / "pipe") == profile
    writer.join()


def test_rows_go_straight_into_pandas():
    frame = pandas.DataFrame(flopsx.load(FORMAT_1).rows()).set_index("name")
    assert frame.forward_macs.to_dict() == {"": 1280, "first": 1024, "second": 256, "spare": 0}
    assert frame.forward_host_seconds.dtype == "float64"


@pytest.mark.parametrize(
    ("written", "read"), [("1e3", 1000), ("1000.0", 1000), (2**64 + 1,) * 2, (10**59 + 1,) * 2]
)
def test_a_count_is_read_exactly(tmp_path, written, read):
    unknown = {"\udc80": [1e-300, 10**70]} if written == "1e3" else {}
    text = edited(lambda d: d["ops"][1].update(macs="here", **unknown)).decode()
    (tmp_path / "p.json").write_text(text.replace('"here"', str(written)))
    macs = flopsx.load(tmp_path / "p.json").ops[1].macs
    assert (type(macs), macs) == (int, read)


def test_only_reading_needs_msgspec(tmp_path):
    code = f"""
import sys
sys.modules["msgspec"] = None
import flopsx
from tests.distributed.test_merge import rank
flopsx.merge([rank(0, 1)]).save({str(tmp_path / "p.json")!r})
"""
    run_python(code)
    assert flopsx.load(tmp_path / "p.json").total.params == 15


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_log_that_is_saved_to_keeps_its_lines(tmp_path, mode):
    log = tmp_path / "train.log"
    (tmp_path / "link").symlink_to("/dev/stdout")
    names = ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", str(tmp_path / "link"), str(log)]
    code = f"""
from flopsx.storage.files import write_atomically
for name in {names!r}:
    print("before")
    write_atomically(name, name + "\\n")
print("after")
"""
    with log.open(mode) as file:
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, stdout=file, check=True)
    assert log.read_text() == "".join(f"before\n{name}\n" for name in names) + "after\n"


def test_what_cannot_take_a_profile_is_left_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "input").write_text("data")
    with socket.socket(socket.AF_UNIX) as server, open("input") as file:
        server.bind("socket")
        for write in (flopsx.load(FORMAT_1).save, check_writable):
            with pytest.raises(OSError, match="a socket or a disk"):
                write("socket")
            with pytest.raises(OSError, match="not open for writing"):
                write(f"/dev/fd/{file.fileno()}")
    assert (tmp_path / "socket").is_socket()
    assert (tmp_path / "input").read_text() == "data"
