"""The numbers that flopsx declares for CUPTI, against whichever of its headers are installed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flopsx
from tests.helpers import ROOT, run_python

# Triton's wheel has CUDA's headers and those of one CUPTI, so no toolkit is needed.
PATTERNS = ("triton/backends/nvidia/include", "nvidia/*/include")
FOLDERS = [
    *(
        folder
        for pattern in PATTERNS
        for entry in (ROOT / "build" / "triton", *sys.path)
        for folder in Path(entry).glob(pattern)
    ),
    Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"),
]
CUDA = next((each for each in FOLDERS if (each / "crt" / "host_defines.h").exists()), None)

CHECKS = """
#include <cupti_activity.h>
#include <cupti_version.h>
#include "device/kernels/activity.h"
using namespace flopsx::activity;
template <class Record>
constexpr bool has(WorkFields at) {
  return at.start == offsetof(Record, start) && at.end == offsetof(Record, end) &&
         at.device == offsetof(Record, deviceId) && at.node == offsetof(Record, graphNodeId) &&
         at.correlation == offsetof(Record, correlationId) &&
         at.stream == offsetof(Record, streamId);
}
static_assert(is_known_version(CUPTI_API_VERSION));
using Link = CUpti_ActivityExternalCorrelation;
static_assert(kLinkKind == offsetof(Link, externalKind) && kLinkId == offsetof(Link, externalId));
static_assert(kLinkCorrelation == offsetof(Link, correlationId));
static_assert(kCallEnd == offsetof(CUpti_ActivityAPI, end));
static_assert(kCallCorrelation == offsetof(CUpti_ActivityAPI, correlationId));
static_assert(kCopy == CUPTI_ACTIVITY_KIND_MEMCPY && kFill == CUPTI_ACTIVITY_KIND_MEMSET);
static_assert(kPeerCopy == CUPTI_ACTIVITY_KIND_MEMCPY2);
static_assert(kDriverCall == CUPTI_ACTIVITY_KIND_DRIVER);
static_assert(kRuntimeCall == CUPTI_ACTIVITY_KIND_RUNTIME);
static_assert(kKernel == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
static_assert(kLink == CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION);
static_assert(kOurIds == CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM2);
static_assert(kDriverDomain == CUPTI_CB_DOMAIN_DRIVER_API);
static_assert(kRuntimeDomain == CUPTI_CB_DOMAIN_RUNTIME_API);
static_assert(kForcedFlush == CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
static_assert(kNoMoreRecords == CUPTI_ERROR_MAX_LIMIT_REACHED);
"""
# For each kind of record: its version in CUDA 12.0, and the offsets of that and all later ones.
RECORDS = {
    "Kernel": (9, "kKernelFields"),
    "Memcpy": (5, "kCopyFields"),
    "Memset": (4, "kCopyFields"),
    "MemcpyPtoP": (4, "kPeerCopyFields"),
}


def checks_of_records(header):
    for kind, (first, fields) in RECORDS.items():
        newest = max(map(int, re.findall(rf"}} CUpti_Activity{kind}(\d+);", header)))
        for version in range(first, newest + 1):
            record = f"CUpti_Activity{kind}{version}"
            yield f"static_assert(has<{record}>({fields}));"
            if kind == "Kernel":
                yield f"static_assert(kKernelName == offsetof({record}, name));"


@pytest.mark.skipif(CUDA is None, reason="needs CUDA's headers, from Triton or a toolkit")
@pytest.mark.parametrize(
    "folder", [each for each in FOLDERS if (each / "cupti_activity.h").exists()], ids=str
)
def test_offsets_and_constants(folder):
    header = (folder / "cupti_activity.h").read_text(errors="replace")
    source = "\n".join([CHECKS, *checks_of_records(header)])
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-w", "-xc++", "-"]
    command += [f"-I{ROOT / 'csrc'}", f"-I{folder}", f"-I{CUDA}"]
    run = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUPTI may well work here")
def test_without_a_gpu_asking_for_kernel_records_does_no_harm():
    profile = flopsx.measure(torch.nn.Linear(8, 16), input_shape=(4, 8), timing="kernels")
    cost = profile[""].forward
    assert (cost.macs, cost.kernel_seconds, cost.seconds > 0) == (512, None, True)
    assert [each.kind for each in profile.caveats] == ["no kernel records"]
    with pytest.raises(ValueError, match="timing must be one of"):
        flopsx.profile(timing="cupti")


@pytest.mark.skipif(not torch.version.cuda, reason="needs NVIDIA's own CUPTI")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
@pytest.mark.parametrize(("error", "version"), [(34, 0), (0, 11080)], ids=["stub", "old"])
def test_a_driver_that_cupti_cannot_use_is_named(tmp_path, error, version):
    source = f"int cuDriverGetVersion(int* version) {{ *version = {version}; return {error}; }}"
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc", "-"]
    subprocess.run([*command, "-o", tmp_path / "libcuda.so.1"], input=source.encode(), check=True)
    program = """
        import torch, flopsx
        print(flopsx.measure(torch.nn.Linear(8, 16), input_shape=(4, 8), timing="kernels").caveats)
    """
    folders = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    assert "no NVIDIA driver for" in run_python(program, env={"LD_LIBRARY_PATH": folders}).stdout
