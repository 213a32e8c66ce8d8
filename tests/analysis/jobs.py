"""Small real jobs. Each planted cause takes many times as long as the rest of its job."""

import gc
import time
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

import flopsx
from tests.helpers import Calls

WORDS = [first + second for first in "abcd" for second in "vwxyz"]


def run(model, step, steps=3, **options):
    step()
    with flopsx.profile(model, **options) as profiler:
        for _ in range(steps):
            step()
            profiler.step()
    return profiler.result()


def infer(model, *inputs, **options):
    with torch.no_grad():
        return run(model, lambda: model(*inputs), **options)


def train(model, *inputs, optimizer=None, between=lambda: None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters())

    def step():
        model(*inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        between()

    return run(model, step, **options)


def named(make):
    """No two have a name in common, so only their op or their class joins them."""
    return nn.Sequential(OrderedDict((word, make()) for word in WORDS))


def mlp(width=64, depth=2):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))


def after_mlp(function, **parts):
    """The function runs in the module `part`."""
    return nn.Sequential(OrderedDict(body=mlp(), part=Calls(function, **parts)))


def rows(count=64, width=64):
    return torch.randn(count, width)


class SlowData(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        time.sleep(0.1)
        return rows()


class Norm(nn.Module):
    def forward(self, x):
        wide = x.abs() + 1
        return (x - wide.mean(-1, keepdim=True)) * torch.rsqrt(wide.pow(2)) / wide


class Sleeper(nn.Module):
    def forward(self, x):
        time.sleep(0.005)
        return x


@torch.library.custom_op("flopsx_jobs::slow", mutates_args=())
def slow_op(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.1)
    return x.clone()


def slow_loader():
    model = mlp()
    with flopsx.profile(model) as profiler:
        for batch in DataLoader(SlowData(), batch_size=None):
            model(batch).sum().backward()
            profiler.step()
    return profiler.result()


def slow_logging():
    return train(mlp(), rows(), between=flopsx.region("logging")(lambda: time.sleep(0.1)))


def idle_server():
    model, x = mlp(), rows()
    with torch.no_grad():
        return run(model, lambda: (time.sleep(0.1), model(x)))


def slow_logits_processor():
    transformers = pytest.importorskip("transformers")

    def slow(ids, scores):
        time.sleep(0.1)
        return scores

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.ones(1, 4, dtype=torch.long)
    model.generate(prompt, max_new_tokens=2)
    with flopsx.profile(model) as profiler:
        model.generate(prompt, min_new_tokens=6, max_new_tokens=6, logits_processor=[slow])
    return profiler.result()


def garbage_collection():
    return train(mlp(), rows(), between=gc.collect)


def sorting_for_a_metric():
    scores = torch.randn(300_000)
    return train(mlp(), rows(), between=scores.sort)


def recompiling():
    model, sizes = mlp(), iter(range(2, 9))
    torch.compiler.reset()
    compiled = torch.compile(model, dynamic=False, backend="aot_eager")
    return run(model, lambda: compiled(rows(next(sizes))).sum().backward())


def dropout_everywhere():
    return infer(named(nn.Dropout), rows(256, 256))


def norm_written_out():
    return infer(named(Norm), rows(512, 512))


def copies_everywhere():
    return infer(named(lambda: Calls(lambda self, x: x.T.contiguous())), rows(512, 512))


def growing_by_cat():
    def forward(self, x):
        cache = x
        for _ in range(30):
            cache = torch.cat([cache, block])
        return cache

    block = rows(1024)
    return infer(after_mlp(forward), rows())


def slow_python_in_a_class():
    return infer(nn.Sequential(mlp(), named(Sleeper)), rows())


def reading_one_by_one():
    return infer(after_mlp(lambda self, x: [each.item() for each in x.flatten()]), rows())


def building_a_mask():
    def forward(self, x):
        mask = torch.full((4096, 4096), -torch.inf).triu(1)
        return F.scaled_dot_product_attention(*[x[None, None, :, :4]] * 3, mask[:128, :128])

    return infer(after_mlp(forward), rows(128))


def one_long_wait(is_inside=False):
    steps = iter(range(21))

    def wait():
        time.sleep(1.0 * (next(steps) == 9))

    model, x = after_mlp(lambda self, x: is_inside and wait()), rows()
    return run(model, lambda: (model(x), is_inside or wait()), steps=20)


def sampling_from_many_tokens():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=100_000, num_hidden_layers=1, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.ones(4, 2, dtype=torch.long)
    return run(model, lambda: model.generate(prompt, do_sample=True, max_new_tokens=3))


def slow_custom_op():
    return infer(after_mlp(lambda self, x: slow_op(x)), rows())


def tiny_calls():
    return infer(mlp(4, depth=200), rows(2, 4), steps=20)


def unfused_attention():
    def forward(self, x):
        x = x.view(1, -1, 16)
        return (x @ x.mT / 4).softmax(-1) @ x

    return infer(after_mlp(forward), rows(512))


def long_attention():
    def forward(self, x):
        return F.scaled_dot_product_attention(*[x.view(1, 1, -1, 64)] * 3)

    return infer(after_mlp(forward), rows(4096))


def huge_head():
    model = nn.Sequential(OrderedDict(body=mlp(512, 2), head=nn.Linear(512, 16384, bias=False)))
    return infer(model, rows(128, 512))


def one_row_at_a_time():
    return infer(mlp(2048, 2), rows(1, 2048), steps=20)


def float64_by_accident():
    return train(mlp(256).double(), rows(1024, 256).double())


def dense_embedding_gradient():
    model = nn.Embedding(200_000, 64)
    return run(model, lambda: (model(torch.arange(8)).sum().backward(), model.zero_grad()))


def tied_embedding_gradient():
    parts = {"table": nn.Embedding(200_000, 64), "again": nn.Embedding(200_000, 64)}
    model = Calls(lambda self, x: self.table(x) + self.again(x), **parts)
    model.again.weight = model.table.weight
    return run(model, lambda: (model(torch.arange(8)).sum().backward(), model.zero_grad()))


def untied_embedding_beside_tied_weights():
    parts = {"table": nn.Embedding(200_000, 64), "one": nn.Module(), "other": nn.Module()}
    model = Calls(lambda self, x: self.table(x), **parts)
    model.one.weight = model.other.weight = nn.Parameter(torch.empty(300_000, 64), False)
    return run(model, lambda: (model(torch.arange(8)).sum().backward(), model.zero_grad()))


def optimizer_for_a_tiny_batch():
    model = Calls(lambda self, x: self.scale * x, scale=nn.Parameter(torch.ones(1)))
    large = nn.Parameter(torch.ones(2_000_000))
    large.grad = torch.ones_like(large)
    optimizer = torch.optim.Adam([large, model.scale])
    return run(model, lambda: (model(rows()).sum().backward(), optimizer.step()))


def checkpointing():
    # The input's gradient is the only one, so the forward, redone, is a third of the work.
    model = Calls(
        lambda self, x: checkpoint(self.inner, x, use_reentrant=True),
        inner=mlp(512, 4).requires_grad_(False),
    )
    x = rows(256, 512).requires_grad_()
    return run(model, lambda: model(x).sum().backward())


def forgotten_head():
    model = Calls(lambda self, x: self.body(x), body=mlp(512, 4), head=nn.Linear(512, 10))
    return train(model, rows(256, 512))


def leak():
    model, x, kept = mlp(512, 4), rows(256, 512), []
    with torch.no_grad():
        return run(model, lambda: kept.append(model(x).repeat(2, 1)), steps=12, memory=True)


def healthy_mlp():
    layers = [part for _ in range(4) for part in (nn.Linear(512, 512), nn.ReLU())]
    return train(nn.Sequential(*layers), rows(512, 512))


def healthy_convolutions():
    layers = [part for _ in range(4) for part in (nn.Conv2d(96, 96, 3, padding=1), nn.ReLU())]
    return train(nn.Sequential(*layers), torch.randn(4, 96, 24, 24))


def healthy_transformer():
    layer = nn.TransformerEncoderLayer(384, 6, 1536, dropout=0.0, batch_first=True)
    return train(nn.TransformerEncoder(layer, 2), torch.randn(4, 64, 384))


def healthy_inference():
    return infer(mlp(512, 6), rows(1024, 512))


def healthy_loader():
    model, batches = mlp(512, 4), [rows(512, 512) for _ in range(4)]
    model(batches[0]).sum().backward()
    with flopsx.profile(model) as profiler:
        for batch in DataLoader(batches, batch_size=None):
            model(batch).sum().backward()
            profiler.step()
    return profiler.result()
