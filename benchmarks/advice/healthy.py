"""Jobs without a fault, which must get no finding."""

import peft

from benchmarks.advice.case import Job, Mark, infer, llama, loss_of, tokens, train


def training(_: bool, mark: Mark) -> None:
    model, ids = llama(512), tokens(4, 128)
    train(model, mark, lambda: loss_of(model, ids))


def lora(_: bool, mark: Mark) -> None:
    model, ids = peft.get_peft_model(llama(512), peft.LoraConfig()), tokens(4, 128)
    train(model, mark, lambda: loss_of(model, ids))


def scoring(_: bool, mark: Mark) -> None:
    model, ids = llama(512), tokens(8, 128)
    infer(mark, lambda: model(ids))


def batched_decoding(_: bool, mark: Mark) -> None:
    model, ids = llama(1024).eval(), tokens(64, 1)
    infer(mark, lambda: model.generate(ids, max_new_tokens=4), steps=3)


HEALTHY: list[Job] = [training, lora, scoring, batched_decoding]
