import itertools
import warnings

import pytest
import torch
from torch.utils.flop_counter import register_flop_formula

import flopsx
from tests.helpers import Calls, batch, observe

WEIGHT = torch.ones(8, 16)
_numbers = itertools.count()


def define():
    @torch.library.custom_op(f"custom_test::op{next(_numbers)}", mutates_args=())
    def op(x: torch.Tensor, weights: list[torch.Tensor], *, times: int = 1) -> torch.Tensor:
        return x @ weights[0]

    return op


def test_an_op_without_a_formula_is_listed_and_the_ops_inside_it_count():
    op = define()
    profile = observe(lambda: op(batch(), [WEIGHT]))
    (listed,) = profile.uncounted
    assert (listed.name, listed.calls, listed.host_seconds > 0) == (op._qualname, 1, True)
    assert profile.total.forward.macs == 512
    assert op._qualname in str(profile)


@pytest.mark.parametrize(
    "name_it",
    [
        lambda op: op,
        lambda op: op._qualname,
        lambda op: op._opoverload,
        lambda op: op._opoverload.overloadpacket,
    ],
)
def test_a_formula_speaks_for_the_whole_call(name_it):
    op, devices = define(), []

    def formula(x, weights, *, times):
        devices.append(x.device.type)
        return times * x.numel() * weights[0].shape[1]

    flopsx.register_formula(name_it(op), formula)
    x = batch()
    profile = observe(lambda: op(x, [WEIGHT], times=3))
    cost = profile.total.forward
    assert (cost.macs, cost.flops, cost.bytes) == (1536, 3072, 4 * (32 + 128 + 64))
    assert (profile.uncounted, devices) == ((), ["meta"])


@pytest.mark.parametrize("kind", [dict, flopsx.Cost])
def test_a_formula_may_give_all_three_counts(kind):
    op, x = define(), batch()
    flopsx.register_formula(op, lambda *_, **__: kind(macs=2**70, flops=2**72, bytes=5))
    cost = observe(lambda: op(x, [WEIGHT])).total.forward
    assert (cost.macs, cost.flops, cost.bytes) == (2**70, 2**72, 5)


def test_a_formula_registered_with_torch_is_picked_up():
    op = define()

    @register_flop_formula(op._opoverload.overloadpacket)
    def _(x_shape, weight_shapes, out_shape=None, **kwargs):
        return 6 * x_shape[1] * out_shape.numel()

    profile = observe(lambda: op(batch(), [WEIGHT]))
    assert (profile.total.forward.macs, profile.uncounted) == (1536, ())


@pytest.mark.parametrize("formula", [lambda *_, **__: 1 / 0, lambda *_, **__: "many", lambda: 1])
def test_a_failing_formula_warns_once_and_its_op_becomes_uncounted(formula):
    op, x, outputs = define(), batch(), []
    flopsx.register_formula(op, formula)
    with pytest.warns(RuntimeWarning, match=f"formula for {op._qualname}") as caught:
        profile = observe(lambda: outputs.extend(op(x, [WEIGHT]) for _ in range(3)))
    assert (len(caught), [each.calls for each in profile.uncounted]) == (1, [3])
    assert torch.equal(outputs[0], x @ WEIGHT)


def test_a_failing_formula_does_not_raise_where_warnings_are_errors(capsys):
    op = define()
    flopsx.register_formula(op, lambda: 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        observe(lambda: op(batch(), [WEIGHT]))
    assert "uncounted from now on" in capsys.readouterr().err


def test_ctrl_c_in_a_formula_reaches_the_program():
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    op = define()
    flopsx.register_formula(op, interrupted)
    with pytest.raises(KeyboardInterrupt):
        observe(lambda: [op(batch(), [WEIGHT]) for _ in range(100)])


def test_an_op_defined_during_a_profile_is_tapped_or_noted():
    def in_a_module():
        op = define()
        Calls(lambda _, x: op(x, [WEIGHT]))(batch())

    assert len(observe(in_a_module).uncounted) == 1
    late = observe(lambda: define()(batch(), [WEIGHT]))
    assert "were defined after" in late.notes[0]
    assert late.analysis.is_lower_bound


def test_an_op_can_be_redefined_with_another_schema():
    @torch.library.custom_op("custom_test::twice", mutates_args=())
    def first(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    observe(lambda: first(batch()))

    @torch.library.custom_op("custom_test::twice", mutates_args=("y",))
    def second(x: torch.Tensor, y: torch.Tensor) -> None:
        y.copy_(x)

    flopsx.register_formula(second, lambda x, y: 7)
    assert observe(lambda: second(batch(), batch())).total.forward.macs == 7


@pytest.mark.parametrize(
    ("op", "formula", "error", "message"),
    [
        ("custom_test::missing", print, ValueError, "no op named"),
        (torch.matmul, print, TypeError, "op must be a custom op"),
        ("aten::mm", 3, TypeError, "must be callable"),
        (torch.ops.aten.einsum, print, ValueError, "composed of other ops"),
    ],
)
def test_bad_registrations_are_refused(op, formula, error, message):
    with pytest.raises(error, match=message):
        flopsx.register_formula(op, formula)
