"""generate() in any profile."""

import copy
import pickle
import sys
import threading

import pytest
import torch
from torch import nn

import flopsx
from tests.cli.test_steps import found
from tests.helpers import linear, needs_torchscript, observe

PROMPT = torch.ones(2, 5, dtype=torch.long)


def generator(elapse):
    """A token takes a second and 128 MACs. The class is made here, as a script would make it."""

    class Generator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(9, 8), linear()

        def forward(self, ids):
            elapse(ids.size(1))
            return self.head(self.embedding(ids.long()))

        @torch.no_grad()
        def generate(self, ids, count=4):
            for _ in range(count):
                self(ids)
                ids = ids[:, -1:]

    return Generator()


@pytest.mark.parametrize("how", ["given", "found", "run", "measured"])
def test_a_models_own_generate_has_its_stages_and_times(elapse, how):
    model = generator(elapse)
    before = type(model).generate
    if how == "run":
        profile = found(lambda: generator(elapse).generate(PROMPT))
        assert (profile.samples, profile.tokens) == (None, 16)
    elif how == "measured":
        profile = flopsx.measure(model, PROMPT, method="generate")
    else:
        profile = observe(lambda: model.generate(PROMPT), model if how == "given" else None)
    assert [profile[name].forward.macs for name in ("prefill", "decode")] == [1280, 768]
    first, between = profile.generation.first_token, profile.generation.between_tokens
    assert (first.count, first.median, between.count, between.max) == (1, 5, 3, 1)
    assert type(model).generate is before


def test_a_generate_that_takes_no_tokens_is_left_alone(elapse):
    model = generator(elapse)
    profile = observe(lambda: model.generate(PROMPT.float()), model)
    assert (profile.regions, profile.generation) == ((), None)


def test_a_generate_that_raises_closes_its_region(elapse):
    model = generator(elapse)
    with flopsx.profile(model) as profiler:
        with pytest.raises(IndexError):
            model.generate(PROMPT * 100)
        model(PROMPT)
    assert (profiler.result()["prefill"].forward.macs, profiler.result().generation) == (0, None)


def test_threads_generate_side_by_side():
    meeting = threading.Barrier(2)
    model = generator(lambda _: meeting.wait(60))
    threads = [threading.Thread(target=lambda: model.generate(PROMPT)) for _ in range(2)]
    profile = observe(lambda: [[getattr(t, do)() for t in threads] for do in ("start", "join")])
    assert [profile[name].forward.macs for name in ("prefill", "decode")] == [2560, 1536]
    assert (profile.generation.first_token.count, profile.generation.between_tokens.count) == (2, 6)


def test_transformers_generates_the_same_tokens_in_two_stages():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=10)
    model = transformers.GPT2LMHeadModel(config).eval()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    with flopsx.profile() as profiler:
        tokens = model.generate(PROMPT, **options)
    profile = profiler.result()
    assert torch.equal(tokens, model.generate(PROMPT, **options))
    stages = [profile[name].forward.macs for name in ("prefill", "decode")]
    assert sum(stages) == profile.total.forward.macs
    assert stages[0] > stages[1] > 0
    assert profile.generation.between_tokens.count == 3


class Greedy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8), linear()

    def generate(self, ids):
        return torch.argmax(self.head(self.embedding(ids)), dim=-1)

    def forward(self, ids):
        return self.generate(ids)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_programs_classes_are_not_changed():
    model, before = Greedy(), (dict(vars(Greedy)), dict(vars(nn.Module)))
    with flopsx.profile():
        expected = model.generate(PROMPT)
        assert (dict(vars(Greedy)), dict(vars(nn.Module))) == before
        assert torch.equal(torch.jit.script(model)(PROMPT), expected)


def test_a_scripts_classes_can_be_sent_to_a_worker(elapse):
    cloudpickle = pytest.importorskip("cloudpickle")

    class Loader(torch.utils.data.DataLoader):
        __iter__ = None

    def program():
        Loader.__iter__ = torch.utils.data.DataLoader.__iter__  # flopsx's wrapper
        model = generator(lambda _: None)
        model.generate(PROMPT)
        program.parts = (model, torch.optim.SGD(model.parameters()), Loader([1, 2]))
        assert len(list(pickle.loads(cloudpickle.dumps(program.parts))[2])) == 2
        copy.deepcopy(program.parts)

    found(program)
    assert len(list(pickle.loads(cloudpickle.dumps(program.parts))[2])) == 2


def test_the_stages_end_when_generate_returns(elapse):
    model = generator(elapse)
    generate = model.generate
    with flopsx.profile(model) as profiler:
        for _ in range(2):
            generate(PROMPT)
            elapse(100)
            torch.ones(3, 3) @ torch.ones(3, 3)
    profile = profiler.result()
    assert [profile[name].forward.macs for name in ("prefill", "decode")] == [2560, 1536]
    assert (profile.generation.first_token.max, profile.generation.between_tokens.max) == (5, 1)


def test_an_error_that_is_kept_does_not_keep_the_stage_open(elapse):
    model = generator(elapse)
    with flopsx.profile(model) as profiler:
        with pytest.raises(IndexError) as kept:
            model.generate(PROMPT * 100)
        model(PROMPT)
        model.generate(PROMPT)
        del kept
    profile = profiler.result()
    assert (profile["prefill"].forward.macs, profile.generation.first_token.count) == (1280, 1)


def test_a_debugger_still_sees_every_line(elapse):
    model = generator(elapse)

    def traced():
        events, before = [], sys.gettrace()

        def trace(frame, event, _):
            if frame.f_code.co_name == "generate":
                events.append((event, frame.f_lineno))
                return trace

        sys.settrace(trace)
        try:
            model.generate(PROMPT)
        finally:
            sys.settrace(before)
        return events

    with flopsx.profile(model) as profiler:
        events = traced()
    assert events == traced()
    assert profiler.result().generation.between_tokens.count == 3


def test_slices_of_the_prompt_are_prefill_and_new_tokens_in_its_buffer_are_not(elapse):
    class Chunked(type(generator(elapse))):
        def generate(self, ids):
            buffer = torch.cat([ids, ids], dim=1)
            for chunk in buffer[:, :5].split(2, dim=1):
                self(chunk)
            for position in (5, 6):
                buffer[:, position] = 2
                self(buffer[:, position : position + 1])

    model = Chunked()
    profile = observe(lambda: model.generate(PROMPT), model)
    assert [profile[name].forward.macs for name in ("prefill", "decode")] == [1280, 512]
    assert (profile.generation.first_token.max, profile.generation.between_tokens.count) == (5, 2)


def test_passes_that_take_turns_are_not_timed_as_tokens(elapse):
    class Guided(type(generator(elapse))):
        def generate(self, ids):
            for _ in range(3):
                self(ids) - self(ids * 0)

    model = Guided()
    assert observe(lambda: model.generate(PROMPT), model).generation is None


def language_model(elapse, seconds, kind="Llama"):
    """Each pass takes `seconds`."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 10, "pad_token_id": 0, "eos_token_id": None}
    if kind == "Llama":
        sizes |= {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
        model = transformers.LlamaForCausalLM(config)
    else:
        sizes |= {"d_model": 8, "d_kv": 8, "d_ff": 8, "num_heads": 1, "decoder_start_token_id": 0}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(num_layers=1, **sizes)
        )
        model.encoder.register_forward_hook(lambda *_: elapse(10 * seconds))
    model.register_forward_hook(lambda *_: elapse(seconds))
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "options", "first", "between"),
    [
        ("Llama", {"prefill_chunk_size": 2}, 3, 1),
        ("Llama", {"num_beams": 2}, 1, 1),
        ("Llama", {"guidance_scale": 2.0}, 2, 2),
        ("Llama", {"use_cache": False}, 1, 1),
        ("T5", {}, 11, 1),
        ("T5", {"num_beams": 2}, 11, 1),
    ],
)
def test_a_token_takes_all_of_its_passes(elapse, kind, options, first, between):
    model = language_model(elapse, 1, kind)
    profile = observe(lambda: model.generate(PROMPT[:1], max_new_tokens=4, **options), model)
    times = profile.generation.first_token, profile.generation.between_tokens
    assert [(each.count, each.min, each.max) for each in times] == [
        (1, first, first),
        (3, between, between),
    ]


@pytest.mark.parametrize(
    ("kind", "drafts", "first"), [("Llama", True, 102), ("T5", True, 1112), ("Llama", False, 100)]
)
def test_no_token_is_out_before_the_main_model_has_checked_the_draft(elapse, kind, drafts, first):
    model, draft = (language_model(elapse, seconds, kind) for seconds in (100, 1))
    draft.generation_config.update(num_assistant_tokens=2, assistant_confidence_threshold=0.0)
    options = {"assistant_model": draft} if drafts else {"prompt_lookup_num_tokens": 2}
    profile = observe(lambda: model.generate(PROMPT[:1], max_new_tokens=8, **options), model)
    assert (profile.generation.first_token.count, profile.generation.first_token.max) == (1, first)
    assert profile.generation.between_tokens is None  # a pass gives any number of tokens
    assert profile["decode"].forward.macs > 0


@pytest.mark.parametrize(("every", "pause", "stalls"), [(4, 0, 0), (4, 90, 1), (1, 90, 1)])
def test_a_step_with_a_rollout_is_no_stall(elapse, every, pause, stalls):
    model = generator(elapse)
    with flopsx.profile(model) as profiler:
        for step in range(16):
            if step % every == 0:
                model.generate(PROMPT, count=20)
            model(PROMPT)
            elapse(pause * (step == 6))
            profiler.step()
    assert [each.kind for each in profiler.result().analysis.findings].count("stall") == stalls
