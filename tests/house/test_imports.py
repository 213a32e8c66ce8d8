"""Dependencies run one way, in Python and in C++."""

import ast
import graphlib
import re
from collections import Counter

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "flopsx"
# Each layer may use those on earlier lines.
LAYERS = [
    {"version", "toolchain", "units", "garbage", "options"},
    {"result"},
    {"storage"},
    {"hardware"},
    {"combine"},
    {"analysis"},
    {"reports"},
    {"torch"},
    {"capture"},
    {"calibrate", "traces"},
    {"loading"},
    {"facade"},
    {"profiler"},
    {"measuring"},
    {"planning"},
    {"integrations"},
    {"deepspeed"},
    {"__init__"},
    {"launch"},
    {"cli"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}

NATIVE = {
    "core": set(),
    "cost": {"core"},
    "device": {"core"},
    "portable": {"core", "device"},
    "recording": {"core", "device"},
    "torch": {"core", "cost", "device", "recording", "libtorch"},
    "python": {"core", "cost", "device", "recording", "torch", "libtorch", "Python.h", "pybind11"},
}


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py*") if path.suffix in (".py", ".pyi")}


def imports_in(source):
    """Wherever they stand: inside functions, and for mypy alone, too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in inner)


USES = {name: set(imports_in(path.read_text())) for name, path in MODULES.items()}


def layer_of(module):
    top, *rest = module.split(".")
    return top if top != "flopsx" else rest[0] if rest else "__init__"


def test_an_import_inside_a_function_is_seen():
    source = "def f():\n    from flopsx.reports.formats import text"
    assert list(imports_in(source)) == ["flopsx.reports.formats.text"]


def test_every_module_has_its_layer():
    assert set(map(layer_of, MODULES)) == set(LEVEL) - {"torch"}


def test_python_imports_run_one_way():
    upward = [
        (user, used)
        for user, modules in USES.items()
        for used in modules
        if layer_of(used) != layer_of(user)
        and LEVEL.get(layer_of(used), -1) >= LEVEL[layer_of(user)]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(USES).static_order())
    assert order.index("flopsx.result.profile") < order.index("flopsx.facade")


def test_no_folder_of_the_source_has_more_than_16_files():
    files = (path for top in (PACKAGE, ROOT / "csrc") for path in top.rglob("*") if path.is_file())
    sizes = Counter(path.parent for path in files if path.suffix not in (".pyc", ".so"))
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}


def test_only_capture_uses_the_extension():
    users = {layer_of(user) for user, used in USES.items() if "flopsx.capture.native" in used}
    assert users == {"capture"}


@pytest.mark.parametrize("folder", NATIVE)
def test_native_includes_run_one_way(folder):
    assert {path.name for path in (ROOT / "csrc").iterdir()} == set(NATIVE)
    for path in (ROOT / "csrc" / folder).rglob("*.*"):
        text = path.read_text()
        used = set(re.findall(r'#include "(\w+)/', text))
        used |= set(re.findall(r"#include <(Python\.h|pybind11)", text))
        used |= {"libtorch" for _ in re.findall(r"#include <(ATen|c10|torch)/", text)}
        assert used <= NATIVE[folder] | {folder}, path
