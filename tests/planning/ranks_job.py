"""Trains small models on two gloo ranks. test_real_ranks.py compares their plans with this."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers.distributed import DistributedConfig

import flopsx
from tests.distributed.launch import serve
from tests.planning.jobs import CONFIGS

BATCH, SEQ, PASSES = 2, 128, 4
LLAMA = CONFIGS["llama"] | {"num_hidden_layers": 4, "num_key_value_heads": 2}
JOBS = {
    "tensor": LLAMA,
    "tied tensor": LLAMA | {"tie_word_embeddings": True},
    "expert": CONFIGS["mixtral"],
    "pipeline": LLAMA,
    "zero1": LLAMA,
    "accumulation": LLAMA,
}


def loaded(name, **parallel):
    folder = Path(sys.argv[1], name)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**JOBS[name])
    model = transformers.AutoModelForCausalLM.from_config(config)
    if parallel:
        model.save_pretrained(folder)
        dist.barrier()
        split = DistributedConfig(**parallel)
        model = type(model).from_pretrained(folder, distributed_config=split)
    return model.train()


def trained(name, model, step, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), foreach=False)
    with flopsx.profile(model, memory=True, skip=2) as profiler:
        for _ in range(3):
            step(torch.randint(3, 256, (BATCH, SEQ)))
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()
    profiler.result().save(Path(sys.argv[1], f"{name}.{dist.get_rank()}.json"))


def plain(model):
    return lambda tokens: model(tokens, labels=tokens, use_cache=False).loss.backward()


def let_gloo_finish(head, inputs, logits):
    """Its threads free the buffers of the gathered logits a moment after the call has ended."""
    logits.detach()[0, 0, 0].item()
    time.sleep(0.1)


class Stage(torch.nn.Module):
    def __init__(self, model, rank):
        super().__init__()
        self.model, self.lm_head = model.model, model.lm_head if rank else None
        self.model.layers = self.model.layers[2 * rank : 2 * rank + 2]
        setattr(self.model, "embed_tokens" if rank else "norm", torch.nn.Identity())

    def forward(self, given):
        hidden = self.model(inputs_embeds=self.model.embed_tokens(given), use_cache=False)[0]
        return self.lm_head(hidden) if self.lm_head else hidden


def pipeline():
    rank, whole = dist.get_rank(), loaded("pipeline")
    model = Stage(whole, rank)
    schedule = Schedule1F1B(
        PipelineStage(model, rank, 2, torch.device("cpu")),
        PASSES,
        lambda logits, labels: transformers.loss.loss_utils.ForCausalLMLoss(logits, labels, 1024),
    )

    def step(tokens):
        tokens = tokens.repeat(PASSES, 1)
        schedule.step(*[tokens] * (not rank), target=tokens if rank else None, return_outputs=False)

    trained("pipeline", model, step)


def accumulation():
    model = torch.nn.parallel.DistributedDataParallel(loaded("accumulation"))

    def step(tokens):
        with model.no_sync():
            for _ in range(PASSES - 1):
                plain(model)(tokens)
        plain(model)(tokens)

    trained("accumulation", model, step)


def main():
    dist.init_process_group("gloo")
    torch.backends.mkldnn.enabled = False  # the ranks stand for GPUs, as in test_memory.py
    for name in ("tensor", "tied tensor"):
        model = loaded(name, tp_size=2)
        model.lm_head.register_forward_hook(let_gloo_finish)
        trained(name, model, plain(model))
    trained("expert", model := loaded("expert", fsdp_size=2, ep_size=2), plain(model))
    pipeline()
    accumulation()
    model = torch.nn.parallel.DistributedDataParallel(loaded("zero1"), gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    trained("zero1", model, plain(model), optimizer)
    dist.barrier()


if __name__ == "__main__":
    serve(main)
