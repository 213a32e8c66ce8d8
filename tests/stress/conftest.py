import os

import pytest


@pytest.fixture(scope="session")
def at_length():
    """`scripts/stress long` sets this. Otherwise, as under the sanitizers, soak tests are brief."""
    return os.environ.get("FLOPSX_STRESS") == "long"
