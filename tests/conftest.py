import os

# Set before torch and Transformers read them. The programs that tests start inherit them.
os.environ["HF_HUB_OFFLINE"] = "1"
# Inductor would start a pool of processes, and compile a trial kernel for each instruction set.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

import pytest
import torch

from tests.reports.browser import browser, show, tabs  # noqa: F401

# The files that take longest, roughly in that order.
LONG_FILES = (
    "tests/device/test_in_own_process.py",
    "tests/house/test_examples.py",
    "tests/capture/test_life_cycle.py",
    "tests/compiled/test_architectures.py",
    "tests/reports/test_html.py",
    "tests/compiled/test_h100_code.py",
    "tests/jobs/test_imports.py",
    "tests/jobs/test_run.py",
    "tests/distributed/test_zero.py",
    "tests/distributed/test_torchrun.py",
    "tests/memory/test_life_cycle.py",
)


def pytest_collection_modifyitems(items):
    """Starts the long files first, so that no worker is still busy long after the others."""
    places = {path: place for place, path in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def ops_stay_alive():
    """TorchScript knows ops by id(), so it would take another object for one that a test freed."""
    kept, register = [], torch.jit._builtins._register_builtin
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch.jit._builtins,
            "_register_builtin",
            lambda op, name: kept.append(op) or register(op, name),
        )
        yield
