"""Runs the installed torch's own operator and module samples with and without a profile."""

import copy
import random
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

import flopsx

pytestmark = pytest.mark.soak
pytest.importorskip("expecttest")

# Their results are uninitialized memory, or differ from one plain run to the next.
UNREPEATABLE = ("empty", "resize", "linalg.lstsq")


def outcome(function):
    """Results and gradients, or else the error."""
    torch.manual_seed(0)
    try:
        results, inputs = function()
        results = pytree.tree_leaves(results)
        roots = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
        if roots and inputs:
            seeds = [torch.ones_like(root) for root in roots]
            results += torch.autograd.grad(roots, inputs, seeds, allow_unused=True)
    except Exception as error:
        return type(error), str(error).splitlines()[:1]
    return [*results, torch.get_rng_state()]


def differentiable(values):
    leaves = pytree.tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def same(first, second):
    if not isinstance(first, torch.Tensor | list):
        return first == second or (first != first and second != second)
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError):
        return (
            isinstance(first, list) and len(first) == len(second) and all(map(same, first, second))
        )
    return True


def compare(cases):
    """`cases` has a name and a list of functions for each op or module."""
    samples, errors, differing, uncounted = 0, 0, [], set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, functions in cases:
            flopsx.uninstall()
            plain = [outcome(function) for function in functions]
            with flopsx.profile() as profiler:
                observed = [outcome(function) for function in functions]
            samples += len(functions)
            errors += sum(isinstance(each, tuple) for each in plain)
            uncounted |= {op.name for op in profiler.result().uncounted}
            if not all(map(same, plain, observed)):
                differing.append(name)
    print(f"{samples} samples, {errors} of which raise. Uncounted: {sorted(uncounted)}")
    assert differing == []
    assert samples > 2 * errors


def choose(infos, count):
    return infos if count is None else random.Random(0).sample(infos, count)


def test_operators(at_length):
    from torch.testing._internal.common_methods_invocations import op_db

    def call(info, sample):
        def function():
            copies = pytree.tree_map_only(
                torch.Tensor,
                lambda tensor: tensor if tensor.requires_grad else tensor.clone(),
                (sample.input, sample.args, sample.kwargs),
            )
            return info(copies[0], *copies[1], **copies[2]), differentiable(copies)

        return function

    def cases():
        for info in choose(op_db, None if at_length else 60):
            if any(part in info.name for part in UNREPEATABLE):
                continue
            samples = []
            for dtype in (torch.float32, torch.complex64, torch.int64):
                if info.supports_dtype(dtype, "cpu"):
                    grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
                    samples += info.sample_inputs("cpu", dtype, requires_grad=grad)
            if info.error_inputs_func:
                samples += [error.sample_input for error in info.error_inputs("cpu")]
            yield info.full_name, [call(info, sample) for sample in samples]

    compare(cases())


def test_modules(at_length):
    from torch.testing._internal.common_modules import module_db

    def call(info, sample):
        def function():
            made, given = copy.deepcopy(sample.constructor_input), sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs)
            inputs = differentiable([given.args, given.kwargs, list(module.parameters())])
            return module(*given.args, **given.kwargs), inputs

        return function

    def cases():
        for info in choose(module_db, None if at_length else 12):
            samples = info.module_inputs_func(
                info, device="cpu", dtype=torch.float32, requires_grad=True, training=True
            )
            yield info.name, [call(info, each) for each in samples if each.forward_input]

    compare(cases())
