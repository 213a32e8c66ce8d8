"""Compiles the tests' own C++ libraries, once for each version of their sources and of torch."""

import hashlib
import os
import subprocess
from pathlib import Path

import torch

_TORCH = Path(torch.__file__).parent
WITH_TORCH = ["-isystem", _TORCH / "include", f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]


def build_folder(name, sources):
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    return Path(__file__).parents[1] / "build" / f"{name}-{torch.__version__}-{digest}"


def compile_library(path, *arguments):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")  # another worker must not load half of it
        compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-DNDEBUG"]
        compiler += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        subprocess.run([*compiler, *arguments, "-o", partial], check=True)
        partial.rename(path)
    return path


def compile_against_torch(source):
    folder = build_folder(source.stem, [source])
    return compile_library(folder / f"lib{source.stem}.so", source, *WITH_TORCH)
