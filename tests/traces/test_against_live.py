"""A CPU job is run under both profilers, and the trace must give the live profile's counts."""

import contextlib
from collections import Counter

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.helpers import PHASES, Calls, batch, linear, macs


def traced(step, folder, steps=2, **options):
    options = {"record_shapes": True, "with_stack": True} | options
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=steps + 1)
    with torch.profiler.profile(schedule=schedule, **options) as profiler:
        for _ in range(1 + steps):
            step()
            profiler.step()
    profiler.export_chrome_trace(str(path := folder / "trace.json.gz"))
    return flopsx.load(path)


def live(step, steps=2):
    with flopsx.profile() as profiler:
        for _ in range(steps):
            step()
            profiler.step()
    return profiler.result()


def by_module(profile, figure):
    """The own counts of the modules that ran, by their classes and those of their callers."""
    found = Counter()
    pending = [(profile.total, ())]
    while pending:
        node, path = pending.pop()
        path = (*path, node.type) if node.calls else path
        own = tuple(getattr(getattr(node.own, phase), figure) for phase in PHASES)
        found[path, node.calls, own] += any(own)
        pending += ((child, path) for child in node.children)
    return +found


def training(model, *inputs, optimizer=None, dtype=None, **keywords):
    def step():
        with torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext():
            output = model(*inputs, **keywords)
        getattr(output, "loss", output).float().sum().backward()
        if optimizer:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        model.zero_grad()

    return step


def llama(reentrant=None, attention="sdpa", **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, attn_implementation=attention)
    model = transformers.LlamaForCausalLM(config).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens = torch.randint(50, (2, 6))
    return training(model, tokens, labels=tokens, use_cache=False, **options)


def convolutions():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4), nn.ConvTranspose2d(8, 4, 2, 2)),
        *(nn.Upsample(scale_factor=1.5), nn.Flatten(), nn.Linear(4 * 12 * 12, 5)),
    )
    return training(model, torch.randn(2, 3, 16, 16))


def with_muon():
    model = nn.Sequential(linear(), nn.Tanh(), linear(16, 4))
    return training(model, batch(), optimizer=torch.optim.Muon(model.parameters()))


def checkpointed_function(reentrant):
    def forward(self, x):
        def part(y):
            return self.last((y @ y.T) @ self.first(y)).tanh()

        return checkpoint(part, x, use_reentrant=reentrant)

    return training(Calls(forward, first=linear(), last=linear(16, 2)), batch(grad=True))


def ending_in_a_product(stops_early):
    model = Calls(
        lambda self, x: checkpoint(self.block, x, use_reentrant=False, early_stop=stops_early),
        block=nn.Sequential(linear(), linear(16, 2)),
    )
    return training(model, batch(grad=True))


def shared_module():
    shared = linear(8, 8)
    return training(nn.Sequential(nn.Sequential(shared), nn.Sequential(shared)), batch())


def gradient_penalty():
    model, x = nn.Sequential(linear(), nn.Tanh(), linear(16, 1)), batch(grad=True)

    def step():
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        gradient.square().sum().backward()

    return step


def custom_function():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(context, gradient):
            x, weight = context.saved_tensors
            return gradient @ weight.T, x.T @ gradient

    inner = Calls(lambda self, x: Product.apply(x, self.w), w=nn.Parameter(torch.randn(16, 3)))
    return training(nn.Sequential(linear(), inner), batch())


def closure():
    model = nn.Sequential(linear(), linear(16, 1))
    optimizer, step = torch.optim.SGD(model.parameters(), 0.01), training(model, batch())
    return lambda: optimizer.step(step)


def inference():
    model, x = nn.Sequential(linear(), nn.GELU("tanh"), nn.LSTM(16, 8), nn.Identity()), batch()
    return torch.inference_mode()(lambda: model(x))


JOBS = {
    "llama": llama,
    "eager attention": lambda: llama(attention="eager"),
    "checkpointed": lambda: llama(reentrant=False),
    "reentrant": lambda: llama(reentrant=True),
    "autocast": lambda: llama(attention="eager", dtype=torch.bfloat16),
    "convolutions": convolutions,
    "muon": with_muon,
    "checkpointed function": lambda: checkpointed_function(False),
    "reentrant function": lambda: checkpointed_function(True),
    "early stop": lambda: ending_in_a_product(True),
    "no early stop": lambda: ending_in_a_product(False),
    "shared module": shared_module,
    "gradient penalty": gradient_penalty,
    "custom function": custom_function,
    "closure": closure,
    "inference": inference,
}


@pytest.mark.parametrize("job", JOBS)
def test_macs_agree_by_module_and_phase(job, tmp_path):
    step = JOBS[job]()
    from_trace, expected = traced(step, tmp_path), live(step)
    assert from_trace.steps == 2
    assert by_module(from_trace, "macs") == by_module(expected, "macs")
    assert expected.total.all_phases.macs > 0


@pytest.mark.parametrize("job", ["llama", "checkpointed", "autocast", "convolutions"])
def test_ops_have_the_same_rows(job, tmp_path):
    def rows(profile):
        found = Counter()
        for op in profile.ops:
            if op.name == "aten::cat":  # a trace has no dtype for a list of tensors
                found[op.name, op.phase] += op.calls
                continue
            for figure in ("calls", "flops", "bytes", "masked_macs"):
                found[op.name, op.phase, op.dtype, op.shapes, op.family, figure] += getattr(
                    op, figure
                )
        return +found

    step = JOBS[job]()
    from_trace, expected = traced(step, tmp_path), live(step)
    assert rows(from_trace) == rows(expected)
    assert not from_trace.analysis.is_lower_bound


def test_modules_are_named_by_class_and_position(tmp_path):
    profile = traced(llama(), tmp_path, steps=1)
    layer = "LlamaModel.LlamaDecoderLayer.1"
    assert profile[""].type == "LlamaForCausalLM"
    assert macs(profile[f"{layer}.LlamaAttention.Linear_1"]) == (12 * 32 * 16, 2 * 12 * 32 * 16, 0)
    assert profile["Linear"].forward.macs == 12 * 32 * 50
    assert (profile.total.params, profile[layer].trainable_params) == (None, None)


def test_clipping_and_the_update_are_the_optimizers(tmp_path):
    model = nn.Sequential(linear(), linear(16, 4))
    step = training(model, batch(), optimizer=torch.optim.AdamW(model.parameters()))
    profile = traced(step, tmp_path, with_stack=False)
    phases = {op.name: op.phase for op in profile.ops}
    assert (phases["aten::linalg_vector_norm"], phases["aten::addcdiv_"]) == ("optimizer",) * 2
    assert profile.total.optimizer.flops == live(step).total.optimizer.flops


def test_without_stacks_the_phases_are_still_known(tmp_path):
    step = llama(reentrant=False)
    profile = traced(step, tmp_path, with_stack=False)
    assert macs(profile.total) == macs(live(step).total)
    assert profile.modules == ()
    assert "The trace has no modules: give torch.profiler with_stack=True." in profile.notes


def test_without_shapes_the_counts_are_none(tmp_path):
    profile = traced(llama(), tmp_path, record_shapes=False)
    assert {op.macs for op in profile.ops} == {profile[""].forward.macs} == {None}
    assert profile[""].backward.host_seconds > 0
    assert (profile.analysis.mfu, profile.analysis.flops_per_second) == (None, None)
    assert "The trace has no counts: give torch.profiler record_shapes=True." in profile.notes
    assert "detail=" not in profile.report()


def test_a_range_is_a_region_with_its_backward(tmp_path):
    model = nn.Sequential(linear(), linear(16, 4))

    def step():
        with torch.profiler.record_function('the "first" \\ layer'):
            hidden = model[0](batch(grad=True))
        model[1](hidden).sum().backward()

    (region,) = traced(step, tmp_path).regions
    assert (region.calls, macs(region)) == (2, (2 * 512, 4 * 512, 0))
    assert "first" in region.name


def test_what_the_compiler_traces_is_not_counted(tmp_path):
    torch.compiler.reset()
    compiled, x = torch.compile(lambda x: (x @ x.T).relu(), backend="aot_eager"), batch()
    with torch.profiler.profile(record_shapes=True) as profiler:
        compiled(x)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    profile = flopsx.load(tmp_path / "trace.json")
    assert profile.total.all_phases.macs == 4 * 8 * 4
    assert profile.run.compiling > profile.wall_seconds


def test_a_registered_formula_counts(tmp_path):
    # torch 2.16 leaves a call of a `custom_op` on the CPU out of its trace.
    torch.library.define("traces::double", "(Tensor x) -> Tensor")
    torch.library.impl("traces::double", "cpu", lambda x: x * 2)
    torch.library.register_fake("traces::double", torch.empty_like)
    double = torch.ops.traces.double
    assert [op.name for op in traced(lambda: double(batch()), tmp_path).uncounted] == [
        "traces::double"
    ]
    flopsx.register_formula(double, lambda x: 10 * x.numel())
    assert flopsx.load(tmp_path / "trace.json.gz").total.forward.macs == 2 * 320


def test_reading_a_trace_leaves_a_live_profile_and_the_random_state_alone(tmp_path):
    traced(training(nn.Sequential(linear(), nn.Dropout()), batch()), tmp_path)
    state = torch.get_rng_state()
    with flopsx.profile() as profiler, torch.autocast("cpu"):
        assert flopsx.load(tmp_path / "trace.json.gz").total.forward.macs == 1024
    assert (profiler.result().ops, profiler.result().notes) == ((), ())
    assert torch.equal(state, torch.get_rng_state())
