"""Jobs whose fault lies in the loop, the data or the other ranks."""

import contextlib
import gc
import json
import tempfile
import threading
import time
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.advice.case import Mark, case, llama, loss_of, tokens, train


@case("fused=True")
def plain_adam(follows: bool, mark: Mark) -> None:
    model, ids = llama(512), tokens(1, 32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=follows)
    train(model, mark, lambda: loss_of(model, ids), optimizer=optimizer)


@case("more samples into each update")
def update_for_each_sample(follows: bool, mark: Mark) -> None:
    model, ids = llama(512), tokens(4 if follows else 1, 16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    train(model, mark, lambda: loss_of(model, ids), optimizer=optimizer, work=len(ids))


@case("all at once with tolist()")
def predictions_one_by_one(follows: bool, mark: Mark) -> None:
    model, ids, scores = llama(64, 1), tokens(4, 64), torch.rand(20000)

    def log(step: int) -> list[float]:
        return scores.tolist() if follows else [scores[at].item() for at in range(len(scores))]

    train(model, mark, lambda: loss_of(model, ids), after=log, steps=16)


class RemoteTexts(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 4 * 20

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.008)  # a read from a file server
        return tokens(1, 64)[0]


@case("more workers")
def loading_in_the_loop(follows: bool, mark: Mark) -> None:
    model, loader = llama(), torch.utils.data.DataLoader(RemoteTexts(), 4, num_workers=2 * follows)
    batches = iter(loader)
    train(model, mark, lambda: loss_of(model, next(batches)), steps=20)


@case("gc.collect() less often")
def collecting_in_every_step(follows: bool, mark: Mark) -> None:
    model, ids = llama(), tokens(4, 64)
    train(model, mark, lambda: loss_of(model, ids), after=lambda _: follows or gc.collect())


@case("on another thread")
def occasional_upload(follows: bool, mark: Mark) -> None:
    model, ids = llama(128), tokens(2, 64)

    def upload(step: int) -> None:
        if step % 12 == 7:
            request = threading.Thread(target=time.sleep, args=[0.25])
            request.start() if follows else request.run()

    train(model, mark, lambda: loss_of(model, ids), after=upload, steps=36)


@case("Look for a list")
def history_that_grows(follows: bool, mark: Mark) -> None:
    model, ids, history = llama(64, 1), tokens(2, 64), []

    def report(step: int) -> None:
        history[:] = [*([] if follows else history), *torch.rand(400).tolist()]
        json.dumps(history)

    train(model, mark, lambda: loss_of(model, ids), after=report, steps=64)


def fine_tune(mark: Mark, callbacks: list[Any], **settings: Any) -> None:
    class Marking(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            mark(1)

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    rows = [{"input_ids": tokens(1, 56 + at % 8)[0].tolist()} for at in range(40)]
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": []}
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
        config = trl.SFTConfig(
            folder, per_device_train_batch_size=4, max_steps=10, **quiet, **plain, **settings
        )
        trainer = trl.SFTTrainer(
            llama(),
            config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[*callbacks, Marking()],
        )
        trainer.train()


@case("Pad each batch only to its longest")
def padding_to_a_fixed_length(follows: bool, mark: Mark) -> None:
    fine_tune(mark, [], pad_to_multiple_of=None if follows else 256)


@case("Run that code less often")
def histograms_in_a_callback(follows: bool, mark: Mark) -> None:
    class Histograms(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            if state.global_step % (8 if follows else 1) == 0:
                weights = model.lm_head.weight.detach().numpy()
                sorted(weights.ravel().tolist())

    fine_tune(mark, [Histograms()])


@case("join the tensors", ranks=2)
def metrics_reduced_one_by_one(follows: bool, mark: Mark) -> None:
    model, ids, metrics = llama(64, 1), tokens(2, 32), torch.zeros(100)

    def reduce(step: int) -> None:
        for each in [metrics] if follows else metrics.split(1):
            dist.all_reduce(each)

    train(model, mark, lambda: loss_of(model, ids), after=reduce, steps=12)


@case("no_sync()", ranks=2)
def reducing_every_micro_batch(follows: bool, mark: Mark) -> None:
    model, ids = DistributedDataParallel(llama(384)), tokens(1, 16)

    def loss() -> torch.Tensor:
        for _ in range(3):
            with model.no_sync() if follows else contextlib.nullcontext():
                loss_of(model, ids).backward()
        return loss_of(model, ids)

    train(model, mark, loss)


@case("Compare its inputs' sizes", ranks=2)
def uneven_ranks(follows: bool, mark: Mark) -> None:
    model = DistributedDataParallel(llama())
    ids = tokens(4 if follows else (1, 7)[dist.get_rank()], 128)
    train(model, mark, lambda: loss_of(model, ids))
