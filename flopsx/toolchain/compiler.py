"""Runs CMake to compile the extension for one target."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from flopsx.toolchain.checksum import with_checksum
from flopsx.toolchain.target import Target, source_root

_MOST_JOBS = 8  # each compiler process takes up to 2 GB


class BuildError(ImportError):
    """The extension could not be compiled."""


def compile_extension(target: Target, destination: Path) -> None:
    """Compiles to `destination`, which appears whole or not at all.

    FLOPSX_BUILD_DIR names a folder to build in and keep, so that the next build is incremental.
    """
    # Tools in the virtual environment count too, even when it has not been activated.
    search_path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    _check_tools(target, search_path)
    with tempfile.TemporaryDirectory(prefix="flopsx-build-") as scratch:
        folder = scratch if target.is_portable else os.environ.get("FLOPSX_BUILD_DIR") or scratch
        generator = "Ninja" if shutil.which("ninja", path=search_path) else "Unix Makefiles"
        settings = {
            "FLOPSX_PORTABLE": int(target.is_portable),
            "TORCH_ROOT": target.torch_root,
            "TORCH_CXX11_ABI": int(target.cxx11_abi),
            "PYTHON_INCLUDE": target.python_include,
            "FLOPSX_SANITIZE": target.sanitizers,
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        _cmake(["-S", str(source_root()), "-B", folder, "-G", generator, *definitions], search_path)
        jobs = os.environ.get("MAX_JOBS") or str(min(os.cpu_count() or 1, _MOST_JOBS))
        _cmake(["--build", folder, "--parallel", jobs], search_path)

        destination.parent.mkdir(parents=True, exist_ok=True)
        partial = destination.with_suffix(f".{os.getpid()}.partial")
        built = Path(folder, "_native.so")
        try:
            partial.write_bytes(with_checksum(built.read_bytes()))
            shutil.copymode(built, partial)
            partial.replace(destination)
        finally:
            partial.unlink(missing_ok=True)


def _check_tools(target: Target, search_path: str) -> None:
    compilers = os.environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"]

    def found(*programs: str) -> bool:
        return any(shutil.which(program, path=search_path) for program in programs)

    checks = [
        (found(*compilers), "a C++20 compiler: install g++ 11 or newer, or set CXX to one"),
        (found("cmake"), "CMake: run `pip install cmake`"),
        (found("ninja", "make"), "ninja or make: run `pip install ninja`"),
        (
            target.is_portable or Path(target.python_include, "Python.h").exists(),
            "Python's headers: install python3-dev (Debian, Ubuntu) or python3-devel (Fedora)",
        ),
    ]
    if missing := [advice for present, advice in checks if not present]:
        raise BuildError(
            f"flopsx must be compiled {target.purpose}, and this machine lacks\n"
            + "\n".join(f"  - {advice}" for advice in missing)
        )


def _cmake(arguments: list[str], search_path: str) -> None:
    run = subprocess.run(
        ["cmake", *arguments],
        env={**os.environ, "PATH": search_path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if run.returncode != 0:
        raise BuildError(f"flopsx could not compile its extension:\n{run.stdout[-6000:]}")
