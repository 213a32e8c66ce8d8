"""The job that a profile from `flopsx model` stands for."""

from dataclasses import dataclass
from typing import NamedTuple

from flopsx.result.op import Op
from flopsx.result.ranks import Collective


class Layout(NamedTuple):
    """How a job is split: by tensor, pipeline, expert and context parallelism, and in time.

    Ranks are numbered with tensor parallelism innermost, and the pipeline outermost.
    """

    gpus: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    cp: int = 1
    accumulate: int = 1
    shard: str | None = None

    @property
    def replicas(self) -> int:
        """How many GPUs hold each weight, but for the experts'."""
        return self.gpus // (self.tp * self.pp)

    @property
    def shards_optimizer(self) -> bool:
        return self.shard not in (None, "ddp")

    @property
    def shards_gradients(self) -> bool:
        return self.shard in ("zero2", "fsdp")

    @property
    def shards_weights(self) -> bool:
        return self.shard == "fsdp"

    def replicas_of(self, is_expert: bool) -> int:
        return self.replicas // (self.ep if is_expert else 1)

    @property
    def dp(self) -> int:
        """How many micro-batches start at once."""
        return self.replicas // self.cp

    def stride(self, group: str | None) -> int:
        """The difference between the ranks of neighbours in a planned collective's group."""
        strides = {"tensor": 1, "expert data": self.tp * self.ep, "pipeline": self.gpus // self.pp}
        return strides.get(group or "", self.tp)


class Stage(NamedTuple):
    """A stage of a pipeline, with the outermost `modules` that it holds, and their `blocks`."""

    modules: tuple[str, ...]
    blocks: int


class Candidate(NamedTuple):
    """A layout that a search found: its options, its step time, and the memory that it needs."""

    options: str
    seconds: float
    needed_bytes: int


@dataclass(frozen=True, slots=True)
class Search:
    """The layouts that fit on `card`, fastest first, out of the number that were `tried`."""

    card: str
    global_batch: int
    tried: int
    layouts: tuple[Candidate, ...]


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
    """A planned job. A pass takes `batch` samples, or `tokens`, through one replica of the model.

    The profile is of one GPU. For a pipeline it has the work of one GPU from each of the `stages`,
    and the memory of the `fullest_stage`. A step of generation is the prompt and all `new_tokens`.
    The profile's ops are then the sum of `prefill_ops` and `decode_ops`, and its activations
    include `cache_bytes` of keys and values. `is_flash` says that attention is FlashAttention-2.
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
    layout: Layout | None = None
    stages: tuple[Stage, ...] = ()
    fullest_stage: int = 0
    prefill_collectives: tuple[Collective, ...] = ()
    decode_collectives: tuple[Collective, ...] = ()
    is_flash: bool = False
    search: Search | None = None
