"""Jobs whose fault lies in the model."""

import math

import peft
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from benchmarks.advice.case import Mark, case, infer, llama, loss_of, tokens, train


@case("Use scaled_dot_product_attention")
def eager_attention(follows: bool, mark: Mark) -> None:
    model = llama(128, attn_implementation="sdpa" if follows else "eager")
    ids = tokens(1, 1024)
    train(model, mark, lambda: loss_of(model, ids))


@case("dropout_p=0")
def attention_dropout(follows: bool, mark: Mark) -> None:
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 512}
    config = transformers.BertConfig(
        num_hidden_layers=2, attention_probs_dropout_prob=0.1 * (not follows), **sizes
    )
    config.vocab_size = 512
    model, ids = transformers.BertForMaskedLM(config), tokens(2, 384)
    train(model, mark, lambda: model(input_ids=ids, labels=ids).loss)


@case("set p=0")
def lora_dropout(follows: bool, mark: Mark) -> None:
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1 * (not follows))
    model, ids = peft.get_peft_model(llama(128), config), tokens(8, 128)
    train(model, mark, lambda: loss_of(model, ids))


@case("checkpoint fewer blocks")
def checkpointed_lora(follows: bool, mark: Mark) -> None:
    model, ids = peft.get_peft_model(llama(), peft.LoraConfig()), tokens(4, 128)
    if not follows:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    train(model.train(), mark, lambda: loss_of(model, ids))


@case(".double()")
def features_from_numpy(follows: bool, mark: Mark) -> None:
    dtype = torch.float32 if follows else torch.float64
    layers = (part for _ in range(4) for part in (nn.Linear(512, 512), nn.ReLU()))
    model, x = nn.Sequential(*layers).to(dtype), torch.randn(512, 512, dtype=dtype)
    train(model, mark, lambda: model(x).mean())


@case("outside autocast")
def head_in_float32(follows: bool, mark: Mark) -> None:
    model, ids = llama(vocabulary=4096), tokens(4, 128)

    def call() -> None:
        with torch.autocast("cpu", torch.bfloat16):
            states = model.model(ids).last_hidden_state
        with torch.autocast("cpu", torch.bfloat16, enabled=follows):
            model.lm_head(states)

    infer(mark, call)


@case("float32", peaks="measure")
def float16_on_a_cpu(follows: bool, mark: Mark) -> None:
    model, ids = llama(512).to(torch.float32 if follows else torch.float16), tokens(2, 64)
    infer(mark, lambda: model(ids), steps=6)


@case("use a larger batch")
def decoding_one_sequence(follows: bool, mark: Mark) -> None:
    model, ids = llama(1024).eval(), tokens(16 if follows else 1, 1)
    infer(mark, lambda: model.generate(ids, max_new_tokens=6), steps=5, work=len(ids))


@case("Use larger batches")
def tiny_batches(follows: bool, mark: Mark) -> None:
    model, ids = llama(64, 4), tokens(8 if follows else 1, 8)
    train(model, mark, lambda: loss_of(model, ids), steps=30, work=len(ids))


@case("only the rows whose results are needed")
def logits_of_every_position(follows: bool, mark: Mark) -> None:
    model, ids = llama(vocabulary=32000), tokens(1, 256)
    infer(mark, lambda: model(ids, logits_to_keep=int(follows)))


@case("shorter sequences")
def long_sequences(follows: bool, mark: Mark) -> None:
    model, ids = llama(64), tokens(8, 512) if follows else tokens(1, 4096)
    infer(mark, lambda: model(ids))


@case("decode greedily")
def sampling(follows: bool, mark: Mark) -> None:
    model, ids = llama(64, 1, 64000).eval(), tokens(4, 4)
    infer(mark, lambda: model.generate(ids, do_sample=not follows, max_new_tokens=4), steps=6)


class Layer(nn.Linear):
    """A projection, and then whatever the job does with its result."""

    def __init__(self, width: int, rest: object) -> None:
        super().__init__(width, width)
        self.rest = rest

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.rest(super().forward(x))


@case("is_causal=True")
def mask_in_every_call(follows: bool, mark: Mark) -> None:
    def attend(x: torch.Tensor) -> torch.Tensor:
        mask = None if follows else torch.full((2048, 2048), -math.inf).triu(1)
        return F.scaled_dot_product_attention(x, x, x, mask, is_causal=follows)

    model, x = Layer(32, attend), torch.randn(1, 1, 2048, 32)
    infer(mark, lambda: model(x))


@case("Write that line with tensor ops")
def positions_in_python(follows: bool, mark: Mark) -> None:
    def add_positions(x: torch.Tensor) -> torch.Tensor:
        if follows:
            return x + (torch.arange(256)[:, None] / 1.03 ** torch.arange(256)).sin()
        return x + torch.tensor([[math.sin(i / 1.03**j) for j in range(256)] for i in range(256)])

    model, x = Layer(256, add_positions), torch.randn(16, 256, 256)
    train(model, mark, lambda: model(x).mean())


@case("allocated beforehand")
def cache_that_grows(follows: bool, mark: Mark) -> None:
    def remember(x: torch.Tensor) -> torch.Tensor:
        cache = x.new_empty(64, *x.shape) if follows else x.new_empty(0, *x.shape)
        for at in range(64):
            if follows:
                cache[at] = x
            else:
                cache = torch.cat([cache, x[None]])
        return cache

    model, x = Layer(256, remember), torch.randn(64, 256)
    infer(mark, lambda: model(x))


@case("split() or unbind()")
def slices_over_time(follows: bool, mark: Mark) -> None:
    def scan(x: torch.Tensor) -> torch.Tensor:
        state = 0
        for each in x.unbind() if follows else (x[at] for at in range(len(x))):
            state = torch.tanh(state + each)
        return state

    model, x = Layer(128, scan), torch.randn(96, 64, 128)
    train(model, mark, lambda: model(x).mean())


@case("torch.compile fuses")
def activation_written_out(follows: bool, mark: Mark) -> None:
    def gate(x: torch.Tensor) -> torch.Tensor:
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return 0.5 * x * (1 + (0.8 * (x + 0.045 * x * x * x)).clamp(-1, 1))

    model, x = nn.Sequential(*(Layer(64, gate) for _ in range(2))), torch.randn(32768, 64)
    called = torch.compile(model) if follows else model
    infer(mark, lambda: called(x))


@case("sparse=True")
def large_embedding(follows: bool, mark: Mark) -> None:
    model = nn.Sequential(nn.Embedding(300_000, 64, sparse=follows), nn.Linear(64, 64))
    ids, optimizer = tokens(64, 16), torch.optim.SGD(model.parameters())
    train(model, mark, lambda: model(ids).mean(), optimizer=optimizer)


@case("dynamic=True", first_step=0)
def new_shapes(follows: bool, mark: Mark) -> None:
    torch.compiler.reset()
    model, sizes = nn.Sequential(nn.Linear(64, 64), nn.GELU()), iter(range(8, 16))
    compiled = torch.compile(model, dynamic=follows, backend="aot_eager")
    train(model, mark, lambda: compiled(torch.ones(next(sizes), 64)).mean())


@case("Checkpointing them", is_about_memory=True)
def activations(follows: bool, mark: Mark) -> None:
    model, ids = llama(128, 8), tokens(4, 256)
    if follows:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    train(model, mark, lambda: loss_of(model, ids), steps=3)


@case("only for the positions that are needed", is_about_memory=True)
def logits_in_memory(follows: bool, mark: Mark) -> None:
    model, ids = llama(64, 1, 32000), tokens(2, 256)
    infer(mark, lambda: model(ids, logits_to_keep=int(follows)), steps=3)


@case("train fewer parameters", is_about_memory=True)
def full_fine_tuning(follows: bool, mark: Mark) -> None:
    model, ids = llama(512), tokens(1, 32)
    model = peft.get_peft_model(model, peft.LoraConfig()) if follows else model
    train(model, mark, lambda: loss_of(model, ids), steps=3)


@case("kept in a list", is_about_memory=True)
def outputs_in_a_list(follows: bool, mark: Mark) -> None:
    model, ids, kept = llama(64, 1, 4096), tokens(2, 64), []

    def call() -> None:
        logits = model(ids).logits
        kept.append(logits.argmax(-1).tolist() if follows else logits)

    infer(mark, call, steps=16)
