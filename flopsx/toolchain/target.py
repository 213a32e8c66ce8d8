"""Describes the torch and Python that a binary is built for, and names the binary after them.

None of the torch interfaces that the extension uses is stable, and a mismatch can be silent. So the
name holds a digest of everything that must agree, and no other file is ever loaded.
"""

import hashlib
import os
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import NamedTuple


class Target(NamedTuple):
    torch_root: str
    torch_version: str
    torch_commit: str
    cxx11_abi: bool
    python_include: str
    python_abi: str
    sanitizers: str  # for flopsx's own tests

    @property
    def is_portable(self) -> bool:
        return not self.torch_version

    @property
    def purpose(self) -> str:
        return "for reading traces" if self.is_portable else f"for torch {self.torch_version}"


# The target of the small library in csrc/portable, which needs neither torch nor Python.
PORTABLE = Target("", "", "", True, "", os.uname().machine, "")


def target_of(torch: ModuleType) -> Target:
    return Target(
        torch_root=str(Path(str(torch.__file__)).parent),
        torch_version=str(torch.__version__),
        torch_commit=str(torch.version.git_version),
        cxx11_abi=bool(torch.compiled_with_cxx11_abi()),
        python_include=sysconfig.get_path("include"),
        python_abi=sysconfig.get_config_var("SOABI"),
        sanitizers=os.environ.get("FLOPSX_SANITIZE", ""),
    )


def source_root() -> Path:
    """Returns the folder with CMakeLists.txt and csrc: in the installed package, or a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "_sources" if (package / "_sources").is_dir() else package.parent


def source_files() -> list[Path]:
    root = source_root()
    sources = (path for path in (root / "csrc").rglob("*") if path.suffix in (".cpp", ".h"))
    return [root / "CMakeLists.txt", *sorted(sources)]


def binary_name(target: Target) -> str:
    identity = target._replace(torch_root="", python_include="")  # an environment may be moved
    digest = hashlib.sha256(repr(identity).encode())
    for path in source_files():
        digest.update(path.read_bytes())
    return f"_native-{digest.hexdigest()[:16]}.so"
