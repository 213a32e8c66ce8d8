"""While nothing is observed, the dispatcher skips the typed taps."""

import pytest
import torch
from torch.library import _scoped_library

import flopsx

Key = torch._C.DispatchKey


@pytest.fixture
def goes_through_tap():
    """Runs `neg`, and tells by the keys that a kernel above the tap is given."""
    seen = []

    def above(keys, x):
        seen.append(keys.has(Key.BackendSelect))
        return torch.ops.aten.neg.default.redispatch(keys.remove(Key.ADInplaceOrView), x)

    def run():
        assert torch.ones(1).neg().item() == -1
        return seen.pop()

    with _scoped_library("aten", "IMPL") as library:
        library.impl("neg", above, "ADInplaceOrView", with_keyset=True)
        yield run


def calls_of_neg(profiler):
    return sum(op.calls for op in profiler.result().ops if op.name == "aten::neg")


@pytest.mark.parametrize("is_reinstalled", [False, True])
def test_only_observed_steps_go_through_the_taps(goes_through_tap, is_reinstalled):
    if is_reinstalled:
        flopsx.profile().start().stop()
        flopsx.uninstall()
        assert not goes_through_tap()
    taken = []
    with flopsx.profile(skip=1, every=2) as profiler:
        for _ in range(5):
            taken.append(goes_through_tap())
            profiler.step()
    assert taken == [False, True, False, True, False]
    assert not goes_through_tap()
    assert calls_of_neg(profiler) == 2


@pytest.mark.filterwarnings("ignore:.*(Overriding|only once)")
@pytest.mark.parametrize("while_running", [False, True])
def test_a_kernel_that_is_registered_over_a_tap_is_never_skipped(while_running):
    x, first = torch.ones(1), flopsx.profile().start()
    if not while_running:
        first.stop()
    with _scoped_library("aten", "IMPL") as library:
        library.impl("neg", lambda x: x + 6, "BackendSelect")
        assert x.neg().item() == 7
        if while_running:
            first.stop()
        assert x.neg().item() == 7
        with flopsx.profile():
            assert x.neg().item() == 7
        assert x.neg().item() == 7
    assert x.neg().item() == -1
    with flopsx.profile() as profiler:
        x.neg()
    assert calls_of_neg(profiler) == 1
