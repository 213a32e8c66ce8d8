"""Finds and builds the binary with a stand-in for CMake. scripts/test-installs has the real one."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from flopsx.toolchain import binary, checksum, compiler
from flopsx.toolchain.target import binary_name, target_of
from tests.helpers import ROOT

FAKE_CMAKE = """#!/bin/sh
[ "$1" = --build ] || exit 0
echo $$ >> "$LOG"
while [ ! -e "$LOG.go" ]; do sleep 0.05; done
echo compiled > "$2/_native.so"
"""


@pytest.fixture
def other_torch(tmp_path, monkeypatch):
    cmake = tmp_path / "cmake"
    cmake.write_text(FAKE_CMAKE)
    cmake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("LOG", str(tmp_path / "builds"))
    monkeypatch.setenv("FLOPSX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("FLOPSX_BUILD_DIR", raising=False)
    return target_of(torch)._replace(torch_version="9.9.9")


def start_rank(target):
    code = f"""
from flopsx.toolchain.binary import find_or_build
from flopsx.toolchain.target import Target
print(find_or_build({target!r}).read_text().split()[0])
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, start_new_session=True, **pipes)


def test_every_part_of_the_target_changes_the_binarys_name():
    target = target_of(torch)
    changes = {"torch_version": "9", "torch_commit": "f", "cxx11_abi": False, "python_abi": "x"}
    others = [target._replace(**{field: value}) for field, value in changes.items()]
    assert len({binary_name(each) for each in (target, *others)}) == 5
    assert binary_name(target._replace(torch_root="/moved")) == binary_name(target)


def test_of_eight_ranks_one_builds_and_all_get_the_binary(other_torch, tmp_path):
    ranks = [start_rank(other_torch) for _ in range(8)]
    messages = sorted(rank.stderr.readline().split()[1] for rank in ranks)
    (tmp_path / "builds.go").touch()
    assert messages == ["compiling"] + ["waiting"] * 7
    assert [rank.communicate()[0] for rank in ranks] == ["compiled\n"] * 8
    assert len((tmp_path / "builds").read_text().split()) == 1


def test_a_killed_build_leaves_no_binary_and_no_lock(other_torch, tmp_path):
    rank = start_rank(other_torch)
    while not (tmp_path / "builds").exists():
        time.sleep(0.02)
    os.killpg(rank.pid, signal.SIGKILL)
    rank.communicate()
    assert list((tmp_path / "cache").glob("*.so")) == []
    (tmp_path / "builds.go").touch()
    assert start_rank(other_torch).communicate()[0] == "compiled\n"


def test_without_a_compiler_it_says_what_to_install(other_torch, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ImportError, match=r"(?s)torch 9\.9\.9.*install g\+\+"):
        binary.find_or_build(other_torch)


def test_a_failed_build_shows_the_compilers_words(other_torch, tmp_path):
    (tmp_path / "cmake").write_text("#!/bin/sh\necho 'error: no such header'; exit 1")
    with pytest.raises(compiler.BuildError, match="no such header"):
        binary.find_or_build(other_torch)


def test_a_cache_that_cannot_be_written_names_the_setting(other_torch, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ImportError, match="Set FLOPSX_CACHE_DIR"):
        binary.find_or_build(other_torch)


@pytest.mark.parametrize("place", ["cache", "flopsx"])
@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:500], lambda b: b[:-1], lambda b: b"\0" + b[1:]]
)
def test_a_damaged_binary_is_rebuilt_or_refused(other_torch, tmp_path, monkeypatch, place, damage):
    path, whole = tmp_path / place / binary_name(other_torch), checksum.with_checksum(b"x" * 1000)
    monkeypatch.syspath_prepend(tmp_path)
    path.parent.mkdir()
    path.write_bytes(whole)
    assert binary.find_or_build(other_torch) == path

    path.write_bytes(damage(whole))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ImportError, match=rf"(?s){path.name} is damaged.*install g\+\+"):
        binary.find_or_build(other_torch)
    monkeypatch.delenv("CXX")
    (tmp_path / "builds.go").touch()
    assert binary.find_or_build(other_torch).read_text().startswith("compiled")
