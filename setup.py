"""Compiles the extension against the torch of the environment that is being installed into.

torch is not a build requirement: an isolated build would download the newest release, which is
large and is not the one that the extension must match.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from flopsx.toolchain.checksum import has_valid_checksum  # noqa: E402
from flopsx.toolchain.compiler import compile_extension  # noqa: E402
from flopsx.toolchain.target import PORTABLE, Target, binary_name, source_files  # noqa: E402


def find_target() -> Target | None:
    """Asks each interpreter that may be the user's, outside the build's isolation."""
    environment = dict(os.environ)
    if "pip-build-env" in environment.get("PYTHONPATH", ""):
        del environment["PYTHONPATH"]
        environment.pop("PYTHONNOUSERSITE", None)
    # pip builds with the user's interpreter. uv has one of its own, and installs into one of these.
    prefixes = [os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")]
    others = [Path(prefix, "bin", "python") for prefix in prefixes if prefix]
    path = str(ROOT / "flopsx" / "toolchain" / "target.py")
    script = (
        f"import json, runpy, torch;print(json.dumps(runpy.run_path({path!r})['target_of'](torch)))"
    )
    for python in [sys.executable, *filter(Path.exists, others)]:
        run = subprocess.run(
            [python, "-c", script], env=environment, capture_output=True, text=True, check=False
        )
        if run.returncode == 0:
            return Target(*json.loads(run.stdout.splitlines()[-1]))
    return None


class BuildExtension(build_ext):
    def run(self) -> None:
        package = ROOT / "flopsx" if self.inplace else Path(self.build_lib, "flopsx")
        if not self.inplace:
            self.ship_sources(package / "_sources")
        target = find_target()
        wanted = {package / binary_name(each): each for each in (target, PORTABLE) if each}
        for stale in set(package.glob("_native-*.so")) - set(wanted):
            stale.unlink()
        if target is None:
            print("flopsx: torch is not installed yet, so the extension is compiled on first use")
            return
        for path, each in wanted.items():
            if not has_valid_checksum(path):
                compile_extension(each, path)

    @staticmethod
    def ship_sources(folder: Path) -> None:
        """With them, the package can compile itself again when torch changes."""
        shutil.rmtree(folder, ignore_errors=True)
        for source in source_files():
            copy = folder / source.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


setup(ext_modules=[Extension("flopsx._native", [])], cmdclass={"build_ext": BuildExtension})
