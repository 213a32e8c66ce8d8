"""The job that `flopsx model` is asked to plan. Nothing here needs torch."""

import math
from typing import NamedTuple

from flopsx.result.parts.plan import Layout
from flopsx.units import plural

MIXED = {"mixed": "bfloat16", "mixed-float16": "float16"}
MASTER = "bfloat16-master"
WITH_MASTER = {MASTER: "bfloat16", "float16-master": "float16"}  # only a search uses the second
OPTIMIZERS = {"adamw": "AdamW", "sgd": "SGD"}
SHARDINGS = {"ddp": "DDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "fsdp": "FSDP"}
QUANTIZATIONS = ("int4", "nf4", "int8", "fp8")
USUAL_RANK = 16
MOST_GPUS = 2**20
_DEGREES = {"tp": "tensor", "pp": "pipeline", "ep": "expert", "cp": "context"}


class Request(NamedTuple):
    """The options of `flopsx model`. `on_cpu` is set only when this machine's CPU is measured."""

    name: str
    batch: int = 1
    seq: int | None = None
    image_size: int | None = None
    train: bool = False
    dtype: str | None = None
    trust_remote_code: bool = False
    optimizer: str | None = None
    checkpoint: bool = False
    lora: int | None = None
    gpus: int = 1
    shard: str | None = None
    new_tokens: int | None = None
    tp: int = 1
    pp: int = 1
    ep: int = 1
    cp: int = 1
    accumulate: int = 1
    sequence_parallel: bool | None = None
    fused_loss: bool = False
    compile: bool = False
    quantize: str | None = None
    on_cpu: bool = False

    @property
    def layout(self) -> Layout:
        return Layout(*(getattr(self, name) for name in Layout._fields))

    @property
    def is_mixed(self) -> bool:
        return self.dtype in MIXED

    @property
    def has_master(self) -> bool:
        """Whether the modules see 16-bit weights, beside float32 copies and sums of gradients.

        ZeRO-2 and FSDP keep their shards in float32 and cast the weights, in place of autocast.
        """
        return self.dtype in WITH_MASTER or (self.is_mixed and self.layout.shards_gradients)

    @property
    def splits_sequence(self) -> bool:
        """The trainers that keep master weights also use sequence parallelism."""
        wanted = self.dtype == MASTER if self.sequence_parallel is None else self.sequence_parallel
        return wanted and self.tp > 1

    @property
    def autocast(self) -> str | None:
        return None if self.has_master else MIXED.get(self.dtype or "")

    @property
    def weight_dtype(self) -> str | None:
        """The dtype of the weights as the modules see them, or None for the config's."""
        if self.dtype in WITH_MASTER:
            return WITH_MASTER[self.dtype]
        return "float32" if self.autocast else MIXED.get(self.dtype or "", self.dtype)


def fewest_gpus(request: Request) -> int:
    return request.tp * request.pp * math.lcm(request.cp, request.ep)


def check(request: Request) -> None:
    for option, is_given in (
        ("--optimizer", request.optimizer),
        ("--checkpoint", request.checkpoint),
        ("--lora", request.lora),
        ("--shard", request.shard),
        ("--pp", request.pp > 1),
        ("--cp", request.cp > 1),
        ("--accumulate", request.accumulate > 1),
        ("--fused-loss", request.fused_loss),
        ("--sequence-parallel", request.sequence_parallel),
        (f"--dtype {MASTER}", request.dtype == MASTER),
        ("--gpus", request.gpus > fewest_gpus(request)),
    ):
        if is_given and not request.train:
            hint = ", and --new-tokens plans generation" if request.new_tokens else ": add --train"
            splitting = ". To split a model for inference, use --tp" * (option == "--gpus")
            raise ValueError(f"{option} applies to training{hint}{splitting}")
    if request.train and request.new_tokens:
        raise ValueError("--new-tokens plans generation, and --train training: give one of them")
    if request.quantize and request.train and not request.lora:
        raise ValueError("--quantize gives weights that cannot be trained: add --lora")
    if request.shard and request.gpus == 1:
        raise ValueError(f"--shard {request.shard} needs several GPUs: add --gpus N")
    if request.sequence_parallel and request.tp == 1:
        raise ValueError("--sequence-parallel is a part of tensor parallelism: add --tp N")
    if max(request.gpus, request.accumulate) > MOST_GPUS:
        raise ValueError(f"--gpus and --accumulate may be at most {MOST_GPUS:,}")
    if request.gpus % (each := request.tp * request.pp * request.cp):
        raise ValueError(
            f"--gpus {request.gpus} is not a multiple of {each}, the product of --tp, --pp and --cp"
        )
    if (replicas := request.layout.replicas) % request.ep:
        raise ValueError(
            f"--ep {request.ep} does not divide {replicas}, which is --gpus over --tp and --pp"
        )


def describe(request: Request, dtype: str, tokens: int | None, weights: str | None) -> str:
    """Describes the job for the first line of the report. `tokens` is the length of a sample."""
    precision = f"mixed precision ({MIXED[request.dtype]})" if request.dtype in MIXED else dtype
    precision += " with float32 master weights" * (request.dtype == MASTER)
    if request.new_tokens:
        job = f"generating {plural(request.new_tokens, 'token')} in {precision}"
    elif request.optimizer:
        job = f"training with {OPTIMIZERS[request.optimizer]} in {precision}"
    elif request.train:
        job = f"a forward and a backward pass in {precision}, with no optimizer (see --optimizer)"
    else:
        job = f"a forward pass in {precision}"
    parts = [
        job,
        weights,
        request.checkpoint and "checkpointed",
        request.compile and "compiled",
        request.fused_loss and "a fused loss",
        request.lora and f"LoRA of rank {request.lora}",
    ]
    batch = f"{request.batch:,}" + (f" × {plural(tokens, 'token')}" if tokens else "")
    count = f"{request.accumulate:,} micro-batches" if request.accumulate > 1 else "a batch"
    return f"{', '.join(map(str, filter(None, parts)))}; {count} of {batch}{_places(request)}"


def _places(request: Request) -> str:
    layout, sharding = request.layout, SHARDINGS[request.shard or "ddp"]
    kinds = {name: getattr(request, key) for key, name in _DEGREES.items()}
    degrees = [
        f"{size}-way {name}" + " and sequence" * (name == "tensor" and request.splits_sequence)
        for name, size in kinds.items()
        if size > 1
    ]
    if not degrees:
        return f" on each of {request.gpus:,} GPUs with {sharding}" if request.gpus > 1 else ""
    replicas = f" on each of {layout.dp:,} replicas" if layout.dp > 1 else ""
    sharding = f" and {sharding}" if layout.replicas > 1 and request.train else ""
    return f"{replicas}, on {request.gpus:,} GPUs with {', '.join(degrees)} parallelism{sharding}"


def options_between(request: Request, changed: Request) -> str:
    """Returns the command-line options that turn one job into the other."""
    pairs = zip(Request._fields, request, changed, strict=True)
    return " ".join(
        f"--{'no-' * (new is False)}{name.replace('_', '-')}" + f" {new}" * (type(new) is not bool)
        for name, old, new in pairs
        if old != new
    )
