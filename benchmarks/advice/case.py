"""A job with a fault, and the parts that the jobs share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

# A job calls this after each step, with the amount of work that the step did.
Mark = Callable[[float], None]
Job = Callable[[bool, Mark], None]  # its first argument says whether it follows the advice


class Case(NamedTuple):
    """`advice` are the words of the finding that the job follows."""

    job: Job
    advice: str
    ranks: int = 1
    is_about_memory: bool = False
    peaks: str | None = None
    first_step: int = 2  # the earlier ones are not timed


CASES: dict[str, Case] = {}


def case(advice: str, **settings: Any) -> Callable[[Job], Job]:
    def register(job: Job) -> Job:
        CASES[job.__name__] = Case(job, advice, **settings)
        return job

    return register


def llama(width: int = 256, layers: int = 2, vocabulary: int = 512, **more: Any) -> Any:
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(1, width // 64),
        vocab_size=vocabulary,
        eos_token_id=None,
        pad_token_id=0,
        **more,
    )
    return transformers.LlamaForCausalLM(config)


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(1, 500, (batch, length))


def loss_of(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def train(
    model: nn.Module,
    mark: Mark,
    loss: Callable[[], torch.Tensor],
    *,
    steps: int = 8,
    work: float = 1,
    optimizer: torch.optim.Optimizer | None = None,
    after: Callable[[int], object] = lambda step: None,
) -> None:
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for step in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        after(step)
        mark(work)


def infer(mark: Mark, call: Callable[[], object], steps: int = 8, work: float = 1) -> None:
    with torch.no_grad():
        for _ in range(steps):
            call()
            mark(work)
