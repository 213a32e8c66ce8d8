"""Real jobs, by the real clock: the first finding names the planted cause, and none is made up."""

import fnmatch
import gc

import pytest
import torch

import flopsx
from tests.analysis import jobs
from tests.steps.conftest import elapse  # noqa: F401

# The job, the first finding's kind, what its text must say, and the module that it links to.
ANY = object()
PLANTED = [
    (jobs.slow_loader, "loading", ["workers"], None),
    (jobs.slow_logging, "outside", ["region logging"], None),
    (jobs.idle_server, "outside", ["outside the model", "lines=True"], None),
    (jobs.slow_logits_processor, "outside", ["generate() itself", "logits processors"], None),
    (jobs.garbage_collection, "garbage collection", ["gc.freeze()"], None),
    (jobs.sorting_for_a_metric, "slowest", ["aten::sort", "outside any module"], None),
    (jobs.recompiling, "recompile", ["dynamic=True"], None),
    (jobs.dropout_everywhere, "spread", ["20 Dropout modules", "bernoulli", "eval()"], ANY),
    (jobs.norm_written_out, "spread", ["20 Norm modules", "torch.compile"], ANY),
    (jobs.copies_everywhere, "spread", ["aten::clone", "contiguous()"], ANY),
    (jobs.growing_by_cat, "slowest", ["aten::cat", "allocated beforehand"], "part"),
    (jobs.slow_python_in_a_class, "host", ["Sleeper's own code", "20 modules"], ANY),
    (jobs.reading_one_by_one, "host", ["4,096 values a step", "tolist()"], "part"),
    (jobs.building_a_mask, "slowest", ["is_causal=True"], "part"),
    (jobs.one_long_wait, "stall", ["1 of 20 steps"], None),
    (jobs.slow_custom_op, "slowest", ["flopsx_jobs::slow"], "part"),
    (jobs.tiny_calls, "host", ["200 op calls a step", "larger batches"], ANY),
    (jobs.unfused_attention, "attention", ["Use scaled_dot_product_attention"], "part"),
    (jobs.long_attention, "slowest", ["Fused attention", "shorter sequences"], "part"),
    (jobs.huge_head, "slowest", ["94% of the MACs", "smaller"], "head"),
    (jobs.one_row_at_a_time, "batch", ["one row", "larger batch"], "*"),
    (jobs.float64_by_accident, "float64", [".double()"], "*"),
    (jobs.dense_embedding_gradient, "slowest", ["sparse=True"], ""),
    (jobs.tied_embedding_gradient, "spread", ["shared with another layer"], ANY),
    (jobs.untied_embedding_beside_tied_weights, "slowest", ["sparse=True"], "table"),
    (jobs.optimizer_for_a_tiny_batch, "optimizer", ["fused=True"], None),
    (jobs.checkpointing, "recompute", ["33% of the MACs", "fewer blocks"], "inner.*"),
    (jobs.forgotten_head, "unused", ["head.weight", "never ran"], "head"),
    (jobs.leak, "growth", ["1.05 MB a step"], None),
]
HEALTHY = [
    jobs.healthy_mlp,
    jobs.healthy_convolutions,
    jobs.healthy_transformer,
    jobs.healthy_inference,
    jobs.healthy_loader,
]


@pytest.fixture(autouse=True)
def one_thread():
    """Threads that wait for a busy core, and other tests' garbage, would be causes of their own."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.disable()
    yield
    gc.enable()
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("job", "kind", "words", "module"), PLANTED, ids=[job.__name__ for job, *_ in PLANTED]
)
def test_the_first_finding_names_the_planted_cause(job, kind, words, module):
    profile = job()
    first, *others = profile.analysis.findings
    assert first.kind == kind, first
    assert [word for word in words if word not in first.text] == []
    assert "%" in first.text or kind == "growth"
    if module is ANY:
        assert fnmatch.filter(profile, first.module)
    else:
        assert first.module == module
    assert all("DataLoader" not in each.text and each.kind != "loading" for each in others)


@pytest.mark.parametrize("job", HEALTHY)
def test_a_healthy_job_gets_no_advice(job):
    assert [each.text for each in job().analysis.findings] == []


@pytest.mark.parametrize("is_inside", [False, True])
def test_one_stall_is_no_cost_of_every_step(is_inside):
    findings = jobs.one_long_wait(is_inside).analysis.findings
    assert [each.kind for each in findings if each.share > 0.2] == ["stall"]


def test_sampling_is_one_finding_that_asks_for_no_fewer_draws():
    texts = [each.text for each in jobs.sampling_from_many_tokens().analysis.findings]
    assert texts[0].startswith("Sampling in generate()")
    assert sum("multinomial" in text or "generate()" in text for text in texts) == 1


def test_steps_that_differ_by_noise_have_no_cause(elapse):  # noqa: F811
    with flopsx.profile() as profiler:
        for step in range(4):
            elapse(0.3 + 0.002 * step)
            profiler.step()
    assert {step.cause for step in profiler.result().slowest_steps} == {None}
