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
from flopsx.storage.document import dumps
from flopsx.storage.files import check_writable
from tests.helpers import ROOT, batch, linear, observe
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
        lambda: replace(small(), caveats=(Caveat("note", None, None, "\udc80 層"),)),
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
        assert "parameters (" in (tmp_path / f"p.{suffix}").read_text()
    assert len(os.listdir(tmp_path)) == 6


def test_a_model_deeper_than_the_recursion_limit_is_saved(tmp_path):
    model = inner = linear()
    for _ in range(1200):
        model = nn.ModuleList([model])
    with flopsx.profile(model) as profiler:
        inner(batch())
    profiler.result().save(tmp_path / "p.json")
    assert flopsx.load(tmp_path / "p.json").modules[-1].forward.macs == 512


def test_long_tables_are_saved_as_columns_without_those_of_defaults(tmp_path):
    small().save(tmp_path / "p.json")
    saved = json.loads((tmp_path / "p.json").read_text())
    assert (saved["format"], saved["version"]) == ("flopsx-profile", 2)
    assert saved["nodes"]["name"] == ["total", "", "first", "second", "spare"]
    assert saved["nodes"]["parent"] == [None, 0, 1, 1, 1]
    assert saved["nodes"]["forward.macs"] == [1280, 1280, 1024, 256, 0]
    assert saved["nodes"]["own.forward.macs"] == [0, 0, 1024, 256, 0]
    assert "kernel_seconds" not in saved["ops"]
    assert saved["unused_parameters"] == [["spare.weight", 3, "its module never ran", 0, 2]]


def test_the_device_versions_and_rules_are_saved(tmp_path):
    small().save(tmp_path / "p.json")
    saved = json.loads((tmp_path / "p.json").read_text())["environment"]
    assert (saved["device_type"], saved["torch_version"]) == ("cpu", torch.__version__)
    assert saved["flopsx_version"] == flopsx.__version__
    assert saved["device_name"]
    assert "2 × MACs" in saved["counting_rules"]


def document_of(version):
    return json.loads(FORMAT_1.read_text() if version == 1 else dumps(flopsx.load(FORMAT_1)))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_other_encodings_and_unknown_keys_are_read(encoding, version, tmp_path):
    document = document_of(version)
    nodes = document["nodes"][1] if version == 1 else document["nodes"]
    for part in (document, document["environment"], nodes):
        part["added_later"] = 1
    (tmp_path / "p.json").write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding)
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


def test_a_frame_of_ops_has_every_field():
    op = flopsx.load(FORMAT_1).ops[0]._replace(kernel_seconds=0.5)
    frame = pandas.DataFrame((op,))
    assert (frame.kernel_seconds[0], frame.family[0]) == (0.5, "pointwise")
    assert op._asdict()["kernel_seconds"] == 0.5
    assert op != op._replace(kernel_seconds=None)


@pytest.mark.parametrize(
    ("written", "read"), [("1e3", 1000), ("1000.0", 1000), (2**64 + 1,) * 2, (10**59 + 1,) * 2]
)
@pytest.mark.parametrize("version", [1, 2])
def test_a_count_is_read_exactly(tmp_path, written, read, version):
    document = document_of(version)
    unknown = {"\udc80": [1e-300, 10**70]} if written == "1e3" else {}
    if version == 1:
        document["ops"][1].update(macs="here", **unknown)
    else:
        document["ops"]["macs"][1] = "here"
        document["ops"].update(unknown)
    text = json.dumps(document)
    (tmp_path / "p.json").write_text(text.replace('"here"', str(written)))
    macs = flopsx.load(tmp_path / "p.json").ops[1].macs
    assert (type(macs), macs) == (int, read)


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_log_that_is_saved_to_keeps_its_lines(tmp_path, mode):
    log = tmp_path / "train.log"
    (tmp_path / "link").symlink_to("/dev/stdout")
    names = ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", str(tmp_path / "link"), str(log)]
    code = f"""
from flopsx.storage.document import dumps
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
