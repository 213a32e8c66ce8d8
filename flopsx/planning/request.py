"""The job that `flopsx model` is asked to plan. Nothing here needs torch."""

from typing import NamedTuple

from flopsx.units import plural

MIXED = {"mixed": "bfloat16", "mixed-float16": "float16"}
OPTIMIZERS = {"adamw": "AdamW", "sgd": "SGD"}
USUAL_RANK = 16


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
    on_cpu: bool = False

    @property
    def is_sharded(self) -> bool:
        return self.shard == "fsdp"

    @property
    def is_mixed(self) -> bool:
        return self.dtype in MIXED

    @property
    def autocast(self) -> str | None:
        """The dtype of autocast, if any. FSDP needs none: it casts weights as it gathers them."""
        return None if self.is_sharded else MIXED.get(self.dtype or "")

    @property
    def weight_dtype(self) -> str | None:
        """The dtype of the weights as the modules see them, or None for the config's."""
        return "float32" if self.autocast else MIXED.get(self.dtype or "", self.dtype)


def check(request: Request) -> None:
    for option, is_given in (
        ("--optimizer", request.optimizer),
        ("--checkpoint", request.checkpoint),
        ("--lora", request.lora),
        ("--shard", request.shard),
        ("--gpus", request.gpus > 1),
    ):
        if is_given and request.new_tokens:
            raise ValueError(f"{option} applies to training, and --new-tokens plans generation")
        if is_given and not request.train:
            raise ValueError(f"{option} applies to training: add --train")
    if request.train and request.new_tokens:
        raise ValueError("--new-tokens plans generation, and --train training: give one of them")
    if request.shard and request.gpus == 1:
        raise ValueError(f"--shard {request.shard} needs several GPUs: add --gpus N")


def describe(request: Request, dtype: str, tokens: int | None) -> str:
    """Describes the job for the first line of the report. `tokens` is the length of a sample."""
    precision = f"mixed precision ({MIXED[request.dtype]})" if request.dtype in MIXED else dtype
    if request.new_tokens:
        job = f"generating {plural(request.new_tokens, 'token')} in {precision}"
    elif request.optimizer:
        job = f"training with {OPTIMIZERS[request.optimizer]} in {precision}"
    elif request.train:
        job = f"a forward and a backward pass in {precision}, with no optimizer (see --optimizer)"
    else:
        job = f"a forward pass in {precision}"
    parts = [job, *["checkpointed"] * request.checkpoint]
    parts += [f"LoRA of rank {request.lora}"] if request.lora else []
    batch = f"a batch of {request.batch:,}" + (f" × {plural(tokens, 'token')}" if tokens else "")
    if request.gpus > 1:
        batch += f" on each of {request.gpus:,} GPUs with {(request.shard or 'ddp').upper()}"
    return f"{', '.join(parts)}; {batch}"
