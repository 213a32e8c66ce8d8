"""The job that a profile from `flopsx model` stands for."""

from dataclasses import dataclass

from flopsx.result.op import Op


@dataclass(frozen=True, slots=True)
class Sizing:
    """What fits on a card with `memory_bytes`. The figures apply to no other size of card.

    `largest_batch` is 0 if no batch fits. Each remedy is a set of options that makes the job fit.
    """

    memory_bytes: int
    largest_batch: int
    remedies: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Plan:
    """A planned job. The profile is of one of `gpus`, with `batch` samples or `tokens` per step.

    A step of generation is the prompt and all `new_tokens`. The profile's ops are then the sum of
    `prefill_ops` and `decode_ops`, and its activations include `cache_bytes` of keys and values.
    """

    job: str
    batch: int
    tokens: int | None = None
    gpus: int = 1
    new_tokens: int | None = None
    prefill_ops: tuple[Op, ...] = ()
    decode_ops: tuple[Op, ...] = ()
    cache_bytes: int = 0
    sizing: Sizing | None = None
