import pytest

pytest.register_assert_rewrite("tests.compiled.h100.common")


def pytest_itemcollected(item):
    # The card has no events, so the times here are the host's.
    item.add_marker(pytest.mark.filterwarnings("ignore:flopsx. Device timing was turned off"))
    item.add_marker(pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor"))
