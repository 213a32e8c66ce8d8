"""Finds the extension's binary for a target, or builds it into a cache if none is intact."""

import fcntl
import os
import sys
from pathlib import Path

from flopsx.toolchain.checksum import has_valid_checksum
from flopsx.toolchain.compiler import BuildError, compile_extension
from flopsx.toolchain.target import Target, binary_name


def find_or_build(target: Target) -> Path:
    name = binary_name(target)
    # A checkout shadows the package that was installed from it, whose binary is then the right one.
    packages = [Path(__file__).parent.parent, *(Path(entry, "flopsx") for entry in sys.path)]
    cached = _cache_folder() / name
    paths = dict.fromkeys([*((package / name).absolute() for package in packages), cached])
    warning = ""
    for path in filter(os.path.isfile, paths):
        if has_valid_checksum(path):
            return path
        warning += (
            f"flopsx: {path} is damaged or cannot be read, so the extension must be compiled "
            "again. Reinstalling flopsx also fixes this.\n"
        )
    print(warning, end="", file=sys.stderr)
    try:
        _build_once(target, cached)
    except BuildError as error:
        raise BuildError(f"{warning}{error}") from None
    except OSError as error:
        raise BuildError(
            f"{warning}flopsx could not build its extension in {cached.parent}: {error}. "
            "Set FLOPSX_CACHE_DIR to a folder that you can write to."
        ) from error
    return cached


def _cache_folder() -> Path:
    if chosen := os.environ.get("FLOPSX_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "flopsx")


def _build_once(target: Target, destination: Path) -> None:
    """Builds under a file lock, so that only one of several ranks that start together compiles."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with destination.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("flopsx: waiting for another process to compile the extension", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not has_valid_checksum(destination):
            wait = "a few seconds" if target.is_portable else "a minute or two"
            print(
                f"flopsx: compiling {target.purpose} into {destination.parent} (once, {wait})",
                file=sys.stderr,
            )
            compile_extension(target, destination)
